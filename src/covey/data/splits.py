"""Choosing a split, written as `datasets` writes it: `train`, `train[:1000]`, `train[10%:]+test`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from covey.errors import InputError, suggest

_SLICE = re.compile(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


@dataclass(frozen=True)
class Slice:
    split: str = ""  # nothing: the usual one
    start: str | None = None
    stop: str | None = None

    @property
    def needs_size(self) -> bool:
        return any(end and not end.isdigit() for end in (self.start, self.stop))

    def bounds(self, size: int) -> tuple[int | None, int | None]:
        def place(end: str) -> int:
            at = round(int(end[:-1]) * size / 100) if end.endswith("%") else int(end)
            return max(size + at, 0) if at < 0 else at

        return place(self.start) if self.start else None, place(self.stop) if self.stop else None


def parse(text: str | None) -> list[Slice]:
    matches = [_SLICE.fullmatch(piece) for piece in (text or "").replace(" ", "").split("+")]
    if not all(matches):
        raise InputError(f"split cannot be '{text}'. Write it like train, train[:1000] or train[90%:]+test.")
    return [Slice(*match.groups()) for match in matches if match]


def choose(asked: str, offered: Collection[str], usual: Sequence[str], source: str) -> str:
    for name in [asked] if asked else usual:
        if name in offered:
            return name
    if not asked and len(offered) == 1:
        return next(iter(offered))
    wanted = asked or usual[0]
    raise InputError(f"split: {source} has no split '{wanted}'. {suggest(wanted, offered)}")
