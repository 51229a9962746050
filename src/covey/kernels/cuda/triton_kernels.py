"""The Triton kernels, and the functions that launch them. Each computes in float32, and rounds once."""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.spans import AttentionParams

_BLOCK = 4096


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """Computes `silu(gate) * up`. All three are [..., width]."""
    out = torch.empty_like(up)
    with torch.cuda.device_of(up):
        _glu[(triton.cdiv(up.numel(), _BLOCK),)](gate, up, out, out, out, out, up.numel(), _BLOCK, False, num_warps=8)
    return out


def silu_mul_backward(gate: Tensor, up: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Computes `silu(gate) * up` again, and the gradients of `gate` and `up`. All are [..., width]."""
    out, d_gate, d_up = (torch.empty_like(up) for _ in range(3))
    with torch.cuda.device_of(up):
        grid = (triton.cdiv(up.numel(), _BLOCK),)
        _glu[grid](gate, up, out, d_out, d_gate, d_up, up.numel(), _BLOCK, True, num_warps=8)
    return out, d_gate, d_up


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Rotates `x` [1, tokens, heads, head_dim] by `cos` and `sin` [1, tokens, head_dim], or by their transpose."""
    y, (_, tokens, heads, head_dim) = torch.empty_like(x), x.shape
    padded = triton.next_power_of_2(heads), triton.next_power_of_2(head_dim // 2)
    with torch.cuda.device_of(x):
        _rope[(tokens,)](x, cos, sin, y, heads, head_dim // 2, *padded, backward)
    return y


def softmax_stats(logits: Tensor, exps: Tensor | None, scale: float) -> Tensor:
    """Returns [rows, 3]: the max, sum and entropy of `logits` [rows, vocab]. Fills `exps` [rows, vocab] if given."""
    stats = logits.new_empty(len(logits), 3, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        _softmax_stats[(len(logits),)](logits, stats, logits.shape[1], scale, _BLOCK, num_warps=16)
    if exps is not None:
        scaled_exp(logits, exps, stats[:, 0], None, scale)
    return stats


def scaled_exp(logits: Tensor, out: Tensor, row_max: Tensor, factor: Tensor | None, scale: float) -> None:
    """Fills `out` [rows, vocab] with `exp((logits - row_max) * scale) * factor`. `row_max` and `factor` are [rows]."""
    rows, width = logits.shape
    with torch.cuda.device_of(logits):
        grid = rows, triton.cdiv(width, _BLOCK)
        _scaled_exp[grid](logits, out, row_max, row_max.stride(0), factor, width, scale, _BLOCK, num_warps=8)


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, params: AttentionParams
) -> Tensor:
    """Computes `attention.paged_attention`, with the same shapes. It reads keys in place, up to each row's length."""
    query, (rows, heads, dim) = query.contiguous(), query.shape
    kv_heads, value_dim = values.shape[1:]
    out = query.new_empty(rows, heads, value_dim)
    group, sinks = heads // kv_heads, query if params.sinks is None else params.sinks
    padded = [max(16, triton.next_power_of_2(size)) for size in (group, dim, value_dim)]  # as `tl.dot` needs
    block = max(16, min(64, 2**14 // (max(padded) * query.element_size())))
    with torch.cuda.device_of(query):
        _paged_attention[rows, kv_heads](
            *(query, keys, values, table, positions, sinks, out),
            *(table.stride(0), params.window or 2**30, params.scale, params.cap or 1.0),
            *(kv_heads, group, dim, value_dim, *padded, block, params.cap is not None, params.sinks is not None),
        )
    return out


@triton.jit
def _glu(gate, up, out, d_out, d_gate, d_up, count, BLOCK: tl.constexpr, BACKWARD: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    g, u = tl.load(gate + at, mask).to(tl.float32), tl.load(up + at, mask).to(tl.float32)
    sigmoid_g = tl.sigmoid(g)
    tl.store(out + at, g * sigmoid_g * u, mask)
    if BACKWARD:
        grad = tl.load(d_out + at, mask).to(tl.float32)
        tl.store(d_gate + at, grad * u * sigmoid_g * (1 + g * (1 - sigmoid_g)), mask)
        tl.store(d_up + at, grad * g * sigmoid_g, mask)


@triton.jit
def _rope(
    x, cos, sin, y, HEADS: tl.constexpr, HALF: tl.constexpr, HEADS_PADDED: tl.constexpr, HALF_PADDED: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    token, head, d = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, HALF_PADDED)[None]
    at, angle, mask = (token * HEADS + head) * 2 * HALF + d, token * 2 * HALF + d, (head < HEADS) & (d < HALF)
    low, high = tl.load(x + at, mask).to(tl.float32), tl.load(x + at + HALF, mask).to(tl.float32)
    cos_low, cos_high = tl.load(cos + angle, d < HALF), tl.load(cos + angle + HALF, d < HALF)
    sin_low, sin_high = (
        tl.load(sin + angle, d < HALF).to(tl.float32),
        tl.load(sin + angle + HALF, d < HALF).to(tl.float32),
    )
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low
    tl.store(y + at, low * cos_low.to(tl.float32) - high * sin_low, mask)
    tl.store(y + at + HALF, high * cos_high.to(tl.float32) + low * sin_high, mask)


@triton.jit
def _softmax_stats(logits, stats, width, scale, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    maxes = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, width, BLOCK):
        x = tl.load(logits + row * width + start + lanes, start + lanes < width, float("-inf"))
        maxes = tl.maximum(maxes, x.to(tl.float32))
    row_max, sums, moments = tl.max(maxes, 0), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        x = tl.load(logits + row * width + start + lanes, start + lanes < width, float("-inf"))
        shifted = (x.to(tl.float32) - row_max) * scale
        exps = tl.exp(shifted)
        sums += exps
        moments += exps * tl.maximum(shifted, -200.0)  # zero times minus infinity would be NaN
    row_sum = tl.sum(sums, 0)
    tl.store(stats + 3 * row, row_max)
    tl.store(stats + 3 * row + 1, row_sum)
    tl.store(stats + 3 * row + 2, tl.log(row_sum) - tl.sum(moments, 0) / row_sum)


@triton.jit
def _scaled_exp(logits, out, row_max, max_stride, factor, width, scale, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + column, column < width).to(tl.float32)
    exps = tl.exp((x - tl.load(row_max + row * max_stride)) * scale)
    if factor is not None:
        exps *= tl.load(factor + row)
    tl.store(out + row * width + column, exps, column < width)


@triton.jit
def _paged_attention(
    query, keys, values, table, positions, sinks, out, table_stride, window, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    GROUP_PADDED: tl.constexpr, DIM_PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr, BLOCK: tl.constexpr,
    CAPPED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    g, d, e = tl.arange(0, GROUP_PADDED), tl.arange(0, DIM_PADDED), tl.arange(0, VALUE_PADDED)
    queries = (row * KV_HEADS + head) * GROUP + g
    q = tl.load(query + queries[:, None] * DIM + d[None, :], (g[:, None] < GROUP) & (d[None, :] < DIM), 0.0)
    end = tl.load(positions + row).to(tl.int32) + 1
    row_max, row_sum = tl.full([GROUP_PADDED], float("-inf"), tl.float32), tl.zeros([GROUP_PADDED], tl.float32)
    if SINKS:
        row_max, row_sum = tl.load(sinks + head * GROUP + g, g < GROUP, 0.0).to(tl.float32), row_sum + 1
    acc = tl.zeros([GROUP_PADDED, VALUE_PADDED], tl.float32)
    for start in range(tl.maximum(end - window, 0), end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        mask = at < end
        slots = tl.load(table + row.to(tl.int64) * table_stride + at, mask, 0) * KV_HEADS + head
        k = tl.load(keys + slots[:, None] * DIM + d[None, :], mask[:, None] & (d[None, :] < DIM), 0.0)
        v = tl.load(values + slots[:, None] * VALUE_DIM + e[None, :], mask[:, None] & (e[None, :] < VALUE_DIM), 0.0)
        logits = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAPPED:
            logits = (2 * tl.sigmoid(2 * logits / cap) - 1) * cap
        logits = tl.where(mask[None, :], logits, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        exps, rescale = tl.exp(logits - new_max[:, None]), tl.exp(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(exps, 1)
        acc = acc * rescale[:, None] + tl.dot(exps.to(v.dtype), v, input_precision="ieee")
        row_max = new_max
    result = (acc / row_sum[:, None]).to(q.dtype)
    tl.store(out + queries[:, None] * VALUE_DIM + e[None, :], result, (g[:, None] < GROUP) & (e[None, :] < VALUE_DIM))
