"""Attention on CUDA: flash attention for prefill and training, and paged attention for decoding in fixed shapes."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from covey.kernels.blocks import gather_kv
from covey.kernels.spans import AttentionParams, Span

_MAX_KEYS = 1 << 17


class SeqLens(NamedTuple):
    """Where each sequence's queries and keys start, as [sequences + 1], and the most of each in one sequence."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class FlashAttention:
    """Flash attention over one forward pass's spans. A span is one of its sequences, with fewer queries than keys."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        ends = accumulate(len(span.slots) for span in spans)
        chunks = groupby(zip(spans, ends, strict=True), key=lambda pair: pair[1] // _MAX_KEYS)
        self._chunks = [_Chunk([span for span, _ in chunk], device) for _, chunk in chunks]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor | None:
        """Attends `query` [tokens, heads, head_dim] to [slots, kv_heads, head_dim]. Returns None if no kernel fits."""
        if params.cap is not None or params.sinks is not None or not flash_supports(query, value):
            return None
        # Rather than keep a long prefix for each span, copy it again in the backward pass.
        recompute = query.requires_grad and sum(len(chunk.index) for chunk in self._chunks) > 2 * len(key)
        outs = [
            checkpoint(chunk.attend, part, key, value, params, use_reentrant=False)
            if recompute
            else chunk.attend(part, key, value, params)
            for chunk, part in zip(self._chunks, query.split([chunk.queries for chunk in self._chunks]), strict=True)
        ]
        return outs[0] if len(outs) == 1 else torch.cat(outs)


class _Chunk:
    """The spans of one kernel call. Each reads its own copy of its keys, so a call copies about `_MAX_KEYS`."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        sizes = np.array([(0, 0), *((span.count, len(span.slots)) for span in spans)])
        cu_seqlens_q, cu_seqlens_k = torch.from_numpy(sizes.cumsum(0).T.astype(np.int32, order="C")).to(device)
        self._lens = SeqLens(cu_seqlens_q, cu_seqlens_k, *sizes.max(0).tolist())
        self.queries = int(sizes[:, 0].sum())
        self.index = torch.from_numpy(np.concatenate([span.slots for span in spans])).to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        left = -1 if params.window is None else params.window - 1
        return flash_varlen(
            query.contiguous(), gather_kv(key, self.index), gather_kv(value, self.index), self._lens, params.scale, left
        )


def flash_supports(query: Tensor, value: Tensor) -> bool:
    """Tells whether flash attention takes `query` and `value`, both [tokens, heads, head_dim], on their GPU."""
    head_dim = query.shape[2]
    if query.dtype != torch.bfloat16 or head_dim != value.shape[2] or head_dim % 8:
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    return major >= 8 and head_dim <= (256 if minor == 0 and major < 12 else 192)  # the backward pass's limit


def flash_varlen(query: Tensor, key: Tensor, value: Tensor, seq_lens: SeqLens, scale: float, left: int) -> Tensor:
    """Runs flash attention on [tokens, heads, head_dim]. A query attends to its own key and `left` before (-1: all)."""
    from torch.nn.attention.varlen import varlen_attn

    # Before torch 2.12, grouped queries were accepted without being asked for.
    gqa: dict[str, Any] = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
    out = varlen_attn(query, key, value, *seq_lens, scale=scale, window_size=(left, 0), **gqa)
    assert isinstance(out, Tensor)
    return out


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, params: AttentionParams
) -> Tensor:
    """Attends row i of `query` [batch, heads, head_dim] to the slots `table[i, : positions[i] + 1]`.

    `keys` and `values` are [slots, kv_heads, head_dim], `table` is [batch, max_length], and `positions` is [batch].
    """
    if not query.is_cuda:
        return paged_attention_torch(query, keys, values, table, positions, params)
    from covey.kernels.cuda import triton_kernels

    return triton_kernels.paged_attention(query, keys, values, table, positions, params)


def paged_attention_torch(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, params: AttentionParams
) -> Tensor:
    """Computes `paged_attention` in plain torch, with the same shapes."""
    distance = positions[:, None] - torch.arange(table.shape[1], device=table.device)
    masked = (distance < 0) | (distance >= (params.window or table.shape[1]))
    slots = torch.where(masked, table[:, :1], table)  # a slot that was never written may hold NaN
    grouped = query.unflatten(1, (keys.shape[1], -1))
    logits = torch.einsum("bhgd,bkhd->bhgk", grouped, keys[slots]).float() * params.scale
    if params.cap is not None:
        logits = torch.tanh(logits / params.cap) * params.cap
    logits = logits.masked_fill(masked[:, None, None], -torch.inf)
    if params.sinks is not None:
        logits = torch.cat([logits, params.sinks.view(*logits.shape[1:3], 1).expand(*logits.shape[:3], 1)], -1)
    probs = logits.softmax(-1)[..., : table.shape[1]].to(values.dtype)
    return torch.einsum("bhgk,bkhd->bhgd", probs, values[slots]).flatten(1, 2)
