"""The Triton kernels, in Triton's interpreter or on a GPU, and the checks that drop them."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from covey.engines.base import Sampling
from covey.engines.builtin import sampler
from covey.engines.vocabulary import Vocabulary
from covey.kernels import compact_adamw, output_layer, rowwise, scan
from covey.kernels.attention import SpanAttention
from covey.kernels.cuda import checks
from covey.kernels.spans import AttentionParams, PrefixTree, Span
from covey.model.runner import ModelRunner
from tests.helpers import ROOT, tiny
from tests.helpers.kernel_checks import (
    PARAMS,
    assert_grouped_linear,
    assert_near,
    assert_paged_attention,
    assert_recurrent_steps,
    assert_same_with_gradients,
    attention,
    trees,
)
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]  # the interpreter lacks its products
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else [pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    """Without a GPU, CPU tensors take the CUDA path. A test fails if the plain path stood in for a kernel."""
    if DEVICE == "cpu":
        monkeypatch.setattr(checks, "is_cuda", lambda x: x.dtype in (torch.float32, torch.bfloat16))
        monkeypatch.setattr("covey.kernels.cuda.paged_attention._MAX_SPLITS", 2)  # each program takes milliseconds
    monkeypatch.setattr(checks, "dropped", dropped := {})
    torch.manual_seed(0)
    yield
    assert dropped == {}


def noise(dtype, *shape):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_rowwise_kernels(dtype):
    assert rowwise.supports(noise(dtype, 3))
    gate, up = noise(dtype, 2, 7, 1000)
    assert_same_with_gradients(rowwise.silu_mul, lambda g, up: g * g.sigmoid() * up, gate * 30, up)
    cos, sin = noise(dtype, 2, 1, 5, 12)
    assert_same_with_gradients(
        lambda x: rowwise.rope(x, cos, sin),
        lambda x: x * cos.cpu()[:, :, None] + torch.cat([-x[..., 6:], x[..., :6]], -1) * sin.cpu()[:, :, None],
        noise(dtype, 1, 5, 3, 12),
    )
    logits = noise(torch.float32, 3, 9001) * 3
    logits[0, :5000], logits[1, 0], logits[2, 8999] = -torch.inf, -torch.inf, 20
    probs, exps = (logits.double() / 0.7).softmax(-1), torch.empty_like(logits)
    _, total, entropy = rowwise.backend(logits).softmax_stats(logits, exps, 1 / 0.7).unbind(1)
    assert_near(exps / total[:, None], probs)
    assert_near(entropy, torch.special.entr(probs).sum(-1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kept", [0, 1, 2])
def test_the_fused_output_layer(dtype, kept):
    rows, targets = torch.tensor([[0, 0, 2], [1, 4500, 1]])
    picks = list(zip((rows % 2).to(DEVICE).split(2), targets.to(DEVICE).split(2), strict=True))
    assert_same_with_gradients(
        lambda w, x: output_layer.fused_logprobs(w, x, 2, picks, 0.7, kept)[0],
        lambda w, x: (x @ w.T * 0.7).log_softmax(-1)[rows, targets],
        noise(dtype, 4501, 8),
        noise(dtype, 3, 8),
    )


def assert_tree_attention(spans, params, dtype, slots, dims=(24, 16)):
    def attend(query, key, value, sinks=None):
        return SpanAttention(spans, query.device, True).attend(query, key, value, replace(params, sinks=sinks))

    inputs = [noise(dtype, sum(span.count for span in spans), 6, dims[0]), *(noise(dtype, slots, 2, d) for d in dims)]
    sinks = [] if params.sinks is None else [params.sinks.to(DEVICE, dtype)]
    assert_same_with_gradients(attend, attention(spans, params), *inputs, *sinks)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.slow
def test_attention_over_a_tree_whose_prefix_takes_several_programs(monkeypatch, params, dtype):
    monkeypatch.setattr("covey.kernels.cuda.tree_attention._MIN_TASK_BLOCKS", 1)
    tree = PrefixTree.build([(0,) * 75 + (branch,) * 9 * branch for branch in range(1, 5)] + [(7, 7)])
    assert_tree_attention(tree.spans, params, dtype, len(tree.tokens))


@settings(max_examples=5)
@given(trees)
def test_attention_over_any_tree(tree):
    assert_tree_attention(tree.spans, PARAMS[0], torch.float32, len(tree.tokens))


def test_attention_over_scattered_slots_that_distant_spans_share():
    prefix, *own = np.split(np.random.default_rng(0).permutation(90), [40, 45, 60, 70])
    spans = [Span(np.r_[prefix, own[0]], 5), Span(own[1], 4), Span(np.r_[prefix, own[2]], 10)]
    assert_tree_attention(spans, PARAMS[0], torch.float32, slots=90)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.parametrize("shared", [0, 300])
def test_paged_attention_with_split_keys(monkeypatch, params, shared, dtype):
    monkeypatch.setattr("covey.kernels.cuda.paged_attention._MAX_SPLITS", 9)
    batch = assert_paged_attention([1, 64, 290], params, shared, dims=(24, 16), dtype=dtype, device=DEVICE)
    assert batch.sharing_rows.tolist() == [3 if shared else 0, 0, 0]


def test_paged_attention_with_more_sharing_queries_than_a_tile_has(monkeypatch):
    monkeypatch.setattr("covey.kernels.cuda.paged_attention._MAX_SPLITS", 1)
    batch = assert_paged_attention([2] * 10, AttentionParams(0.2, None, None, None), 256, heads=20, device=DEVICE)
    assert batch.sharing_rows.tolist() == [8, *[0] * 7, 2, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_beta", [False, True])
def test_the_decode_steps_of_recurrent_layers(has_beta, dtype):
    assert_recurrent_steps(has_beta, dtype, DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("counts", [[1], [0, 17, 0, 2, 16], [130, 0, 1]])
def test_grouped_products(counts, dtype):
    assert_grouped_linear(counts, dtype, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("has_beta", [False, True])
def test_fla_s_scan_is_the_plain_one(has_beta):
    pytest.importorskip("fla")
    sizes = (2, 128), (4, 128), has_beta, 0.3, has_beta
    assert checks.passes("fla", scan._compare, torch.device(DEVICE), torch.bfloat16, *sizes)


@pytest.mark.parametrize("temperature", [1e-15, 0.7, 1e15])
def test_tokens_are_drawn_where_their_uniforms_fall(temperature):
    logits, rows = noise(torch.float32, 2, 5000) * 3, torch.arange(12, device=DEVICE) % 2
    logits[0, 7], logits[0, 4999], logits[1, :2100] = 90, 80, -torch.inf
    uniforms = torch.linspace(0, 1, 12, device=DEVICE)
    vocabulary = Vocabulary(None, frozenset(), 4990, banned=(7,))
    tokens, logprobs, entropies = sampler.draw(logits, rows, uniforms, Sampling(temperature=temperature), vocabulary)
    scaled = logits.double()[rows] / temperature
    probs = scaled[:, :4990].index_fill(1, tokens.new_tensor([7]), -torch.inf).softmax(-1)
    ends, chosen = probs.cumsum(-1).gather(1, tokens[:, None])[:, 0], probs.gather(1, tokens[:, None])[:, 0]
    assert ((chosen > 0) & (ends - chosen - 1e-5 <= uniforms) & (uniforms <= ends + 1e-5)).all()
    assert_near(logprobs, scaled.log_softmax(-1).gather(1, tokens[:, None])[:, 0])
    assert_near(entropies, torch.special.entr(scaled.softmax(-1)).sum(-1))


def test_logits_that_are_not_finite_give_a_valid_token_and_no_logprob():
    logits, rows = noise(torch.float32, 2, 5000), torch.arange(2, device=DEVICE)
    logits[0], logits[1, 3000] = torch.nan, torch.nan
    tokens, logprobs, _ = sampler.draw(logits, rows, rows / 2, Sampling(), Vocabulary(None, frozenset(), 5000))
    assert logprobs.isnan().all()
    assert ((tokens >= 0) & (tokens < 5000)).all()


def test_adamw_s_kernel_is_the_plain_step():
    start, *others = noise(torch.float32, 4, 2500)
    fused = [*compact_adamw.split_master(start), *(x.abs().bfloat16() for x in others)]
    plain, step = [x.clone() for x in fused], compact_adamw.AdamWStep(1, 0.99, 0.1, 0.001, 0.01, 2.0, 1e-8)
    compact_adamw.apply_step(*fused, step)
    compact_adamw.step_in_torch(*plain, step)
    assert_near(compact_adamw.join_master(*fused[:2]), compact_adamw.join_master(*plain[:2]).double())
    assert all((got != want).float().mean() < 0.01 for got, want in zip(fused[3:], plain[3:], strict=True))


@pytest.mark.parametrize(
    "architecture", ["llama", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt_oss", "lfm2"))]
)
def test_an_sgd_step_through_every_kernel_is_the_stock_step(train, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("covey.kernels.cuda.paged_attention._MAX_SPLITS", 1)
    if DEVICE == "cpu":  # the CPU's graphs cannot record Triton's calls
        build = ModelRunner.build
        monkeypatch.setattr("covey.model.runner.has_user_hooks", lambda _: True)
        monkeypatch.setattr(ModelRunner, "build", lambda *given: replace(build(*given), multi_step=True))
    start, sizes = tiny.save(tmp_path / "start", architecture), {"prompts_per_step": 1, "micro_batch_tokens": 25}
    result = train(model=start, optimizer=PLAIN_SGD, sampling={"max_tokens": 3}, device=DEVICE, **sizes)
    assert_step_matches(result, start)
    assert result.metrics[0]["sampler_gap"] < 1e-5


@pytest.mark.parametrize("fault", ["wrong", "raising"])
def test_a_faulty_kernel_is_dropped_with_a_message_and_the_result_is_right(monkeypatch, caplog, fault):
    from covey.kernels.cuda import tree_attention

    def sum_tasks(self, grads, like):  # only the backward pass calls it
        assert fault == "wrong", "no such GPU"
        return torch.ones_like(like)

    monkeypatch.setattr(tree_attention._Plan, "sum_tasks", sum_tasks)
    monkeypatch.setattr(checks, "dropped", {})
    monkeypatch.setattr(checks, "passes", cache(checks.passes.__wrapped__))
    assert_tree_attention(PrefixTree.build([(1, 2, 3), (1, 2, 4)]).spans, PARAMS[0], torch.float32, slots=4)
    reason = "differ from the plain ones" if fault == "wrong" else "AssertionError: no such GPU"
    assert reason in checks.dropped["attention"]
    assert reason in caplog.text
    assert "without the Triton kernel for attention" in ModelRunner(Mock()).describe()


@pytest.mark.parametrize(("capability", "is_tried"), [((7, 5), False), ((8, 0), True)])
def test_the_attention_kernel_is_tried_only_from_ampere_on(monkeypatch, capability, is_tried):
    predates_ampere, tried = checks.predates_ampere, []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(checks, "predates_ampere", lambda _: predates_ampere(torch.device("cuda")))
    monkeypatch.setattr(checks, "passes", lambda name, *_: tried.append(name))
    assert_tree_attention(PrefixTree.build([(1, 2, 3), (1, 2, 4)]).spans, PARAMS[0], torch.float32, slots=4)
    assert ("attention" in tried) == is_tried


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "shared_memory", "count"), [(75, 64, 14), (80, 163, 17), (89, 99, 17), (90, 227, 17)]
)
def test_the_kernels_compile_for_gpus_and_fit_their_shared_memory(tmp_path, architecture, shared_memory, count):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.helpers.triton_compiler", str(architecture)]
    done = subprocess.run(
        command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert len({name for name, _ in kernels}) == count
    assert max(int(size) for _, size in kernels) <= shared_memory * 1024
