"""Other tools' options beyond the core ones: what each maps to, and where that is arithmetic, the peer's formula."""

import json
import math

import pytest
import torch
import yaml

from covey import InputError
from covey.compat.dialects import DIALECTS, read
from covey.compat.trl import GRPOConfig, GRPOTrainer
from covey.data.normalize import load_rows
from covey.data.rows import TRAIN_SPLITS
from tests.helpers import stock, tiny
from tests.helpers.dialects import LEAST, translated

VLLM = {"use_vllm": True, "vllm_mode": "colocate"}
SERVER = {"use_vllm": True, "vllm_mode": "server", "vllm_server_host": "a"}
AXOLOTL_VLLM = {"trl.use_vllm": True, "trl.vllm_mode": "colocate"}
PEFT, QLORA = {"use_peft": True}, {"adapter": "qlora", "load_in_4bit": True}
SWIFT_EVAL = {"val_dataset": "a/v", "per_device_eval_batch_size": 8, "eval_steps": 10, "save_steps": 25}
TRL_EVAL = {"eval_strategy": "steps", "eval_steps": 5}
EAGER, PIXELS = "engine.options.get('enforce_eager')", "vision.processor.get('max_pixels')"


def setting(dialect, options, expression, **overrides):
    return eval(f"run.{expression}", {"run": translated(dialect, options, **overrides).to_run()})


def live(dialect, options, **overrides):
    return DIALECTS[dialect].translate(LEAST[dialect] | options, overrides)


@pytest.mark.parametrize(
    ("dialect", "name", "value", "needs", "expression", "want"),
    [
        ("trl", "entropy_coef", 0.01, {}, "objective.entropy_bonus", 0.01),
        ("trl", "generation_kwargs", {"thinking_token_budget": 64}, {}, "sampling.thinking_budget", 64),
        ("trl", "generation_kwargs", {"structured_outputs": {"regex": "a+"}}, {}, "sampling.regex", "a+"),
        (
            "trl",
            "generation_kwargs",
            {"structured_outputs": {"json": {"type": "null"}}},
            {},
            "sampling.json_schema is None",
            False,
        ),
        ("trl", "vllm_enforce_eager", True, VLLM, EAGER, True),
        ("trl", "bias", "all", PEFT, "lora.bias", "all"),
        ("trl", "lora_bias", "lora_only", PEFT, "lora.bias", "lora_only"),
        ("trl", "fp16", True, {}, "dtype", "float16"),
        ("trl", "dtype", "float16", {"bf16": False}, "dtype", "float16"),
        ("trl", "activation_checkpointing", True, {}, "gradient_checkpointing", True),
        ("trl", "no_cuda", True, {}, "device", "cpu"),
        ("trl", "per_gpu_train_batch_size", 16, {}, "prompts_per_step", 2),
        ("trl", "test_split_size", 0.1, {"datasets": [{"path": "a/e"}]}, "data.holdout", 0.1),
        ("trl", "streaming", True, {"datasets": [{"path": "a/e"}]}, "data.stream", True),
        ("trl", "metric_for_best_model", "rewards/b/mean", TRL_EVAL, "keep_best.metric", "eval_rewards/b/mean"),
        (
            "trl",
            "greater_is_better",
            False,
            TRL_EVAL | {"metric_for_best_model": "eval_entropy"},
            "keep_best.mode",
            "min",
        ),
        ("swift", "router_replay_mode", "R3", VLLM, "router_replay and run.engine.shares_model", True),
        ("swift", "router_replay_mode", "R2", {}, "router_replay", True),
        ("swift", "sequence_parallel_size", 2, {"num_processes": 4}, "context_parallel, run.prompts_per_step", (2, 4)),
        ("swift", "context_parallel_size", 4, {}, "context_parallel", 4),
        ("swift", "deepspeed_autotp_size", 2, {}, "parallel", "fsdp"),
        ("swift", "lora_bias", "all", {}, "lora.bias", "all"),
        ("swift", "sft_type", "full", {}, "lora", None),
        ("swift", "torch_dtype", "float16", {}, "dtype", "float16"),
        ("swift", "exp_avg_dtype", "fp32", {"main_grads_dtype": "bf16"}, "optimizer.precision", "float32"),
        ("swift", "response_length", 9, {"max_new_tokens": 7}, "sampling.max_tokens", 9),
        ("swift", "preserve_thinking", True, {}, "data.template_args", {"preserve_thinking": True}),
        ("swift", "enforce_eager", True, VLLM, EAGER, True),
        ("swift", "early_stop_interval", 3, SWIFT_EVAL, "keep_best.patience", 8),  # 75 steps
        ("swift", "IMAGE_MAX_TOKEN_NUM", "64", {"max_pixels": 9}, PIXELS, 64 * 32**2),
        ("swift", "IMAGE_MAX_TOKEN_NUM", "64", {"model": "Qwen/Qwen2.5-VL-3B-Instruct"}, PIXELS, 64 * 28**2),
        ("swift", "model_kwargs", '{"max_pixels": 4096}', {}, PIXELS, 4096),
        ("swift", "wandb_exp_name", "mine", {"report_to": "wandb"}, "track[0].name", "mine"),
        ("axolotl", "trl.entropy_coef", 0.01, {}, "objective.entropy_bonus", 0.01),
        ("axolotl", "trl.vllm_enforce_eager", True, AXOLOTL_VLLM, EAGER, True),
        ("axolotl", "trl.vllm.port", 8123, {"trl.use_vllm": True}, "engine.url[0][-5:]", ":8123"),
        ("axolotl", "trl.vllm_importance_sampling_clip_max", 5, AXOLOTL_VLLM, "objective.correction.threshold", 5),
        ("axolotl", "context_parallel_size", 2, {"num_processes": 4}, "context_parallel, run.prompts_per_step", (2, 2)),
        ("axolotl", "early_stopping_patience", 3, {"val_set_size": 0.1, "eval_steps": 5}, "keep_best.patience", 3),
        ("axolotl", "batch_size", 32, {}, "prompts_per_step", 4),
        ("axolotl", "ray_num_workers", 3, {"use_ray": True}, "prompts_per_step", 3),
        ("axolotl", "curriculum_sampling", True, {}, "shuffle", False),
        ("axolotl", "float32", True, {}, "dtype", "float32"),
        ("axolotl", "fp16", True, {}, "dtype", "float16"),
        ("axolotl", "dpo_beta", 0.3, {"trl.beta": None}, "objective.kl", 0.3),
        ("axolotl", "lora_bias", "all", QLORA, "lora.bias", "all"),
        ("axolotl", "bnb_config_kwargs", {"bnb_4bit_quant_type": "fp4"}, QLORA, "quantize", "fp4"),
        ("easydel", "generation_temperature", 0.5, {"temperature": 0.8}, "sampling.temperature", 0.5),
        ("easydel", "generation_max_new_tokens", 9, {}, "sampling.max_tokens", 9),
        ("easydel", "generation_extra_kwargs", {"top_k": 3}, {}, "sampling.top_k", 3),
        ("easydel", "tx_mu_dtype", "float32", {}, "optimizer.precision", "float32"),
        ("fastllm", "optimizer.epsilon", 1e-6, {}, "optimizer.eps", 1e-6),
    ],
)
def test_an_option_changes_what_it_should(dialect, name, value, needs, expression, want):
    assert setting(dialect, needs | {name: value}, expression) == want
    assert setting(dialect, needs, expression) != want
    assert name in translated(dialect, needs | {name: value}).translated


@pytest.mark.parametrize(
    ("dialect", "options", "refused"),
    [
        ("trl", {"entropy_coef": 0.1, "loss_type": "dr_grpo"}, ["entropy_coef"]),
        ("trl", {"entropy_coef": 0.1, "top_entropy_quantile": 0.2}, ["entropy_coef"]),
        (
            "trl",
            {"generation_kwargs": {"structured_outputs": {"choice": ["a"]}}},
            ["generation_kwargs.structured_outputs"],
        ),
        (
            "trl",
            {"dataset_mixture": {"datasets": [{"id": "a/e", "x": 1}], "y": 1}},
            ["dataset_mixture.y", "dataset_mixture.datasets.x"],
        ),
        ("trl", PEFT | {"load_in_4bit": True, "optim": "adamw_8bit", "deepspeed": "zero3"}, ["load_in_4bit", "optim"]),
        ("trl", {"importance_sampling_level": "word"}, ["importance_sampling_level"]),
        ("swift", {"lora_bias": "all", "ref_adapters": "a/r"}, ["lora_bias"]),
        ("swift", {"model_kwargs": {"fps": 2}}, ["model_kwargs.fps"]),
        ("swift", SWIFT_EVAL | {"early_stop_interval": 2, "metric_for_best_model": "loss"}, ["metric_for_best_model"]),
        ("axolotl", {"cosine_min_lr_ratio": 0.1, "cosine_constant_lr_ratio": 0.8}, ["cosine_constant_lr_ratio"]),
        (
            "axolotl",
            {"datasets": [{"path": "a/d", "type": "chatml.intel", "revision": "v1"}]},
            ["datasets.type", "datasets.revision"],
        ),
        ("axolotl", {"datasets": [{"path": "a/d", "roles": {"user": ["customer"]}}]}, ["datasets.roles"]),
        ("easydel", {"trainer_type": "gfpo", "num_remains_in_group": 2}, ["num_remains_in_group"]),
        ("easydel", {"mixture": {"informs": [{"type": "a/d"}], "pack_tokens": True}}, ["mixture.pack_tokens"]),
    ],
)
def test_what_covey_would_do_otherwise_is_refused(dialect, options, refused):
    assert list(translated(dialect, options).problems) == refused


def test_the_entropy_bonus_is_trl_s(llama, tmp_path):
    """With equal rewards, TRL's loss is only `-entropy_coef` times the mean entropy of the completions' tokens."""
    sequences = []

    def equal(prompts, completion_ids):
        encode = tiny.tokenizer().apply_chat_template
        starts = [encode(each, add_generation_prompt=True, return_dict=False) for each in prompts]
        sequences.extend(zip(starts, completion_ids, strict=True))
        return [1.0] * len(prompts)

    plain = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "bf16": False, "max_steps": 1, "use_cpu": True}
    sizes = {"num_generations": 4, "max_completion_length": 12, "temperature": 0.7}
    rows = [{"prompt": [{"role": "user", "content": each}]} for each in ("fig", "lemon")]
    trainer = GRPOTrainer(llama, equal, GRPOConfig(tmp_path, entropy_coef=0.5, **plain, **sizes), rows)
    trainer.train()
    model = stock.load(llama)
    tables = [stock.distributions(model, [*start, *ids], 0.7)[len(start) - 1 :] for start, ids in sequences]
    (-0.5 * torch.distributions.Categorical(logits=torch.cat(tables)).entropy().mean()).backward()
    step = stock.flat(model.parameters()) - stock.flat(trainer.model.parameters())
    assert stock.relative_error(step, stock.gradient(model)) < 1e-3


def test_trl_s_correction_becomes_the_kept_set_on_the_built_in_engine():
    options = VLLM | {"top_p": 0.9, "vllm_importance_sampling_correction": True}
    cases = [(options, "builtin"), (options, "vllm"), (options | {"top_p": 1}, "builtin")]
    assert [setting("trl", each, "objective.kept_set", engine=engine) for each, engine in cases] == [True, False, False]


@pytest.mark.parametrize(
    ("dialect", "options"),
    [
        ("axolotl", {"max_steps": 40, "warmup_steps": 6, "cosine_min_lr_ratio": 0.1, "cosine_constant_lr_ratio": 0.75}),
        ("swift", {"train_iters": 40, "lr_warmup_fraction": 0.2, "min_lr": 0.1, "lr_decay_iters": 30}),
    ],
)
def test_a_decay_that_ends_early_follows_the_peer_s_formula(dialect, options):
    ours = translated(dialect, options | {"learning_rate": 1}).to_run().optimizer
    theirs = [0.1 + 0.9 * (1 + math.cos(math.pi * (min(done, 30) - 6) / (30 - 6))) / 2 for done in range(6, 40)]
    assert [ours.learning_rate_at(done, 40) for done in range(6, 40)] == pytest.approx(theirs)


def test_gspo_has_easydel_s_defaults_under_what_is_given():
    loss = translated("easydel", {"trainer_type": "gspo"}).to_run().objective
    assert (loss.ratio, loss.reduction, loss.kl, loss.term.bounds) == ("sequence", "row_mean", 0, (1 - 3e-4, 1 + 4e-4))
    assert setting("easydel", {"trainer_type": "gspo", "beta": 0.1}, "objective.kl") == 0.1


def test_a_metric_that_an_evaluation_lacks_is_reported():
    found = translated("trl", TRL_EVAL | {"metric_for_best_model": "eval_loss", "greater_is_better": False})
    assert ("keep_best" in found.keys, list(found.no_effect)) == (False, ["metric_for_best_model", "greater_is_better"])


@pytest.mark.parametrize(("processes", "want"), [(1, 1), (6, 1), (8, 4)])
def test_sequences_are_split_only_if_the_running_processes_allow_it(llama, monkeypatch, processes, want):
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    assert live("swift", {"model": llama, "sequence_parallel_size": 4}).to_run().context_parallel == want


@pytest.mark.parametrize(("has_cuda", "want"), [(True, "float16"), (False, "auto")])
def test_fp16_is_float16_on_a_gpu(monkeypatch, has_cuda, want):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    assert live("trl", {"fp16": True}).to_run().dtype == want


def test_move_model_batches_bounds_a_bucket_by_its_part_of_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.compat.swift.translate_rewards._fetch_server_scheduler", lambda engine: {})
    model = tiny.save(tmp_path / "model", intermediate_size=16384)
    megabytes = 2 * stock.load(model).num_parameters() / 2**20
    sizes = [live("swift", SERVER | {"model": model, "move_model_batches": n}).keys["engine"] for n in (None, 1, 3)]
    assert [each["bucket_mb"] for each in sizes] == [512, math.ceil(megabytes), math.ceil(megabytes / 3)]
    assert megabytes > 3


def test_axolotl_s_vllm_section_may_be_under_trl(tmp_path):
    section = {"use_vllm": True, "vllm_mode": "colocate", "vllm": {"gpu_memory_utilization": 0.2, "max_model_len": 99}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"base_model": "a/m", "trl": section}))
    options = setting("axolotl", read(tmp_path / "c.yaml").options, "engine.options")
    assert options == {"gpu_memory_utilization": 0.2, "max_model_len": 99}


@pytest.mark.parametrize(
    ("entry", "want"),
    [
        ({"type": "chat_template", "field_messages": "turns", "roles_to_train": ["assistant"]}, "of the turns"),
        ({"type": "chat_template", "field_messages": "text"}, "of the text"),
        (
            {"field_messages": "turns", "message_property_mappings": {"role": "from", "content": "value"}},
            "of the turns",
        ),
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_axolotl_s_field_messages_names_the_prompt_s_column(tmp_path, entry, want, copies):
    row = {"turns": [{"from": "human", "value": "of the turns"}], "text": "of the text", "question": "of the question"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    data = setting("axolotl", {"datasets": [entry | {"path": str(tmp_path / "rows.jsonl")}] * copies}, "data")
    assert next(load_rows(data.members[-1], TRAIN_SPLITS, set()))[1]["prompt"] == [{"role": "user", "content": want}]


def test_datasets_may_list_subsets_and_rename_columns():
    listed = setting("axolotl", {"datasets": [{"path": "a/d", "name": ["x", "y"]}]}, "data.members")
    assert [each.subset for each in listed] == ["x", "y"]
    mixture = {"informs": [{"type": "a/d", "format_fields": {"q": "prompt"}}], "prefetch_workers": 2}
    assert setting("easydel", {"mixture": mixture}, "data.members[0].columns") == {"q": "prompt"}


def test_replayed_routes_need_the_built_in_engine():
    with pytest.raises(InputError, match="router_replay needs the built-in engine"):
        translated("swift", {"router_replay_mode": "R3"}, engine="vllm").to_run()
