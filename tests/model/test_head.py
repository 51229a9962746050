"""Checks that a bfloat16 model's logits are not rounded, against stock transformers with a float32 head."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from covey.compat.dialects import DIALECTS
from covey.records import Transcript
from tests.helpers import stock, tiny

TOKENS = [1, 7, 9, 12, 20, 5, 5, 30, 17, 8, 11, 25]
SAMPLED = [0] * 3 + [1] * 9
TOLERANCE = 2e-3  # of a log-prob. Rounding logits of this size to bfloat16 moves it by 0.03 or more


def large_logits(architecture="qwen2", **changes):
    """A bfloat16 model with logits near 30, as trained models have.

    Its layers add nothing to the embedding, so every way of running it gives the output layer the same input.
    """
    model = tiny.model(architecture, **changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if any(part in name for part in ("o_proj", "down_proj", "dense", "fc2")):
                parameter.zero_()
        model.lm_head.weight.mul_(10)
    return model.bfloat16()


def with_float32_head(model):
    """As TRL's `cast_lm_head_to_fp32` does it."""
    model = copy.deepcopy(model)
    model.lm_head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return model


def assert_matches_a_float32_head(model, fast=False, tolerance=TOLERANCE):
    other = with_float32_head(model)
    want = stock.logprobs(other, TOKENS, SAMPLED, 0.9)
    want.sum().backward()
    forward = tiny.runner(model, fast).forward
    transcript = Transcript.from_completion(TOKENS[:3], TOKENS[3:], [0.0] * 9)
    with forward.activate():
        got = forward.compute_logprobs([transcript], temperature=0.9).logprobs
        got.sum().backward()
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        if theirs.grad is not None:
            assert (ours.grad.float() - theirs.grad).norm() <= 0.02 * theirs.grad.float().norm()


@pytest.mark.parametrize("has_instructions", [True, False])
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("qwen2", {}), ("qwen2", {"vocab_size": 2500}), ("phi", {}), ("granite", {"logits_scaling": 0.5})],
    ids=["plain", "several blocks", "bias", "scaled"],
)
def test_log_probs_and_gradients_are_those_of_a_float32_head(monkeypatch, architecture, changes, has_instructions):
    monkeypatch.setattr("covey.kernels.output_layer.bfloat16_is_fast", lambda _: has_instructions)
    assert_matches_a_float32_head(large_logits(architecture, **changes))


@pytest.mark.parametrize("keys", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_an_output_layer_that_peft_wraps_is_not_rounded(keys):
    config = LoraConfig(**{"target_modules": ["q_proj"], "r": 2, "lora_alpha": 0.01} | keys, init_lora_weights=False)
    model = get_peft_model(large_logits(), config, autocast_adapter_dtype=False).get_base_model().eval()
    hidden = torch.randn(5, 32).bfloat16()
    forward = tiny.runner(model).forward
    with forward.activate():
        got = forward.head.logits(hidden)
    torch.testing.assert_close(got, with_float32_head(model).lm_head(hidden), rtol=0, atol=TOLERANCE)


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_not_rounded():
    def bend(module, inputs, outputs):
        outputs.logits = nn.functional.leaky_relu(outputs.logits, 0.5)

    model = large_logits()
    model.register_forward_hook(bend)
    assert_matches_a_float32_head(model)


def without_final_norm():
    """covey's fused norm rounds once where transformers' rounds twice, which would hide the output layer's error."""
    model = large_logits()
    model.model.norm = nn.Identity()
    model.model.embed_tokens.weight.data.mul_(6)
    return model


def test_the_fast_path_gives_the_log_probs_and_gradients_of_a_float32_head():
    assert_matches_a_float32_head(without_final_norm(), fast=True)


@pytest.mark.parametrize("fast", [True, False])
def test_the_sampler_reports_the_log_probs_of_a_float32_head(fast):
    model = without_final_norm()
    requests = tiny.requests([TOKENS[:3], TOKENS[:5]], each=3, max_tokens=8, temperature=3.0)
    for request, completion in zip(requests, tiny.engine(model, fast).generate(requests), strict=True):
        sampled = [0] * len(request.prompt) + [1] * len(completion.tokens)
        want = stock.logprobs(with_float32_head(model), [*request.prompt, *completion.tokens], sampled, 3.0)
        assert list(completion.logprobs) == pytest.approx(want.tolist(), abs=TOLERANCE / 3)


def test_the_reference_and_the_policy_agree_before_the_first_update(train, tmp_path):
    large_logits().save_pretrained(tmp_path / "model")
    keys = {"dtype": "bfloat16", "objective": {"kl": 0.1}, "tokenizer": tiny.tokenizer()}
    assert train(model=str(tmp_path / "model"), **keys).metrics[0]["kl"] < 1e-7


def test_trls_option_for_a_float32_head_is_translated():
    options = {"model_name_or_path": "a/m", "dataset_name": "a/d", "reward_funcs": ["a.b"]}
    found = DIALECTS["trl"].translate(options | {"cast_lm_head_to_fp32": True}, {}, is_live=False)
    assert "cast_lm_head_to_fp32" in found.translated
