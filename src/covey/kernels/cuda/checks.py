"""Compares each Triton kernel with plain torch before its first use, and drops any that differs or does not compile."""

import logging
from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

from covey.errors import first_line

logger = logging.getLogger(__name__)

# Yields pairs of a kernel's result on a device and the plain one, which it computes on the CPU.
Comparison = Callable[..., Iterable[tuple[Tensor, Tensor]]]

# Of the error's norm, as a share of the plain result's.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 5e-3}

dropped: dict[str, str] = {}  # why each kernel is not used, by its name


def is_cuda(x: Tensor) -> bool:
    """Tells whether `x`, of any shape, is a plain CUDA tensor in a dtype that the kernels have."""
    return x.is_cuda and type(x) in (Tensor, torch.nn.Parameter) and x.dtype in _TOLERANCE


def predates_ampere(device: torch.device) -> bool:
    """Tells whether the device is a GPU such as a T4 or a V100, whose tensor cores Triton does not use."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8


@cache
def passes(name: str, compare: Comparison, device: torch.device, dtype: torch.dtype, *sizes: object) -> bool:
    """Tells whether a kernel gives the plain results on this device, in this dtype and for these sizes."""
    try:
        with torch.enable_grad():
            errors = [_relative_error(got, want) for got, want in compare(device, dtype, *sizes)]
        wrong = [error for error in errors if not error <= _TOLERANCE[dtype]]
        if not wrong:
            return True
        reason = f"its results differ from the plain ones by {wrong[0]:.2%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton or its C compiler is missing, or the kernel does not suit this GPU
        reason = f"trying it raised {type(error).__name__}: {first_line(error)}"
    if name not in dropped:
        logger.warning("The Triton kernel for %s is not used, because %s. The run will be slower.", name, reason)
    dropped[name] = reason
    return False


def noise(dtype: torch.dtype, *shape: int, seed: int = 0) -> Tensor:
    """Returns normal float32 values of that shape on the CPU, which `dtype` holds exactly."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).float()


def _relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.detach().cpu().double(), want.detach().double()
    return float((got - want).norm() / want.norm())
