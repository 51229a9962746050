"""Cutting an update into pieces that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from covey.kernels.spans import count_tree_tokens
from covey.model.forward import Forward, PackedForward
from covey.model.shared_prefix import shared_prefix
from covey.records import Trajectory, Transcript

Cost = Callable[[Sequence[Transcript]], int]


class _Unit(NamedTuple):
    rows: list[int]
    transcripts: list[Transcript]


def split_micro_batches(
    trajectories: Sequence[Trajectory], units: Sequence[list[int]], path: Forward, budget: int, trunks: bool = False
) -> Iterator[tuple[list[int], Forward]]:
    """Lists of rows of at most `budget` tokens, unless one unit alone has more, and the path to run each on.

    Units stay whole. With `trunks`, prompts are computed apart and held, within the same budget, while their
    completions go through. Their gradient is then complete only when the iterator has been used up.
    """
    ordered = [_Unit(rows, [t for row in rows for t in trajectories[row].transcripts]) for rows in units]
    ordered.sort(key=lambda unit: min(map(_order, unit.transcripts)))  # brings shared prefixes together
    is_split = any(len(unit.transcripts) > len(unit.rows) for unit in ordered)  # one's prompt holds another's answer
    if is_split or not (trunks and isinstance(path, PackedForward)):
        yield from ((_rows(part), path) for part in _runs(ordered, path.count_tokens, budget))
        return

    def excess(transcripts: Sequence[Transcript]) -> int:
        """Prompts may take a third of the budget, or more if that spares computing a long common opening again."""
        return _stems(transcripts) - max(budget // 3, min(len(shared_prefix(transcripts[0])) * 3 // 2, budget * 3 // 4))

    for section in _runs(ordered, excess, 0, same=lambda unit: shared_prefix(unit.transcripts[0])):
        transcripts = _transcripts(section)
        if len(section) == 1 or path.count_tokens(transcripts) <= budget or not _stems(transcripts):
            yield from ((_rows(part), path) for part in _runs(section, path.count_tokens, budget))
            continue
        with path.share_prefixes(transcripts) as grafted:
            left = budget - _stems(transcripts)
            yield from ((_rows(part), grafted) for part in _runs(section, grafted.count_tokens, left))


def _runs(units: list[_Unit], cost: Cost, budget: int, same: Callable[[_Unit], object] = id) -> Iterator[list[_Unit]]:
    """The longest runs within the budget. A run takes at least its first unit and those that are the `same`."""
    start = 0
    while start < len(units):
        end, stride = start + 1, 1
        while end < len(units) and same(units[end]) == same(units[start]):
            end += 1
        while stride:  # gallop, then narrow: costing every length in turn would be quadratic
            if end + stride <= len(units) and cost(_transcripts(units[start : end + stride])) <= budget:
                end, stride = end + stride, stride * 2
            else:
                stride //= 2
        yield units[start:end]
        start = end


def _stems(transcripts: Sequence[Transcript]) -> int:
    return count_tree_tokens(set(map(shared_prefix, transcripts)))


def _rows(units: list[_Unit]) -> list[int]:
    return [row for unit in units for row in unit.rows]


def _transcripts(units: list[_Unit]) -> list[Transcript]:
    return [transcript for unit in units for transcript in unit.transcripts]


def _order(transcript: Transcript) -> tuple[int, tuple[int, ...]]:
    return transcript.media.serial if transcript.media else 0, transcript.inputs
