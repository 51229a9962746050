"""Compares each kernel with plain torch in float64."""

import importlib.util
import os
import platform
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from covey.kernels import cuda, rowwise, softmax
from covey.kernels.blocks import TorchAttention, gather_kv
from covey.kernels.cpu import ops
from covey.kernels.cpu.ops import CpuAttention
from covey.kernels.cuda import attention as cuda_attention
from covey.kernels.spans import AttentionParams, PrefixTree, Span
from tests.helpers import tiny
from tests.helpers.kernel_marks import native

sizes = st.one_of(st.integers(1, 20), st.integers(1, 700))
trees = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40).map(tuple), min_size=1, max_size=6).map(
    PrefixTree.build
)
windows = st.none() | st.integers(1, 9)
dtypes = st.sampled_from([torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True, scope="module")
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def assert_near(got, want):
    tolerance = 2e-2 if got.dtype == torch.bfloat16 else 1e-5
    assert got.shape == want.shape
    assert (got.double() - want).abs().max() <= tolerance * max(want.abs().max(), 1)


def assert_same_with_gradients(fast, plain, *inputs):
    ours, exact = [x.clone().requires_grad_() for x in inputs], [x.double().requires_grad_() for x in inputs]
    got, want = fast(*ours), plain(*exact)
    grad = torch.randn_like(got)
    assert_near(got, want)
    for pair in zip(torch.autograd.grad(got, ours, grad), torch.autograd.grad(want, exact, grad.double()), strict=True):
        assert_near(*pair)


def attention(spans, params):
    """Builds the reference attention, which takes one query at a time."""

    def attend(query, key, value):
        visible = [span.slots[: end + 1][-(params.window or 0) :] for span in spans for end in span.positions]
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        rows = []
        for q, slots in zip(query, visible, strict=True):
            logits = (key[slots] * q).sum(-1) * params.scale
            logits = logits if params.cap is None else (logits / params.cap).tanh() * params.cap
            logits = logits if params.sinks is None else torch.cat([logits, params.sinks[None]])
            rows.append((logits.softmax(0)[: len(slots), :, None] * value[slots]).sum(0))
        return torch.stack(rows)

    return attend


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


def decode_inputs(lengths, width, dtype, device="cpu"):
    """Builds a decode step whose sequences read scattered slots of a cache, whose other slots hold NaN."""
    table = torch.stack([torch.randperm(200)[:150] for _ in lengths])
    spans = [Span(row[:length].numpy(), 1) for row, length in zip(table, lengths, strict=True)]
    key, value = torch.full((2, 200, 2, width), torch.nan)
    used = np.concatenate([span.slots for span in spans])
    key[used], value[used] = torch.randn(2, 200, 2, width)[:, used]
    tensors = [x.to(device, dtype) for x in (torch.randn(len(lengths), 6, width), key, value)]
    return spans, tensors, (table.to(device), torch.tensor(lengths, device=device) - 1)


@native
@given(st.lists(st.integers(1, 150), min_size=1, max_size=5), windows, st.sampled_from([32, 64, 96, 128]), dtypes)
def test_decoding_attention(lengths, window, width, dtype):
    (spans, tensors, _), params = decode_inputs(lengths, width, dtype), AttentionParams(0.2, window, None, None)
    with torch.no_grad():
        assert_near(
            CpuAttention(spans).attend(*tensors, params), attention(spans, params)(*(x.double() for x in tensors))
        )


PARAMS = [
    AttentionParams(0.2, None, None, None),
    AttentionParams(0.2, 70, 1.5, None),
    AttentionParams(0.2, 3, None, torch.arange(6.0)),
]


def assert_paged_attention(attend, params, dtype=torch.float32, device="cpu"):
    spans, tensors, table = decode_inputs([1, 64, 150], 24, dtype, device)
    on_device = (
        params
        if params.sinks is None
        else AttentionParams(params.scale, params.window, params.cap, params.sinks.to(device))
    )
    assert_near(
        attend(*tensors, *table, on_device).cpu(), attention(spans, params)(*(x.cpu().double() for x in tensors))
    )


@pytest.mark.parametrize("params", PARAMS)
def test_paged_attention(params):
    assert_paged_attention(cuda_attention.paged_attention, params)


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
def test_the_triton_kernels_in_their_interpreter():
    triton, numpy = (tuple(map(int, version(name).split(".")[:2])) for name in ("triton", "numpy"))
    if triton <= (3, 6) and numpy >= (2, 4):
        pytest.skip("this interpreter cannot loop under this numpy")
    script = (
        "from tests.kernels.test_kernels import *; from covey.kernels.cuda import triton_kernels\n"
        "for params in PARAMS: assert_paged_attention(triton_kernels.paged_attention, params)\n"
        "cuda.kernels = rowwise.backend = lambda *_: triton_kernels\n"
        "assert_rowwise_kernels(torch.float32, 'cpu')"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("params", PARAMS)
def test_paged_attention_on_cuda(params, dtype):
    assert_paged_attention(cuda_attention.paged_attention, params, dtype, "cuda")


def assert_rowwise_kernels(dtype, device):
    def noise(*shape):
        return torch.randn(shape).to(device, dtype)

    assert_same_with_gradients(
        rowwise.silu_mul, lambda g, up: g * g.sigmoid() * up, noise(7, 1000) * 30, noise(7, 1000)
    )
    cos, sin = noise(2, 1, 5, 12)
    assert_same_with_gradients(
        lambda x: rowwise.rope(x, cos, sin),
        lambda x: x * cos[:, :, None] + torch.cat([-x[..., 6:], x[..., :6]], -1) * sin[:, :, None],
        noise(1, 5, 3, 12),
    )
    logits, (rows, targets) = noise(3, 9001) * 3, torch.tensor([[0, 0, 2], [1, 2, 1]], device=device)
    logits[1, 0], logits[2, 1] = -torch.inf, 20
    assert_same_with_gradients(
        lambda x: softmax._TritonLogprobs.apply(x * 1, rows, targets, 0.7, False)[0],
        lambda x: (x / 0.7).log_softmax(-1)[rows, targets],
        logits,
    )
    probs, exps = (logits.double() / 0.7).softmax(-1), torch.empty_like(logits, dtype=torch.float32)
    _, total, entropy = rowwise.backend(logits).softmax_stats(logits.float(), exps, 1 / 0.7).unbind(1)
    assert_near(exps / total[:, None], probs)
    assert_near(entropy, torch.special.entr(probs).sum(-1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_rowwise_kernels_on_cuda(dtype):
    assert cuda.kernels() is not None
    assert_rowwise_kernels(dtype, "cuda")


def flash_in_torch(query, key, value, lengths, scale, left):
    """What flash attention's documentation says that it computes."""
    assert lengths.cu_seqlens_q.dtype == lengths.cu_seqlens_k.dtype == torch.int32
    assert (lengths.cu_seqlens_q.diff().max(), lengths.cu_seqlens_k.diff().max()) == lengths[2:]
    pieces = (
        x.split(starts.diff().tolist())
        for x, starts in zip((query, key, value), (*lengths[:2], lengths[1]), strict=True)
    )
    outs = []
    for q, k, v in zip(*pieces, strict=True):
        seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        seen = seen if left < 0 else seen.triu(len(k) - len(q) - left)
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True)
        outs.append(out.transpose(0, 1))
    return torch.cat(outs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("window", [None, 5])
def test_spans_through_flash_attention(monkeypatch, device, window):
    monkeypatch.setattr(cuda_attention, "_MAX_KEYS", 70)
    if device == "cpu":
        monkeypatch.setattr(cuda_attention, "flash_supports", lambda *_: True)
        monkeypatch.setattr(cuda_attention, "flash_varlen", flash_in_torch)
    tree = PrefixTree.build([(0,) * 30 + (branch,) * branch for branch in range(1, 6)] + [(7, 7)])
    params = AttentionParams(0.2, window, None, None)
    spans = cuda_attention.FlashAttention(tree.spans, torch.device(device))
    inputs = [
        torch.randn(len(tree.tokens), heads, 16, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
        for heads in (4, 2, 2)
    ]
    assert_same_with_gradients(
        lambda *qkv: spans.attend(*(x.to(device) for x in qkv), params).cpu(), attention(tree.spans, params), *inputs
    )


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
    assert "7 passed" in done.stdout
