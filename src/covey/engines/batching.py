"""Continuous batching on the fast path."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np

from covey.engines.bursts import STEPS, Bursts
from covey.engines.draft import Draft, Vocabulary
from covey.engines.draw import advance
from covey.engines.slots import ROOT, Slots
from covey.model.attention import KeyValueStore
from covey.model.layout import Span
from covey.model.paths import Packed

_PREFILL_TOKENS = {"cuda": 8192, "mps": 1024, "cpu": 1024}
_RUN = 33  # slots that a sequence takes at a time; odd, so that the runs do not compete for the same cache sets


class _Running:
    """A draft in the batch, with the slots of the tokens it has fed to the model."""

    def __init__(self, draft: Draft, slots: list[int]) -> None:
        self.draft, self.length = draft, len(slots)
        self._slots = np.empty(slots_needed(draft), np.int64)
        self._slots[: self.length] = slots
        self.spare: list[int] = []

    @property
    def path(self) -> np.ndarray:
        return self._slots[: self.length]

    @property
    def slots_to_come(self) -> int:
        return max(len(self._slots) - self.length - len(self.spare), 0)

    def reserve(self, slots: Slots, most: int) -> int:
        """Takes slots for the next tokens. Returns the position of the first."""
        start, count = self.length, min(most, self.slots_to_come)
        self._slots[start : start + count] = slots.private(count)
        self.length += count
        return start

    def feed(self, slots: Slots) -> int:
        self.spare = self.spare or slots.take(min(_RUN, self.slots_to_come))
        slot = slots.extend(
            int(self._slots[self.length - 1]) if self.length else ROOT, self.draft.last_token, self.spare
        )
        self._slots[self.length] = slot
        self.length += 1
        return slot


class ContinuousBatch:
    """Each step admits the waiting drafts that fit, adds a token to every running one, and drops those that ended.

    A draft is admitted only if the cache can hold it at its longest, so none is ever evicted halfway.
    """

    def __init__(self, path: Packed, vocabulary: Vocabulary, width: int, capacity: int, bursts: bool) -> None:
        self._path, self._vocabulary, self._width = path, vocabulary, width
        self._slots, self._store = Slots(capacity), KeyValueStore(capacity + 1)  # one for the padding of bursts
        self._may_burst = bursts
        self._running: list[_Running] = []

    def run(self, drafts: Iterable[Draft]) -> Iterator[None]:
        """Finishes the drafts, yielding after each step."""
        waiting = deque(drafts)
        bursts = self._bursts_for(waiting)
        try:
            yield from self._steps(waiting, bursts)
        finally:
            if bursts:
                bursts.close()

    def _steps(self, waiting: deque[Draft], bursts: Bursts | None) -> Iterator[None]:
        while waiting or self._running:
            self._prefill(self._admit(waiting))
            if bursts:
                starts = [row.reserve(self._slots, STEPS) for row in self._running]
                bursts.run([row.draft for row in self._running], [row.path for row in self._running], starts)
            else:
                self._decode()
            for row in self._running:
                if row.draft.finish:
                    self._slots.let_go(row.path, row.spare)
            self._running = [row for row in self._running if not row.draft.finish]
            yield

    def _bursts_for(self, drafts: deque[Draft]) -> Bursts | None:
        sampling, *others = {draft.sampling for draft in drafts}
        if not self._may_burst or others or sampling.reads_history:
            return None
        return Bursts(self._path, self._store, self._vocabulary, sampling, max(map(slots_needed, drafts)))

    def _admit(self, waiting: deque[Draft]) -> list[tuple[tuple[int, ...], Span]]:
        """Returns the prompt tokens that are new to the cache. A prompt's last token is left to `_decode`."""
        fresh, promised = [], sum(row.slots_to_come for row in self._running)
        while waiting and len(self._running) < self._width:
            prompt = waiting[0].request.prompt[:-1]
            path = self._slots.hold(prompt)
            known = len(path)
            if not self._slots.make_room(promised + slots_needed(waiting[0]) - known):
                self._slots.let_go(np.array(path, np.int64))
                break
            for token in prompt[known:]:
                path.append(self._slots.extend(path[-1] if path else ROOT, token))
            row = _Running(waiting.popleft(), path)
            self._running.append(row)
            promised += row.slots_to_come
            if known < len(prompt):
                fresh.append((prompt, Span(row.path, len(prompt) - known)))
        return fresh

    def _prefill(self, fresh: list[tuple[tuple[int, ...], Span]]) -> None:
        most = _PREFILL_TOKENS[self._path.device.type]
        tokens: list[int] = []
        spans: list[Span] = []
        for prompt, span in fresh:
            for piece in span.pieces(most):
                if len(tokens) + piece.count > most:
                    self._path.feed(tokens, spans, self._store)
                    tokens, spans = [], []
                tokens += prompt[len(piece.path) - piece.count : len(piece.path)]
                spans.append(piece)
        if spans:
            self._path.feed(tokens, spans, self._store)

    def _decode(self) -> None:
        # Drafts that are identical so far land on one slot, and are computed once.
        lanes: dict[object, list[_Running]] = defaultdict(list)
        for row in self._running:
            lanes[row.feed(self._slots), row.draft.sampling].append(row)
        leaders = [lane[0] for lane in lanes.values()]
        spans = [Span(row.path, 1) for row in leaders]
        hidden = self._path.feed([row.draft.last_token for row in leaders], spans, self._store)
        advance(
            [[row.draft for row in lane] for lane in lanes.values()], self._path.head.logits(hidden), self._vocabulary
        )


def slots_needed(draft: Draft) -> int:
    return len(draft.request.prompt) + draft.sampling.max_tokens - 1
