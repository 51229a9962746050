"""Continuous batching on the fast path."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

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
        slots.give_back(self.spare)
        self.spare = []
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

    A draft is admitted only if the cache can hold it at its longest, so none is ever evicted halfway. While more drafts
    may come, the cache grows up to `most` slots before it forgets anything, so that a next turn finds the last.
    """

    def __init__(self, path: Packed, vocabulary: Vocabulary, width: int, most: int, bursts: bool, lasts: bool) -> None:
        self._path, self._vocabulary, self._width, self._most = path, vocabulary, width, most
        self._slots, self._store = Slots(0), KeyValueStore(0)
        self._may_burst, self._lasts = bursts, lasts
        self._bursts: Bursts | None = None
        self._waiting: deque[Draft] = deque()
        self._running: list[_Running] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def __iter__(self) -> Iterator[Draft]:
        """The drafts that have begun."""
        return (row.draft for row in self._running)

    def add(self, drafts: Sequence[Draft]) -> None:
        """The first ones get slots for a full batch at its longest, or as many as fit."""
        self._waiting += drafts
        longest = max(map(slots_needed, drafts), default=0)
        if not self._slots.capacity:
            everything = sum(map(len, {d.request.prompt for d in drafts})) + sum(d.sampling.max_tokens for d in drafts)
            self._grow(min(everything, self._width * longest, self._most))
        self._grow(longest)

    def step(self) -> None:
        self._prefill(self._admit(self._waiting))
        if bursts := self._bursts_now():
            starts = [row.reserve(self._slots, STEPS) for row in self._running]
            bursts.run(list(self), [row.path for row in self._running], starts)
        elif self._running:
            self._decode()
        running, self._running = self._running, []
        for row in running:
            self._leave(row) if row.draft.is_over else self._running.append(row)

    def close(self) -> None:
        if self._bursts:
            self._bursts.close()

    def _leave(self, row: _Running) -> None:
        if self._lasts and self._may_burst:  # a burst may have written over a full path's last slot
            fed = [*row.draft.request.prompt, *row.draft.tokens][:-1]
            self._slots.publish(row.path, fed[: slots_needed(row.draft) - 1])
        self._slots.give_back(row.spare)
        self._slots.let_go(row.path)

    def _grow(self, capacity: int) -> None:
        if capacity > self._slots.capacity:
            self._slots.grow(capacity)
            self._store.grow(capacity + 1)  # one for the padding of bursts

    def _bursts_now(self) -> Bursts | None:
        manners = {draft.manner for draft in self} if self._may_burst else set()
        if len(manners) != 1 or (manner := manners.pop()).reads_history or any(d.request.alternatives for d in self):
            return None
        if not (self._bursts and self._bursts.suits(manner, max(map(slots_needed, self)))):
            self.close()
            longest = max(map(slots_needed, [*self, *self._waiting])) * (1 + self._lasts)
            self._bursts = Bursts(self._path, self._store, self._vocabulary, manner, longest)
        return self._bursts

    def _admit(self, waiting: deque[Draft]) -> list[tuple[tuple[int, ...], Span]]:
        """Returns the prompt tokens that are new to the cache. A prompt's last token is left to `_decode`."""
        fresh, promised = [], sum(row.slots_to_come for row in self._running)
        while waiting and len(self._running) < self._width:
            if waiting[0].is_over:
                waiting.popleft()
                continue
            prompt = waiting[0].request.prompt[:-1]
            path = self._slots.hold(prompt)
            known = len(path)
            wanted = promised + slots_needed(waiting[0]) - known
            if self._lasts and self._slots.free < wanted:
                self._grow(min(2 * self._slots.capacity + wanted, self._most))
            if not self._slots.make_room(wanted):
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
            lanes[row.feed(self._slots), row.draft.manner, len(row.draft.tokens)].append(row)
        leaders = [lane[0] for lane in lanes.values()]
        spans = [Span(row.path, 1) for row in leaders]
        hidden = self._path.feed([row.draft.last_token for row in leaders], spans, self._store)
        advance(
            [[row.draft for row in lane] for lane in lanes.values()], self._path.head.logits(hidden), self._vocabulary
        )


def slots_needed(draft: Draft) -> int:
    return len(draft.request.prompt) + draft.sampling.max_tokens - 1
