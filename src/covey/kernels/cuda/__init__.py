"""Kernels for CUDA. All but the kernel calls themselves also run, and are tested, on a CPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def suits(*tensors: Tensor, half: bool = True) -> bool:
    """Whether the row-wise kernels can take these."""
    dtype = tensors[0].dtype
    is_plain = all(type(x) is Tensor and x.is_cuda and x.dtype == dtype and x.is_contiguous() for x in tensors)
    is_known = dtype == torch.float32 or (half and dtype == torch.bfloat16)
    return is_plain and is_known and tensors[0].numel() > 0 and kernels() is not None


@cache
def kernels() -> Any:
    """None where Triton is missing, or lacks the C compiler that it needs."""
    try:
        from covey.kernels.cuda import rowwise_triton

        rowwise_triton.gated(*torch.ones(2, 16, device="cuda"))
    except Exception:
        return None
    return rowwise_triton
