"""Finds out whether a piece of work needs the host to read a tensor, which a captured graph cannot repeat."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_COPYING = (_aten._to_copy, _aten.copy_)
_READING = (Tensor.tolist, Tensor.numpy, Tensor.__array__)  # on a CPU, these reach no operator
_GROUPED_MM_ARCHITECTURES = (9, 10)  # on others, and in other dtypes than bfloat16, torch loops over groups on the host


def synchronises(work: Callable[[], object], device: torch.device) -> bool:
    """Runs `work`, and tells whether it would synchronise `device` with the host.

    It watches only this thread. torch's sync-debug mode is one flag for the whole process, so it would also raise in
    other threads, such as a reward's.
    """
    with _Methods(device) as methods, _Operators(device) as operators:
        work()
    return bool(methods.found or operators.found)


class OperatorMode(TorchDispatchMode):
    """The base of contexts that see each of torch's operators."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing dynamo takes seconds


class _Methods(TorchFunctionMode):
    """Sets `found` if a tensor on `device` is turned into a list or an array."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.found = device, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= func in _READING and args[0].device == self._device
        return func(*args, **(kwargs or {}))


class _Operators(OperatorMode):
    """Sets `found` if an operator copies to or from `device`, or needs the values of a tensor there."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self.found = device, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        elsewhere = [tensor for tensor in tensors if tensor.device != self._device]
        if len(elsewhere) < len(tensors):
            self.found |= _transfers(func, elsewhere) or _reads_values(func, args, kwargs)
        return result


def _transfers(func: Any, elsewhere: list[Tensor]) -> bool:
    """Whether an operation on the device copies data to or from it, given its tensors that are `elsewhere`."""
    if func.overloadpacket is _aten.lift_fresh:  # all that is seen of `torch.tensor(values, device=...)`
        return True
    # Other operations take a scalar on the host as an argument of their kernel.
    return any(tensor.ndim > 0 or func.overloadpacket in _COPYING for tensor in elsewhere)


def _reads_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the host needs a tensor's values for an operation's result, or for the result's shape."""
    if func.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if func.overloadpacket is _aten._grouped_mm:
        if args[0].dtype != torch.bfloat16 or not args[0].is_cuda:
            return True
        return torch.cuda.get_device_capability(args[0].device)[0] not in _GROUPED_MM_ARCHITECTURES
    if kwargs.get("output_size") is not None:  # as `repeat_interleave` takes it
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
