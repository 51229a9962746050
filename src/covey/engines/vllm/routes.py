"""The ways in which weights reach servers. Every rank calls `send`, and only the first talks."""

import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from covey.engines.setup import Site
from covey.engines.vllm import parcels
from covey.engines.vllm.connection import Connection
from covey.engines.vllm.sampling import RequestError
from covey.engines.vllm.versions import need_vllm
from covey.errors import SamplerError
from covey.model import shipping
from covey.model.weights import Weights


@dataclass
class Route(ABC):
    servers: Sequence[Connection]
    site: Site
    weights: Weights
    bucket: int  # bytes
    folder: Path  # which the servers see under the same name
    ports: Sequence[int] = ()
    adapter: str | None = field(default=None, init=False)  # the name to sample under, if not the server's own

    @abstractmethod
    def send(self, label: str) -> None: ...

    def close(self) -> None:
        if self.site.ranks.is_first:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _hand_over(self, load: Callable[[Connection], object]) -> None:
        """Calls `load` for each server, to make it read what was written to the folder."""
        try:
            self.site.ranks.first_does(lambda: [load(server) for server in self.servers] and None)
        except RequestError as error:
            raise SamplerError(f"{error} Can it read {self.folder}? engine.sync_folder names another folder.") from None


class Files(Route):
    def send(self, label: str) -> None:
        folder = self.folder / "weights"
        parcels.write_whole(self.weights, self.site.dtype, folder, self.bucket, self.site.ranks)
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._hand_over(lambda server: server.call("POST", "/collective_rpc", body))


class Adapter(Route):
    """Each version has a name of its own, so a request can never reach an earlier one."""

    def send(self, label: str) -> None:
        parcels.write_adapter(self.weights, self.folder / label, self.site.ranks)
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
        if self.adapter and self.site.ranks.is_first:
            for server in self.servers:
                with suppress(SamplerError):  # a server that has gone holds nothing
                    server.call_once("POST", "/v1/unload_lora_adapter", {"lora_name": self.adapter})
            shutil.rmtree(self.folder / self.adapter, ignore_errors=True)


class Nccl(Route):
    """vLLM's own protocol, with its own sender: a group of the first rank and each server's workers."""

    def send(self, label: str) -> None:
        for sender in self._senders:
            self.site.ranks.together(partial(self._send, sender))

    def close(self) -> None:
        for sender in vars(self).get("_senders", ()):
            sender.shutdown()

    def _send(self, sender: Any) -> None:
        sender.source.named = named = shipping.whole(self.weights, self.site.dtype)
        try:
            sender.send_weights()
        finally:
            for _ in named if self.weights.sharding else ():  # the other ranks are gathering the rest
                pass

    @cached_property
    def _senders(self) -> list[Any]:
        need_vllm("engine.sync: nccl")
        source, senders = _source(shipping.whole(self.weights, self.site.dtype)), list[Any]()
        for server, port in zip(self.servers, self.ports or [0] * len(self.servers), strict=True):
            self.site.ranks.together(partial(self._connect, server, port, source, senders))
        return senders

    def _connect(self, server: Connection, port: int, source: Any, senders: list[Any]) -> None:
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        address, port = _facing(server.url, port) if self.site.ranks.is_first else ("", 0)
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


def _source(named: shipping.Named) -> Any:
    """A `WeightSource` for tensors like `named`. vLLM 0.33 changed how one is listed and iterated."""
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

    listed = [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in named]

    class Source(WeightSource):  # type: ignore[misc]
        named: shipping.Named  # set for each transfer

        def iter_full(self) -> shipping.Named:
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
