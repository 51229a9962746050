"""covey's attention function and its KV cache. It is registered with transformers, so models run unmodified."""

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
from covey.kernels.cpu.ops import CpuAttention
from covey.kernels.cuda.attention import FlashAttention, paged_attention
from covey.kernels.spans import AttentionParams, Span

ATTENTION_NAME = "covey"
_KNOWN_TENSOR_OPTIONS = {"s_aux", "sinks", "position_ids", "cache_position"}

# Takes a layer's index and its new keys and values [tokens, kv_heads, head_dim]. Returns those of every slot.
KVHook = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Unsupported(Exception):
    """The model needs something that a forward cannot do. The message completes "because ..."."""


class KVCache:
    """Each layer's keys and values, as [capacity, kv_heads, head_dim]. They are allocated at its first write."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[tuple[Tensor, Tensor]] = []

    def grow(self, capacity: int, used: int) -> None:
        """Enlarges the cache. It copies only the first `used` slots, since an unwritten page takes no host memory."""
        for layer, (keys, values) in enumerate(self.layers):
            new_keys, new_values = self.layers[layer] = _allocate(keys, values, capacity)
            new_keys[:used], new_values[:used] = keys[:used], values[:used]
        self.capacity = capacity

    def write(self, slots: Tensor, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores `key` and `value` [tokens, kv_heads, head_dim] at `slots` [tokens]. Returns the layer's cache."""
        if layer == len(self.layers):
            self.layers.append(_allocate(key, value, self.capacity))
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


def _allocate(key: Tensor, value: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    return key.new_empty(capacity, *key.shape[1:]), value.new_empty(capacity, *value.shape[1:])


class Layout(ABC):
    """The positions [tokens] of one forward pass's tokens, and the keys that each attends to."""

    def __init__(self, positions: Tensor, kv_hook: KVHook | None) -> None:
        self.positions, self.kv_hook = positions, kv_hook
        self.calls = 0  # of the attention function so far, and so the next layer's index

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Attends `query` [tokens, heads, head_dim] to `key` and `value` [slots, kv_heads, head_dim]."""


class SpanLayout(Layout):
    """A layout that spans describe. Without a `kv_hook`, their slots index the pass's own tokens."""

    def __init__(self, spans: Sequence[Span], device: torch.device, kv_hook: KVHook | None, use_kernels: bool) -> None:
        super().__init__(torch.from_numpy(np.concatenate([span.positions for span in spans])).to(device), kv_hook)
        self._fallback = TorchAttention(spans, device)
        self._kernel: CpuAttention | FlashAttention | None = None
        if use_kernels and device.type in ("cpu", "cuda"):
            self._kernel = CpuAttention(spans) if device.type == "cpu" else FlashAttention(spans, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        out = self._kernel.attend(query, key, value, params) if self._kernel else None
        return self._fallback.attend(query, key, value, params) if out is None else out


class PagedLayout(Layout):
    """A decode step in fixed shapes, as a CUDA graph needs. `table` [batch, max_length] lists each sequence's slots."""

    def __init__(self, table: Tensor, positions: Tensor, cache: KVCache) -> None:
        super().__init__(positions, partial(cache.write, table.gather(1, positions[:, None])[:, 0]))
        self._table = table

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        return paged_attention(query, key, value, self._table, self.positions, params)


@dataclass(frozen=True)
class _SlidingWindow:
    """Stands in for a sliding-window mask."""

    size: int

    def __getitem__(self, index: tuple[slice, ...]) -> "_SlidingWindow":
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise Unsupported("it cuts its attention mask")
        return self


def _build_mask(mask_function: Any, local_size: int | None = None, **options: Any) -> _SlidingWindow | None:
    """Reads a layer's window from the mask that the model asks for, which is what its stock attention obeys."""
    if mask_function is causal_mask_function:
        return None
    if local_size is not None and not options.get("use_vmap"):
        query = torch.tensor(2 * local_size)
        visible = [bool(mask_function(0, 0, query, query - back)) for back in (-1, 0, local_size - 1, local_size)]
        if visible == [False, True, True, False]:
            return _SlidingWindow(local_size)
    raise Unsupported("its attention mask is neither causal nor a sliding window")


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Attends as the pass's layout says. It takes [1, heads, tokens, head_dim], and returns [1, tokens, heads, ...]."""
    layout: Layout | None = options.get("layout")
    if layout is None:
        raise Unsupported("it does not pass keyword arguments down to its attention")
    if not isinstance(attention_mask, _SlidingWindow | None):
        raise Unsupported("it builds its own attention mask")
    # Sparse attention and position biases may differ from plain attention only beyond the parity check's lengths.
    if extra := [name for name, x in options.items() if isinstance(x, Tensor) and name not in _KNOWN_TENSOR_OPTIONS]:
        raise Unsupported(f"its attention takes {extra[0]}")
    params = AttentionParams(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=attention_mask.size if attention_mask else None,
        cap=options.get("softcap"),
        sinks=options.get("s_aux", options.get("sinks")),
    )
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if layout.kv_hook:
        key, value = layout.kv_hook(layout.calls, key, value)
    layout.calls += 1
    return layout.attend(query, key, value, params).unsqueeze(0), None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, _build_mask)
