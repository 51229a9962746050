"""Compares each kernel with plain torch in float64."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from covey.kernels import rowwise, softmax
from covey.kernels.blocks import TorchAttention, gather_kv
from covey.kernels.cpu import ops
from covey.kernels.cpu.ops import CpuAttention
from covey.kernels.kv_cache import find_shared_prefixes
from covey.kernels.spans import AttentionParams
from tests.helpers import tiny
from tests.helpers.kernel_checks import (
    PARAMS,
    assert_near,
    assert_paged_attention,
    assert_same_with_gradients,
    attention,
    trees,
)
from tests.helpers.kernel_marks import native

sizes = st.one_of(st.integers(1, 20), st.integers(1, 700))
windows = st.none() | st.integers(1, 9)
dtypes = st.sampled_from([torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True, scope="module")
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@native
@given(st.integers(1, 96), sizes, sizes, st.booleans(), st.integers(0, 20))
def test_thin_linear(rows, inputs, outputs, biased, rank):
    x, weight, bias, lora_a, lora_b = (
        torch.randn(s) for s in [(rows, inputs), (outputs, inputs), outputs, (rank, inputs), (outputs, rank)]
    )
    got = ops.thin_linear(x, weight, bias if biased else None, (lora_a, lora_b, 0.5) if rank else None)
    assert_near(got, x.double() @ (weight.double() + 0.5 * lora_b.double() @ lora_a.double()).T + bias * biased)


@native
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
@given(sizes, sizes, sizes, st.booleans())
def test_matmul(transposed, height, inner, width, adding):
    left, right = (
        torch.randn(s[::-1]).T if t else torch.randn(s)
        for s, t in zip([(height, inner), (inner, width)], transposed, strict=True)
    )
    add_to = torch.randn(height, width)
    want = left.double() @ right.double() + add_to * adding
    assert_near(ops.matmul(left, right, add_to if adding else None), want)


@native
@given(st.integers(1, 90), sizes, st.sampled_from([0.0, 1.0]), dtypes)
def test_rms_norm(rows, width, offset, dtype):
    assert_same_with_gradients(
        lambda x, weight: ops.rms_norm(x, weight, 0.01, offset),
        lambda x, weight: x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * (offset + weight),
        torch.randn(rows, width).to(dtype),
        torch.randn(width).to(dtype),
    )


@native
@given(st.integers(1, 90), sizes, st.sampled_from([1, 100]), dtypes)
def test_silu_mul(rows, width, spread, dtype):
    gate, up = (torch.randn(2, rows, width) * spread).to(dtype)
    assert_same_with_gradients(rowwise.silu_mul, lambda gate, up: gate * gate.sigmoid() * up, gate, up)


@native
@given(st.integers(1, 90), st.integers(1, 9), st.integers(1, 40), dtypes)
def test_rope(rows, heads, half, dtype):
    cos, sin = torch.randn(2, 1, rows, 2 * half).to(dtype)
    assert_same_with_gradients(
        lambda x: rowwise.rope(x, cos, sin),
        lambda x: x * cos[:, :, None] + torch.cat([-x[..., half:], x[..., :half]], -1) * sin[:, :, None],
        torch.randn(1, rows, heads, 2 * half).to(dtype),
    )


@pytest.mark.parametrize("kernel", [pytest.param(True, marks=native), False])
@pytest.mark.parametrize(("width", "spread", "temperature"), [(3, 1, 1.0), (150_001, 3, 0.7), (1000, 200, 2.0)])
def test_softmax(monkeypatch, kernel, width, spread, temperature):
    monkeypatch.setattr(rowwise, "supports", lambda *_, **__: kernel)
    logits, rows, targets = torch.randn(3, width) * spread, torch.tensor([0, 0, 2]), torch.tensor([1, 2, 1])
    logits[1, 0] = -torch.inf
    assert_same_with_gradients(
        lambda x: softmax.pick(x * 1, rows, targets, temperature, False)[0],
        lambda x: (x / temperature).log_softmax(-1)[rows, targets],
        logits,
    )
    want = torch.special.entr((logits.double() / temperature).softmax(-1)).sum(-1)
    assert_near(softmax.Softmax.from_logits(logits, temperature, entropy=True).entropy, want)


@pytest.mark.parametrize(
    "kind", [pytest.param(CpuAttention, marks=native), lambda spans: TorchAttention(spans, tiny.CPU)]
)
@given(trees, windows, st.integers(1, 3), st.integers(1, 5), st.integers(6, 70), st.integers(6, 70))
def test_attention_over_spans(kind, tree, window, kv_heads, group, width, value_dim):
    params, count = AttentionParams(0.3, window, None, None), len(tree.tokens)
    inputs = [
        torch.randn(count, *shape) for shape in [(kv_heads * group, width), (kv_heads, width), (kv_heads, value_dim)]
    ]
    assert_same_with_gradients(
        lambda *qkv: kind(tree.spans).attend(*qkv, params), attention(tree.spans, params), *inputs
    )


@native
@pytest.mark.parametrize("params", PARAMS)
@given(st.lists(st.integers(1, 150), min_size=1, max_size=5), st.integers(0, 9), st.tuples(sizes, sizes), dtypes)
def test_decoding_attention(params, lengths, shared, dims, dtype):
    assert_paged_attention(lengths, params, shared, dims=(min(dims[0], 130), min(dims[1], 130)), dtype=dtype)


@native
@pytest.mark.parametrize("heads", [2, 4, 8, 14])
def test_decoding_attention_with_any_group_of_heads(heads):
    assert_paged_attention([5, 70], PARAMS[0], heads=heads, dims=(64, 64))


def test_neighbouring_rows_share_the_prefix_that_saves_the_most_reads():
    system, first, second = np.split(np.arange(2300), [300, 1300])
    tables = [np.r_[system, prompt, 5000 + row] for row, prompt in enumerate([first] * 3 + [second] * 2 + [[]] * 2)]
    shared, rows = find_shared_prefixes([*tables, np.arange(9000, 9400)]).tolist()
    assert (shared, rows) == ([1300] * 5 + [300] * 2 + [0], [3, 0, 0, 2, 0, 2, 0, 0])


def test_the_gradient_of_a_key_with_many_copies_is_summed_in_float32():
    key = torch.ones(1, 4, dtype=torch.bfloat16, requires_grad=True)
    gather_kv(key, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert key.grad.tolist() == [[1024] * 4]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("flag", ["-mno-avx", "-D__AVX512F__"], ids=["4 lanes", "16 lanes"])
def test_the_kernels_at_other_vector_widths(flag):
    """The compiler builds wide vectors from narrow ones where it must."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "linear or matmul or CpuAttention or decoding"]
    done = subprocess.run(command, env=os.environ | {"CXX": f"c++ {flag}"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "13 passed" in done.stdout
