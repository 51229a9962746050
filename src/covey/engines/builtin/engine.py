"""The built-in engine's loop. Each decode step schedules, runs the model and records the sampled tokens."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

import torch

from covey.engines.base import Engine, EngineCapabilities, PendingRequest, Progress, RequestQueue
from covey.engines.builtin.cache import RadixCache
from covey.engines.builtin.executor import Executor, FallbackExecutor
from covey.engines.builtin.scheduler import FallbackScheduler, Scheduler
from covey.engines.builtin.sequence import SequenceState
from covey.engines.settings import EngineContext, EngineSettings
from covey.engines.vocabulary import Vocabulary
from covey.model.allocator import reusable_bytes
from covey.model.hardware import free_memory
from covey.model.runner import ModelRunner
from covey.model.weights import Weights
from covey.parts import Count

_DEFAULT_WIDTH = {"cuda": 512, "mps": 64, "cpu": 64}
_SHARE_OF_FREE_MEMORY = 0.6  # for the KV cache


@dataclass(frozen=True)
class Builtin(EngineSettings):
    """The settings of the built-in engine."""

    width: Count | None = None  # most sequences decoded at once; None suits the device

    shares_model: ClassVar[bool] = True

    def start(self, context: EngineContext, weights: Weights, runner: ModelRunner) -> "BuiltinEngine":
        return BuiltinEngine(runner, context.vocabulary, context.width or self.width)

    def choose_width(self, device: torch.device, fitting: int, earlier: int) -> int:
        return self.width or earlier or max(1, min(_DEFAULT_WIDTH[device.type], fitting))

    def memory_remedies(self, device: torch.device, is_measured: bool) -> dict[str, bool]:
        return {"lower engine.width": is_measured and self.width is not None}


@dataclass(frozen=True)
class _Core:
    """A scheduler and the executor that shares its KV cache."""

    scheduler: Scheduler | FallbackScheduler
    executor: Executor | FallbackExecutor

    def step(self, added: list[SequenceState]) -> None:
        """Makes one decode step: schedule, run, record."""
        self.scheduler.add(added)
        admitted = self.scheduler.admit()

        self.executor.prefill(admitted)
        samples = self.executor.decode(self.scheduler.running)

        for sequence, token, logprob, entropy, top_logprobs in samples:
            sequence.add(token, logprob, entropy, top_logprobs)
        self.scheduler.remove_finished()


class BuiltinEngine(Engine):
    """Samples from the trainer's own model, so no weights are copied.

    The KV cache lasts for one `run`: it cannot outlive its weights, and the update gets its memory.
    """

    def __init__(self, runner: ModelRunner, vocabulary: Vocabulary, width: int | None = None) -> None:
        super().__init__(EngineCapabilities())
        self._runner, self._vocabulary, self.width = runner, vocabulary, width or _DEFAULT_WIDTH[runner.device.type]
        self._bytes_per_token = runner.cache_bytes_per_token() if runner.forward.packed else 0

    def update_weights(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"built in, {self.width} sequences at a time"

    def process(self, queue: RequestQueue, progress: Progress) -> None:
        seen, batch = 0, self._build_core(queue.is_open)
        try:
            while not queue.is_drained:
                with torch.no_grad(), self._runner.forward.activate():  # left while idle, so other models can run
                    while (taken := queue.take()) or batch.scheduler:
                        seen += sum(not pending.is_continuation for pending in taken)
                        batch = self._step_or_recover(batch, self._start(taken))
                        under_way = sum(len(each.tokens) / each.sampling.max_tokens for each in batch.scheduler.running)
                        progress((seen - len(batch.scheduler) + under_way) / seen)
                if queue.is_open:
                    queue.wait()
                    progress(1)
        finally:
            batch.executor.close()

    def _build_core(self, is_open: bool) -> _Core:
        runner, forward = self._runner, self._runner.forward.packed
        if forward is None:
            executor = FallbackExecutor(runner.forward, self._vocabulary, use_cache=runner.why_not_cached is None)
            return _Core(FallbackScheduler(self.width), executor)
        free = free_memory(forward.device) + (reusable_bytes() if forward.device.type == "cpu" else 0)
        cache = RadixCache(max_capacity=int(free * _SHARE_OF_FREE_MEMORY) // self._bytes_per_token)
        scheduler = Scheduler(cache, self.width, is_open=is_open, cuda_graphs=runner.cuda_graphs)
        graph_length = scheduler.max_length if runner.cuda_graphs else None
        return _Core(scheduler, Executor(forward, cache.kv, self._vocabulary, graph_length))

    def _start(self, requests: list[PendingRequest]) -> list[SequenceState]:
        sequences = []
        for pending in requests:
            try:
                sequences.append(SequenceState(pending, self._vocabulary, self.version))
            except Exception as error:
                pending.fail(error)
        return sequences

    def _step_or_recover(self, batch: _Core, added: list[SequenceState]) -> _Core:
        """Makes one step. Returns the batch, or after an error a new one without the requests that caused it."""
        try:
            batch.step(added)
            return batch
        except Exception as error:
            sequences = [each for each in dict.fromkeys([*batch.scheduler, *added]) if not each.is_finished]
            if not sequences or not all(each.pending.can_fail_alone(error) for each in sequences):
                raise
            batch.executor.close()  # its cache may be half written
            if not self._fail_faulty_callers(sequences):
                raise
        batch = self._build_core(is_open=True)
        batch.scheduler.add([each for each in sequences if not each.is_finished])
        return batch

    def _fail_faulty_callers(self, sequences: list[SequenceState]) -> bool:
        """Makes one step for each caller alone, and fails those for which it raises. Returns whether there were any."""
        by_caller, found = defaultdict(list), False
        for sequence in sequences:
            by_caller[sequence.pending.caller].append(sequence)
        for own in by_caller.values():
            alone = self._build_core(is_open=True)
            with closing(alone.executor):
                try:
                    alone.step(own)
                except Exception as error:
                    found = True
                    for sequence in own:
                        sequence.pending.fail(error)
        return found
