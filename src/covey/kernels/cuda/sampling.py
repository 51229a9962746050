"""Triton kernels that draw tokens from logits, and read those only once."""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def draw(logits: Tensor, allowed: Tensor, rows: Tensor, uniforms: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Returns tokens, log-probs and entropies, each [n], for `rows` [n] of `logits` [rows, vocab] and `uniforms` [n].

    A token is where its uniform falls in the CDF of softmax(logits * scale) over `allowed` [vocab]. The log-probs and
    entropies are over the whole vocabulary.
    """
    width, blocks = logits.shape[1], triton.cdiv(logits.shape[1], _BLOCK)
    stats, allowed = logits.new_empty(len(logits), blocks, 5), allowed.view(torch.int8)
    drawn = torch.empty_like(rows), torch.empty_like(uniforms), torch.empty_like(uniforms)
    with torch.cuda.device_of(logits):
        _block_stats[len(logits), blocks](logits, allowed, stats, width, scale, _BLOCK)
        padded = triton.next_power_of_2(blocks)
        _draw[(len(rows),)](logits, allowed, stats, rows, uniforms, *drawn, width, blocks, scale, _BLOCK, padded)
    return drawn


@triton.jit
def _shift(x, scale):
    """Returns the max of `x`, and `(x - max) * scale` with a floor, since zero times minus infinity would be NaN."""
    top = tl.maximum(tl.max(x, 0), -1e30)
    shifted = (x - top) * scale
    return top, tl.where(shifted < -200.0, -200.0, shifted)


@triton.jit
def _block_stats(logits, allowed, stats, width, scale, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + at, at < width, float("-inf"))
    top, shifted = _shift(x, scale)
    allowed_top, allowed_shifted = _shift(tl.where(tl.load(allowed + at, at < width, 0) != 0, x, float("-inf")), scale)
    exps, out = tl.exp(shifted), stats + (row * tl.num_programs(1) + block) * 5
    tl.store(out, top)
    tl.store(out + 1, tl.sum(exps, 0))
    tl.store(out + 2, tl.sum(exps * shifted, 0))
    tl.store(out + 3, allowed_top)
    tl.store(out + 4, tl.sum(tl.exp(allowed_shifted), 0))


@triton.jit
def _locate(probs, uniform, COUNT: tl.constexpr):
    """Returns the index on which the uniform falls, never one of probability zero, and how far into it."""
    at, ends = tl.arange(0, COUNT), tl.cumsum(probs, 0)
    target, last = uniform * tl.max(ends, 0), tl.max(tl.where(probs > 0, at, 0), 0)
    index = tl.min(tl.where((ends > target) & (probs > 0), at, last), 0)
    return index, 1 - (tl.sum(tl.where(at == index, ends, 0.0), 0) - target) / tl.sum(
        tl.where(at == index, probs, 0.0), 0
    )


@triton.jit
def _draw(
    logits, allowed, stats, rows, uniforms, tokens, logprobs, entropies, width, blocks, scale, BLOCK: tl.constexpr,
    BLOCKS_PADDED: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    row, each = tl.load(rows + index), tl.arange(0, BLOCKS_PADDED)
    own, mask = stats + (row * blocks + each) * 5, each < blocks
    row_max, shift = _shift(tl.load(own, mask, float("-inf")), scale)
    sums = tl.load(own + 1, mask, 0.0)
    row_sum = tl.sum(sums * tl.exp(shift), 0)
    moment = tl.sum((tl.load(own + 2, mask, 0.0) + sums * shift) * tl.exp(shift), 0)

    _, shift = _shift(tl.load(own + 3, mask, float("-inf")), scale)
    block, within = _locate(tl.load(own + 4, mask, 0.0) * tl.exp(shift), tl.load(uniforms + index), BLOCKS_PADDED)
    at = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + at, tl.load(allowed + at, at < width, 0) != 0, float("-inf"))
    _, shifted = _shift(x, scale)
    offset, _ = _locate(tl.exp(shifted), within, BLOCK)

    token = block * BLOCK + offset
    tl.store(tokens + index, token)
    tl.store(logprobs + index, (tl.load(logits + row * width + token) - row_max) * scale - tl.log(row_sum))
    tl.store(entropies + index, tl.log(row_sum) - moment / row_sum)
