"""Compiling the kernels for this CPU, once."""

import ctypes
import hashlib
import math
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.errors import first_line

_FOLDER = Path(__file__).parent
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-march=native",
    "-fopenmp",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
]
_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_SIGNATURES = {
    "thin_linear": "ppppppiiiidi",
    "product": "pppiiiiiiiii",
    "attend": "pppppp",
    "attend_backward": "ppppppppppi",
    "attend_last": "pipppp",
    "norm": "ipppiiddi",
    "norm_backward": "ipppppiiddi",
    "gate": "ippppppiii",
    "rotate": "ippppiiiii",
    "weigh": "pppiidi",
}


def kernels() -> Any:
    """The loaded library, or None."""
    return _load()[0]


def why_absent() -> str | None:
    return _load()[1]


def suits(*tensors: Tensor, half: bool = True) -> bool:
    """Whether the kernels can read these: contiguous CPU tensors of one dtype, float32 or with `half` bfloat16."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if not (type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous()):
            return False
    return (dtype == torch.float32 or (half and dtype == torch.bfloat16)) and kernels() is not None


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """torch asks glibc for aligned blocks, which do not fit the holes that equal blocks left. So align by hand."""
    count = math.prod(shape)
    if count < 65536:
        return like.new_empty(shape)
    block = np.empty(count * like.element_size() + 64, np.uint8)
    return torch.frombuffer(block, dtype=like.dtype, count=count, offset=-block.ctypes.data % 64).resize_(shape)


_PLAIN = (Tensor, torch.nn.Parameter)


@cache
def _load() -> tuple[Any, str | None]:
    if os.environ.get("COVEY_KERNELS") == "0":
        return None, "COVEY_KERNELS is 0"
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    try:
        # The compiler's own macros name its version and every feature of this CPU.
        macros = _run([*compiler, *_FLAGS, "-dM", "-E", "-x", "c++", os.devnull])
        sources = sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])
        digest = hashlib.sha256(repr([sorted(macros.splitlines()), _FLAGS, [s.read_bytes() for s in sources]]).encode())
        file = _cache() / f"kernels-{digest.hexdigest()[:20]}.so"
        if not file.exists():
            with tempfile.TemporaryDirectory(dir=file.parent) as folder:
                unit, draft = Path(folder, "all.cpp"), Path(folder, file.name)
                unit.write_text("".join(f'#include "{s.name}"\n' for s in sources if s.suffix == ".cpp"))
                _run([*compiler, *_FLAGS, "-shared", "-fPIC", f"-I{_FOLDER}", str(unit), "-o", str(draft)])
                draft.replace(file)
        library = ctypes.CDLL(str(file))
    except FileNotFoundError:
        return None, f"there is no C++ compiler ({compiler[0]})"
    except OSError as error:
        return None, f"they could not be built: {first_line(error)}"
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None
    return library, None


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(done.stderr)
    return done.stdout


def _cache() -> Path:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "covey")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):
        pass
    return Path(tempfile.mkdtemp(prefix="covey-"))
