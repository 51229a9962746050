"""Which cache slot holds which token's keys."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from covey.model.layout import Indices

ROOT = -1
_NOWHERE = (-2, 0)  # the edge of a slot that is not in the trie


class Slots:
    """A trie of tokens, one slot each, so that equal prefixes share their keys wherever they come from.

    A path that was let go stays in the trie until its slots are needed.
    """

    def __init__(self, capacity: int) -> None:
        self._child: dict[tuple[int, int], int] = {}
        self._edge: list[tuple[int, int]] = [(ROOT, 0)] * capacity
        self._users = np.zeros(capacity, np.int64)
        self._free = list(reversed(range(capacity)))
        self._let_go: deque[Indices] = deque()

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

    def take(self, count: int) -> list[int]:
        """Free slots for one sequence's use. They tend to be neighbours, which a processor's caches like."""
        taken, self._free[len(self._free) - count :] = self._free[len(self._free) - count :], []
        return taken

    def let_go(self, path: Indices, spare: Sequence[int] = ()) -> None:
        self._free += spare
        self._let_go.append(path)

    def make_room(self, count: int) -> bool:
        """Whether `count` slots are free, after forgetting the oldest paths that were let go if need be."""
        while len(self._free) < count and self._let_go:
            path = self._let_go.popleft()
            self._users[path] -= 1
            for slot in reversed(path[self._users[path] == 0].tolist()):
                self._child.pop(self._edge[slot], None)
                self._free.append(slot)
        return len(self._free) >= count
