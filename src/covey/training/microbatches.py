"""Cutting an update into pieces that fit in memory."""

from collections.abc import Iterator, Sequence

from covey.model.paths import Path
from covey.records import Trajectory, Transcript


def cut(trajectories: Sequence[Trajectory], units: Sequence[list[int]], path: Path, budget: int) -> Iterator[list[int]]:
    """Lists of rows that cost at most `budget` tokens each, unless one unit alone costs more. Units stay whole."""

    def transcripts(rows: list[int]) -> list[Transcript]:
        return [transcript for row in rows for transcript in trajectories[row].transcripts]

    # Sorting brings shared prefixes together.
    ordered = sorted(((transcripts(unit), unit) for unit in units), key=lambda pair: min(map(_order, pair[0])))

    def fits(start: int, end: int) -> bool:
        return path.cost([transcript for some, _ in ordered[start:end] for transcript in some]) <= budget

    start = 0
    while start < len(ordered):
        # Gallop, then narrow: costing every length in turn would be quadratic.
        end, stride = start + 1, 1
        while stride:
            if end + stride <= len(ordered) and fits(start, end + stride):
                end, stride = end + stride, stride * 2
            else:
                stride //= 2
        yield [row for _, unit in ordered[start:end] for row in unit]
        start = end


def _order(transcript: Transcript) -> tuple[int, tuple[int, ...]]:
    return transcript.media.serial if transcript.media else 0, transcript.inputs
