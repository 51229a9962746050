"""Chooses the attention kernel for a device, and checks those for CUDA against plain torch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.kernels.blocks import TorchAttention
from covey.kernels.cpu import library, ops
from covey.kernels.cuda import checks
from covey.kernels.kv_cache import MIN_SHARED, LayerKV, PagedBatch
from covey.kernels.spans import AttentionParams, PrefixTree, Span

_Pairs = Iterator[tuple[Tensor, Tensor]]


class SpanAttention:
    """Attention over one forward pass's spans: by a kernel if `use_kernels` and one fits, and otherwise in torch."""

    def __init__(self, spans: Sequence[Span], device: torch.device, use_kernels: bool) -> None:
        self._spans, self._use_kernels, self._plain = spans, use_kernels, TorchAttention(spans, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Attends `query` [tokens, heads, head_dim] to `key` and `value` [slots, kv_heads, head_dim]."""
        out = None
        if self._use_kernels and checks.is_cuda(query):
            # On a T4 the kernel takes minutes to compile, and its backward pass exceeds the shared memory.
            is_suited = not checks.predates_ampere(query.device)
            if is_suited and checks.passes("attention", _compare_tree, *_signature(query, value, params)):
                out = self._triton.attend(query, key, value, params)
        elif self._use_kernels and query.is_cpu:
            out = self._cpu.attend(query, key, value, params)
        return self._plain.attend(query, key, value, params) if out is None else out

    @cached_property
    def _cpu(self) -> ops.CpuAttention:
        return ops.CpuAttention(self._spans)

    @cached_property
    def _triton(self) -> Any:
        from covey.kernels.cuda.tree_attention import TreeAttention

        return TreeAttention(self._spans)


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerKV, batch: PagedBatch, params: AttentionParams
) -> Tensor | None:
    """Stores `key` and `value` [rows, kv_heads, head_dim] in the cache, and attends `query` [rows, heads, head_dim].

    Returns None if no kernel fits.
    """
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    if not checks.is_cuda(query):
        return (
            ops.paged_attention(query, key, value, cache, batch, params)
            if library.supports(query, key, value)
            else None
        )
    is_one_dtype = query.dtype == key.dtype == value.dtype
    if not (is_one_dtype and checks.passes("decoding", _compare_paged, *_signature(query, value, params))):
        return None
    from covey.kernels.cuda.paged_attention import attend

    return attend(query, key, value, cache, batch, params)


def _signature(query: Tensor, value: Tensor, params: AttentionParams) -> tuple[Any, ...]:
    """Returns all that a kernel is compiled for. A window is shortened, so that the check's sequences exceed it."""
    short = AttentionParams(params.scale, params.window and 70, params.cap, None)
    return query.device, query.dtype, query.shape[1:], value.shape[1:], short, params.sinks is not None


def _make_inputs(dtype: torch.dtype, tokens: int, slots: int, query: Any, value: Any, has_sinks: bool) -> list[Tensor]:
    """Draws queries [tokens, heads, head_dim], keys and values [slots, kv_heads, ...], and any sinks [heads]."""
    shapes = [(tokens, *query), (slots, value[0], query[1]), (slots, *value), *([query[:1]] if has_sinks else [])]
    return [checks.noise(dtype, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def _compare_tree(
    device: torch.device, dtype: torch.dtype, query: Any, value: Any, params: AttentionParams, has_sinks: bool
) -> _Pairs:
    from covey.kernels.cuda.tree_attention import TreeAttention

    def run(attention: Any, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        inputs = [x.clone().requires_grad_() for x in inputs]
        out = attention.attend(*inputs[:3], replace(params, sinks=inputs[3] if has_sinks else None))
        return out, *torch.autograd.grad(out, inputs, checks.noise(dtype, *out.shape, seed=9).to(out))

    tree = PrefixTree.build([(0,) * 70 + (1,) * 67, (0,) * 70 + (2,) * 5, (3,) * 9])
    inputs = _make_inputs(dtype, len(tree.tokens), len(tree.tokens), query, value, has_sinks)
    got = run(TreeAttention(tree.spans), [x.to(device, dtype) for x in inputs])
    return zip(got, run(TorchAttention(tree.spans, torch.device("cpu")), inputs), strict=True)


def _compare_paged(
    device: torch.device, dtype: torch.dtype, query: Any, value: Any, params: AttentionParams, has_sinks: bool
) -> _Pairs:
    from covey.kernels.cuda.paged_attention import attend

    order = np.random.default_rng(0).permutation(MIN_SHARED + 200)
    prefix, *suffixes = np.split(order, MIN_SHARED + np.array([0, 150, 153]))
    tables = [np.r_[prefix, suffixes[0]], np.r_[prefix, suffixes[1]], suffixes[2]]
    plain = _make_inputs(dtype, len(tables), len(order), query, value, has_sinks)
    plain_params = replace(params, sinks=plain[3] if has_sinks else None)
    attention = TorchAttention([Span(table, 1) for table in tables], torch.device("cpu"))
    want = attention.attend(plain[0], plain[1], plain[2], plain_params)

    queries, keys, values, *sinks = (x.to(device, dtype) for x in plain)
    batch = PagedBatch.from_tables(tables, device)
    cache = LayerKV(keys, values, len(order))
    for stored, x in ((cache.keys, keys), (cache.values, values)):
        stored.copy_(x).index_fill_(0, batch.targets, torch.nan)
    new = keys[batch.targets], values[batch.targets]
    yield attend(queries, *new, cache, batch, replace(params, sinks=sinks[0] if sinks else None)), want
