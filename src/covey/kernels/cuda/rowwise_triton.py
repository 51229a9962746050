"""The operations of `model/rowwise.py` as Triton kernels. Each computes in float32, and rounds once."""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def gated(gate: Tensor, up: Tensor) -> Tensor:
    out = torch.empty_like(up)
    with torch.cuda.device_of(up):
        _gate[(triton.cdiv(up.numel(), _BLOCK),)](gate, up, out, out, out, out, up.numel(), _BLOCK, False, num_warps=8)
    return out


def gated_backward(gate: Tensor, up: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    out, d_gate, d_up = (torch.empty_like(up) for _ in range(3))
    with torch.cuda.device_of(up):
        grid = (triton.cdiv(up.numel(), _BLOCK),)
        _gate[grid](gate, up, out, d_out, d_gate, d_up, up.numel(), _BLOCK, True, num_warps=8)
    return out, d_gate, d_up


def rotated(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    y, (_, tokens, heads, size) = torch.empty_like(x), x.shape
    padded = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
    with torch.cuda.device_of(x):
        _rotate[(tokens,)](x, cos, sin, y, heads, size // 2, *padded, backward)
    return y


def weigh(logits: Tensor, weights: Tensor | None, scale: float) -> Tensor:
    facts = logits.new_empty(len(logits), 3, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        _survey[(len(logits),)](logits, facts, logits.shape[1], scale, _BLOCK, num_warps=16)
    if weights is not None:
        exponentiate(logits, weights, facts[:, 0], None, scale)
    return facts


def exponentiate(logits: Tensor, out: Tensor, top: Tensor, factor: Tensor | None, scale: float) -> None:
    """out = exp((logits - top) * scale) * factor, with a top and a factor for each row."""
    rows, width = logits.shape
    with torch.cuda.device_of(logits):
        grid = rows, triton.cdiv(width, _BLOCK)
        _exponentiate[grid](logits, out, top, top.stride(0), factor, width, scale, _BLOCK, num_warps=8)


@triton.jit
def _gate(gate, up, out, d_out, d_gate, d_up, count, BLOCK: tl.constexpr, BACKWARD: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    g, u = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
    opening = tl.sigmoid(g)
    tl.store(out + at, g * opening * u, inside)
    if BACKWARD:
        slope = tl.load(d_out + at, inside).to(tl.float32)
        tl.store(d_gate + at, slope * u * opening * (1 + g * (1 - opening)), inside)
        tl.store(d_up + at, slope * g * opening, inside)


@triton.jit
def _rotate(
    x, cos, sin, y, HEADS: tl.constexpr, HALF: tl.constexpr, HEADS_PADDED: tl.constexpr, HALF_PADDED: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    token, head, d = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, HALF_PADDED)[None]
    at, angle, inside = (token * HEADS + head) * 2 * HALF + d, token * 2 * HALF + d, (head < HEADS) & (d < HALF)
    low, high = tl.load(x + at, inside).to(tl.float32), tl.load(x + at + HALF, inside).to(tl.float32)
    cos_low, cos_high = tl.load(cos + angle, d < HALF), tl.load(cos + angle + HALF, d < HALF)
    sin_low, sin_high = (
        tl.load(sin + angle, d < HALF).to(tl.float32),
        tl.load(sin + angle + HALF, d < HALF).to(tl.float32),
    )
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low
    tl.store(y + at, low * cos_low.to(tl.float32) - high * sin_low, inside)
    tl.store(y + at + HALF, high * cos_high.to(tl.float32) + low * sin_high, inside)


@triton.jit
def _survey(logits, facts, width, scale, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, width, BLOCK):
        x = tl.load(logits + row * width + start + lanes, start + lanes < width, float("-inf"))
        tops = tl.maximum(tops, x.to(tl.float32))
    top, totals, moments = tl.max(tops, 0), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        x = tl.load(logits + row * width + start + lanes, start + lanes < width, float("-inf"))
        below = (x.to(tl.float32) - top) * scale
        weights = tl.exp(below)
        totals += weights
        moments += weights * tl.maximum(below, -200.0)  # a weight of zero adds nothing, even at minus infinity
    total = tl.sum(totals, 0)
    tl.store(facts + 3 * row, top)
    tl.store(facts + 3 * row + 1, total)
    tl.store(facts + 3 * row + 2, tl.log(total) - tl.sum(moments, 0) / total)


@triton.jit
def _exponentiate(logits, out, top, top_stride, factor, width, scale, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + column, column < width).to(tl.float32)
    weights = tl.exp((x - tl.load(top + row * top_stride)) * scale)
    if factor is not None:
        weights *= tl.load(factor + row)
    tl.store(out + row * width + column, weights, column < width)
