"""The header and the rows of a table, whether it comes from a text file or a workbook."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

from covey.data.columns import ANSWERS, KNOWN, RESPONSES, folded
from covey.data.totals import Totals, is_labelled_total
from covey.errors import InputError, short_repr
from covey.notices import warn_once

Record = tuple[int, list[str]]  # the number of a line or row, and its cells, of which at least one holds something

SAMPLE = 50  # the header is among the first this many records
_MOST_DETAILS = 4  # rows above the header that are as wide as the table, such as "Exported,today"
_USUAL_NAMES = KNOWN | {*ANSWERS, *RESPONSES, "want", "id"}
_NAME = re.compile(r"[^\W\d][\w-]*( [^\W\d][\w-]*){0,2}")
_RULE = re.compile(r"[\s:+|]*([-=_*\u2014\u2500])\s*\1\s*\1[-=_*\u2014\u2500\s:+|]*")


@dataclass(frozen=True)
class Header:
    """The record that is taken for a table's column names."""

    number: int
    cells: list[str]
    names_prompt: bool  # whether one of its names could hold a prompt
    is_full: bool  # whether it has a name for each column of the rows below
    rival: Record | None = None  # a later record that could as well be the header


def find_header(sample: Sequence[Record], prompts: Collection[str]) -> Header | None:
    """The first record with one of the columns `prompts`, or else the first full one. Titles are passed over."""
    candidates: list[Header] = []
    records, full_above = [record for record in sample if not _is_rule(record[1])], 0
    for at, (number, cells) in enumerate(records):
        width, below = reach(cells), [other for _, other in records[at + 1 :]] or [cells]
        names = set(_names(cells)) & set(prompts)
        if full_above:  # then "question" may be a mere value, as it is when it recurs or comes late
            names -= {folded(cell) for other in below if other != cells for cell in other}
        named = bool(names) and full_above <= _MOST_DETAILS and not (full_above and at == len(records) - 1)
        full = width >= median_low(map(reach, below)) and all(map(str.strip, cells[1:width]))
        full_above += full
        candidates.append(Header(number, cells, named, full))
    if not candidates:
        return None
    best = max(candidates, key=lambda header: (header.names_prompt, header.is_full))
    for later in candidates:
        if later.number > best.number and later.names_prompt and later.is_full >= best.is_full:
            best = _header_of_two(best, later, sample, prompts)
    return best


def _header_of_two(first: Header, later: Header, sample: Sequence[Record], prompts: Collection[str]) -> Header:
    """Both name a prompt column. Either the first is a title, such as "Problem,Fractions", or the later is a row."""

    def likeness(header: Header) -> tuple[int, bool]:
        names = [name for name in _names(header.cells) if name]
        return sum(name in _USUAL_NAMES or name in prompts for name in names), all(map(_NAME.fullmatch, names))

    if later.cells == first.cells or likeness(later) < likeness(first):
        return first
    has_gap = first.number + 1 not in (number for number, _ in sample)
    if likeness(later) > likeness(first) or has_gap:
        return later
    return Header(first.number, first.cells, first.names_prompt, first.is_full, rival=(later.number, later.cells))


def rows(
    records: Iterable[Record], header: Header, place: str, advice: str = ""
) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows below the header, without repeated headers, rules and totals.

    `place` goes before a record's number, as in "a.csv, line". `advice` is for a row with the wrong number of cells.
    """
    if header.rival:
        raise InputError(
            f"{place} {header.number}: the header could be {short_repr(header.cells)}, or {short_repr(header.rival[1])} below "
            "it. If the first is a title, remove it. If the second is a prompt, move it to the end."
        )
    columns = column_names(header, place)
    width, totals = reach(columns), Totals()
    last: Record | None = None
    for number, cells in records:
        where = f"{place} {number}"
        if number <= header.number:
            continue
        if cells == header.cells:  # files joined end to end repeat their header
            if width == 1:
                warn_once(f"{where}: leaving out {short_repr(cells[0])}, which repeats the header.")
            continue
        if _is_rule(cells):
            if number > header.number + 1:
                warn_once(f"{where}: leaving out the rule {short_repr(' '.join(cells))}.")
            continue
        if totals.take(cells):
            warn_once(f"{where}: leaving out the row of totals {short_repr(cells)}.")
            last = None
            continue
        if len(cells) < width or reach(cells) > width:
            raise InputError(
                f"{where}: the row has {len(cells)} cell(s), but the header names {width} column(s). "
                f"{advice or 'Name each column in the header.'}"
            )
        row = dict(zip(columns, cells, strict=False))
        if "" in row:
            if stray := [cell for column, cell in zip(columns, cells, strict=False) if not column and cell.strip()]:
                raise InputError(
                    f"{where}: {short_repr(stray[0])} is in a column without a name. Name it in the header."
                )
            del row[""]
        last = number, cells
        yield where, row
    if last and is_labelled_total(last[1]):
        raise InputError(
            f"{place} {last[0]}: the last row, {short_repr(last[1])}, looks like totals, but they are not those of the "
            "rows above. Remove it, or if it is a prompt, move it up."
        )


def column_names(header: Header, place: str) -> list[str]:
    """The header's names in lower case, but for those that only their case tells apart."""
    uses = Counter(map(folded, header.cells))
    names = [folded(cell) if uses[folded(cell)] == 1 else cell.strip() for cell in header.cells]
    if names and not names[0] and "index" not in names:
        names[0] = "index"  # pandas leaves its row numbers unnamed
    for name, times in Counter(names).items():
        if name and times > 1:
            raise InputError(f"{place} {header.number}: the header names '{name}' twice. Rename one of them.")
    return names


def reach(cells: list[str]) -> int:
    """How many cells there are, up to the last that holds something."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def _names(cells: list[str]) -> list[str]:
    return [folded(cell).strip('"') for cell in cells]


def _is_rule(cells: list[str]) -> bool:
    """Whether the record only draws a line, as `---,---` and `=====` do."""
    return all(_RULE.fullmatch(cell) or not cell.strip() for cell in cells)
