"""`paged.plain` as a Triton kernel, which reads each key where it lies and stops at the row's own length."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.spans import AttentionParams


def attend(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, style: AttentionParams
) -> Tensor:
    query, (rows, heads, width) = query.contiguous(), query.shape
    key_heads, value_width = values.shape[1:]
    out = query.new_empty(rows, heads, value_width)
    group, sinks = heads // key_heads, query if style.sinks is None else style.sinks
    padded = [max(16, triton.next_power_of_2(size)) for size in (group, width, value_width)]  # as `tl.dot` needs
    block = max(16, min(64, 2**14 // (max(padded) * query.element_size())))
    with torch.cuda.device_of(query):
        _kernel[rows, key_heads](
            *(query, keys, values, table, positions, sinks, out),
            *(table.stride(0), style.window or 2**30, style.scale, style.cap or 1.0),
            *(key_heads, group, width, value_width, *padded, block, style.cap is not None, style.sinks is not None),
        )
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(  # type: ignore[no-untyped-def]
    query, keys, values, table, positions, sinks, out, table_stride, window, scale, cap,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    GROUP_PADDED: tl.constexpr, WIDTH_PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr, BLOCK: tl.constexpr,
    CAPPED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    g, d, e = tl.arange(0, GROUP_PADDED), tl.arange(0, WIDTH_PADDED), tl.arange(0, VALUE_PADDED)
    queries = (row * KEY_HEADS + head) * GROUP + g
    q = tl.load(query + queries[:, None] * WIDTH + d[None, :], (g[:, None] < GROUP) & (d[None, :] < WIDTH), 0.0)
    end = tl.load(positions + row).to(tl.int32) + 1
    top, total = tl.full([GROUP_PADDED], float("-inf"), tl.float32), tl.zeros([GROUP_PADDED], tl.float32)
    if SINKS:
        top, total = tl.load(sinks + head * GROUP + g, g < GROUP, 0.0).to(tl.float32), total + 1
    mixed = tl.zeros([GROUP_PADDED, VALUE_PADDED], tl.float32)
    for start in range(tl.maximum(end - window, 0), end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        seen = at < end
        slots = tl.load(table + row.to(tl.int64) * table_stride + at, seen, 0) * KEY_HEADS + head
        k = tl.load(keys + slots[:, None] * WIDTH + d[None, :], seen[:, None] & (d[None, :] < WIDTH), 0.0)
        v = tl.load(values + slots[:, None] * VALUE_WIDTH + e[None, :], seen[:, None] & (e[None, :] < VALUE_WIDTH), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAPPED:
            scores = (2 * tl.sigmoid(2 * scores / cap) - 1) * cap
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top = higher
    result = (mixed / total[:, None]).to(q.dtype)
    tl.store(
        out + queries[:, None] * VALUE_WIDTH + e[None, :], result, (g[:, None] < GROUP) & (e[None, :] < VALUE_WIDTH)
    )
