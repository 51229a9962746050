"""Translating other tools' options into a run's settings."""

import csv
import json
import os

import pytest
import yaml
from transformers import TrainingArguments, get_scheduler
from transformers.hf_argparser import string_to_bool

from covey import InputError, parts
from covey.compat import commands, dialects
from covey.compat.dialects import DIALECTS, read
from covey.config import runfile, settings
from covey.objectives.objective import Objective
from tests.helpers import core_options, tiny
from tests.helpers.dialects import LEAST, ROOT, SHARED, translated


def setting(dialect, options, expression):
    return eval(f"run.{expression}", {"run": translated(dialect, options).to_run()})


@pytest.mark.parametrize(("dialect", "name"), [(d, name) for d, cases in core_options.CASES.items() for name in cases])
def test_a_core_option_changes_what_it_should(dialect, name):
    value, expression, want, *needs = core_options.CASES[dialect][name]
    without = needs[0] if needs else {}
    assert setting(dialect, without | {name: value}, expression) == (
        pytest.approx(want) if isinstance(want, float) else want
    )
    assert setting(dialect, without, expression) != want
    assert name in translated(dialect, without | {name: value}).translated


@pytest.mark.skipif(not (SHARED / "spec/options.tsv").exists(), reason="needs the list of the peers' options")
def test_every_option_is_listed_with_its_default():
    with (SHARED / "spec/options.tsv").open() as file:
        wanted = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    listed = {(row["dialect"], row["option"]): row for row in commands.option_records()}
    assert [(row["dialect"], row["option"]) for row in wanted if (row["dialect"], row["option"]) not in listed] == []
    core = [listed[row["dialect"], row["option"]] for row in wanted if row["tier"] == "core"]
    honoured = [(row["dialect"], row["option"]) for row in core if row["status"] == "honoured"]
    assert (len(core), len(honoured) >= 176) == (180, True)
    assert all(row["maps_to"] if row["status"] == "honoured" else row["note"] for row in listed.values())
    # ART's are in test_art_training.py, and these in test_configs.py and test_mappings.py.
    untested = [name for dialect, name in honoured if dialect != "art" and name not in core_options.CASES[dialect]]
    assert sorted(untested) == ["move_model_batches", "vllm_server_pass_dataset"]
    differing = []
    for row in (row for row in wanted if row["dialect"] != "art" and not row["default"].startswith("=")):
        option, default = DIALECTS[row["dialect"]].options[row["option"]], json.loads(row["default"])
        is_vllm_s_own = (
            option.maps_to == f"engine.{option.role.removeprefix('vllm_')}" and "utilization" not in option.role
        )
        ours = list(option.default) if isinstance(option.default, tuple) else option.default
        if option.status == "honoured" and not is_vllm_s_own and ours not in (default, [default]):
            differing.append(option.name)
    # These defaults belong to another launcher or trainer, or are worked out from other options.
    assert differing == ["max_new_tokens", "global_batch_size", "trainer_type", "trl.multi_objective_aggregation"]


def test_the_page_of_options_is_up_to_date():
    assert (ROOT / "docs/options.md").read_text(encoding="utf-8") == commands.options_markdown()


@pytest.mark.parametrize(
    ("dialect", "want"),
    [
        ("swift", ("row_mean", 0.04, False, 8, 1e-4, "cosine", 0.1, 0.95, 1.0, 0.9)),
        ("trl", ("token_mean", 0, False, None, 1e-6, "linear", 0, 0.999, 1.0, 1.0)),
        ("easydel", ("token_mean", 0.04, False, None, 1e-6, "constant", 0.01, 0.999, None, 1.0)),
    ],
)
def test_each_dialect_keeps_its_defaults(dialect, want):
    run = translated(dialect, {}).to_run()
    loss, rate = run.objective, run.optimizer
    got = loss.reduction, loss.kl, loss.kl_times_ratio, run.lora and run.lora.rank, rate.lr, rate.schedule
    assert (*got, rate.weight_decay, rate.betas[1], rate.max_grad_norm, run.sampling.temperature) == want


@pytest.mark.parametrize(
    ("dialect", "options", "want"),
    [
        (
            "swift",
            {
                "per_device_train_batch_size": 2,
                "gradient_accumulation_steps": 8,
                "steps_per_generation": 32,
                "num_generations": 16,
                "NPROC_PER_NODE": 4,
                "NNODES": 2,
                "max_steps": 10,
            },
            (32, 4, 1, 3),
        ),
        (
            "swift",
            {"global_batch_size": 64, "steps_per_generation": 4, "train_iters": 120, "train.gpus": 8},
            (32, 4, 1, 30),
        ),
        (
            "swift",
            {"rlhf_type": "gkd", "teacher_model": "a/t", "gradient_accumulation_steps": 2, "max_steps": 5},
            (16, 1, 1, 5),
        ),
        ("trl", {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "max_steps": 5}, (4, 1, 1, 5)),
        (
            "trl",
            {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "num_iterations": 4, "max_steps": 6},
            (2, 1, 2, 3),
        ),
        (
            "axolotl",
            {"gradient_accumulation_steps": 2, "trl.num_iterations": 2, "num_processes": 3, "max_steps": 6},
            (6, 1, 2, 3),
        ),
        ("easydel", {"total_batch_size": 3, "gradient_accumulation_steps": 2, "max_training_steps": 5}, (6, 1, 1, 5)),
    ],
)
def test_batch_options_size_a_step_and_the_run(dialect, options, want):
    assert setting(dialect, options, "prompts_per_step, run.updates_per_step, run.passes, run.steps") == want


@pytest.mark.parametrize(
    ("dialect", "options", "words"),
    [
        ("swift", {"per_device_train_batch_size": 12}, "num_generations: .*Valid values: 2, 3, 4, 6, 12"),
        ("swift", {"generation_batch_size": 20}, "multiple of 8, such as 8, 16, 24"),
        ("swift", {"generation_batch_size": 16, "steps_per_generation": 3}, "Set it to 24"),
        ("trl", {"generation_batch_size": 16, "steps_per_generation": 2}, "Leave one of them out"),
        ("trl", {"gradient_accumulation_steps": 2, "steps_per_generation": 3}, "Valid values: 2, 4, 6"),
        ("trl", {"eval_strategy": "steps", "per_device_eval_batch_size": 6}, "evaluation batch's 6 .* 8, 16, 24"),
        ("trl", {"sync_ref_model": True}, "no reference model"),
        ("trl", {"learning_rat": 1}, "learning_rat: covey does not know it. Did you mean 'learning_rate'"),
        ("trl", {"load_in_8bit": True, "use_dora": True}, "(?s)load_in_8bit: .*use_dora: "),
        ("trl", {"reward_weights": [1, 2]}, "2 values, for 1 rewards"),
        ("trl", {"max_steps": "many"}, "max_steps: cannot be 'many'"),
        ("swift", {"rlhf_type": "dpo"}, "rlhf_type: covey has no 'dpo'"),
        ("swift", {"chord_sft_dataset": "s"}, "chord_mu_peak: CHORD needs it"),
        ("swift", {"use_vllm": True, "vllm_mode": "server"}, "vllm_server_host: server mode needs it"),
        ("swift", {"columns": "{answer"}, "columns: it must be JSON"),
        ("axolotl", {"optimizer": "muon"}, "optimizer: covey has no 'muon'"),
    ],
)
def test_what_cannot_be_translated_is_named(dialect, options, words):
    with pytest.raises(InputError, match=words):
        translated(dialect, options).to_run()
    assert "# NOT CONVERTED: " in translated(dialect, options).to_run_file()


@pytest.mark.parametrize(("overrides", "is_needed"), [({}, True), ({"data": "rows.jsonl"}, False)])
def test_a_converted_file_says_if_it_names_no_rows(overrides, is_needed):
    assert ("# STILL NEEDED: data" in translated("axolotl", {"datasets": None}, **overrides).to_run_file()) == is_needed


def test_an_option_that_nothing_uses_is_reported():
    found = translated("swift", {"tau_pos": 2, "use_dora": "false", "padding_free": True, "sync_ref_model": True})
    assert (found.problems, found.no_effect.keys()) == ({}, {"tau_pos", "padding_free", "sync_ref_model"})
    on_a_laptop = translated("trl", {"use_vllm": True, "vllm_tensor_parallel_size": 8}, engine="builtin")
    assert (on_a_laptop.no_effect.keys(), on_a_laptop.to_run().objective.correction) == (
        {"use_vllm", "vllm_tensor_parallel_size"},
        None,
    )
    assert translated("trl", {"use_vllm": True}).to_run().objective.correction.threshold == 3


def test_deepspeed_and_accelerate_choose_the_parallelism(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    (tmp_path / "launch.yaml").write_text("deepspeed_config: {zero_stage: 3}\nnum_processes: 8")
    kinds = [
        setting("swift", {"deepspeed": each}, "parallel") for each in ("zero2", "zero3_offload", f"{tmp_path}/ds.json")
    ]
    assert kinds == ["ddp", "fsdp", "fsdp"]
    assert setting("trl", {"accelerate_config": f"{tmp_path}/launch.yaml"}, "parallel, run.prompts_per_step") == (
        "fsdp",
        8,
    )


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("linear", {}),
        ("cosine_with_min_lr", {"min_lr": 0.2}),
        ("warmup_stable_decay", {"num_decay_steps": 6, "min_lr_ratio": 0.1}),
        ("warmup_stable_decay", {"num_stable_steps": 3, "num_decay_steps": 6, "decay_type": "linear"}),
    ],
)
def test_after_the_warm_up_the_learning_rate_is_transformers_own(kind, arguments):
    import torch

    options = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": arguments, "warmup_steps": 4, "learning_rate": 2}
    total = None if "num_stable_steps" in arguments else 20
    theirs = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], 2), 4, total, arguments).lr_lambdas[0]
    ours = translated("trl", options).to_run().optimizer
    assert [ours.learning_rate_at(done, 20) for done in range(4, 20)] == pytest.approx(
        [2 * theirs(done) for done in range(4, 20)]
    )


def test_ms_swift_s_dataset_strings_become_sources():
    listed = ["hf::a/b:x/y#10", "modelscope/gsm8k", "./rows.jsonl#3"]
    found = [(each.path, each.subset, each.rows) for each in setting("swift", {"dataset": listed}, "data.path")]
    assert found == [
        ("a/b", "x", 5),
        ("a/b", "y", 5),
        ("openai/gsm8k", "main", None),
        (os.path.abspath("rows.jsonl"), None, 3),
    ]


@pytest.mark.parametrize(
    ("kind", "ratio", "reduction"), [("grpo", "token", "token_mean"), ("gspo", "sequence", "row_mean")]
)
def test_fast_llm_s_policy_loss_is_read_from_the_head_s_losses(tmp_path, kind, ratio, reduction):
    losses = {"rl": {"type": kind, "epsilon_low": 0.1, "epsilon_high": 0.3}, "z": {"type": "z_loss"}}
    (file := tmp_path / "c.yaml").write_text(json.dumps({"model": {"base_model": {"head": {"losses": losses}}}}))
    dialect, options = dialects.read(file)
    translation = dialect.translate(options, {})
    objective = parts.build(Objective, translation.keys["objective"])
    assert (objective.ratio, objective.reduction, objective.kl) == (ratio, reduction, Objective().kl)
    assert (objective.term.epsilon, objective.term.epsilon_high) == (0.1, 0.3)
    assert list(translation.problems) == ["model.base_model.head.losses.z.type"]


def test_fast_llm_s_grpo_section_is_read_and_the_rest_has_no_effect(tmp_path):
    (tmp_path / "c.yaml").write_text("model: {base_model: {grpo: {kl_coef: 0.2}, transformer: {num_layers: 2}}}")
    dialect, options = read(tmp_path / "c.yaml")
    found = dialect.translate(options, {})
    assert (found.keys["objective"]["kl"], list(found.no_effect)) == (0.2, ["model.base_model.transformer.num_layers"])


@pytest.mark.parametrize("dialect", LEAST)
def test_a_converted_file_is_the_same_run_whatever_the_names_in_its_comments(tmp_path, monkeypatch, dialect):
    monkeypatch.chdir(tmp_path)
    text = translated(dialect, {"a\nsteps: 99\u2028b\x1b": 1}).to_run_file()
    (tmp_path / "run.yaml").write_text(text, encoding="utf-8")
    assert (read(tmp_path / "run.yaml"), "\x1b" in text) == (None, False)
    assert yaml.safe_load(text) == runfile.read(tmp_path / "run.yaml")
    assert settings.load(tmp_path / "run.yaml", {}) == translated(dialect, {}).to_run()


def test_the_ray_launcher_s_teacher_section_names_the_teacher(tmp_path):
    (tmp_path / "c.yaml").write_text("{rlhf_type: gkd, teacher: {model: a/t, gpus: 2, vllm_max_model_len: 9}}")
    found = translated("swift", read(tmp_path / "c.yaml").options)
    assert (found.keys["teacher"], found.problems) == ([{"model": "a/t"}], {})


@pytest.mark.parametrize(
    ("dialect", "options", "expression", "want"),
    [
        ("swift", {"tensor_model_parallel_size": 1, "expert_model_parallel_size": 4}, "parallel", "fsdp"),
        ("swift", {"lr_decay_style": "constant", "lr_warmup_iters": 5}, "optimizer.warmup", 5),
        ("axolotl", {"lr_scheduler": "cosine_with_restarts"}, "optimizer.schedule", "cosine"),
        ("axolotl", {"trl.vllm_gpu_memory_utilization": 0.8, "nemo_gym_enabled": False}, "group_size", 8),
        ("trl", {"dataset_configs": ["all"]}, "data.path[0].subset", None),
    ],
)
def test_options_of_other_versions_and_launchers_are_translated(dialect, options, expression, want):
    assert setting(dialect, options, expression) == want


def test_a_share_of_vllm_s_own_gpu_is_not_taken_from_the_trainer_s():
    options = {"use_vllm": True, "vllm_gpu_memory_utilization": 0.8}
    engines = [translated("trl", options | more).keys["engine"] for more in ({}, {"vllm_device": "auto"})]
    assert [each["gpu_memory_utilization"] for each in engines] == [0.8, 0.3]


def test_a_local_file_leaves_the_hub_s_settings_behind(tmp_path):
    (file := tmp_path / "rows.jsonl").touch()
    hub = {"dataset_config": "main", "eval_strategy": "epoch"}
    assert setting("trl", hub, "eval_data.path[0].subset, run.eval_every") == ("main", "epoch")
    for found in (translated("trl", hub | {"dataset_name": str(file)}), translated("trl", hub, data=str(file))):
        assert (
            found.to_run().data.members[0].subset,
            found.to_run().eval_data,
            "eval_strategy" in found.no_effect,
        ) == (
            None,
            None,
            True,
        )


@pytest.mark.parametrize(
    ("dialect", "options"),
    [
        ("trl", {"dataset_mixture": {"datasets": 3}}),
        ("trl", {"deepspeed": "absent.json"}),
        ("axolotl", {"datasets": [{"path": "json", "data_files": 3}]}),
        ("easydel", {"mixture": {"informs": 3}}),
        ("swift", {"adapters": "a", "tuner_type": "full"}),
        ("swift", {"adapters": ["a", "b"]}),
        ("swift", {"ref_adapters": ["a", "b"]}),
        ("swift", {"teacher_adapters": ["a", "b"], "teacher_model": "a/t"}),
    ],
)
def test_nested_mistakes_are_named(dialect, options):
    assert list(translated(dialect, options).problems) == list(options)[:1]


@pytest.mark.parametrize("text", ["no", "0", "F", "False", "1", "yes"])
def test_a_switch_is_read_as_transformers_reads_it(text):
    found = translated("trl", {"gradient_checkpointing": text, "bf16": text, "use_dora": text})
    got = "gradient_checkpointing" in found.keys, "dtype" not in found.keys, "use_dora" in found.problems
    assert got == (string_to_bool(text),) * 3


def test_zero_is_not_taken_for_unset():
    """At these values TRL prints no completion, and its reference stays where it is."""
    options = {"log_completions": True, "num_completions_to_print": 0}
    options |= {"beta": 0.1, "sync_ref_model": True, "ref_model_mixup_alpha": 0}
    assert setting("trl", options, "print_completions, run.objective.reference_sync.alpha") == (0, 0)


@pytest.mark.parametrize("options", [{"logging_steps": 3}, {"logging_steps": 3, "eval_steps": 7}])
def test_trl_evaluates_as_often_as_it_logs_unless_told_otherwise(options, tmp_path):
    theirs = TrainingArguments(tmp_path, eval_strategy="steps", use_cpu=True, **options)
    found = translated("trl", options | {"eval_strategy": "steps"})
    assert (found.to_run().eval_every, "logging_steps" in found.no_effect) == (
        theirs.eval_steps,
        "eval_steps" in options,
    )


@pytest.mark.parametrize(
    ("dialect", "name", "value", "others"),
    [
        ("swift", "streaming", True, {"dataset": ["a/b", "a/c"]}),
        ("swift", "split_dataset_ratio", 0.1, {"eval_strategy": "no"}),
        ("swift", "gradient_accumulation_steps", 4, {"global_batch_size": 8}),
        ("axolotl", "val_set_size", 0.1, {"eval_strategy": "no"}),
        ("axolotl", "val_set_size", 0.1, {"test_datasets": [{"path": "a/t"}]}),
    ],
)
def test_an_option_that_leaves_the_run_as_it_was_is_not_called_translated(dialect, name, value, others):
    found = translated(dialect, others | {name: value})
    assert (found.to_run(), name in found.no_effect) == (translated(dialect, others).to_run(), True)


@pytest.mark.parametrize(
    ("dialect", "name", "harmless", "harmful"),
    [
        ("trl", "load_best_model_at_end", False, True),
        ("trl", "accelerator_config", {"split_batches": False}, {"split_batches": True}),
        ("trl", "lora_task_type", "CAUSAL_LM", "SEQ_CLS"),
        ("swift", "accelerator_config", '{"dispatch_batches": false}', '{"split_batches": true}'),
        ("trl", "parallelism_config", {"dp_shard_size": 8, "tp_size": 1}, {"tp_size": 2}),
        ("swift", "use_chat_template", "True", "false"),
        ("swift", "init_weights", "true", "pissa"),
        ("swift", "optimizer", "adam", "muon"),
        ("swift", "num_beams", "1", 4),
        ("swift", "mtp_num_layers", 0, 1),
        ("axolotl", "trl.reroll_start_fraction", 1, 0.0),
        ("axolotl", "peft_init_lora_weights", True, False),
        ("easydel", "truncation_mode", "keep_end", "keep_start"),
        ("easydel", "presence_penalty", 0.0, 0.5),
        ("swift", "template", "qwen2_5", "default"),
        ("swift", "agent_template", "hermes", "react_en"),
        ("swift", "task_type", "causal_lm", "seq_cls"),
        ("swift", "load_args", "false", "true"),
        ("swift", "freeze_aligner", "true", "false"),
        ("axolotl", "plugins", ["axolotl.integrations.liger.LigerPlugin"], ["mine.LossPlugin"]),
        ("easydel", "base_config", {"values": {"attn_mechanism": "auto"}}, {"values": {"rope_theta": 1e6}}),
        ("fastllm", "model.base_model.logit_z_loss", 0.0, 1e-4),
        ("fastllm", "model.base_model.logits_scale_factor", 1.0, 0.5),
        ("fastllm", "model.base_model.peft.type", "none", "lora"),
    ],
)
def test_a_value_that_would_change_the_result_is_refused(dialect, name, harmless, harmful):
    assert translated(dialect, {name: harmless}).problems == {}
    assert list(translated(dialect, {name: harmful}).problems) == [name]


@pytest.mark.parametrize(
    ("tokens", "is_refused"),
    [
        ({"pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}, False),
        ({"eos_token": tiny.VOCABULARY[tiny.TURN_END]}, False),
        ({"eos_token": "<unk>"}, True),
        ({"bos_token": "<unk>"}, True),
    ],
)
def test_axolotl_s_special_tokens_must_be_those_in_use(llama, tokens, is_refused):
    found = DIALECTS["axolotl"].translate(LEAST["axolotl"] | {"base_model": llama, "special_tokens": tokens}, {})
    assert ("special_tokens" in found.problems) == is_refused


def test_axolotl_s_processes_that_share_a_sequence_share_its_prompts():
    sizes = [translated("axolotl", {"num_processes": 8, "context_parallel_size": size}) for size in (1, 4)]
    assert [each.keys["prompts_per_step"] for each in sizes] == [8, 2]
