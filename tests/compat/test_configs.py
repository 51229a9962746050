"""Other tools' configs, through the command line."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification

from covey.api import serve
from covey.compat import commands
from tests.helpers import tiny
from tests.helpers.dialects import SHARED
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.sgd_step import assert_step_matches

CONFIGS = sorted(SHARED.glob("configs/*/*"))
QUESTIONS = ("apple", "fig", "kiwi", "lemon")
PLUGIN = """
from swift.rewards import ORM, orms, rm_plugins
from swift.rewards.rm_plugin import DefaultRMPlugin
from swift.rollout.gym_env import Env, envs
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns

class Length(ORM):
    def __call__(self, completions, **kwargs):
        return [len(each) for each in completions]

class Lake(Env):
    async def reset(self, request):
        return "go", {}, "be brief"
    async def step(self, messages):
        return "again", len(messages[-1]["content"]), len(messages) > 3, {}
    async def close(self):
        pass

class Echo(MultiTurnScheduler):
    def check_finished(self, request, choice, turn):
        return False
    def step(self, request, choice, turn):
        request.messages.append({"role": "user", "content": request.data_dict.get("want", "nothing")})
        return {"infer_request": request}

orms.update(dict.fromkeys(["gsm8k_accuracy", "gsm8k_format", "thinking_tips", "length"], Length))
rm_plugins["my_rmplugin"], envs["frozen_lake"], multi_turns["echo"] = DefaultRMPlugin, Lake, Echo
"""
MODULE = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return transform if "transform" in name else reward

def reward(completions, **kwargs):
    assert "problem" not in kwargs
    return [len(each[0]["content"]) for each in completions]

def transform(cfg, *args, **kwargs):
    def shape(row, tokenizer=None):
        assert (cfg.trl.num_generations > 1, cfg.absent, tokenizer.eos_token) == (True, None, "</s>")
        return {"prompt": [{"role": "user", "content": row["problem"]}]}
    return shape, {"remove_columns": ["problem", "absent"]}
"""


@pytest.fixture
def covey(covey, monkeypatch):
    """Also puts back what a config may add to the environment, and its modules' folder."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.syspath_prepend(covey.folder)
    (covey.folder / "plugin.py").write_text(PLUGIN)
    return covey


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("classifier"), tiny.model(num_labels=1).config
    for part in (AutoModelForSequenceClassification.from_config(config), tiny.tokenizer()):
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_real_config_converts_and_trains(covey, llama, classifier, monkeypatch, config):
    monkeypatch.setenv("NPROC_PER_NODE", "8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    code, text = covey("convert", config)
    assert (code, "does not know" in text) == (0, False)
    assert ("NOT CONVERTED" in text) == (config.stem in ("lora_v3", "openr1_codeforces"))
    column = "prompt" if config.stem in ("countdown", "openr1_codeforces", "grpo") else "problem"
    rows = [{column: each, "answer" if config.stem == "gsm8k" else "solution": "4"} for each in QUESTIONS]
    (covey.folder / "few.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for module in ("gsm8k_grpo", "rwd", "rewards", "grpo_code"):
        (covey.folder / f"{module}.py").write_text(MODULE)
        monkeypatch.delitem(sys.modules, module, raising=False)
    plugin, length = ["--external_plugins", "plugin.py"], ["--rewards", "tests.helpers.tiny.vowels"]
    replaced = {
        **dict.fromkeys(("gsm8k", "multi_turn_server", "ray_frozen_lake"), plugin),
        **dict.fromkeys(("countdown", "openr1_codeforces"), length),
        "llama_gdpo": ["--trl.num_generations", 2],
        "chord": ["--chord_sft_dataset", "few.jsonl"],
        "lora_v3": ["--system", "be brief"],
        "opd_rl": ["--teacher_model", llama],
        "reward_models": [*plugin, "--reward_model", llama, classifier],
        "grpo": ["--reward_model", classifier],
    }.get(config.stem, [])
    sizes = [
        "--steps",
        2,
        "--prompts-per-step",
        2,
        "--group-size",
        2,
        "--sampling.max-tokens",
        6,
        "--reward-workers",
        0,
    ]
    local = ["--model", llama, "--data", "few.jsonl", "--engine", "builtin", "--out", "out"]
    code, text = covey("train", config, *local, *sizes, *replaced)
    assert (code, "Translated:" in text) == (0, True), text[-500:]
    assert [line["step"] for line in tiny.lines(covey.folder / "out/metrics.jsonl")] == [1, 2]


def swift(covey, llama, *words):
    least = ["--rlhf_type", "grpo", "--model", llama, "--dataset", "rows.jsonl", "--max_completion_length", 8]
    least += ["--external_plugins", "plugin.py", "--reward_funcs", "length", "--max_steps", 1, "--num_generations", 4]
    return covey("swift", "rlhf", *least, "--per_device_train_batch_size", 4, "--reward-workers", 0, *words)


def test_a_command_for_eight_gpus_makes_the_stock_step_on_their_whole_batch(covey, llama, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    plain = ["--tuner_type", "full", "--optim", "sgd", "--learning_rate", 1, "--max_grad_norm", 0, "--weight_decay", 0]
    plain += ["--loss_type", "dapo", "--beta", 0, "--torch_dtype", "float32", "--log-rollouts", "tokens"]
    plain += ["--enable_thinking", "false"]
    code, text = swift(covey, llama, *plain, "--deepspeed", "zero2", "--output_dir", "o")
    assert (code, "one process takes the whole batch" in text, "`enable_thinking: false` has no" in text) == (
        0,
        True,
        True,
    )
    (out,) = covey.folder.glob("o/v0-*")
    result = SimpleNamespace(out=out, metrics=tiny.lines(out / "metrics.jsonl"))
    assert len(assert_step_matches(result, llama, temperature=0.9)) == 8 * 4
    assert (
        swift(covey, llama, *plain, "--resume_from_checkpoint", out / "checkpoints/step-000001", "--max_steps", 2)[0]
        == 0
    )
    assert len(tiny.lines(out / "metrics.jsonl")) == 2


def test_with_enough_gpus_it_becomes_torchrun(covey, llama, monkeypatch):
    started = []
    os.environ.update(NPROC_PER_NODE="2", MASTER_PORT="29777")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(commands.os, "execv", lambda _, words: started.extend(words) or sys.exit(0))
    swift(covey, llama)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1", "--master-port=29777"]
    assert started[1:10] == [*launcher, "-m", "covey", "swift", "rlhf"]


@pytest.mark.parametrize("passes", [False, True])
def test_a_scheduler_given_to_swift_rollout_runs_in_the_trainer(covey, llama, monkeypatch, passes):
    served = []
    monkeypatch.setattr(serve, "serve", lambda settings, _: served.append(settings))
    assert covey("swift", "rollout", "--model", llama, "--multi_turn_scheduler", "echo", "--max_turns", 2)[0] == 0
    assert (served[0].host, served[0].port) == ("127.0.0.1", 8000)
    server = FakeVllm(llama, "processed_logprobs")
    server.aliases = served[0].engine.options["served_model_name"][1:]
    remote = ["--use_vllm", "true", "--vllm_mode", "server", "--vllm_server_base_url", server.url]
    code, text = swift(covey, llama, *remote, "--vllm_server_pass_dataset", passes, "--out", "o", "--shuffle", "false")
    server.stop()
    assert code == 0, text[-500:]
    assert tiny.lines(covey.folder / "o/rollouts.jsonl")[0]["messages"][3]["content"] == ("a" if passes else "nothing")


def test_a_row_s_teacher_prompt_makes_the_policy_its_own_teacher(covey, llama):
    (covey.folder / "rows.jsonl").write_text(json.dumps({"query": "fig", "teacher_prompt": "say fig"}))
    assert swift(covey, llama, "--out", "o")[0] == 0
    assert tiny.lines(covey.folder / "o/metrics.jsonl")[0]["teacher_kl"] > 0


def test_check_reads_a_trl_config_and_other_commands_refuse_or_list_its_options(covey, llama):
    config = f"model_name_or_path: {llama}\ndataset_name: rows.jsonl\nreward_funcs: [think_format_reward]\nseed: 1\n"
    (covey.folder / "trl.yaml").write_text(config + "seed: 2\neval_strategy: no\nlearning_rate: 5e-5\nuse_peft: yes\n")
    code, text = covey("check", "--config", "trl.yaml", "--max_completion_length", 4, "--reward-workers", 0)
    assert (code, "rate 5e-05, linear" in text, "LoRA adapter of rank 16" in text) == (0, True, True), text[-500:]
    code, text = covey("train", "trl.yaml", "--no_such", 1)
    assert (code, "no_such: covey does not know it" in text) == (2, True)
    assert covey("convert", "run.yaml")[0] == 2
    assert all("covey convert" in covey(command, "trl.yaml")[1] for command in ("data", "eval"))
    row = {"dialect": "swift", "option": "overlong_filter", "status": "honoured", "maps_to": "objective.mask_truncated"}
    assert row | {"note": ""} in json.loads(covey("options", "--json")[1])


def test_a_converted_file_follows_edits_to_its_model_and_lengths(covey, llama):
    plugin = "orms['format'] = lambda args: lambda completions: [args.max_completion_length + args.epsilon] * 2"
    (covey.folder / "plugin.py").write_text(PLUGIN + plugin)
    words = "--rlhf_type grpo --model a/b --dataset rows.jsonl#9 --external_plugins plugin.py --reward_funcs format "
    words += "--multi_turn_scheduler echo --max_turns 2 --num_generations 2 --per_device_train_batch_size 2"
    (covey.folder / "c.args").write_text(words)
    keys = yaml.safe_load(covey("convert", "c.args")[1])
    keys |= {"model": llama, "sampling": {"max_tokens": 3}, "steps": 1, "epochs": None, "reward_workers": 0, "out": "o"}
    (covey.folder / "run.yaml").write_text(yaml.safe_dump(keys))
    code, text = covey("train", "run.yaml")
    assert (code, "9 prompts" in text) == (0, True), text[-500:]
    assert tiny.lines(covey.folder / "o/metrics.jsonl")[0]["reward"] == pytest.approx(3.2)


def test_a_plugin_replaces_a_built_in_however_it_registers(covey, llama):
    (covey.folder / "plugin.py").write_text(PLUGIN + "for key in list(orms): orms[key] = Length")
    assert swift(covey, llama, "--reward_funcs", "format", "--output_dir", "o", "--no_gradient_checkpointing")[0] == 0
    assert swift(covey, llama, "--output_dir", "o", "--resume_from_checkpoint", "true", "--max_steps", 2)[0] == 0
    (out,) = (covey.folder / "o").iterdir()
    assert [line["step"] for line in tiny.lines(out / "metrics.jsonl") if "rewards/Length/mean" in line] == [1, 2]
