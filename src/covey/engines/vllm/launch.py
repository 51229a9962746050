"""The command line and environment of a `vllm serve` that can be trained through."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from covey.engines.vllm.auth import RequireKey
from covey.engines.vllm.versions import ENVIRONMENT
from covey.errors import InputError

_TRAINING_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_USE_RUST_FRONTEND": "0",  # it runs no Python middleware, and is given the key as an argument
}
_SECRETS = {"api_key": "COVEY_API_KEY", "hf_token": "HF_TOKEN"}


def build_command(model: str, options: Mapping[str, Any]) -> list[str]:
    """Builds the command that serves `model`, with `options` as flags. It holds no secret."""
    for key, variable in _SECRETS.items():
        if options.get(key) not in (None, True, False):
            raise InputError(f"engine.{key} would show in the list of processes. Set {variable} instead.")
    if options.get("api_server_count", 1) != 1:
        raise InputError("engine.api_server_count must be 1: with more, vLLM cannot be sent adapters. Leave it out.")
    # Under data parallelism, vLLM's default is one API server for each replica.
    options = {"middleware": f"{RequireKey.__module__}.{RequireKey.__name__}", "api_server_count": 1, **options}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    for key, value in options.items():
        if value is not None:
            command += _format_flag(key.replace("_", "-"), value)
    return command


def build_environment() -> dict[str, str]:
    """Builds the server's environment, which enables the routes that take weights."""
    return ENVIRONMENT | dict(os.environ) | _TRAINING_ENVIRONMENT


def _format_flag(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list | tuple):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}={json.dumps(value) if isinstance(value, Mapping) else value}"]
