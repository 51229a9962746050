"""Attention over spans in plain torch, in masked blocks of queries. It serves wherever no kernel fits.

Queries and outputs are [tokens, heads, head_dim], and keys and values [slots, kv_heads, head_dim].
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from covey.kernels.spans import AttentionParams, Span

# Short spans are joined, so that they read their common keys once. Long ones are cut, so that little of a block is
# masked. On a GPU, wasted arithmetic costs less than launching many small kernels.
_BLOCK_QUERIES = {"cuda": 1024, "mps": 256, "cpu": 64}
_QUERY_MULTIPLE, _KEY_MULTIPLE = 16, 64

# All blocks' slots end to end, and for each block the mask [queries, keys] that is added to its attention logits.
_Blocks = tuple[Tensor, list[Tensor]]


class TorchAttention:
    """Attention over one forward pass's spans, for any device, dtype and `AttentionParams`."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        self._blocks: dict[tuple[int | None, torch.dtype], _Blocks] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Attends `query` [tokens, heads, head_dim] to `key` and `value` [slots, kv_heads, head_dim]."""
        if (kind := (params.window, query.dtype)) not in self._blocks:
            self._blocks[kind] = self._build_blocks(*kind)
        blocks = self._blocks[kind]
        if query.requires_grad and len(blocks[0]) > 2 * len(key):
            # Each block gathers its own copy of a long prefix. Keeping those would grow as the square of the length.
            return checkpoint(_attend_blocks, query, key, value, blocks, params, use_reentrant=False)  # type: ignore[no-any-return]
        return _attend_blocks(query, key, value, blocks, params)

    def _build_blocks(self, window: int | None, dtype: torch.dtype) -> _Blocks:
        blocks = _group_spans(self._spans, _BLOCK_QUERIES[self._device.type])
        slots, masks = zip(*(_build_mask(spans, window, dtype) for spans in blocks), strict=True)
        return torch.from_numpy(np.concatenate(slots)).to(self._device), [mask.to(self._device) for mask in masks]


def gather_kv(kv: Tensor, slots: Tensor) -> Tensor:
    """Copies `slots` [n] of `kv` [slots, ...] into [n, ...]. The gradients of a slot's copies are summed in float32."""
    if kv.requires_grad and torch.is_grad_enabled():
        return kv.float().index_select(0, slots).to(kv.dtype)
    return kv.index_select(0, slots)


def _group_spans(spans: Sequence[Span], queries: int) -> Iterator[list[Span]]:
    block: list[Span] = []
    for piece in (piece for span in spans for piece in span.split(4 * queries)):
        block.append(piece)
        if len(block) == queries // 8 or sum(span.count for span in block) >= queries:
            yield block
            block = []
    if block:
        yield block


def _build_mask(spans: list[Span], window: int | None, dtype: torch.dtype) -> tuple[np.ndarray, Tensor]:
    """Returns the slots [keys] that any query of these spans attends to, and the block's mask [queries, keys]."""
    visible = [span.slots if window is None else span.slots[-(window + span.count - 1) :] for span in spans]
    slots, columns = np.unique(np.concatenate(visible), return_inverse=True)
    masked = np.ones((sum(span.count for span in spans), len(slots)), bool)
    row = column = 0
    for span, length in zip(spans, map(len, visible), strict=True):
        back = np.arange(length - span.count, length)[:, None] - np.arange(length)
        masked[row : row + span.count, columns[column : column + length]] = (back < 0) | (back >= (window or length))
        row, column = row + span.count, column + length
    return slots, torch.zeros(masked.shape, dtype=dtype).masked_fill_(torch.from_numpy(masked), -torch.inf)


def _attend_blocks(query: Tensor, key: Tensor, value: Tensor, blocks: _Blocks, params: AttentionParams) -> Tensor:
    slots, masks = blocks
    query_counts, key_counts = zip(*(mask.shape for mask in masks), strict=True)
    # One gather and one split: slicing per block would make each backward pass fill a whole tensor with zeros.
    queries = query.split(query_counts)
    keys, values = (gather_kv(kv, slots).split(key_counts) for kv in (key, value))
    attend = _attend_padded if query.is_cpu and query.dtype == torch.bfloat16 else _attend_block
    return torch.cat([attend(*block, params) for block in zip(queries, keys, values, masks, strict=True)])


def _attend_padded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """Pads a block to one of a few shapes. For bfloat16 on a CPU, torch compiles a kernel per shape and keeps it."""
    queries, keys = -len(query) % _QUERY_MULTIPLE, -len(key) % _KEY_MULTIPLE
    mask = pad(pad(mask, (0, keys), value=-torch.inf), (0, 0, 0, queries))
    key, value = (pad(kv, (0, 0, 0, 0, 0, keys)) for kv in (key, value))
    return _attend_block(pad(query, (0, 0, 0, 0, 0, queries)), key, value, mask, params)[: len(query)]


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    # Query heads that share a KV head become a batch over one copy of it: [kv_heads, group, tokens, head_dim].
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (x.transpose(0, 1).unsqueeze(1).expand(-1, query.shape[1], -1, -1) for x in (key, value))
    if params.cap is None and params.sinks is None:
        out = scaled_dot_product_attention(query, key, value, mask, scale=params.scale)
    else:
        logits = (query @ key.mT).float() * params.scale
        if params.cap is not None:
            logits = torch.tanh(logits / params.cap) * params.cap
        logits = logits + mask
        if params.sinks is not None:
            logits = torch.cat([logits, params.sinks.view(*logits.shape[:2], 1, 1).expand(*logits.shape[:3], 1)], -1)
        out = logits.softmax(-1)[..., : mask.shape[1]].to(value.dtype) @ value
    return out.permute(2, 0, 1, 3).flatten(1, 2)
