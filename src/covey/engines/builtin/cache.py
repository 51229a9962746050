"""Which cache slot holds which token's keys."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from covey.kernels.spans import Indices

ROOT = -1
_MOST_KEPT = 8192  # paths; repeated prompts take no new slots, so they would be kept for ever
_NOWHERE = (-2, 0)  # the edge of a slot that is not in the trie


class RadixCache:
    """A trie of tokens, one slot each, so that equal prefixes share their keys wherever they come from.

    A path that was let go stays in the trie until its slots are needed. Of those that were let go as `transient`,
    only the latest `most_transient` stay.
    """

    def __init__(self, capacity: int) -> None:
        self._child: dict[tuple[int, int], int] = {}
        self._edge: list[tuple[int, int]] = [(ROOT, 0)] * capacity
        self._users = np.zeros(capacity, np.int64)
        self._free = list(reversed(range(capacity)))
        self._let_go: deque[Indices] = deque()
        self._transient: deque[Indices] = deque()
        self.most_transient = 0

    @property
    def capacity(self) -> int:
        return len(self._edge)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def extent(self) -> int:
        """No slot from this one on holds a token."""
        return int(np.flatnonzero(self._users).max(initial=-1)) + 1

    def grow(self, capacity: int) -> None:
        self._free[:0] = reversed(range(self.capacity, capacity))
        self._users = np.pad(self._users, (0, capacity - self.capacity))
        self._edge += [(ROOT, 0)] * (capacity - self.capacity)

    def hold(self, tokens: Sequence[int]) -> list[int]:
        """Holds, and returns, the slots of the longest known prefix of `tokens`."""
        path, slot = [], ROOT
        for token in tokens:
            if (slot := self._child.get((slot, token), ROOT)) == ROOT:
                break
            path.append(slot)
        self._users[path] += 1
        return path

    def extend(self, parent: int, token: int, spare: list[int] | None = None) -> int:
        """Holds the slot of `token` after `parent`. A new one comes from `spare`, if that has any."""
        edge = (parent, token)
        if edge not in self._child:
            self._child[edge] = slot = (spare or self._free).pop()
            self._edge[slot] = edge
        self._users[self._child[edge]] += 1
        return self._child[edge]

    def private(self, count: int) -> list[int]:
        """Holds slots for tokens that are not known yet, and so cannot be shared."""
        slots = self.take(count)
        self._users[slots] = 1
        for slot in slots:
            self._edge[slot] = _NOWHERE
        return slots

    def publish(self, path: Indices, tokens: Sequence[int]) -> None:
        """Puts a finished path's private slots in the trie, as far as `tokens` go. It moves to slots already there."""
        slots = path.tolist()
        start = next((at for at, slot in enumerate(slots) if self._edge[slot] == _NOWHERE), len(slots))
        for slot in slots[start:]:  # no other path can have reached these
            self._child.pop(self._edge[slot], None)
            self._edge[slot] = _NOWHERE
        for at in range(start, min(len(slots), len(tokens))):
            self._users[slots[at]], own = 0, [slots[at]]
            path[at] = self.extend(int(path[at - 1]) if at else ROOT, tokens[at], own)
            self.give_back(own)

    def take(self, count: int) -> list[int]:
        """Free slots for one sequence's use. They tend to be neighbours, which a processor's caches like."""
        taken, self._free[len(self._free) - count :] = self._free[len(self._free) - count :], []
        return taken

    def give_back(self, unused: Sequence[int]) -> None:
        self._free += unused

    def let_go(self, path: Indices, transient: bool = False) -> None:
        (self._transient if transient else self._let_go).append(path)

    def make_room(self, count: int) -> bool:
        """Whether `count` slots are free, after forgetting the oldest paths that were let go if need be."""
        for paths, most in ((self._transient, self.most_transient), (self._let_go, _MOST_KEPT)):
            while (len(self._free) < count and paths) or len(paths) > most:
                self._release(paths.popleft())
        return len(self._free) >= count

    def _release(self, path: Indices) -> None:
        """Frees the slots of a held path that no other path uses."""
        self._users[path] -= 1
        for slot in reversed(path[self._users[path] == 0].tolist()):
            self._child.pop(self._edge[slot], None)
            self._free.append(slot)
