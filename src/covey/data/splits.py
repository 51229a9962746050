"""Chooses a split, which is written as `datasets` writes it: `train`, `train[:1000]`, `train[10%:]+test`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from covey.errors import InputError, suggest
from covey.notices import warn_unread

_SLICE = re.compile(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval", "holdout", "heldout")
_SUFFIXES = {"train": "ing", "test": "ing", "eval": "uation"}
# A name that says nothing else: "train", "training_set.csv" or "train-00001-of-00004.parquet"
_ONLY_TRAIN = re.compile(r"[\W\d_]*train(ing)?[-_ ]?(data)?[-_ ]?(set)?([\W_]*\d.*|\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Slice:
    """A range of one split's rows. Each end is a count or a percentage, and may be negative."""

    split: str = ""  # empty: the default split
    start: str | None = None
    stop: str | None = None

    @property
    def needs_size(self) -> bool:
        return any(end and not end.isdigit() for end in (self.start, self.stop))

    def bounds(self, size: int) -> tuple[int | None, int | None]:
        """Returns the start and stop as indices into a split of `size` rows."""

        def index(end: str) -> int:
            at = round(int(end[:-1]) * size / 100) if end.endswith("%") else int(end)
            return max(size + at, 0) if at < 0 else at

        return index(self.start) if self.start else None, index(self.stop) if self.stop else None


def parse_slices(text: str | None) -> list[Slice]:
    """Parses the setting `split` into the slices that it joins with `+`."""
    matches = [_SLICE.fullmatch(piece) for piece in (text or "").replace(" ", "").split("+")]
    if not all(matches):
        raise InputError(f"split cannot be '{text}'. Write it like train, train[:1000] or train[90%:]+test.")
    return [Slice(*match.groups()) for match in matches if match]


def choose(asked: str, offered: Collection[str], defaults: Sequence[str], source: str) -> str:
    """Returns the split that was asked for, or else the first of the `defaults` on offer, or else the only one."""
    for name in [asked] if asked else defaults:
        if name in offered:
            return name
    if not asked and len(offered) == 1:
        return next(iter(offered))
    wanted = asked or defaults[0]
    raise InputError(f"split: {source} has no split '{wanted}'. {suggest(wanted, offered)}")


def are_divided(paths: Sequence[Path], asked: str) -> bool:
    """Whether the names of these files or sheets divide them into splits."""
    # With no other split beside it, the word in "strength_training.csv" is part of a title.
    return any(
        _find_split(path, asked) not in ("", "train") or any(map(_ONLY_TRAIN.fullmatch, path.parts)) for path in paths
    )


def select(paths: Sequence[Path], asked: str, defaults: Sequence[str], source: str) -> list[Path]:
    """Selects the files of a folder, or sheets of a workbook, that belong to a split, and warns of the others.

    A split is known by a word in the path. If the paths are not divided into splits, they are all `train`.
    """
    if not are_divided(paths, asked):
        choose(asked, ["train"], defaults, source)
        return list(paths)
    by_split: dict[str, list[Path]] = {}
    for path in paths:
        by_split.setdefault(_find_split(path, asked), []).append(path)
    unmarked = by_split.pop("", [])
    if unmarked and not asked and not by_split.keys() & set(defaults):
        raise InputError(
            f"{source} has no split '{defaults[0]}', but {unmarked[0]} and {next(iter(by_split.values()))[0]}. "
            "Name the ones to read, or choose with `split`."
        )
    split = choose(asked, by_split, defaults, source)
    chosen = by_split.pop(split)
    for other, unread in by_split.items():
        warn_unread(source, unread, f"the name says '{other}', and the split to read is '{split}'.")
    warn_unread(source, unmarked, f"the name gives no split. To have it read, put '{split}' in the name.")
    return chosen


def _find_split(path: Path, asked: str) -> str:
    """Returns the split that a path names: a folder of exactly that name, or else the word nearest the end."""
    names = list(filter(None, (asked, *_SPLITS)))
    parts = [part.lower() for part in reversed(path.parts)]
    for part, name in product([*(part for part in parts if part in names), *parts], names):
        if re.search(rf"(?<![a-z]){re.escape(name.lower())}({_SUFFIXES.get(name, '')})?(data)?(set)?(?![a-z])", part):
            return name
    return ""
