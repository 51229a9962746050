"""The ways in which weights reach servers. Every rank calls `send`, and only the first talks."""

import re
import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from covey.engines.settings import EngineContext
from covey.engines.vllm.connection import Connection
from covey.engines.vllm.sampling import RequestError
from covey.engines.vllm.versions import import_vllm
from covey.errors import SamplerError
from covey.model.weights import Weights
from covey.parallel.ranks import Ranks

Named = Iterator[tuple[str, Tensor]]


def whole(weights: Weights, dtype: torch.dtype) -> Named:
    """Under a checkpoint's names, with any adapter merged in, and a tied matrix under both of its names.

    Only one layer is gathered, merged or converted at a time.
    """
    for _, layer in groupby(_walk(weights.model, "", dtype), key=lambda pair: re.split(r"(?<=\.\d)\d*\.", pair[0])[0]):
        yield from revert_weight_conversion(weights.model, dict(layer)).items()


def adapter(weights: Weights) -> dict[str, Tensor]:
    """As in a peft adapter's file."""
    from peft import get_peft_model_state_dict

    adapted: Any = weights.peft_model
    trained = {
        name: _gathered(p, p.dtype) for name, p in adapted.named_parameters() if p.requires_grad or "lora_" in name
    }
    return dict(get_peft_model_state_dict(adapted, trained, adapted.active_adapter, save_embedding_layers=False))


def _walk(module: Any, prefix: str, dtype: torch.dtype) -> Named:
    if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
        yield from _walk(module.modules_to_save[module.active_adapters[0]], prefix, dtype)
    elif hasattr(module, "base_layer"):
        with _merged(module) as base:
            merged = [(name, tensor.to(dtype)) for name, tensor in _walk(base, prefix, dtype)]
        yield from merged
    else:
        for name, parameter in module.named_parameters(recurse=False):
            yield prefix + name, _gathered(parameter, dtype)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer
        for name, child in module._modules.items():
            yield from _walk(child, f"{prefix}{name}.", dtype) if child is not None else ()


@contextmanager
def _merged(layer: Any) -> Iterator[nn.Module]:
    """For a while, the base layer holds float32 copies of its weights, with the adapter added."""
    base = layer.get_base_layer()
    is_rounded = hasattr(getattr(base, "weight", None), "quant_state")
    originals = [(module, dict(module._parameters)) for module in layer.modules()]
    wrappers = [module for module in layer.modules() if hasattr(module, "base_layer")]
    try:
        for module, parameters in originals:
            for name, parameter in ((name, p) for name, p in parameters.items() if p is not None):
                copy = _gathered(parameter, torch.float32).to(torch.float32, copy=True)
                module._parameters[name] = nn.Parameter(copy, requires_grad=False)
        for wrapper in wrappers:
            if is_rounded:  # peft would round the sum again
                base.weight += sum(wrapper.get_delta_weight(n) for n in wrapper.active_adapters if n in wrapper.lora_A)
            else:
                wrapper.merge()
        yield base
    finally:
        for module, parameters in originals:
            module._parameters.update(parameters)
        for wrapper in wrappers:
            wrapper.merged_adapters.clear()


def _gathered(parameter: Any, dtype: torch.dtype) -> Tensor:
    """A shard is sent in `dtype`, as FSDP would for a forward pass."""
    if isinstance(parameter, DTensor):
        return parameter.detach().to(dtype).full_tensor()  # type: ignore[attr-defined, no-any-return]
    if hasattr(parameter, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(parameter.data, parameter.quant_state).to(dtype)
    return parameter.detach()  # type: ignore[no-any-return]


def write_whole(weights: Weights, dtype: torch.dtype, folder: Path, bucket: int, ranks: Ranks) -> None:
    """In files of about `bucket` bytes, of which the first rank holds one at a time."""
    named = whole(weights, dtype) if ranks.is_rank0 or weights.sharding else iter(())

    def write() -> None:
        try:
            with _writing(folder):
                for index, tensors in enumerate(_buckets(named, bucket) if ranks.is_rank0 else ()):
                    folder.mkdir(parents=True, exist_ok=True)
                    save_file(tensors, folder / f"part-{index:05d}.safetensors")
        finally:
            for _ in named:  # the other ranks are gathering the rest
                pass

    ranks.on_rank0(lambda: shutil.rmtree(folder, ignore_errors=True))
    ranks.on_all_ranks(write)


def write_adapter(weights: Weights, folder: Path, ranks: Ranks) -> None:
    tensors = {name: _on_host(tensor) for name, tensor in adapter(weights).items()}
    adapted: Any = weights.peft_model

    def write() -> None:
        with _writing(folder):
            adapted.active_peft_config.save_pretrained(folder)
            save_file(tensors, folder / "adapter_model.safetensors")

    ranks.on_rank0(write)


def _buckets(named: Named, size: int) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    held = 0
    for name, tensor in named:
        if bucket and held + tensor.nbytes > size:
            yield bucket
            bucket, held = {}, 0
        bucket[name], held = _on_host(tensor), held + tensor.nbytes
    yield bucket


def _on_host(tensor: Tensor) -> Tensor:
    """A copy, since safetensors refuses tensors that share memory."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        cause = getattr(error, "strerror", None) or error
        raise SamplerError(f"Cannot write the weights for vLLM to {folder}: {cause}.") from None


@dataclass
class Route(ABC):
    servers: Sequence[Connection]
    site: EngineContext
    weights: Weights
    bucket: int  # bytes
    folder: Path  # which the servers see under the same name
    ports: Sequence[int] = ()
    adapter: str | None = field(default=None, init=False)  # the name to sample under, if not the server's own

    @abstractmethod
    def send(self, label: str) -> None: ...

    def close(self) -> None:
        if self.site.ranks.is_rank0:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _hand_over(self, load: Callable[[Connection], object]) -> None:
        """Calls `load` for each server, to make it read what was written to the folder."""
        try:
            self.site.ranks.on_rank0(lambda: [load(server) for server in self.servers] and None)
        except RequestError as error:
            raise SamplerError(f"{error} Can it read {self.folder}? engine.sync_folder names another folder.") from None


class Files(Route):
    def send(self, label: str) -> None:
        folder = self.folder / "weights"
        write_whole(self.weights, self.site.dtype, folder, self.bucket, self.site.ranks)
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._hand_over(lambda server: server.call("POST", "/collective_rpc", body))


class Adapter(Route):
    """Each version has a name of its own, so a request can never reach an earlier one."""

    def send(self, label: str) -> None:
        write_adapter(self.weights, self.folder / label, self.site.ranks)
        self._unload()
        self._hand_over(partial(self._load, label))
        self.adapter = label

    def close(self) -> None:
        self._unload()
        super().close()

    def _load(self, label: str, server: Connection) -> None:
        try:
            server.call("POST", "/v1/load_lora_adapter", {"lora_name": label, "lora_path": str(self.folder / label)})
        except RequestError:  # a retry is refused if only the first try's answer was lost
            if all(card["id"] != label for card in server.call("GET", "/v1/models")["data"]):
                raise

    def _unload(self) -> None:
        if self.adapter and self.site.ranks.is_rank0:
            for server in self.servers:
                with suppress(SamplerError):  # a server that has gone holds nothing
                    server.call_once("POST", "/v1/unload_lora_adapter", {"lora_name": self.adapter})
            shutil.rmtree(self.folder / self.adapter, ignore_errors=True)


class Nccl(Route):
    """vLLM's own protocol, with its own sender: a group of the first rank and each server's workers."""

    def send(self, label: str) -> None:
        for sender in self._senders:
            self.site.ranks.on_all_ranks(partial(self._send, sender))

    def close(self) -> None:
        for sender in vars(self).get("_senders", ()):
            sender.shutdown()

    def _send(self, sender: Any) -> None:
        sender.source.named = named = whole(self.weights, self.site.dtype)
        try:
            sender.send_weights()
        finally:
            for _ in named if self.weights.sharding else ():  # the other ranks are gathering the rest
                pass

    @cached_property
    def _senders(self) -> list[Any]:
        import_vllm("engine.sync: nccl")
        source, senders = _source(whole(self.weights, self.site.dtype)), list[Any]()
        for server, port in zip(self.servers, self.ports or [0] * len(self.servers), strict=True):
            self.site.ranks.on_all_ranks(partial(self._connect, server, port, source, senders))
        return senders

    def _connect(self, server: Connection, port: int, source: Any, senders: list[Any]) -> None:
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        address, port = _facing(server.url, port) if self.site.ranks.is_rank0 else ("", 0)
        size = 1 + server.call("GET", "/get_world_size")["world_size"]
        info = NCCLTrainerInitInfo(address, port, size, packed_buffer_size_bytes=self.bucket, rank=self.site.ranks.rank)
        client = _Client(server, abort=lambda: sender.model_update_group.destroy())
        sender: Any = WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)
        senders.append(sender)


@dataclass(frozen=True)
class _Client:
    """The server's end of a transfer, as vLLM's sender calls it. No step of the protocol is safe to repeat."""

    server: Connection
    abort: Callable[[], None]  # ends a broadcast that nobody is receiving

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.server.call_once("POST", "/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self.server.call_once("POST", "/start_weight_update", {})

    def update_weights(self, update_info: Any) -> None:
        try:
            self.server.call_once("POST", "/update_weights", {"update_info": update_info})
        except SamplerError:
            self.abort()
            raise

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.server.call_once("POST", "/finish_weight_update", {})


def _source(named: Named) -> Any:
    """A `WeightSource` for tensors like `named`. vLLM 0.33 changed how one is listed and iterated."""
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

    listed = [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in named]

    class Source(WeightSource):  # type: ignore[misc]
        named: Named  # set for each transfer

        def iter_full(self) -> Named:
            return self.named

        metadata: Any
        if hasattr(WeightSource, "iter_full"):
            metadata = cached_property(lambda _: listed)
        else:
            metadata, __iter__ = lambda _: listed, iter_full

    return Source()


def _facing(url: str, port: int) -> tuple[str, int]:
    """This machine's address on the way to that server, and `port`, or for 0 a free one."""
    family, _, _, _, server = socket.getaddrinfo(urlsplit(url).hostname, urlsplit(url).port or 80)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route, socket.socket(family) as listener:
        route.connect(server)  # sends nothing
        listener.bind((route.getsockname()[0], 0))
        return route.getsockname()[0], port or listener.getsockname()[1]
