"""One or several stock `vllm serve` processes."""

import asyncio
import base64
import io
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch

from covey.background import EventLoop
from covey.engines.base import Engine, Progress, Request
from covey.engines.request_queue import PendingRequest, RequestQueue
from covey.engines.settings import EngineContext, EngineLimits, EngineSettings
from covey.engines.vllm import lora, weight_sync
from covey.engines.vllm.connection import RESTART_HINT, Connection, ServerInfo, parse_base_url
from covey.engines.vllm.sampling import (
    RequestError,
    Translator,
    check_temperature,
    default_max_gap,
    fail_alone,
    why_no_logprobs,
)
from covey.engines.vllm.versions import import_vllm
from covey.errors import InputError, SamplerError
from covey.model.runner import ModelRunner
from covey.model.weights import Weights
from covey.parts import Count, CountOrZero, PathField, Positive

_ROUTES: dict[str, Callable[..., weight_sync.Route]] = {
    "adapter": weight_sync.Adapter,
    "files": weight_sync.Files,
    "nccl": weight_sync.Nccl,
}
_FIRST_LABEL = "default"  # of a server's weights, when it starts
_MOST_AT_ONCE = 256  # requests of one process, each of which holds a socket
# The prompt as it was read, the tokens, their log-probs, those of the likeliest tokens, and why the completion ended.
_Answer = tuple[Any, Any, Any, Any, str]


@dataclass(frozen=True)
class Server(EngineSettings):
    url: tuple[str, ...]
    sync: Literal["auto", "adapter", "files", "nccl"] = "auto"
    sync_folder: Annotated[str | None, PathField(or_name=False)] = None  # None: in the run's folder
    sync_ports: tuple[Count, ...] = ()  # on the trainer's machine, one for each server's NCCL group
    bucket_mb: Count = 1024
    start_timeout: Positive = 240.0
    timeout: Positive = 1800.0  # for one request
    retries: CountOrZero | None = None  # None: until an outage has lasted three minutes
    max_gap: Positive | None = None

    is_local: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not self.url or len(set(map(parse_base_url, self.url))) < len(self.url):
            raise InputError("url must name each server once.")
        if self.sync_ports and len(self.sync_ports) != len(self.url):
            raise InputError(f"sync_ports needs one port for each of the {len(self.url)} servers.")

    @cached_property
    def connections(self) -> list[Connection]:
        return [Connection(url, self.timeout, self.retries) for url in self.url]

    def check(self, site: EngineContext) -> EngineLimits:
        if site.has_image_episodes:
            raise InputError(
                "A server takes images only with text, so it cannot keep an episode's ids. Use `engine: vllm`."
            )
        if self.sync == "nccl":
            import_vllm("engine.sync: nccl")
        if self.sync == "adapter" and not site.has_adapter:
            raise InputError("engine.sync cannot be `adapter`, because the run trains none. Leave it out.")
        check_temperature(site.sampling)
        facts = self.facts(site)
        if len({each.logprobs_mode for each in facts}) > 1:
            raise InputError("engine: the servers were started with different values of --logprobs-mode.")
        if self.sync == "nccl" and any(each.transfer_backend != "nccl" for each in facts):
            raise InputError(f"engine.sync: a server has no NCCL in its --weight-transfer-config. {RESTART_HINT}")
        cautions = [
            f"The server at {server.url} has a key, but anyone who can reach it can change its weights. {RESTART_HINT}"
            for server, each in zip(self.connections, facts, strict=True)
            if each.has_open_routes
        ]
        if self.sync_ports and not (self.sync == "nccl" or (self.sync == "auto" and _has_nccl(site, facts))):
            cautions.append("engine.sync_ports has no effect unless the weights go over NCCL.")
        return EngineLimits(why_no_logprobs(facts[0].logprobs_mode, site.sampling), tuple(cautions))

    def facts(self, site: EngineContext) -> list[ServerInfo]:
        def ask(server: Connection) -> ServerInfo:
            server.wait_until_up(self.start_timeout)
            server.check_compatible(facts := server.fetch_info(), site)
            return facts

        return site.ranks.on_rank0(lambda: [ask(server) for server in self.connections])

    def start(self, site: EngineContext, weights: Weights, runner: ModelRunner) -> "ServerEngine":
        return ServerEngine(self, site, weights)


def _has_nccl(site: EngineContext, facts: Sequence[ServerInfo]) -> bool:
    return (
        site.device.type == "cuda"
        and all(each.transfer_backend == "nccl" for each in facts)
        and bool(find_spec("vllm"))
    )


def _hold_the_base(site: EngineContext, facts: Sequence[ServerInfo]) -> bool:
    """Whether the servers loaded the run's own model. A quantised copy has another name, and can take only adapters."""
    base = os.path.realpath(site.spec.source)
    return all(each.is_quantized or base in map(os.path.realpath, (each.source, each.model)) for each in facts)


class ServerEngine(Engine):
    """Samples on servers.

    Each server is given a label before it is sent weights, and loses it if it restarts. The label is read after every
    answer, so an answer from any other weights is never used.
    """

    is_remote = True

    def __init__(self, settings: Server, site: EngineContext, weights: Weights) -> None:
        self._servers, self._facts, self._ranks = settings.connections, settings.facts(site), site.ranks
        self._translator = Translator(site.vocabulary, self._facts[0].logprobs_mode)
        self._sync = self._chosen_route(settings, site, weights)
        self._name = f"covey-{self._sync}-{site.ranks.all_gather(secrets.token_hex(4))[0]}"
        folder = Path(settings.sync_folder or site.folder, f".{self._name}")
        self._route = _ROUTES[self._sync](
            self._servers, site, weights, settings.bucket_mb << 20, folder, settings.sync_ports
        )
        self._version: int | None = None  # None until a load has succeeded
        self._label: str | None = None
        self._loop, self._gate = EventLoop("covey-vllm"), asyncio.Semaphore(_MOST_AT_ONCE)
        self._clients = [server.client() for server in self._servers]
        self.replicas, self.context = len(self._servers), min(each.max_model_len for each in self._facts)
        dtypes = {site.dtype, *(each.dtype for each in self._facts), *([torch.bfloat16] * (self._sync == "adapter"))}
        self.max_gap = settings.max_gap or default_max_gap(dtypes, any(each.is_quantized for each in self._facts))

    def describe(self) -> str:
        sent = {"adapter": "the adapter", "files": "all weights in files", "nccl": "all weights over NCCL"}[self._sync]
        urls = ", ".join(server.url for server in self._servers)
        return f"vLLM {self._facts[0].version} at {urls}, given {sent} after each step"

    def update_weights(self, version: int) -> None:
        if version == self._version:
            return
        self._ranks.all_gather(None)  # no rank is still sampling
        if self._label:
            self._ranks.on_rank0(self._check_restarts)
        self._version, self._label = None, f"{self._name}-{version}"
        try:
            self._ranks.on_rank0(self._pause)
            self._route.send(self._label)
            self._ranks.on_rank0(self._resume)
        except Exception:
            for server in self._servers if self._ranks.is_rank0 else ():
                with suppress(SamplerError):
                    server.call_once("POST", "/resume")
            raise
        self._version = version

    def serve(self, orders: RequestQueue, progress: Progress) -> None:
        loads, homes, seen = [0] * self.replicas, dict[tuple[int, ...], int](), 0
        turns = [(self._ranks.rank + turn) % self.replicas for turn in range(self.replicas)]
        asked: dict[Future[Any], list[PendingRequest]] = {}
        try:
            while asked or not orders.are_over:
                taken = orders.take()
                for group in _groups(taken):
                    members, seen = taken[group.start : group.stop], seen + 1
                    first = members[0].request
                    kin = first.affinity_key or first.key[:-1]
                    server = homes.get(kin, min(turns, key=loads.__getitem__))
                    if first.affinity_key or not orders.is_open:  # an open queue's other keys never come again
                        homes[kin] = server
                    loads[server] += len(first.prompt) + len(members) * first.sampling.max_tokens
                    asked[future := self._loop.submit(self._ask(server, first, len(members)))] = members
                    future.add_done_callback(lambda _: orders.wake())
                orders.wait()
                for future, members in list(asked.items()):
                    if all(order.is_withdrawn for order in members):
                        future.cancel()
                        del asked[future]
                    elif future.done():
                        self._deliver(future, asked.pop(future))
                progress(1 - len(asked) / max(seen, 1))
        finally:
            for future in asked:
                future.cancel()

    def close(self) -> None:
        self._loop.close()
        self._route.close()

    def _chosen_route(self, settings: Server, site: EngineContext, weights: Weights) -> str:
        if settings.sync in ("files", "nccl"):
            return settings.sync
        obstacle = lora.why_not_applicable(weights) or self._why_servers_take_no_adapter(lora.adapter_rank(weights))
        if settings.sync == "adapter":
            if obstacle:
                raise InputError(f"engine.sync cannot be `adapter`, because {obstacle}.")
            return "adapter"
        if not obstacle and lora.is_known_to_work(site.spec, weights) and _hold_the_base(site, self._facts):
            return "adapter"
        return "nccl" if _has_nccl(site, self._facts) else "files"

    def _why_servers_take_no_adapter(self, rank: int) -> str | None:
        if any(each.max_lora_rank < rank for each in self._facts):
            return "a server takes no adapter of this rank (covey serve sets that from `lora`)"
        labels = self._ranks.on_rank0(lambda: [server.fetch_weight_version() for server in self._servers])
        if not all(label.startswith((_FIRST_LABEL, "covey-adapter-")) for label in labels):
            return "an earlier run has overwritten a server's base weights (restart it)"
        return None

    def _check_restarts(self) -> None:
        """A server that restarted between two batches may go on if it is set up as before: it is sent weights next."""
        for server, facts in zip(self._servers, self._facts, strict=True):
            label = server.fetch_weight_version()
            if label.startswith(self._name):
                continue
            if label != _FIRST_LABEL or self._sync == "nccl" or server.fetch_info() != facts:  # its NCCL group is gone
                raise _lost_weights(server)

    def _pause(self) -> None:
        for server in self._servers:
            server.call("POST", "/pause?mode=abort")
            server.call("POST", "/update_weight_version", {"new_version": self._label})

    def _resume(self) -> None:
        for server in self._servers:
            if not server.call("POST", "/reset_prefix_cache")["success"]:
                raise SamplerError(f"The vLLM server at {server.url} would not empty its cache of prefixes.")
            server.call("POST", "/resume")

    def _deliver(self, future: Future[list[_Answer]], members: list[PendingRequest]) -> None:
        assert self._version is not None
        for index, order in enumerate(members):
            try:
                order.done(self._translator.completion(order.request, *future.result()[index], version=self._version))
            except RequestError as error:
                fail_alone(order, error)

    async def _check_label(self, server: int) -> None:
        answer = await self._servers[server].call_async(self._clients[server], "GET", "/weight_info")
        if answer["weight_version"] != self._label:
            raise _lost_weights(self._servers[server])

    async def _ask(self, server: int, first: Request, count: int) -> list[_Answer]:
        """Samples `count` members of a group, from `first` on, in one request."""
        body = self._translator.fields(first) | {
            "n": count,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        body["model"] = self._route.adapter or self._facts[server].model
        async with self._gate:
            if first.media is None:
                path, body = "/v1/completions", body | {"prompt": first.prompt}
            else:  # only the chat route takes images
                path, body = "/v1/chat/completions", body | _as_chat(first.media.source())
            try:
                answer = await self._servers[server].call_async(self._clients[server], "POST", path, body)
            except RequestError:
                await self._check_label(server)  # a restarted server refuses an adapter's name
                raise
            await self._check_label(server)
        return [
            (
                choice.get("prompt_token_ids") or answer["prompt_token_ids"],
                choice["token_ids"],
                choice["logprobs"].get("token_logprobs") or [each["logprob"] for each in choice["logprobs"]["content"]],
                list(map(_by_id, choice["logprobs"].get("top_logprobs") or ())) if first.top_logprobs else [],
                choice["finish_reason"],
            )
            for choice in sorted(answer["choices"], key=lambda choice: choice["index"])
        ]


def _lost_weights(server: Connection) -> SamplerError:
    return SamplerError(
        f"The vLLM server at {server.url} no longer holds this run's weights: it was restarted, or another run is "
        "using it."
    )


def _groups(orders: Sequence[PendingRequest]) -> Iterator[range]:
    """Runs of a group's members from one caller, which one request can ask for."""
    start = 0
    for end, (order, following) in enumerate(zip(orders, [*orders[1:], None], strict=False), 1):
        last = order.request
        successor = replace(last, key=(*last.key[:-1], last.key[-1] + 1))
        continues = following is not None and (following.request, following.caller) == (successor, order.caller)
        if not continues or not last.sampling.temperature:  # vLLM refuses several greedy samples
            yield range(start, end)
            start = end


def _by_id(logprobs: dict[str, float]) -> dict[int, float]:
    return {int(name.removeprefix("token_id:")): value for name, value in logprobs.items()}


def _as_chat(source: Any) -> dict[str, Any]:
    images = iter(source.images)

    def part(given: dict[str, Any]) -> dict[str, Any]:
        if given["type"] != "image":
            return given
        next(images).save(file := io.BytesIO(), "PNG")
        return {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
        }

    messages = [message | {"content": list(map(part, message["content"]))} for message in source.messages]
    return {"messages": messages, "logprobs": True, "top_logprobs": 0, "chat_template_kwargs": source.template_keys}
