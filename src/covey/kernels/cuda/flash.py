"""Prefill and training through flash attention. A span is one of its sequences, with fewer queries than keys."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from covey.kernels.blocks import copies
from covey.kernels.spans import AttentionParams, Span

_MOST_KEYS = 1 << 17


class Lengths(NamedTuple):
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


class FlashSpans:
    """Each span reads its own copy of its keys, so spans go in runs that copy a bounded number."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        ends = accumulate(len(span.slots) for span in spans)
        runs = groupby(zip(spans, ends, strict=True), key=lambda pair: pair[1] // _MOST_KEYS)
        self._runs = [_Run([span for span, _ in run], device) for _, run in runs]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor | None:
        """None if the kernel does not fit."""
        if style.cap is not None or style.sinks is not None or not fits(query, value):
            return None
        # Rather than keep a long prefix for each span, copy it again in the backward pass.
        again = query.requires_grad and sum(len(run.keys) for run in self._runs) > 2 * len(key)
        outs = [
            checkpoint(run.attend, part, key, value, style, use_reentrant=False)
            if again
            else run.attend(part, key, value, style)
            for run, part in zip(self._runs, query.split([run.queries for run in self._runs]), strict=True)
        ]
        return outs[0] if len(outs) == 1 else torch.cat(outs)


class _Run:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        sizes = np.array([(0, 0), *((span.count, len(span.slots)) for span in spans)])
        query_starts, key_starts = torch.from_numpy(sizes.cumsum(0).T.astype(np.int32, order="C")).to(device)
        self._lengths = Lengths(query_starts, key_starts, *sizes.max(0).tolist())
        self.queries = int(sizes[:, 0].sum())
        self.keys = torch.from_numpy(np.concatenate([span.slots for span in spans])).to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor:
        back = -1 if style.window is None else style.window - 1
        return kernel(
            query.contiguous(), copies(key, self.keys), copies(value, self.keys), self._lengths, style.scale, back
        )


def fits(query: Tensor, value: Tensor) -> bool:
    width = query.shape[2]
    if query.dtype != torch.bfloat16 or width != value.shape[2] or width % 8:
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    return major >= 8 and width <= (256 if minor == 0 and major < 12 else 192)  # smaller cards lack the wide backward


def kernel(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float, back: int) -> Tensor:
    """Flash attention lines a sequence's last query up with its last key. Each sees `back` keys before its own."""
    from torch.nn.attention.varlen import varlen_attn

    # Before torch 2.12, grouped queries were accepted without being asked for.
    grouped: dict[str, Any] = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
    out = varlen_attn(query, key, value, *lengths, scale=scale, window_size=(back, 0), **grouped)
    assert isinstance(out, Tensor)
    return out
