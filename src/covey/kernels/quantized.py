"""A frozen stack of experts' matrices in bitsandbytes' 4 bits, which transformers would leave unquantised."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten


class QuantizedStack(Tensor):
    """A tensor [experts, rows, columns] that holds only its 4-bit codes. Any operation on it dequantises it first.

    So the model's own code and peft read it as they would the original. `grouped_linear` also saves it as it is.
    """

    codes: Tensor
    state: Any  # bitsandbytes' scales
    is_transposed: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, codes: Tensor, state: Any, is_transposed: bool = False) -> "QuantizedStack":
        like = torch.empty(state.shape, device="meta")
        like = like.mT if is_transposed else like
        stack: QuantizedStack = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=state.dtype, device=codes.device
        )
        stack.codes, stack.state, stack.is_transposed = codes, state, is_transposed
        return stack

    @classmethod
    def quantize(cls, weight: Tensor, kind: str) -> "QuantizedStack":
        """Rounds `weight` [experts, rows, columns] to `nf4` or `fp4`, in the blocks that linear layers have."""
        from bitsandbytes.functional import quantize_4bit

        return cls(*quantize_4bit(weight.detach().contiguous(), blocksize=64, quant_type=kind))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func in (_aten.detach.default, _aten.alias.default):
            return cls(first.codes, first.state, first.is_transposed)
        if func is _aten.transpose.int and sorted(dim % 3 for dim in args[1:]) == [1, 2]:
            return cls(first.codes, first.state, not first.is_transposed)
        if func.overloadpacket is _aten.set_ and first is args[1]:  # as when peft parametrises it
            return first
        if func._schema.is_mutable and isinstance(first, cls):
            raise RuntimeError("4-bit experts cannot be changed. To merge an adapter, run `covey export`.")
        args, kwargs = tree_map_only(cls, dequantized, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedStack({list(self.shape)}, {self.state.quant_type})"


def dequantized(x: Tensor) -> Tensor:
    """Returns a plain tensor, of any shape, as it is, and a `QuantizedStack` as a plain one."""
    if not isinstance(x, QuantizedStack):
        return x
    from bitsandbytes.functional import dequantize_4bit

    plain: Tensor = dequantize_4bit(x.codes, x.state).view(x.state.shape)
    return plain.mT if x.is_transposed else plain


def stored_bytes(x: Tensor) -> int:
    """Returns the memory that a tensor of any shape takes, with the scales of one in 4 bits."""
    if isinstance(x, QuantizedStack):
        return int(x.codes.nbytes + x.state.absmax.nbytes)
    state = getattr(x, "quant_state", None)  # of a linear layer's weight in bitsandbytes
    return int(x.nbytes + (0 if state is None else state.absmax.nbytes))
