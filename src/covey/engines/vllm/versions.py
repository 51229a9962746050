"""Which releases of vLLM covey works with, and what each one's engine accepts."""

import dataclasses
import inspect
import os
import re
from collections.abc import Mapping
from importlib import import_module, metadata
from typing import Any

import torch

from covey.errors import InputError, first_line, suggest
from covey.model.loading import ModelSpec

# vLLM changes these interfaces in most releases, so check before widening.
_OLDEST, _NEWEST = (0, 32), (0, 35)
SUPPORTED = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
_INSTALL = f"Install one with: pip install 'vllm>={_OLDEST[0]}.{_OLDEST[1]},<{_NEWEST[0]}.{_NEWEST[1] + 1}'"
_REMOVED = {"disable_cascade_attn"}  # with the feature that they turned off

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB; or on a CPU it takes most of the host's memory
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# On a CPU, vLLM crashes if it has to cut the prompt of a request that has a seed.
CPU_OPTIONS = {"enable_chunked_prefill": False}


def with_float32_head(options: dict[str, Any], spec: ModelSpec, device: torch.device) -> dict[str, Any]:
    """Adds to `options` that vLLM computes logits in float32, as the trainer does, where it can.

    It cannot if the output layer is quantised, and off a GPU it would cast that whole layer for every token.
    """
    overrides = options.get("hf_overrides", {})
    if device.type != "cuda" or spec.is_quantized or not isinstance(overrides, Mapping):
        return options
    return options | {"hf_overrides": {"head_dtype": "float32", **overrides}}


def is_supported(version: str) -> bool:
    """Whether covey works with this release of vLLM."""
    return _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= _NEWEST


def import_vllm(key: str) -> Any:
    """Imports vLLM for the setting `key`. The version is checked first, since another could fail in any way."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise InputError(f"{key} needs vLLM {SUPPORTED}, and none is installed. {_INSTALL}") from None
    if not is_supported(version):
        raise InputError(f"{key} needs vLLM {SUPPORTED}, and {version} is installed. {_INSTALL}")
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        return import_module("vllm")
    except Exception as error:  # it loads compiled code for one build of torch
        raise InputError(f"{key}: vLLM {version} is installed, but cannot be imported: {first_line(error)}") from None


def engine_options() -> set[str]:
    """The names of the options that the installed vLLM's `LLM` takes."""
    vllm = import_vllm("engine: vllm")
    own = inspect.signature(vllm.LLM.__init__).parameters.keys() - {"self", "kwargs"}
    return {field.name for field in dataclasses.fields(vllm.EngineArgs)} | own


def filter_options(options: Mapping[str, Any], more: frozenset[str] = frozenset()) -> tuple[dict[str, Any], list[str]]:
    """Returns the options for the installed vLLM, which also takes `more`, and a warning for each removed one."""
    vllm, known = import_vllm("engine: vllm"), engine_options() | more
    warnings = []
    for key in sorted(options.keys() - known):
        if key not in _REMOVED:
            raise InputError(f"engine: vLLM {vllm.__version__} has no option '{key}'. {suggest(key, known)}")
        warnings.append(f"engine.{key} has no effect: vLLM {vllm.__version__} no longer has that feature.")
    return {key: value for key, value in options.items() if key in known and value is not None}, warnings
