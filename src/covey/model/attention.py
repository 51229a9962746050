"""Attention over spans, registered with transformers so that its models run unmodified."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from covey.model.layout import Span

NAME = "covey"

# Queries are attended in blocks. Short spans are gathered so that they read their common keys once; long ones are
# cut so that little of a block's mask is wasted.
# A GPU would rather waste arithmetic than launch many small kernels.
_ENOUGH_QUERIES = {"cuda": 1024, "mps": 256, "cpu": 64}


class Unsupported(Exception):
    """The model asks for attention that spans cannot express. The message completes "because ..."."""


@dataclass(frozen=True)
class Style:
    """How one layer turns scores into weights."""

    scale: float
    window: int | None
    cap: float | None
    sinks: Tensor | None


class KeyValueStore:
    """Keys and values by slot, for every layer. A layer's tensors are made when it first writes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if index == len(self.layers):
            self.layers.append(
                (key.new_empty(self.capacity, *key.shape[1:]), value.new_empty(self.capacity, *value.shape[1:]))
            )
        return self.layers[index]


@dataclass(frozen=True)
class _Blocks:
    keys: Tensor  # all blocks' keys, end to end
    masks: list[Tensor]  # per block, [queries, keys], added to the scores

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        heights, widths = zip(*(mask.shape for mask in self.masks), strict=True)
        # One gather and one split: slicing per block would make each backward pass fill a whole tensor with zeros.
        pieces = zip(
            query.split(heights),
            key.index_select(0, self.keys).split(widths),
            value.index_select(0, self.keys).split(widths),
            self.masks,
            strict=True,
        )
        return torch.cat([_attend_block(*piece, style) for piece in pieces])


class Layout:
    """One forward pass over some spans. Paths index the store if there is one, and otherwise the pass's own tokens."""

    def __init__(self, spans: Sequence[Span], device: torch.device, store: KeyValueStore | None = None) -> None:
        self.spans, self.device, self.store = spans, device, store
        self.positions = torch.from_numpy(np.concatenate([span.positions for span in spans])).to(device)
        self.slots = torch.from_numpy(np.concatenate([span.own for span in spans])).to(device)
        self.calls = 0
        self._blocks: dict[tuple[int | None, torch.dtype], _Blocks] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        """All three are [tokens, heads, width], and so is the result."""
        if self.store is not None:
            keys, values = self.store.layer(self.calls, key, value)
            key, value = keys.index_copy_(0, self.slots, key), values.index_copy_(0, self.slots, value)
        self.calls += 1
        blocks = self._blocks_for(style.window, query.dtype)
        if query.requires_grad and len(blocks.keys) > 2 * len(key):
            # Each block gathers its own copy of a long prefix. Keeping those would grow as the square of the length.
            return checkpoint(blocks.attend, query, key, value, style, use_reentrant=False)  # type: ignore[no-any-return]
        return blocks.attend(query, key, value, style)

    def _blocks_for(self, window: int | None, dtype: torch.dtype) -> _Blocks:
        if (window, dtype) not in self._blocks:
            keys, hidden = zip(
                *(_visibility(spans, window) for spans in _gather(self.spans, _ENOUGH_QUERIES[self.device.type])),
                strict=True,
            )
            masks = [
                torch.zeros(mask.shape, dtype=dtype).masked_fill_(torch.from_numpy(mask), -torch.inf).to(self.device)
                for mask in hidden
            ]
            self._blocks[window, dtype] = _Blocks(torch.from_numpy(np.concatenate(keys)).to(self.device), masks)
        return self._blocks[window, dtype]


def _gather(spans: Sequence[Span], enough: int) -> Iterator[list[Span]]:
    block: list[Span] = []
    for piece in (piece for span in spans for piece in span.pieces(4 * enough)):
        block.append(piece)
        if len(block) == enough // 8 or sum(span.count for span in block) >= enough:
            yield block
            block = []
    if block:
        yield block


def _visibility(spans: list[Span], window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The keys that any of these queries sees, and which of them are hidden from each."""
    paths = [span.path if window is None else span.path[-(window + span.count - 1) :] for span in spans]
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


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, style: Style) -> Tensor:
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


@dataclass(frozen=True)
class _Window:
    """Stands in for a sliding-window mask."""

    size: int

    def __getitem__(self, index: tuple[slice, ...]) -> "_Window":
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise Unsupported("it cuts its attention mask")
        return self


def _describe_mask(mask_function: Callable[..., Any], local_size: int | None = None, **options: Any) -> _Window | None:
    """Learns a layer's window from the mask that the model asks for, which is what its stock attention obeys."""
    if mask_function is causal_mask_function:
        return None
    if local_size is not None and not options.get("use_vmap"):
        query = torch.tensor(2 * local_size, device=options.get("device"))
        sees = [bool(mask_function(0, 0, query, query - back)) for back in (-1, 0, local_size - 1, local_size)]
        if sees == [False, True, True, False]:
            return _Window(local_size)
    raise Unsupported("its attention mask is neither causal nor a sliding window")


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    layout: Layout | None = options.get("layout")
    if layout is None:
        raise Unsupported("it does not pass keyword arguments down to its attention")
    if not isinstance(attention_mask, _Window | None):
        raise Unsupported("it builds its own attention mask")
    # Sparse attention and position biases may only differ from plain attention on sequences longer than any probe.
    if extra := [name for name, given in options.items() if isinstance(given, Tensor) and name not in _UNDERSTOOD]:
        raise Unsupported(f"its attention takes {extra[0]}")
    style = Style(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=attention_mask.size if attention_mask else None,
        cap=options.get("softcap"),
        sinks=options.get("s_aux", options.get("sinks")),
    )
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return layout.attend(query, key, value, style).unsqueeze(0), None


_UNDERSTOOD = {"s_aux", "sinks", "position_ids", "cache_position"}

AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _describe_mask)
