"""The settings of `covey serve`, and starting the server."""

import ipaddress
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Le

from covey import parts
from covey.engines.base import Sampling
from covey.engines.choice import AnyEngine
from covey.engines.vllm import launch
from covey.engines.vllm.colocated import Vllm, lora_options
from covey.engines.vllm.sampling import best_mode
from covey.engines.vllm.versions import ON_A_CPU, accepted
from covey.errors import InputError
from covey.model.adapters import Lora
from covey.model.hardware import choose_device, choose_dtype
from covey.model.loading import Blueprint
from covey.model.vision import Vision
from covey.parts import Count, Source
from covey.run import runfile

_OF_THE_SERVER = frozenset({"served_model_name", "api_key", "chat_template", "api_server_count", "uvicorn_log_level"})


@dataclass(frozen=True)
class Serving:
    model: Source
    engine: AnyEngine = field(default_factory=Vllm)
    host: str = "127.0.0.1"
    port: Annotated[Count, Le(65535)] = 8000
    tokenizer: Source = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    lora: Lora | None = None
    vision: Vision = field(default_factory=Vision)
    sampling: Sampling = field(default_factory=Sampling)
    trust_remote_code: bool = False

    @classmethod
    def load(cls, file: Path | None, flags: Mapping[str, Any]) -> "Serving":
        """Of a run file, only what describes the model and its sampling is read. Its `engine` is the trainer's."""
        shared = {each.name for each in fields(cls)} - {"engine"}
        given = {key: value for key, value in (runfile.read(file) if file else {}).items() if key in shared}
        return parts.build(cls, parts.overlay(given, flags))

    @property
    def is_private(self) -> bool:
        try:
            return self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def serve(serving: Serving, warn: Callable[[str], None]) -> None:
    """Becomes the server."""
    words = vllm_command(serving, warn)
    os.execve(words[0], words, launch.environment())


def vllm_command(serving: Serving, warn: Callable[[str], None]) -> list[str]:
    engine = serving.engine
    if not isinstance(engine, Vllm):
        raise InputError("covey serve starts a sampling server. Give it `--engine vllm`.")
    if engine != Vllm(options=engine.options):
        raise InputError("engine.sleep, sync, bucket_mb and max_gap are the trainer's settings. Leave them out here.")
    chosen, cautions = accepted(engine.options, _OF_THE_SERVER)
    for caution in cautions:
        warn(caution)
    if not serving.is_private:
        warn(f"Anyone who can reach {serving.host}:{serving.port} can change the server's weights, even with no key.")
    blueprint = Blueprint.of(serving.model, serving.tokenizer, serving.trust_remote_code)
    device = choose_device("auto")
    dtype = choose_dtype(serving.dtype, device)
    options: dict[str, Any] = {
        "host": serving.host,
        "port": serving.port,
        "tokenizer": blueprint.tokenizer.name_or_path,
        "dtype": str(dtype).removeprefix("torch."),
        "trust_remote_code": serving.trust_remote_code or None,
        "generation_config": "vllm",
        "logprobs_mode": best_mode(serving.sampling),
        "mm_processor_kwargs": serving.vision.processor or None,
    }
    if device.type == "cuda":  # the rest is for the buffers through which weights arrive
        options |= {"gpu_memory_utilization": 0.85, "weight_transfer_config": {"backend": "nccl"}}
    else:
        options |= ON_A_CPU
    if serving.lora or blueprint.adapter:
        options |= lora_options((serving.lora or Lora()).planned_rank(blueprint), dtype)
    return launch.command(blueprint.source, options | chosen)
