"""The settings of `covey serve`, and starting the server."""

import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Le

from covey import parts
from covey.data.template import jinja
from covey.engines.base import Sampling
from covey.engines.builtin import Builtin
from covey.engines.choice import AnyEngine
from covey.engines.thinking import Thinking
from covey.engines.vllm import launch, lora
from covey.engines.vllm.colocated import Vllm, lora_options
from covey.engines.vllm.sampling import best_mode
from covey.engines.vllm.versions import ON_A_CPU, accepted, with_float32_head
from covey.errors import InputError
from covey.model.adapters import Lora
from covey.model.hardware import choose_device, choose_dtype
from covey.model.loading import Blueprint, Quantize
from covey.model.vision import Vision
from covey.observe.console import Console
from covey.parallel.ranks import Ranks
from covey.parts import Located, Source, Whole
from covey.rollout.chat.conversation import Conversation
from covey.rollout.endpoint.address import Address, api_key
from covey.rollout.service import Service
from covey.run import runfile
from covey.run.plan import Plan
from covey.run.wiring import Wiring
from covey.run.without_data import OF_THE_TEMPLATE, run_without_data

_OF_THE_SERVER = frozenset({"served_model_name", "api_key", "chat_template", "api_server_count", "uvicorn_log_level"})
# On a CPU, bfloat16 matrix products compile a kernel of over 0.5 MB for each new prompt length, and oneDNN and torch's
# wrapper of it keep 1,024 each. Both read their variable at the first product.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


@dataclass(frozen=True)
class Serving:
    model: Source
    engine: AnyEngine = field(default_factory=Builtin)
    host: str = "127.0.0.1"
    port: Annotated[Whole, Le(65535)] = 8000
    tokenizer: Source = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    lora: Lora | None = None
    vision: Vision = field(default_factory=Vision)
    sampling: Sampling = field(default_factory=Sampling)
    trust_remote_code: bool = False
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    quantize: Quantize | None = None
    history: Literal["template", "append"] = "template"
    data: Any = None  # only its chat_template and template_args

    @classmethod
    def load(cls, file: Path | None, flags: Mapping[str, Any]) -> "Serving":
        """Of a run file, only what describes the model and its sampling is read. Its `engine` is the trainer's."""
        return cls.of({k: v for k, v in runfile.read_untrusted(file, flags).items() if k != "engine"}, flags)

    @classmethod
    def of(cls, keys: Mapping[str, Any], flags: Mapping[str, Any]) -> "Serving":
        given = {each.name: keys[each.name] for each in fields(cls) if each.name in keys}
        given["data"] = {k: v for k, v in parts.keyed(given.get("data"), "path").items() if k in OF_THE_TEMPLATE}
        serving = parts.build(cls, parts.overlay(given, flags))
        unused = (
            {"vision", *([] if serving.lora and serving.lora.start else ["lora"])}
            if isinstance(serving.engine, Builtin)
            else {"quantize", "history"}
        )
        for key in (key for key in unused if flags.get(key) is not None):
            raise InputError(f"--{key} has no effect under this engine. Leave it out.")
        return serving


def serve(serving: Serving, console: Console) -> None:
    """Until interrupted. Under vLLM, this process becomes its server."""
    (address := Address(serving.host, serving.port)).check_key()
    if not isinstance(serving.engine, Builtin):
        words = vllm_command(serving, console.warned)
        os.execve(words[0], words, launch.environment() | ({"VLLM_API_KEY": key} if (key := api_key()) else {}))
    for variable, capacity in _KERNEL_CACHES.items():
        os.environ.setdefault(variable, capacity)
    keys = {name: value for name, value in vars(serving).items() if name not in ("host", "port", "sampling")}
    keys["lora"] = serving.lora if serving.lora and serving.lora.start else None  # a new adapter changes nothing
    plan = Plan.of(run_without_data(keys | {"endpoint": address}), Ranks(), training=False)
    Thinking(plan.prompts.template, plan.vocabulary).check_budget(serving.sampling, "sampling")
    with closing(Wiring(plan)) as wiring:
        stage = wiring.collector.stage
        assert stage is not None
        with closing(Service(wiring.engine, replace(stage.desk, sampling=serving.sampling), nullcontext)) as service:
            stage.endpoint.shared = Conversation(service.desk)
            console.say(f"Serving {plan.blueprint.name} at {stage.endpoint.url()}")
            threading.Event().wait()


def vllm_command(serving: Serving, warn: Callable[[str], None]) -> list[str]:
    engine = serving.engine
    if not isinstance(engine, Vllm):
        raise InputError("engine: covey serve runs the model itself, under `builtin` or `vllm`.")
    if engine != Vllm(options=engine.options):
        raise InputError("engine.sleep, sync, bucket_mb and max_gap are the trainer's settings. Leave them out here.")
    chosen, cautions = accepted(engine.options, _OF_THE_SERVER)
    for caution in cautions:
        warn(caution)
    chat_template = jinja(Located().resolve((serving.data or {}).get("chat_template")))
    start = serving.lora.start if serving.lora else None
    blueprint = Blueprint.of(
        serving.model, serving.tokenizer, serving.trust_remote_code, chat_template=chat_template, start=start
    )
    if blueprint.base_rows:
        raise InputError(
            "model: the adapter has resized embeddings, which vLLM cannot put on its base. Merge it with "
            "`covey export`, and serve that."
        )
    if blueprint.stops.strings:
        warn(f"vLLM stops only at tokens, so chat requests need `stop: {list(blueprint.stops.strings)}`.")
    device = choose_device(serving.device)
    dtype = choose_dtype(serving.dtype, device)
    options: dict[str, Any] = {
        "host": serving.host,
        "port": serving.port,
        "tokenizer": _tokenizer_folder(blueprint),
        "dtype": str(dtype).removeprefix("torch."),
        "trust_remote_code": serving.trust_remote_code or None,
        "generation_config": "vllm",
        "logprobs_mode": best_mode(serving.sampling),
        "chat_template": Located().resolve((serving.data or {}).get("chat_template")),
        "mm_processor_kwargs": serving.vision.processor or None,
    }
    if device.type == "cuda":  # the rest is for the buffers through which weights arrive
        options |= {"gpu_memory_utilization": 0.85, "weight_transfer_config": {"backend": "nccl"}}
    else:
        options |= ON_A_CPU
    if serving.lora or blueprint.adapter:
        rank = (serving.lora or Lora()).planned_rank(blueprint)
        if lora.can_be_enabled(blueprint, rank):  # otherwise the trainer sends merged weights
            options |= lora_options(rank, dtype)
    return launch.command(blueprint.source, with_float32_head(options | chosen, blueprint, device))


def _tokenizer_folder(blueprint: Blueprint) -> str:
    """vLLM stops at its tokenizer's end token, which under a new chat template is the one that ends a turn."""
    if not blueprint.has_new_template:
        return str(blueprint.tokenizer.name_or_path)
    folder = tempfile.mkdtemp(prefix="covey-tokenizer-")  # it must outlast this process, which becomes the server
    blueprint.config.save_pretrained(folder)
    blueprint.tokenizer.save_pretrained(folder)
    return folder
