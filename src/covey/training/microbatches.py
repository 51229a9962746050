"""Splitting an update into micro-batches that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from covey.kernels.spans import count_tree_tokens
from covey.model.forward import Forward, PackedForward
from covey.model.shared_prefix import shared_prefix
from covey.records import Trajectory, Transcript


class _Unit(NamedTuple):
    """Completions that must stay in one micro-batch."""

    indices: list[int]
    transcripts: list[Transcript]


def split_micro_batches(
    trajectories: Sequence[Trajectory], units: Sequence[list[int]], forward: Forward, budget: int, share: bool = False
) -> Iterator[tuple[list[int], Forward]]:
    """Yields each micro-batch's indices and its forward. It has at most `budget` tokens, unless one unit has more.

    With `share`, prompts are computed apart and held, within the same budget, while their completions go through.
    Their gradient is then complete only when the iterator is exhausted.
    """
    ordered = [_Unit(unit, [each for index in unit for each in trajectories[index].transcripts]) for unit in units]
    # Sorting brings shared prefixes together.
    ordered.sort(key=lambda unit: min((t.media.serial if t.media else 0, t.inputs) for t in unit.transcripts))
    # With several transcripts in a trajectory, one's prompt holds another's completion.
    if not (share and isinstance(forward, PackedForward)) or any(len(u.transcripts) > len(u.indices) for u in ordered):
        yield from _pack(ordered, forward, budget)
        return

    def excess(transcripts: Sequence[Transcript]) -> int:
        """Prompts may take a third of the budget, or more if that saves computing a long common prefix again."""
        allowed = max(budget // 3, min(len(shared_prefix(transcripts[0])) * 3 // 2, budget * 3 // 4))
        return _prefix_tokens(transcripts) - allowed

    for section in _longest_runs(ordered, excess, 0, key=lambda unit: shared_prefix(unit.transcripts[0])):
        transcripts = _transcripts(section)
        if len(section) == 1 or forward.count_tokens(transcripts) <= budget or not _prefix_tokens(transcripts):
            yield from _pack(section, forward, budget)
        else:
            with forward.share_prefixes(transcripts) as suffix_forward:
                yield from _pack(section, suffix_forward, budget - _prefix_tokens(transcripts))


def _pack(units: list[_Unit], forward: Forward, budget: int) -> Iterator[tuple[list[int], Forward]]:
    for run in _longest_runs(units, forward.count_tokens, budget):
        yield [index for unit in run for index in unit.indices], forward


def _longest_runs(
    units: list[_Unit], cost: Callable[[list[Transcript]], int], budget: int, key: Callable[[_Unit], object] = id
) -> Iterator[list[_Unit]]:
    """Yields the longest runs within the budget. A run has at least its first unit and those with the same `key`."""
    start = 0
    while start < len(units):
        end, stride = start + 1, 1
        while end < len(units) and key(units[end]) == key(units[start]):
            end += 1
        while stride:  # exponential search: trying every length in turn would be quadratic
            if end + stride <= len(units) and cost(_transcripts(units[start : end + stride])) <= budget:
                end, stride = end + stride, stride * 2
            else:
                stride //= 2
        yield units[start:end]
        start = end


def _prefix_tokens(transcripts: Sequence[Transcript]) -> int:
    return count_tree_tokens(set(map(shared_prefix, transcripts)))


def _transcripts(units: list[_Unit]) -> list[Transcript]:
    return [transcript for unit in units for transcript in unit.transcripts]
