"""One or several stock `vllm serve` processes."""

import asyncio
import base64
import io
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch

from covey.background import EventLoop
from covey.engines.base import Engine, Progress, Request
from covey.engines.orders import Order, Orders
from covey.engines.setup import EngineSettings, Site, Terms
from covey.engines.vllm import routes
from covey.engines.vllm.connection import RESTART, Connection, Facts, root_of
from covey.engines.vllm.sampling import Translator, usual_gap, why_no_logprobs
from covey.engines.vllm.versions import need_vllm
from covey.errors import InputError, SamplerError
from covey.model import shipping
from covey.model.network import Network
from covey.model.weights import Weights
from covey.parts import Count, Located, Positive, Whole

_ROUTES: dict[str, Callable[..., routes.Route]] = {
    "adapter": routes.Adapter,
    "files": routes.Files,
    "nccl": routes.Nccl,
}
_MOST_AT_ONCE = 256  # requests of one process, each of which holds a socket


@dataclass(frozen=True)
class Server(EngineSettings):
    url: tuple[str, ...]
    sync: Literal["auto", "adapter", "files", "nccl"] = "auto"
    sync_folder: Annotated[str | None, Located(or_name=False)] = None  # None: in the run's folder
    sync_ports: tuple[Count, ...] = ()  # on the trainer's machine, one for each server's NCCL group
    bucket_mb: Count = 1024
    start_timeout: Positive = 240.0
    timeout: Positive = 1800.0  # for one request
    retries: Whole = 3
    max_gap: Positive | None = None

    is_local: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not self.url or len(set(map(root_of, self.url))) < len(self.url):
            raise InputError("url must name each server once.")
        if self.sync_ports and len(self.sync_ports) != len(self.url):
            raise InputError(f"sync_ports needs one port for each of the {len(self.url)} servers.")

    @cached_property
    def connections(self) -> list[Connection]:
        return [Connection(url, self.timeout, self.retries) for url in self.url]

    def terms(self, site: Site) -> Terms:
        if site.has_pictured_turns:
            raise InputError(
                "A server takes images only with text, so it cannot keep an episode's ids. Use `engine: vllm`."
            )
        if self.sync == "nccl":
            need_vllm("engine.sync: nccl")
        if self.sync == "adapter" and not site.has_adapter:
            raise InputError("engine.sync cannot be `adapter`, because the run trains none. Leave it out.")
        facts = self.facts(site)
        if len({each.logprobs_mode for each in facts}) > 1:
            raise InputError("engine: the servers were started with different values of --logprobs-mode.")
        if self.sync == "nccl" and any(each.transfer != "nccl" for each in facts):
            raise InputError(f"engine.sync: a server has no NCCL in its --weight-transfer-config. {RESTART}")
        is_idle = self.sync_ports and not (self.sync == "nccl" or (self.sync == "auto" and _has_nccl(site, facts)))
        cautions = ("engine.sync_ports has no effect unless the weights go over NCCL.",) * bool(is_idle)
        return Terms(why_no_logprobs(facts[0].logprobs_mode, site.sampling), cautions)

    def facts(self, site: Site) -> list[Facts]:
        def ask(server: Connection) -> Facts:
            server.wait_until_up(self.start_timeout)
            server.check(facts := server.facts(), site)
            return facts

        return site.ranks.first_does(lambda: [ask(server) for server in self.connections])

    def start(self, site: Site, weights: Weights, network: Network) -> "Remote":
        return Remote(self, site, weights)


def _has_nccl(site: Site, facts: Sequence[Facts]) -> bool:
    return site.device.type == "cuda" and all(each.transfer == "nccl" for each in facts) and bool(find_spec("vllm"))


class Remote(Engine):
    is_remote = True

    def __init__(self, settings: Server, site: Site, weights: Weights) -> None:
        self._servers, self._facts, self._ranks = settings.connections, settings.facts(site), site.ranks
        self._translator = Translator(site.vocabulary, self._facts[0].logprobs_mode)
        self._name = f"covey-{site.ranks.gather(secrets.token_hex(4))[0]}"
        self._sync = self._chosen_route(settings, site, weights)
        folder = Path(settings.sync_folder or site.folder, f".{self._name}")
        self._route = _ROUTES[self._sync](
            self._servers, site, weights, settings.bucket_mb << 20, folder, settings.sync_ports
        )
        self._version: int | None = None
        self._loop, self._gate = EventLoop("covey-vllm"), asyncio.Semaphore(_MOST_AT_ONCE)
        self._clients = [server.client() for server in self._servers]
        self.replicas, self.context = len(self._servers), min(each.context for each in self._facts)
        dtypes = {site.dtype, *(each.dtype for each in self._facts), *([torch.bfloat16] * (self._sync == "adapter"))}
        self.max_gap = settings.max_gap or usual_gap(dtypes, any(each.is_quantized for each in self._facts))

    def describe(self) -> str:
        sent = {"adapter": "the adapter", "files": "all weights in files", "nccl": "all weights over NCCL"}[self._sync]
        urls = ", ".join(server.url for server in self._servers)
        return f"vLLM {self._facts[0].version} at {urls}, given {sent} after each step"

    def load(self, version: int) -> None:
        if version == self._version:
            return
        self._version = version
        self._ranks.gather(None)  # no rank is still sampling
        self._ranks.first_does(lambda: self._tell("/pause?mode=abort"))
        try:
            self._route.send(self._label)
            self._ranks.first_does(self._seal)
        finally:
            self._ranks.first_does(lambda: self._tell("/resume"))

    def serve(self, orders: Orders, progress: Progress) -> None:
        loads, homes, seen = [0] * self.replicas, dict[tuple[int, ...], int](), 0
        turns = [(self._ranks.rank + turn) % self.replicas for turn in range(self.replicas)]
        asked: dict[Future[Any], list[Order]] = {}
        try:
            while asked or not orders.are_over:
                taken = orders.take()
                for group in _groups([order.request for order in taken]):
                    members, seen = taken[group.start : group.stop], seen + 1
                    first = members[0].request
                    server = homes.setdefault(first.kin or first.key[:-1], min(turns, key=loads.__getitem__))
                    loads[server] += len(first.prompt) + len(members) * first.sampling.max_tokens
                    asked[future := self._loop.submit(self._ask(server, first, len(members)))] = members
                    future.add_done_callback(lambda _: orders.wake())
                orders.wait()
                for future, members in list(asked.items()):
                    if all(order.is_withdrawn for order in members):
                        future.cancel()
                        del asked[future]
                    elif future.done():
                        for order, answer in zip(asked.pop(future), future.result(), strict=True):
                            order.done(self._translator.completion(order.request, *answer, self._version or 0))
                progress(1 - len(asked) / max(seen, 1))
        finally:
            for future in asked:
                future.cancel()
        self._check_labels()

    def close(self) -> None:
        self._loop.close()
        self._route.close()

    @property
    def _label(self) -> str:
        return f"{self._name}-{self._version}"

    def _chosen_route(self, settings: Server, site: Site, weights: Weights) -> str:
        obstacle = shipping.why_not_a_plain_adapter(weights)
        if not obstacle and any(each.lora_rank < weights.adapted.active_peft_config.r for each in self._facts):  # type: ignore[union-attr]
            obstacle = "a server takes no adapter of this rank (covey serve sets that from `lora`)"
        if settings.sync == "adapter" and obstacle:
            raise InputError(f"engine.sync cannot be `adapter`, because {obstacle}.")
        if settings.sync != "auto":
            return settings.sync
        if not obstacle and isinstance(site.blueprint.source, str) and not site.blueprint.sees_images:
            return "adapter"
        return "nccl" if _has_nccl(site, self._facts) else "files"

    def _tell(self, path: str, body: Any = None) -> list[Any]:
        return [server.call("POST", path, body) for server in self._servers]

    def _seal(self) -> None:
        for server, answer in zip(self._servers, self._tell("/reset_prefix_cache"), strict=True):
            if not answer["success"]:
                raise SamplerError(f"The vLLM server at {server.url} would not empty its cache of prefixes.")
        self._tell("/update_weight_version", {"new_version": self._label})

    def _check_labels(self) -> None:
        for server in self._servers:
            if server.call("GET", "/weight_info")["weight_version"] != self._label:
                raise SamplerError(
                    f"The vLLM server at {server.url} no longer holds this run's weights: it was restarted, or another "
                    "run is using it."
                )

    async def _ask(self, server: int, first: Request, count: int) -> list[tuple[Any, Any, Any, Any, str]]:
        """For each member: the prompt as it was read, the tokens, their log-probs and rivals, and why it ended."""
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
            answer = await self._servers[server].generate(self._clients[server], path, body)
        return [
            (
                choice.get("prompt_token_ids") or answer["prompt_token_ids"],
                choice["token_ids"],
                choice["logprobs"].get("token_logprobs") or [each["logprob"] for each in choice["logprobs"]["content"]],
                list(map(_by_id, choice["logprobs"].get("top_logprobs") or ())) if first.alternatives else [],
                choice["finish_reason"],
            )
            for choice in sorted(answer["choices"], key=lambda choice: choice["index"])
        ]


def _groups(requests: Sequence[Request]) -> Iterator[range]:
    """Runs of a group's members, which one request can ask for."""
    start = 0
    for end, (last, this) in enumerate(zip(requests, [*requests[1:], None], strict=False), 1):
        successor = replace(last, key=(*last.key[:-1], last.key[-1] + 1))
        if this != successor or not last.sampling.temperature:  # vLLM refuses several greedy samples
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
