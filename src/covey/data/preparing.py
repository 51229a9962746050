"""From stored rows to usable ones: renames, then the transform, then the prompt."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from covey import plugins
from covey.data.arrow import ArrowRow
from covey.data.columns import KNOWN, RESPONSES, folded
from covey.data.reading import read
from covey.data.shapes import Shaper, with_verl_answer
from covey.data.source import Data
from covey.data.spellings import Speller
from covey.data.store import RespeltRow
from covey.errors import InputError, brief, suggest, user_code
from covey.records import Row

_PATIENCE = 10_000  # a stream whose transform drops this many rows in a row might never give one


def prepared(data: Data, usual: Sequence[str], stored: set[str]) -> Iterator[tuple[str, Row]]:
    """One source's rows and where they stand. The names of the columns as they were read are added to `stored`."""
    shape, names = Shaper(data), _renamer(data.columns)
    speller = Speller(shape.tools)
    transform = None if data.transform is None else plugins.function(data.transform, "transform")
    kept = dropped = 0
    for where, row, folder in read(data, usual):
        stored.update(row)
        types = row.types if isinstance(row, ArrowRow) else {}
        if renames := names(tuple(row)):
            types = {new: types[old] for old, new in renames if old in types}
            row = {new: row[old] for old, new in renames}
        if transform:
            with user_code(f"The transform, on {where},"):
                changes = transform(row if isinstance(data.path, str) else copy.deepcopy(row))
            if changes is None:
                dropped += 1
                if dropped >= _PATIENCE and not kept and data.lacks_length:
                    break
                continue
            if not isinstance(changes, Mapping):
                raise InputError(f"{where}: the transform must return columns or None, not {brief(changes)}.")
            row = {name: cell for name, cell in {**row, **changes}.items() if cell is not ...}
        try:
            row = _shaped(row, speller.changes(row, types), shape, folder)
        except InputError as error:
            check_renames(data, stored, only_prompt=True)
            raise InputError(f"{where}: {error}") from None
        kept += 1
        yield where, row
    if dropped and not kept:
        raise InputError(f"The transform dropped all {dropped:,} rows of {data.name}. Does it lack a `return`?")


def _shaped(row: Row, respelt: Row, shape: Shaper, folder: Path) -> Row:
    """The prompt and the tools are made from the respelt columns. Those that only fed them stay as they were."""
    shaped = with_verl_answer(shape(row | respelt, folder))
    if not respelt:
        return shaped
    shaped |= {name: row[name] for name in respelt.keys() - {"prompt", "tools", *RESPONSES}}
    try:
        return RespeltRow(shaped, original=shape(row, folder))
    except (InputError, ValueError):  # only the respelt row can be read; NumPy's arrays raise the second
        return shaped


def check_renames(data: Data, stored: set[str], only_prompt: bool = False) -> None:
    for old, new in data.columns.items():
        if folded(old) not in map(folded, stored) and (new == "prompt" or not only_prompt):
            raise InputError(f"columns: {data.name} has no column '{old}' to rename. {suggest(old, map(str, stored))}")


def _renamer(renames: dict[str, str]) -> Callable[[tuple[Any, ...]], list[tuple[Any, str]]]:
    @lru_cache(256)
    def pairs(names: tuple[Any, ...]) -> list[tuple[Any, str]]:
        """Each old name with its new one, where later pairs win; nothing if no name changes."""
        by_fold = {folded(name): name for name in names}
        found = ((old if old in names else by_fold.get(folded(old)), new) for old, new in renames.items())
        renamed = [(old, new) for old, new in found if old is not None]
        kept = [name for name in names if name not in dict(renamed)]
        # `Answer` also serves as `answer`, and keeps its name for rewards that were written for it.
        aliases = [(name, folded(name)) for name in kept if folded(name) in KNOWN and folded(name) not in kept]
        return [*((name, name) for name in kept), *aliases, *renamed] if aliases or renamed else []

    return pairs
