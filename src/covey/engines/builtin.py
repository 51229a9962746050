"""The built-in engine, which samples from the trainer's own weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch

from covey.engines.base import Completion, Engine, Finished, Progress, Request
from covey.engines.batching import ContinuousBatch, slots_needed
from covey.engines.draft import Draft, Vocabulary
from covey.engines.draw import advance
from covey.engines.setup import EngineSettings, Site
from covey.model.allocator import held_for_reuse
from covey.model.hardware import free_memory
from covey.model.network import Network
from covey.model.paths import Continuation, Packed
from covey.model.weights import Weights
from covey.parts import Count

_WIDTH = {"cuda": 512, "mps": 64, "cpu": 64}
_SHARE_OF_FREE_MEMORY = 0.6


def usual_width(device: torch.device) -> int:
    return _WIDTH[device.type]


@dataclass(frozen=True)
class Builtin(EngineSettings):
    width: Count | None = None  # most sequences decoded at once; None suits the device

    runs_the_model: ClassVar[bool] = True

    def start(self, site: Site, weights: Weights, network: Network) -> "BuiltinEngine":
        return BuiltinEngine(network, site.vocabulary, self.width)


class BuiltinEngine(Engine):
    """The cache lives for one call of `sample`: it cannot outlive its weights, and the update gets its memory."""

    def __init__(self, network: Network, vocabulary: Vocabulary, width: int | None = None) -> None:
        self._network, self._vocabulary, self.width = network, vocabulary, width or usual_width(network.device)
        self._version = 0
        self._bytes_per_token = network.cache_bytes_per_token() if isinstance(network.path, Packed) else 0

    def load(self, version: int) -> None:
        self._version = version

    def describe(self) -> str:
        return f"built in, {self.width} sequences at a time"

    def sample(
        self, requests: Sequence[Request], progress: Progress | None = None, finished: Finished | None = None
    ) -> list[Completion]:
        completions: dict[int, Completion] = {}

        def ended(index: int) -> None:
            completions[index] = drafts[index].complete(self._version)
            if finished:
                finished(index, completions[index])

        drafts = [Draft(request, self._vocabulary, partial(ended, index)) for index, request in enumerate(requests)]
        if not drafts:
            return []
        path = self._network.path
        with torch.no_grad(), path.running():
            if isinstance(path, Packed):
                batch = ContinuousBatch(
                    path, self._vocabulary, self.width, self._capacity(drafts), self._network.bursts
                )
                steps = batch.run(drafts)
            else:
                steps = self._prompt_by_prompt(drafts)
            for count, _ in enumerate(steps):
                if progress and count % (1 + len(drafts) // self.width) == 0:
                    progress(
                        sum(1 if d.finish else len(d.tokens) / d.sampling.max_tokens for d in drafts) / len(drafts)
                    )
        drafts.clear()  # they and `ended` refer to each other
        return [completions[index] for index in range(len(requests))]

    def _capacity(self, drafts: list[Draft]) -> int:
        """Slots for a full batch at its longest, or as many as fit."""
        longest = max(map(slots_needed, drafts))
        prompts = {draft.request.prompt for draft in drafts}
        everything = sum(map(len, prompts)) + sum(draft.sampling.max_tokens for draft in drafts)
        device = self._network.device
        free = free_memory(device) + (held_for_reuse() if device.type == "cpu" else 0)
        affordable = int(free * _SHARE_OF_FREE_MEMORY) // self._bytes_per_token
        return max(longest, min(everything, self.width * longest, affordable))

    def _prompt_by_prompt(self, drafts: list[Draft]) -> Iterator[None]:
        """The fallback. Continuations of one prompt are equally long, so the stock model needs no padding."""
        by_prompt: dict[object, list[Draft]] = defaultdict(list)
        for draft in drafts:
            by_prompt[draft.request.prompt, draft.request.media].append(draft)
        for members in by_prompt.values():
            for start in range(0, len(members), self.width):
                yield from self._continue(members[start : start + self.width])

    def _continue(self, drafts: list[Draft]) -> Iterator[None]:
        path, request = self._network.path, drafts[0].request
        continuation = Continuation(path, request.prompt, request.media, cached=self._network.why_not_cached is None)
        logits, rows = path.head.logits(continuation.hidden[:, -1]).expand(len(drafts), -1), [0] * len(drafts)
        while True:
            advance([[draft] for draft in drafts], logits, self._vocabulary)
            yield
            parents = [row for row, draft in zip(rows, drafts, strict=True) if not draft.finish]
            drafts = [draft for draft in drafts if not draft.finish]
            if not drafts:
                return
            continuation.extend(parents, torch.tensor([draft.tokens[-1:] for draft in drafts], device=path.device))
            logits, rows = path.head.logits(continuation.hidden[:, -1]), list(range(len(drafts)))
