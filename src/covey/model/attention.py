"""Attention over spans, registered with transformers so that its models run unmodified."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from covey.kernels.blocks import TorchAttention
from covey.kernels.cpu.attention import NativeSpans
from covey.kernels.cuda import paged
from covey.kernels.cuda.flash import FlashSpans
from covey.kernels.spans import AttentionParams, Span

NAME = "covey"


class Unsupported(Exception):
    """The model asks for attention that spans cannot express. The message completes "because ..."."""


class KVCache:
    """Keys and values by slot, for every layer. A layer's tensors are made when it first writes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[tuple[Tensor, Tensor]] = []

    def grow(self, capacity: int, used: int) -> None:
        """Copies only the first `used` slots, since on a CPU a page takes no memory until it is written."""
        for layer, (keys, values) in enumerate(self.layers):
            self.layers[layer] = _longer(keys[:used], capacity), _longer(values[:used], capacity)
        self.capacity = capacity

    def write(self, slots: Tensor, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self.layers):
            self.layers.append(
                (key.new_empty(self.capacity, *key.shape[1:]), value.new_empty(self.capacity, *value.shape[1:]))
            )
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


def _longer(rows: Tensor, count: int) -> Tensor:
    longer = rows.new_empty(count, *rows.shape[1:])
    longer[: len(rows)] = rows
    return longer


# Takes a layer's number and its new keys and values. Gives all those that the paths index.
Keeper = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Layout(ABC):
    """Where the tokens of one forward pass stand, and which keys each sees."""

    def __init__(self, positions: Tensor, keeper: Keeper | None) -> None:
        self.positions, self._keeper = positions, keeper
        self.calls = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor:
        """All three are [tokens, heads, width], and so is the result."""
        if self._keeper:
            key, value = self._keeper(self.calls, key, value)
        self.calls += 1
        return self._attend(query, key, value, style)

    @abstractmethod
    def _attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor: ...


class SpanLayout(Layout):
    """Without a keeper, paths index the pass's own tokens."""

    def __init__(self, spans: Sequence[Span], device: torch.device, keeper: Keeper | None, kernels: bool) -> None:
        super().__init__(torch.from_numpy(np.concatenate([span.positions for span in spans])).to(device), keeper)
        self._plain = TorchAttention(spans, device)
        self._kernel = _KERNELS[device.type](spans, device) if kernels and device.type in _KERNELS else None

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor:
        out = self._kernel.attend(query, key, value, style) if self._kernel else None
        return self._plain.attend(query, key, value, style) if out is None else out


class PagedLayout(Layout):
    """One token for each row of `table`, which lists that sequence's slots. No shape depends on a length."""

    def __init__(self, table: Tensor, positions: Tensor, store: KVCache) -> None:
        super().__init__(positions, partial(store.write, table.gather(1, positions[:, None])[:, 0]))
        self._table = table

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor:
        return paged.attend(query, key, value, self._table, self.positions, style)


_KERNELS: dict[str, Callable[[Sequence[Span], torch.device], NativeSpans | FlashSpans]] = {
    "cpu": lambda spans, _: NativeSpans(spans),
    "cuda": FlashSpans,
}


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
        query = torch.tensor(2 * local_size)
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
    style = AttentionParams(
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
