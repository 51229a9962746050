"""The KV cache: its storage, and which slot holds which token's keys and values."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from covey.kernels.spans import Indices
from covey.model.attention import KVCache

_ROOT = -1
_NO_EDGE = (-2, 0)  # of a slot that is not in the trie
_MAX_RELEASED = 8192  # sequences; repeated prompts take no new slots, so they would be kept for ever
_SLOTS_AT_A_TIME = 33  # for one sequence; odd, so that sequences do not compete for the same sets of a CPU's cache


class RadixCache:
    """A trie of tokens, with one slot of `kv` for each, so that equal prefixes are stored once.

    Slots are reference-counted. A released sequence stays in the trie until its slots are needed, except that only the
    latest `max_transient` of those released as `transient` stay.
    """

    def __init__(self, max_capacity: int) -> None:
        self.kv, self.capacity, self.max_capacity, self.max_transient = KVCache(0), 0, max_capacity, 0
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._edges: list[tuple[int, int]] = []  # slot -> (parent's slot, token)
        self._refs = np.zeros(0, np.int64)
        self.free: list[int] = []  # slots that hold nothing
        self._released, self._transient = deque[Indices](), deque[Indices]()

    def grow(self, capacity: int) -> None:
        """Enlarges the cache to `capacity` slots, if it has fewer."""
        if capacity > self.capacity:
            used = int(np.flatnonzero(self._refs).max(initial=-1)) + 1
            self.kv.grow(capacity + 1, used=used)  # one more, which the padding of CUDA graphs writes to
            self.free[:0] = reversed(range(self.capacity, capacity))
            self._refs = np.pad(self._refs, (0, capacity - self.capacity))
            self._edges += [(_ROOT, 0)] * (capacity - self.capacity)
            self.capacity = capacity

    def match_prefix(self, tokens: Sequence[int]) -> list[int]:
        """References and returns the slots of the longest cached prefix of `tokens`."""
        slots, slot = [], _ROOT
        for token in tokens:
            if (slot := self._children.get((slot, token), _ROOT)) == _ROOT:
                break
            slots.append(slot)
        self._refs[slots] += 1
        return slots

    def extend(self, parent: int, token: int, spare: list[int] | None = None) -> int:
        """References and returns the slot of `token` after `parent`. A new one comes from `spare`, if that has any."""
        edge = (parent, token)
        if edge not in self._children:
            self._children[edge] = slot = (spare or self.free).pop()
            self._edges[slot] = edge
        self._refs[self._children[edge]] += 1
        return self._children[edge]

    def allocate(self, count: int) -> list[int]:
        """Takes free slots for one sequence. They tend to be adjacent, which suits a processor's caches."""
        taken, self.free[len(self.free) - count :] = self.free[len(self.free) - count :], []
        return taken

    def allocate_private(self, count: int) -> list[int]:
        """Takes and references slots outside the trie, for tokens that are not known yet."""
        slots = self.allocate(count)
        self._refs[slots] = 1
        for slot in slots:
            self._edges[slot] = _NO_EDGE
        return slots

    def insert_private(self, table: Indices, tokens: Sequence[int]) -> None:
        """Puts a sequence's private slots in the trie, as far as `tokens` go. `table` moves to slots already there."""
        slots = table.tolist()
        start = next((at for at, slot in enumerate(slots) if self._edges[slot] == _NO_EDGE), len(slots))
        for slot in slots[start:]:  # no other sequence can have reached these
            self._children.pop(self._edges[slot], None)
            self._edges[slot] = _NO_EDGE
        for at in range(start, min(len(slots), len(tokens))):
            self._refs[slots[at]], own = 0, [slots[at]]
            table[at] = self.extend(int(table[at - 1]) if at else _ROOT, tokens[at], own)
            self.free += own

    def release(self, slots: Indices, transient: bool) -> None:
        """Makes a sequence's slots evictable."""
        (self._transient if transient else self._released).append(slots)

    def evict(self, needed: int) -> bool:
        """Evicts released sequences, oldest first, until `needed` slots are free. Returns whether they are."""
        for queue, limit in ((self._transient, self.max_transient), (self._released, _MAX_RELEASED)):
            while (len(self.free) < needed and queue) or len(queue) > limit:
                slots = queue.popleft()
                self._refs[slots] -= 1
                for slot in reversed(slots[self._refs[slots] == 0].tolist()):
                    self._children.pop(self._edges[slot], None)
                    self.free.append(slot)
        return len(self.free) >= needed


class SlotTable:
    """The slots of one running sequence, by position: a block table whose blocks hold one token."""

    def __init__(self, cache: RadixCache, tokens: Sequence[int], prefix: list[int], max_length: int) -> None:
        """Gives slots to `tokens`, of which the first are cached in the slots `prefix`."""
        slots = list(prefix)
        for token in tokens[len(prefix) :]:
            slots.append(cache.extend(slots[-1] if slots else _ROOT, token))
        self._cache, self.length, self.num_to_prefill = cache, len(slots), len(slots) - len(prefix)
        self._slots = np.empty(max_length, np.int64)
        self._slots[: self.length] = slots
        self.spare: list[int] = []  # allocated, and not used yet

    @property
    def slots(self) -> Indices:
        return self._slots[: self.length]

    @property
    def remaining(self) -> int:
        """How many more slots the sequence may allocate."""
        return max(len(self._slots) - self.length - len(self.spare), 0)

    def append(self, token: int) -> int:
        """Gives the next token a slot and returns it. Sequences that are equal so far get the same one."""
        self.spare = self.spare or self._cache.allocate(min(_SLOTS_AT_A_TIME, self.remaining))
        slot = self._cache.extend(int(self._slots[self.length - 1]) if self.length else _ROOT, token, self.spare)
        self._slots[self.length] = slot
        self.length += 1
        return slot

    def reserve(self, limit: int) -> int:
        """Appends private slots for up to `limit` tokens that are not known yet. Returns the position of the first."""
        self._cache.free += self.spare
        self.spare = []
        start, count = self.length, min(limit, self.remaining)
        self._slots[start : start + count] = self._cache.allocate_private(count)
        self.length += count
        return start
