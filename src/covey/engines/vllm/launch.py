"""The command line and environment of a `vllm serve` that can be trained through."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from covey.engines.vllm.versions import ENVIRONMENT

_CONTROL = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def command(model: str, options: Mapping[str, Any]) -> list[str]:
    flags = [_flag(key.replace("_", "-"), value) for key, value in options.items() if value is not None]
    return [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        *(word for flag in flags for word in flag),
    ]


def environment() -> dict[str, str]:
    return ENVIRONMENT | dict(os.environ) | _CONTROL


def _flag(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list | tuple):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}={json.dumps(value) if isinstance(value, Mapping) else value}"]
