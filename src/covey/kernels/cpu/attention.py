"""Calling the attention kernels."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.kernels.cpu.library import empty, kernels, suits
from covey.kernels.spans import AttentionParams, Span

_NARROWEST = 6  # a tile's height
_MOST_COPIES = 16  # of the keys' gradient, one for each thread


class _Spans(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("paths", "table")),
        *((name, ctypes.c_int64) for name in "count longest heads key_heads width value_width window threads".split()),
        ("scale", ctypes.c_double),
    )


class NativeSpans:
    def __init__(self, spans: Sequence[Span]) -> None:
        sizes = np.array([(len(span.slots), span.count) for span in spans], np.int64)
        starts = sizes.cumsum(0) - sizes
        self._paths = np.concatenate([span.slots for span in spans], dtype=np.int64)
        self._table = np.stack([starts[:, 0], sizes[:, 0], starts[:, 1], sizes[:, 1]], 1)
        self._longest, self._decoding = int(sizes[:, 0].max()), int(sizes[:, 1].max()) == 1
        self._addresses = self._paths.ctypes.data, self._table.ctypes.data

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: AttentionParams) -> Tensor | None:
        """None if no kernel fits."""
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        widths = key.shape[2], value.shape[2]
        if style.cap is not None or style.sinks is not None or not suits(query, key, value) or style.scale <= 0:
            return None
        heads, window = (query.shape[1], key.shape[1]), style.window or self._longest
        spans = _Spans(
            *self._addresses,
            len(self._table),
            self._longest,
            *heads,
            *widths,
            window,
            torch.get_num_threads(),
            style.scale,
        )
        half, panel = query.dtype != torch.float32, kernels().panel()
        if self._decoding and not torch.is_grad_enabled() and widths[0] % panel == widths[1] % panel == 0:
            out = query.new_empty(*query.shape[:2], widths[1])
            kernels().attend_last(ctypes.byref(spans), half, *map(Tensor.data_ptr, (query, key, value, out)))
            return out
        if half or min(widths) < _NARROWEST:  # where bfloat16 is chosen, torch's products in it are the faster
            return None
        return _Attend.apply(query, key, value, spans, self)  # type: ignore[no-any-return]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: _Spans, owner: NativeSpans) -> Tensor:
        out, log_sum = empty(query, (*query.shape[:2], value.shape[2])), query.new_empty(query.shape[:2])
        kernels().attend(ctypes.byref(spans), *map(Tensor.data_ptr, (query, key, value, out, log_sum)))
        ctx.save_for_backward(query, key, value, out, log_sum)
        ctx.spans, ctx.owner = spans, owner  # `spans` points into its owner's arrays
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        saved, d_out, panel = ctx.saved_tensors, d_out.contiguous(), kernels().panel()
        query, key, value = saved[:3]
        ctx.spans.threads = copies = min(ctx.spans.threads, _MOST_COPIES)
        d_query = empty(query, query.shape)
        d_key, d_value = (x.new_zeros(copies, *x.shape[:2], -(-x.shape[2] // panel) * panel) for x in (key, value))
        addresses = map(Tensor.data_ptr, (*saved, d_out, d_query, d_key, d_value))
        kernels().attend_backward(ctypes.byref(ctx.spans), *addresses, len(key))
        return d_query, d_key[..., : key.shape[2]].sum(0), d_value[..., : value.shape[2]].sum(0), None, None
