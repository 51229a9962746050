"""The built-in engine, which samples from the trainer's own weights."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

import torch

from covey.engines.base import Engine, Progress
from covey.engines.builtin.fallback import PromptByPrompt
from covey.engines.builtin.scheduler import Scheduler
from covey.engines.builtin.sequence import SequenceState
from covey.engines.request_queue import PendingRequest, RequestQueue
from covey.engines.settings import EngineContext, EngineSettings
from covey.engines.vocabulary import Vocabulary
from covey.model.allocator import reusable_bytes
from covey.model.forward import PackedForward
from covey.model.hardware import free_memory
from covey.model.runner import ModelRunner
from covey.model.weights import Weights
from covey.parts import Count

_WIDTH = {"cuda": 512, "mps": 64, "cpu": 64}
_SHARE_OF_FREE_MEMORY = 0.6

Batch = Scheduler | PromptByPrompt


def default_width(device: torch.device) -> int:
    return _WIDTH[device.type]


@dataclass(frozen=True)
class Builtin(EngineSettings):
    width: Count | None = None  # most sequences decoded at once; None suits the device

    shares_model: ClassVar[bool] = True

    def start(self, site: EngineContext, weights: Weights, runner: ModelRunner) -> "BuiltinEngine":
        return BuiltinEngine(runner, site.vocabulary, site.width or self.width)


class BuiltinEngine(Engine):
    """The cache lives for one call of `serve`: it cannot outlive its weights, and the update gets its memory."""

    def __init__(self, runner: ModelRunner, vocabulary: Vocabulary, width: int | None = None) -> None:
        self._network, self._vocabulary, self.width = runner, vocabulary, width or default_width(runner.device)
        self._version = 0
        self._bytes_per_token = runner.cache_bytes_per_token() if isinstance(runner.forward, PackedForward) else 0

    def update_weights(self, version: int) -> None:
        self._version = version

    def describe(self) -> str:
        return f"built in, {self.width} sequences at a time"

    def serve(self, orders: RequestQueue, progress: Progress) -> None:
        seen, batch = 0, self._batch(lasts=orders.is_open)
        try:
            while not orders.are_over:
                with torch.no_grad(), self._network.forward.activate():  # let go while idle, for other models' sake
                    while (taken := orders.take()) or len(batch):
                        seen += sum(not order.is_continuation for order in taken)
                        batch = self._step(batch, self._drafts(taken))
                        progress((seen - len(batch) + sum(draft.progress for draft in batch)) / seen)
                if orders.is_open:
                    orders.wait()
                    progress(1)
        finally:
            batch.close()

    def _drafts(self, orders: Iterable[PendingRequest]) -> list[SequenceState]:
        drafts = []
        for order in orders:
            try:
                drafts.append(SequenceState(order, self._vocabulary, self._version))
            except Exception as error:
                order.fail(error)
        return drafts

    def _step(self, batch: Batch, added: list[SequenceState]) -> Batch:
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

    def _fail_culprits(self, drafts: list[SequenceState]) -> bool:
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
        runner, path = self._network, self._network.forward
        if not isinstance(path, PackedForward):
            return PromptByPrompt(path, self._vocabulary, self.width, cached=runner.why_not_cached is None)
        free = free_memory(path.device) + (reusable_bytes() if path.device.type == "cpu" else 0)
        most = int(free * _SHARE_OF_FREE_MEMORY) // self._bytes_per_token
        return Scheduler(path, self._vocabulary, self.width, most, runner.cuda_graphs, lasts)
