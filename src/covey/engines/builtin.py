"""The built-in engine, which samples from the trainer's own weights."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

import torch

from covey.engines.base import Engine, Progress
from covey.engines.batching import ContinuousBatch
from covey.engines.draft import Draft, Vocabulary
from covey.engines.orders import Order, Orders
from covey.engines.setup import EngineSettings, Site
from covey.engines.stepping import PromptByPrompt
from covey.model.allocator import held_for_reuse
from covey.model.hardware import free_memory
from covey.model.network import Network
from covey.model.paths import Packed
from covey.model.weights import Weights
from covey.parts import Count

_WIDTH = {"cuda": 512, "mps": 64, "cpu": 64}
_SHARE_OF_FREE_MEMORY = 0.6

Batch = ContinuousBatch | PromptByPrompt


def usual_width(device: torch.device) -> int:
    return _WIDTH[device.type]


@dataclass(frozen=True)
class Builtin(EngineSettings):
    width: Count | None = None  # most sequences decoded at once; None suits the device

    runs_the_model: ClassVar[bool] = True

    def start(self, site: Site, weights: Weights, network: Network) -> "BuiltinEngine":
        return BuiltinEngine(network, site.vocabulary, self.width)


class BuiltinEngine(Engine):
    """The cache lives for one call of `serve`: it cannot outlive its weights, and the update gets its memory."""

    def __init__(self, network: Network, vocabulary: Vocabulary, width: int | None = None) -> None:
        self._network, self._vocabulary, self.width = network, vocabulary, width or usual_width(network.device)
        self._version = 0
        self._bytes_per_token = network.cache_bytes_per_token() if isinstance(network.path, Packed) else 0

    def load(self, version: int) -> None:
        self._version = version

    def describe(self) -> str:
        return f"built in, {self.width} sequences at a time"

    def serve(self, orders: Orders, progress: Progress) -> None:
        seen, batch = 0, self._batch(lasts=orders.is_open)
        try:
            while not orders.are_over:
                with torch.no_grad(), self._network.path.running():  # let go while idle, for other models' sake
                    while (taken := orders.take()) or len(batch):
                        seen += sum(not order.is_continuation for order in taken)
                        batch = self._step(batch, self._drafts(taken))
                        progress((seen - len(batch) + sum(draft.progress for draft in batch)) / seen)
                if orders.is_open:
                    orders.wait()
                    progress(1)
        finally:
            batch.close()

    def _drafts(self, orders: Iterable[Order]) -> list[Draft]:
        drafts = []
        for order in orders:
            try:
                drafts.append(Draft(order, self._vocabulary, self._version))
            except Exception as error:
                order.fail(error)
        return drafts

    def _step(self, batch: Batch, added: list[Draft]) -> Batch:
        """Adds the drafts and makes one step. Returns the batch, or after an error a new one without those at fault."""
        try:
            batch.add(added)
            batch.step()
            return batch
        except Exception as error:
            drafts = [draft for draft in dict.fromkeys([*batch, *batch.waiting, *added]) if not draft.is_over]
            if not drafts or not all(draft.order.can_fail_alone(error) for draft in drafts):
                raise
            batch.close()  # its cache may be half written
            if not self._fail_culprits(drafts):
                raise
        batch = self._batch(lasts=True)
        batch.add([draft for draft in drafts if not draft.is_over])
        return batch

    def _fail_culprits(self, drafts: list[Draft]) -> bool:
        """Makes one step for each caller alone, and fails those for which it raises. Returns whether there were any."""
        by_caller, found = defaultdict(list), False
        for draft in drafts:
            by_caller[draft.order.caller].append(draft)
        for own in by_caller.values():
            with closing(self._batch(lasts=True)) as alone:
                try:
                    alone.add(own)
                    alone.step()
                except Exception as error:
                    found = True
                    for draft in own:
                        draft.order.fail(error)
        return found

    def _batch(self, lasts: bool) -> Batch:
        network, path = self._network, self._network.path
        if not isinstance(path, Packed):
            return PromptByPrompt(path, self._vocabulary, self.width, cached=network.why_not_cached is None)
        free = free_memory(path.device) + (held_for_reuse() if path.device.type == "cpu" else 0)
        most = int(free * _SHARE_OF_FREE_MEMORY) // self._bytes_per_token
        return ContinuousBatch(path, self._vocabulary, self.width, most, network.bursts, lasts)
