"""Prefill and training through flash attention. A span is one of its sequences, with fewer queries than keys."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from covey.model.layout import Span, Style


class Lengths(NamedTuple):
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


class FlashSpans:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        sizes = np.array([(0, 0), *((span.count, len(span.path)) for span in spans)])
        query_starts, key_starts = torch.from_numpy(sizes.cumsum(0).T.astype(np.int32, order="C")).to(device)
        self._lengths = Lengths(query_starts, key_starts, *sizes.max(0).tolist())
        self._keys = torch.from_numpy(np.concatenate([span.path for span in spans])).to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor | None:
        """None if the kernel does not fit."""
        if style.cap is not None or style.sinks is not None or not fits(query, value):
            return None
        if query.requires_grad and len(self._keys) > 2 * len(key):  # rather than keep a long prefix for each span
            return checkpoint(self._attend, query, key, value, style, use_reentrant=False)  # type: ignore[no-any-return]
        return self._attend(query, key, value, style)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        back = -1 if style.window is None else style.window - 1
        key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        return kernel(query.contiguous(), key, value, self._lengths, style.scale, back)


def fits(query: Tensor, value: Tensor) -> bool:
    width = query.shape[2]
    if query.dtype != torch.bfloat16 or width != value.shape[2] or width % 8:
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    return major >= 8 and width <= (256 if minor == 0 and major < 12 else 192)  # smaller cards lack the wide backward


def kernel(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float, back: int) -> Tensor:
    """Flash attention lines a sequence's last query up with its last key. Each sees `back` keys before its own."""
    from torch.nn.attention.varlen import varlen_attn

    out = varlen_attn(query, key, value, *lengths, scale=scale, window_size=(back, 0), enable_gqa=True)
    assert isinstance(out, Tensor)
    return out
