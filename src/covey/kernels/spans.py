"""Which keys each query sees, when sequences share their prefixes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence.

    `path` lists where the keys of that sequence are kept, from its first token to the span's last. The span's own
    tokens are the final `count`, and each sees the path up to itself. Prefilling, decoding (a count of one) and
    training all describe their work as spans.
    """

    slots: Indices
    count: int

    @property
    def own_slots(self) -> Indices:
        return self.slots[len(self.slots) - self.count :]

    @property
    def positions(self) -> Indices:
        return np.arange(len(self.slots) - self.count, len(self.slots))

    def split(self, most: int) -> Iterator["Span"]:
        edges = [*range(len(self.slots) - self.count, len(self.slots), most), len(self.slots)]
        return (Span(self.slots[:end], end - start) for start, end in pairwise(edges))


@dataclass(frozen=True)
class PrefixTree:
    """Sequences laid end to end, with every distinct prefix once."""

    tokens: list[int]
    spans: list[Span]
    indices: list[Indices]  # per sequence, in the order given: the index in `tokens` of each of its tokens

    @classmethod
    def build(cls, sequences: Sequence[tuple[int, ...]]) -> "PrefixTree":
        tree = cls([], [], [np.empty(0, np.int64)] * len(sequences))
        previous: tuple[int, ...] = ()
        path = np.empty(0, np.int64)
        # In sorted order, no earlier sequence shares more with this one than its neighbour does.
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared = common_prefix(previous, sequence)
            fresh = len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(len(tree.tokens), len(tree.tokens) + fresh)])
            tree.tokens.extend(sequence[shared:])
            tree.indices[index] = path
            if fresh:
                tree.spans.append(Span(path, fresh))
            previous = sequence
        return tree


def count_tree_tokens(sequences: Iterable[tuple[int, ...]]) -> int:
    """The size of their tree."""
    return sum(len(this) - common_prefix(last, this) for last, this in pairwise([(), *sorted(sequences)]))


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:  # bisection keeps the comparing in C
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


@dataclass(frozen=True)
class AttentionParams:
    """How one layer turns scores into weights."""

    scale: float
    window: int | None
    cap: float | None
    sinks: Tensor | None
