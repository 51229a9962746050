"""Attention over spans in plain torch: for any device and style, and the measure of the kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from covey.kernels.spans import AttentionParams, Span

# Queries are attended in blocks. Short spans are gathered so that they read their common keys once; long ones are
# cut so that little of a block's mask is wasted.
# A GPU would rather waste arithmetic than launch many small kernels.
_ENOUGH_QUERIES = {"cuda": 1024, "mps": 256, "cpu": 64}
_QUERY_MULTIPLE, _KEY_MULTIPLE = 16, 64


class TorchAttention:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        self._blocks: dict[tuple[int | None, torch.dtype], _Blocks] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor:
        blocks = self._blocks_for(style.window, query.dtype)
        if query.requires_grad and len(blocks.keys) > 2 * len(key):
            # Each block gathers its own copy of a long prefix. Keeping those would grow as the square of the length.
            return checkpoint(blocks.attend, query, key, value, style, use_reentrant=False)  # type: ignore[no-any-return]
        return blocks.attend(query, key, value, style)

    def _blocks_for(self, window: int | None, dtype: torch.dtype) -> "_Blocks":
        if (window, dtype) not in self._blocks:
            gathered = _gather(self._spans, _ENOUGH_QUERIES[self._device.type])
            keys, hidden = zip(*(_visibility(spans, window) for spans in gathered), strict=True)
            masks = [
                torch.zeros(mask.shape, dtype=dtype).masked_fill_(torch.from_numpy(mask), -torch.inf).to(self._device)
                for mask in hidden
            ]
            self._blocks[window, dtype] = _Blocks(torch.from_numpy(np.concatenate(keys)).to(self._device), masks)
        return self._blocks[window, dtype]


@dataclass(frozen=True)
class _Blocks:
    keys: Tensor  # all blocks' keys, end to end
    masks: list[Tensor]  # per block, [queries, keys], added to the scores

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor:
        heights, widths = zip(*(mask.shape for mask in self.masks), strict=True)
        # One gather and one split: slicing per block would make each backward pass fill a whole tensor with zeros.
        pieces = zip(
            query.split(heights),
            copies(key, self.keys).split(widths),
            copies(value, self.keys).split(widths),
            self.masks,
            strict=True,
        )
        attend = _attend_padded if query.is_cpu and query.dtype == torch.bfloat16 else _attend_block
        return torch.cat([attend(*piece, style) for piece in pieces])


def copies(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`. A key may be copied hundreds of times, so its gradient is summed in float32."""
    if rows.requires_grad and torch.is_grad_enabled():
        return rows.float().index_select(0, index).to(rows.dtype)
    return rows.index_select(0, index)


def _gather(spans: Sequence[Span], enough: int) -> Iterator[list[Span]]:
    block: list[Span] = []
    for piece in (piece for span in spans for piece in span.split(4 * enough)):
        block.append(piece)
        if len(block) == enough // 8 or sum(span.count for span in block) >= enough:
            yield block
            block = []
    if block:
        yield block


def _visibility(spans: list[Span], window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The keys that any of these queries sees, and which of them are hidden from each."""
    paths = [span.slots if window is None else span.slots[-(window + span.count - 1) :] for span in spans]
    keys, columns = np.unique(np.concatenate(paths), return_inverse=True)
    hidden = np.ones((sum(span.count for span in spans), len(keys)), bool)
    row = column = 0
    for span, path in zip(spans, paths, strict=True):
        distance = np.arange(len(path) - span.count, len(path))[:, None] - np.arange(len(path))
        hidden[row : row + span.count, columns[column : column + len(path)]] = (distance < 0) | (
            distance >= (window or len(path))
        )
        row, column = row + span.count, column + len(path)
    return keys, hidden


def _attend_padded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, style: AttentionParams) -> Tensor:
    """`_attend_block` in few shapes. For bfloat16 on a CPU, torch compiles kernels for each and never frees them."""
    queries, keys = -len(query) % _QUERY_MULTIPLE, -len(key) % _KEY_MULTIPLE
    mask = pad(pad(mask, (0, keys), value=-torch.inf), (0, 0, 0, queries))
    key, value = (pad(rows, (0, 0, 0, 0, 0, keys)) for rows in (key, value))
    return _attend_block(pad(query, (0, 0, 0, 0, 0, queries)), key, value, mask, style)[: len(query)]


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, style: AttentionParams) -> Tensor:
    # Query heads that share a key head become a batch over one unrepeated copy of it.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (x.transpose(0, 1).unsqueeze(1).expand(-1, query.shape[1], -1, -1) for x in (key, value))
    if style.cap is None and style.sinks is None:
        out = scaled_dot_product_attention(query, key, value, mask, scale=style.scale)
    else:
        scores = (query @ key.mT).float() * style.scale
        if style.cap is not None:
            scores = torch.tanh(scores / style.cap) * style.cap
        scores = scores + mask
        if style.sinks is not None:
            scores = torch.cat([scores, style.sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)], -1)
        out = scores.softmax(-1)[..., : mask.shape[1]].to(value.dtype) @ value
    return out.permute(2, 0, 1, 3).flatten(1, 2)
