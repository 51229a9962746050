"""Sampling on the model's stock forward pass, for when the fast path does not hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

import torch

from covey.engines.builtin.sampler import advance
from covey.engines.builtin.sequence import SequenceState
from covey.engines.vocabulary import Vocabulary
from covey.model.forward import Continuation, Forward


class PromptByPrompt:
    """Continuations of one prompt are equally long, so the stock model needs no padding.

    Up to `width` of them run to their end together. Callers take turns at this, so none waits for all of another's.
    """

    def __init__(self, path: Forward, vocabulary: Vocabulary, width: int, cached: bool) -> None:
        self._path, self._vocabulary, self._width, self._cached = path, vocabulary, width, cached
        self._waiting: dict[object, list[SequenceState]] = {}
        self._running: list[SequenceState] = []
        self._rows: list[int] = []
        self._continuation: Continuation | None = None

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values())) + len(self._running)

    def __iter__(self) -> Iterator[SequenceState]:
        return iter(self._running)

    @property
    def waiting(self) -> list[SequenceState]:
        return [draft for drafts in self._waiting.values() for draft in drafts]

    def add(self, drafts: Sequence[SequenceState]) -> None:
        for draft in drafts:
            self._waiting.setdefault((draft.context, draft.request.media), []).append(draft)

    def step(self) -> None:
        drafts = self._running
        if self._continuation and drafts:
            last = torch.tensor([draft.tokens[-1:] for draft in drafts], device=self._path.device)
            self._continuation.extend(self._rows, last)
            rows = list(range(len(drafts)))
        else:
            self._running = drafts = self._next()
            if not drafts:
                return
            self._continuation = Continuation(self._path, drafts[0].context, drafts[0].request.media, self._cached)
            rows = [0] * len(drafts)
        logits = self._path.head.logits(self._continuation.hidden[:, -1]).expand(len(drafts), -1)
        advance([[draft] for draft in drafts], logits, self._vocabulary)
        going = [(row, draft) for row, draft in zip(rows, drafts, strict=True) if not draft.is_over]
        self._rows, self._running = [row for row, _ in going], [draft for _, draft in going]

    def close(self) -> None:
        self._continuation = None

    def _next(self) -> list[SequenceState]:
        self.close()
        prompt, members = next(iter(self._waiting.items()))
        places = defaultdict[int, Iterator[int]](count)  # every caller's first draft, then every second one, and so on
        members = sorted((d for d in members if not d.is_over), key=lambda draft: next(places[draft.order.caller]))
        drafts, rest = members[: self._width], members[self._width :]
        if not rest or any(others[0].order.caller != rest[0].order.caller for others in self._waiting.values()):
            del self._waiting[prompt]  # so that the rest go to the back
        if rest:
            self._waiting[prompt] = rest
        return drafts
