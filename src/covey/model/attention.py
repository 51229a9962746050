"""covey's attention function. It is registered with transformers, so models run unmodified."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from covey.kernels.attention import SpanAttention, paged_attention
from covey.kernels.kv_cache import KVCache, PagedBatch
from covey.kernels.spans import AttentionParams, Span

ATTENTION_NAME = "covey"
_KNOWN_TENSOR_OPTIONS = {"s_aux", "sinks", "position_ids", "cache_position"}

# Takes a layer's index and its new keys and values [tokens, kv_heads, head_dim]. Returns those of every slot.
KVHook = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Unsupported(Exception):
    """The model needs something that a forward cannot do. The message completes "because ..."."""


class Layout(ABC):
    """The positions [tokens] of one forward pass's tokens, and the keys that each attends to."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions
        self.calls = 0  # of the attention function so far, and so the next layer's index

    @abstractmethod
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Attends `query` [tokens, heads, head_dim] to earlier tokens, and to its own keys and values."""


class SpanLayout(Layout):
    """A layout that spans describe. Without a `kv_hook`, their slots index the pass's own tokens."""

    def __init__(self, spans: Sequence[Span], device: torch.device, kv_hook: KVHook | None, use_kernels: bool) -> None:
        super().__init__(torch.from_numpy(np.concatenate([span.positions for span in spans])).to(device))
        self._kv_hook, self._attention = kv_hook, SpanAttention(spans, device, use_kernels)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if self._kv_hook:
            key, value = self._kv_hook(layer, key, value)
        return self._attention.attend(query, key, value, params)


class PagedLayout(Layout):
    """A decode step over the KV cache, in tensors of fixed shape, as a graph needs."""

    def __init__(self, batch: PagedBatch, cache: KVCache) -> None:
        super().__init__(batch.positions)
        self._batch, self._cache = batch, cache

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        out = paged_attention(query, key, value, self._cache.layer(layer, key, value), self._batch, params)
        if out is None:
            raise Unsupported("there is no kernel for decoding")
        return out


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
        with _disable_current_modes():  # these constants are no part of a graph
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
    layout.calls += 1
    return layout.attend(layout.calls - 1, query, key, value, params).unsqueeze(0), None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, _build_mask)
