"""Captures a step on the CPU as a flat list of calls, which repeats it without the model's Python code.

As in a CUDA graph, the calls work on fixed addresses, and temporaries that are not alive at once share memory.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from covey.kernels.cpu import library
from covey.kernels.host_sync import OperatorMode

_aten = torch.ops.aten
_ALLOCATING = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided)

Calls = list[Callable[[], object]]


class CpuGraphs:
    """Captures graphs that share their memory."""

    def __init__(self) -> None:
        self._pool = _Pool()

    def capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Returns a function that repeats the step, and the tensor that it fills until another graph is replayed."""
        calls: Calls = []
        with library.recording(calls), _Recorder(self._pool, calls):
            out = step()
        return partial(_replay, calls), out

    def clear(self) -> None:
        """Frees the graphs' memory. None of them may be replayed again."""
        self._pool = _Pool()


def _replay(calls: Calls) -> None:
    for call in calls:
        call()


class _Pool:
    """Blocks of memory, each of which is lent again once no tensor uses it. They last as long as the pool."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size

    def copy(self, x: Tensor) -> Tensor:
        """Returns a copy of `x`, with its shape and strides, in a free block."""
        size = x.untyped_storage().nbytes()
        block = self._free[size].pop() if self._free[size] else torch.empty(size, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = block
        loan = memoryview(block.numpy().data)  # dies with the last tensor that is made from it
        weakref.finalize(loan, self._free[size].append, block).atexit = False
        copy = torch.frombuffer(loan, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
        return copy.copy_(x)

    def alias(self, x: Tensor) -> Tensor:
        """Returns a tensor with the memory of `x`, of any shape, which does not keep a block on loan."""
        block = self._blocks.get(x.untyped_storage().data_ptr())
        if block is None:
            return x.detach()
        return block.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class _Recorder(OperatorMode):
    """Moves each new tensor into the pool, and adds to `calls` each operator that writes memory."""

    def __init__(self, pool: _Pool, calls: Calls) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pool, self._calls = pool, calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or torch.Tag.inplace_view in func.tags or func is _aten._unsafe_view.default:
            return result
        fixed_args, fixed_kwargs = tree_map_only(Tensor, self._pool.alias, (args, kwargs or {}))
        call = partial(func, *fixed_args, **fixed_kwargs)
        if func._schema.is_mutable:
            self._calls.append(call)
            return result
        result = tree_map_only(Tensor, lambda x: self._pool.copy(x) if x.numel() else x, result)
        if func.overloadpacket not in _ALLOCATING:
            outs = tree_map_only(Tensor, self._pool.alias, result)
            self._calls.append(partial(_call_into, call, outs))
        return result


def _call_into(call: Callable[[], Any], outs: Any) -> None:
    if isinstance(outs, Tensor):
        outs.copy_(call())
        return
    for out, value in zip(tree_leaves(outs), tree_leaves(call()), strict=True):
        if isinstance(out, Tensor):
            out.copy_(value)
