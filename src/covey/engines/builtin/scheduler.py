"""Continuous batching on the fast path."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from covey.engines.builtin.cache import ROOT, RadixCache
from covey.engines.builtin.cuda_graphs import STEPS, CudaGraphRunner
from covey.engines.builtin.sampler import advance
from covey.engines.builtin.sequence import SequenceState
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError
from covey.kernels.spans import Span
from covey.model.attention import KVCache
from covey.model.forward import PackedForward

_PREFILL_TOKENS = {"cuda": 8192, "mps": 1024, "cpu": 1024}
_RUN = 33  # slots that a sequence takes at a time; odd, so that the runs do not compete for the same cache sets
_LEAST_CHATS_KEPT = 16  # finished chat requests whose keys stay cached, for a client that continues its conversation


class _Running:
    """A draft in the batch, with the slots of the tokens it has fed to the model."""

    def __init__(self, draft: SequenceState, slots: list[int]) -> None:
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

    def reserve(self, slots: RadixCache, most: int) -> int:
        """Takes slots for the next tokens. Returns the position of the first."""
        slots.give_back(self.spare)
        self.spare = []
        start, count = self.length, min(most, self.slots_to_come)
        self._slots[start : start + count] = slots.private(count)
        self.length += count
        return start

    def feed(self, slots: RadixCache) -> int:
        self.spare = self.spare or slots.take(min(_RUN, self.slots_to_come))
        slot = slots.extend(
            int(self._slots[self.length - 1]) if self.length else ROOT, self.draft.last_token, self.spare
        )
        self._slots[self.length] = slot
        self.length += 1
        return slot


class Scheduler:
    """Each step admits the waiting drafts that fit, adds a token to every running one, and drops those that ended.

    Callers share the batch evenly. The one with the fewest running drafts is admitted first, and if there is no room, a
    caller with at least two more has one preempted. A plain batch has one caller, so it is admitted in order.

    A draft is admitted only if the cache can hold it at its longest. While more drafts may come (`lasts`), the cache
    grows up to `most` slots before it forgets an episode's turn, so that the next turn finds the last. Of other chat
    requests it keeps only the latest, so that a server's memory follows its load and not its age.
    """

    def __init__(
        self, path: PackedForward, vocabulary: Vocabulary, width: int, most: int, bursts: bool, lasts: bool
    ) -> None:
        self._path, self._vocabulary, self._width, self._most = path, vocabulary, width, most
        self._slots, self._store = RadixCache(0), KVCache(0)
        self._may_burst, self._lasts = bursts, lasts
        self._bursts: CudaGraphRunner | None = None
        self._waiting: dict[int, deque[SequenceState]] = {}  # by caller; the one that has waited longest is first
        self._running: list[_Running] = []

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values())) + len(self._running)

    def __iter__(self) -> Iterator[SequenceState]:
        """The drafts that have begun."""
        return (row.draft for row in self._running)

    @property
    def waiting(self) -> list[SequenceState]:
        return [draft for queue in self._waiting.values() for draft in queue]

    def add(self, drafts: Sequence[SequenceState]) -> None:
        """The first ones get slots for a full batch at its longest, or as many as fit."""
        drafts = [draft for draft in drafts if self._accepts(draft)]
        for draft in drafts:
            queue = self._waiting.setdefault(draft.order.caller, deque())
            queue.insert(0 if draft.order.is_continuation else len(queue), draft)
        if drafts:  # as many clients as were served at once may each come back with a next turn
            callers = len({draft.order.caller for draft in self} | self._waiting.keys())
            self._slots.most_transient = max(self._slots.most_transient, 2 * callers, _LEAST_CHATS_KEPT)
        longest = max(map(_slots_when_continued, drafts), default=0)
        if not self._slots.capacity:
            everything = sum(map(len, {d.request.prompt for d in drafts})) + sum(d.sampling.max_tokens for d in drafts)
            everything += sum(draft.request.later_tokens or 0 for draft in drafts)
            self._grow(min(everything, self._width * longest, self._most))
        self._grow(longest)

    def step(self) -> None:
        self._prefill(self._admit())
        if bursts := self._bursts_now():
            starts = [row.reserve(self._slots, STEPS) for row in self._running]
            bursts.run(list(self), [row.path for row in self._running], starts)
        elif self._running:
            self._decode()
        running, self._running = self._running, []
        for row in running:
            if row.draft.is_over:
                self._leave(row)
            else:
                self._running.append(row)

    def close(self) -> None:
        """Frees the cache, even if a traceback still refers to this batch."""
        if self._bursts:
            self._bursts.close()
        self._store.layers.clear()

    def _is_chat(self, draft: SequenceState) -> bool:
        """Whether it is a client's request outside any episode, for which the run has planned no memory."""
        return self._lasts and not draft.request.is_episode_turn

    def _accepts(self, draft: SequenceState) -> bool:
        """Fails a chat request for which the cache would have to outgrow the memory."""
        if not self._is_chat(draft) or _slots_when_continued(draft) <= self._most:
            return True
        most_tokens = draft.sampling.max_tokens + (draft.request.later_tokens or 0)
        message = (
            f"The messages ({len(draft.request.prompt)} tokens) and max_tokens ({most_tokens}) do not "
            f"fit in memory, which holds the cache of {self._most} tokens. Lower max_tokens, or shorten the messages."
        )
        draft.order.fail(InputError(message))
        return False

    def _leave(self, row: _Running) -> None:
        may_be_continued = self._lasts or row.draft.request.later_tokens is not None
        if may_be_continued and self._may_burst:  # a burst may have written over a full path's last slot
            fed = row.draft.context[:-1]
            self._slots.publish(row.path, fed[: slots_needed(row.draft) - 1])
        self._slots.give_back(row.spare)
        self._slots.let_go(row.path, transient=self._is_chat(row.draft))

    def _grow(self, capacity: int) -> None:
        if capacity > self._slots.capacity:
            self._store.grow(capacity + 1, used=self._slots.extent)  # one more for the padding of bursts
            self._slots.grow(capacity)

    def _bursts_now(self) -> CudaGraphRunner | None:
        manners = {draft.manner for draft in self} if self._may_burst else set()
        if len(manners) != 1 or (manner := manners.pop()).reads_history or any(d.request.top_logprobs for d in self):
            return None
        if not (self._bursts and self._bursts.suits(manner, max(map(slots_needed, self)))):
            if self._bursts:
                self._bursts.close()
            longest = max(map(_slots_when_continued, [*self, *self.waiting])) * (1 + self._lasts)
            self._bursts = CudaGraphRunner(self._path, self._store, self._vocabulary, manner, longest)
        return self._bursts

    def _admit(self) -> list[tuple[tuple[int, ...], Span]]:
        """Returns the tokens that are new to the cache. A draft's last token is left to `_decode`."""
        fresh: list[tuple[tuple[int, ...], Span]] = []
        if not self._waiting:
            return fresh
        shares = Counter(draft.order.caller for draft in self)
        promised = sum(row.slots_to_come for row in self._running)
        while self._waiting:
            caller = next((each for each in self._waiting if not shares[each]), None)  # spares a long queue's search
            if caller is None:
                caller = min(self._waiting, key=shares.__getitem__)
            draft = self._waiting[caller][0]
            if draft.is_over:
                self._dequeue(caller)
            elif (path := self._room_for(draft, promised)) is not None:
                self._dequeue(caller)
                tokens, known = draft.context[:-1], len(path)
                for token in tokens[known:]:
                    path.append(self._slots.extend(path[-1] if path else ROOT, token))
                self._running.append(row := _Running(draft, path))
                shares[caller] += 1
                promised += row.slots_to_come
                if known < len(tokens):
                    fresh.append((tokens, Span(row.path, len(tokens) - known)))
            elif max(shares.values(), default=0) >= shares[caller] + 2:
                # Never a draft admitted in this loop, whose keys are not computed yet: its caller then had the fewest.
                largest = max(shares, key=shares.__getitem__)
                promised -= self._preempt(largest)
                shares[largest] -= 1
            else:
                break
        return fresh

    def _dequeue(self, caller: int) -> None:
        """Removes the caller's first waiting draft. The rest go behind the other callers'."""
        queue = self._waiting.pop(caller)
        queue.popleft()
        if queue:
            self._waiting[caller] = queue

    def _room_for(self, draft: SequenceState, promised: int) -> list[int] | None:
        """Holds and returns the slots of the draft's cached prefix, if the batch and the cache have room for it."""
        if len(self._running) >= self._width:
            return None
        path = self._slots.hold(draft.context[:-1])
        wanted = promised + slots_needed(draft) - len(path)
        if self._lasts:
            self._slots.make_room(0)  # drops the paths that are too old to grow for
            if self._slots.free < wanted:
                self._grow(min(2 * self._slots.capacity + wanted, self._most))
        if self._slots.make_room(wanted):
            return path
        self._slots.let_go(np.array(path, np.int64), transient=self._is_chat(draft))
        return None

    def _preempt(self, caller: int) -> int:
        """Sends the caller's shortest running draft back to wait. Returns the slots that it was still to take."""
        row = min((row for row in self._running if row.draft.order.caller == caller), key=lambda row: row.length)
        self._running.remove(row)
        self._waiting.setdefault(caller, deque()).appendleft(row.draft)
        self._leave(row)
        return row.slots_to_come

    def _prefill(self, fresh: list[tuple[tuple[int, ...], Span]]) -> None:
        most = _PREFILL_TOKENS[self._path.device.type]
        tokens: list[int] = []
        spans: list[Span] = []
        for prompt, span in fresh:
            for piece in span.split(most):
                if len(tokens) + piece.count > most:
                    self._path.run_spans(tokens, spans, self._store)
                    tokens, spans = [], []
                tokens += prompt[len(piece.slots) - piece.count : len(piece.slots)]
                spans.append(piece)
        if spans:
            self._path.run_spans(tokens, spans, self._store)

    def _decode(self) -> None:
        # Drafts that are identical so far land on one slot, and are computed once.
        lanes: dict[object, list[_Running]] = defaultdict(list)
        for row in self._running:
            lanes[row.feed(self._slots), row.draft.manner, len(row.draft.tokens)].append(row)
        leaders = [lane[0] for lane in lanes.values()]
        spans = [Span(row.path, 1) for row in leaders]
        hidden = self._path.run_spans([row.draft.last_token for row in leaders], spans, self._store)
        advance(
            [[row.draft for row in lane] for lane in lanes.values()], self._path.head.logits(hidden), self._vocabulary
        )


def slots_needed(draft: SequenceState) -> int:
    return len(draft.request.prompt) + draft.sampling.max_tokens - 1


def _slots_when_continued(draft: SequenceState) -> int:
    return slots_needed(draft) + (draft.request.later_tokens or 0)
