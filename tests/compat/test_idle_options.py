"""Another tool's option is reported as having no effect only for values that would change no result."""

import pytest

from covey.compat.dialects import DIALECTS
from tests.helpers import tiny

LEAST = {
    "swift": {"rlhf_type": "grpo", "model": "a/m", "dataset": "a/d", "reward_funcs": "format"}
    | {"per_device_train_batch_size": 8},
    "trl": {"model_name_or_path": "a/m", "dataset_name": "a/d", "reward_funcs": ["a.b"]},
    "axolotl": {"rl": "grpo", "base_model": "a/m", "datasets": [{"path": "a/d"}], "micro_batch_size": 8}
    | {"trl.reward_funcs": ["a.b"]},
    "easydel": {"model.name_or_path": "a/m", "mixture": {"informs": [{"type": "a/d"}]}, "reward_funcs": ["a.b"]},
    "fastllm": {"pretrained.path": "a/m"},
}


def translated(dialect, options, is_live=False):
    return DIALECTS[dialect].translate(LEAST[dialect] | options, {}, is_live=is_live)


@pytest.mark.parametrize(
    ("dialect", "name", "harmless", "harmful"),
    [
        ("trl", "load_best_model_at_end", False, True),
        ("trl", "accelerator_config", {"split_batches": False}, {"split_batches": True}),
        ("trl", "lora_task_type", "CAUSAL_LM", "SEQ_CLS"),
        ("swift", "accelerator_config", '{"dispatch_batches": false}', '{"split_batches": true}'),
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
    found = translated("axolotl", {"base_model": llama, "special_tokens": tokens}, is_live=True)
    assert ("special_tokens" in found.problems) == is_refused


def test_axolotl_s_processes_that_share_a_sequence_share_its_prompts():
    sizes = [translated("axolotl", {"num_processes": 8, "context_parallel_size": size}) for size in (1, 4)]
    assert [each.keys["prompts_per_step"] for each in sizes] == [8, 2]
