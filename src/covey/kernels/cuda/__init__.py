"""Kernels for CUDA. Everything around the kernel calls also runs on a CPU, where it is tested."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def supports(*tensors: Tensor, bf16: bool = True) -> bool:
    """Tells whether the row-wise Triton kernels can take these tensors, of any shape. `bf16` also allows bfloat16."""
    dtype = tensors[0].dtype
    is_plain = all(type(x) is Tensor and x.is_cuda and x.dtype == dtype and x.is_contiguous() for x in tensors)
    is_known_dtype = dtype == torch.float32 or (bf16 and dtype == torch.bfloat16)
    return is_plain and is_known_dtype and tensors[0].numel() > 0 and kernels() is not None


@cache
def kernels() -> Any:
    """Returns the module of Triton kernels, or None if Triton or the C compiler that it needs is missing."""
    try:
        from covey.kernels.cuda import triton_kernels

        triton_kernels.silu_mul(*torch.ones(2, 16, device="cuda"))
    except Exception:
        return None
    return triton_kernels
