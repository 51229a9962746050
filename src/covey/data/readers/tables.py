"""Finds a table's header and rows among its titles, rules and totals, in a text file or a workbook alike."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median_low

from covey.data.columns import ANSWERS, KNOWN, RESPONSES, fold_name
from covey.errors import InputError, short_repr
from covey.notices import warn_once

Record = tuple[int, list[str]]  # the number of a line or row, and its cells, of which at least one holds something

HEADER_SAMPLE = 50  # the header is among the first this many records
_MAX_ROWS_ABOVE = 4  # rows above the header that are as wide as the table, such as "Exported,today"
_USUAL_NAMES = KNOWN | {*ANSWERS, *RESPONSES, "want", "id"}
_NAME = re.compile(r"[^\W\d][\w-]*( [^\W\d][\w-]*){0,2}")
_RULE = re.compile(r"[\s:+|]*([-=_*\u2014\u2500])\s*\1\s*\1[-=_*\u2014\u2500\s:+|]*")
_TOTAL_WORDS = (
    "(grand |sub-?)?totals?|sum|average|avg|mean|count|totale|totaal|totalt|summe|summa|gesamt|gesamtergebnis|suma|"
    "somme|soma|razem|celkem|összesen|(genel )?toplam|итого?|всего|合计|总计|合計|總計|합계"
)
# "Total", "Total points" or "Total: 12 rows"
_TOTAL_LABEL = re.compile(
    rf"\**({_TOTAL_WORDS})((?P<words>( [^\W\d]+){{1,2}})| ?[:(] ?(?P<count>\d{{1,9}})( [^\W\d]+)?\)?)?[:*]*",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\**[$€£¥]?(-?\d[\d,.\s]{0,30})[%€]?\**")
_THOUSANDS = re.compile(r"\s|,(?=\d{3}(?!\d))")


@dataclass(frozen=True)
class Header:
    """The record that is taken for a table's column names."""

    number: int
    cells: list[str]
    names_prompt: bool  # whether one of its names could hold a prompt
    is_full: bool  # whether it has a name for each column of the rows below
    rival: Record | None = None  # a later record that could as well be the header


def find_header(sample: Sequence[Record], prompts: Collection[str]) -> Header | None:
    """Finds the first record with one of the columns `prompts`, or else the first full one. Titles are skipped."""
    candidates: list[Header] = []
    records, full_above = [record for record in sample if not _is_rule(record[1])], 0
    for at, (number, cells) in enumerate(records):
        width, below = filled_width(cells), [other for _, other in records[at + 1 :]] or [cells]
        names = set(_names(cells)) & set(prompts)
        if full_above:  # then "question" may be a mere value, as it is when it recurs or comes late
            names -= {fold_name(cell) for other in below if other != cells for cell in other}
        named = bool(names) and full_above <= _MAX_ROWS_ABOVE and not (full_above and at == len(records) - 1)
        full = width >= median_low(map(filled_width, below)) and all(map(str.strip, cells[1:width]))
        full_above += full
        candidates.append(Header(number, cells, named, full))
    if not candidates:
        return None
    best = max(candidates, key=lambda header: (header.names_prompt, header.is_full))
    for later in candidates:
        if later.number > best.number and later.names_prompt and later.is_full >= best.is_full:
            best = _choose_header(best, later, sample, prompts)
    return best


def _choose_header(first: Header, later: Header, sample: Sequence[Record], prompts: Collection[str]) -> Header:
    """Chooses between two records that name a prompt column. The first may be a title, as "Problem,Fractions" is."""

    def likeness(header: Header) -> tuple[int, bool]:
        names = [name for name in _names(header.cells) if name]
        return sum(name in _USUAL_NAMES or name in prompts for name in names), all(map(_NAME.fullmatch, names))

    if later.cells == first.cells or likeness(later) < likeness(first):
        return first
    has_gap = first.number + 1 not in (number for number, _ in sample)
    if likeness(later) > likeness(first) or has_gap:
        return later
    return replace(first, rival=(later.number, later.cells))


def read_rows(
    records: Iterable[Record], header: Header, place: str, advice: str = ""
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the rows below the header, without repeated headers, rules and totals.

    `place` goes before a record's number, as in "a.csv, line". `advice` is for a row with the wrong number of cells.
    """
    if header.rival:
        raise InputError(
            f"{place} {header.number}: the header could be {short_repr(header.cells)}, or {short_repr(header.rival[1])}"
            " below it. If the first is a title, remove it. If the second is a prompt, move it to the end."
        )
    columns = _column_names(header, place)
    width, totals = filled_width(columns), _TotalsDetector()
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
        if totals.is_totals(cells):
            warn_once(f"{where}: leaving out the row of totals {short_repr(cells)}.")
            last = None
            continue
        if len(cells) < width or filled_width(cells) > width:
            raise InputError(
                f"{where}: the row has {len(cells)} cell(s), but the header names {width} column(s). "
                f"{advice or 'Name each column in the header.'}"
            )
        row = dict(zip(columns, cells, strict=False))
        if "" in row and (stray := [c for name, c in zip(columns, cells, strict=False) if not name and c.strip()]):
            raise InputError(f"{where}: {short_repr(stray[0])} is in a column without a name. Name it in the header.")
        row.pop("", None)
        last = number, cells
        yield where, row
    if last and _is_labelled_total(last[1]):
        raise InputError(
            f"{place} {last[0]}: the last row, {short_repr(last[1])}, looks like totals, but they are not those of the "
            "rows above. Remove it, or if it is a prompt, move it up."
        )


def _column_names(header: Header, place: str) -> list[str]:
    """Returns the header's names in lower case, except those that only their case tells apart."""
    uses = Counter(map(fold_name, header.cells))
    names = [fold_name(cell) if uses[fold_name(cell)] == 1 else cell.strip() for cell in header.cells]
    if names and not names[0] and "index" not in names:
        names[0] = "index"  # pandas leaves its row numbers unnamed
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise InputError(f"{place} {header.number}: the header names '{repeated[0]}' twice. Rename one of them.")
    return names


def filled_width(cells: list[str]) -> int:
    """Counts the cells up to the last one that is not blank."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def _names(cells: list[str]) -> list[str]:
    return [fold_name(cell).strip('"') for cell in cells]


def _is_rule(cells: list[str]) -> bool:
    """Whether the record only draws a line, as `---,---` and `=====` do."""
    return all(_RULE.fullmatch(cell) or not cell.strip() for cell in cells)


@dataclass
class _Sums:
    """The count of some rows, and the sum of each of their columns."""

    rows: int = 0
    columns: dict[int, float] = field(default_factory=lambda: defaultdict(float))

    def account_for(self, numbers: dict[int, float]) -> bool:
        """Whether each number is its column's sum or mean, or the count of rows, to within rounding."""
        is_close = partial(math.isclose, rel_tol=0.005, abs_tol=0.005)
        return self.rows > 0 and all(
            any(is_close(value, each) for each in (self.columns[column], self.columns[column] / self.rows, self.rows))
            for column, value in numbers.items()
        )


class _TotalsDetector:
    """Recognises rows of totals, by checking them against the sums of the table's columns so far."""

    def __init__(self) -> None:
        self._table, self._section = _Sums(), _Sums()

    def is_totals(self, cells: list[str]) -> bool:
        """Whether the row sums up the table, or the rows since the last totals. If it does not, it is added to them."""
        numbers = _parse_numbers(cells)
        if label := _total_label(cells):
            claimed = numbers | ({-1: float(label["count"])} if label["count"] else {})
            if claimed and (self._table.account_for(claimed) or self._section.account_for(claimed)):
                self._section = _Sums()
                return True
        for sums in (self._table, self._section):
            sums.rows += 1
            for column, value in numbers.items():
                sums.columns[column] += value
        return False


def _is_labelled_total(cells: list[str]) -> bool:
    """Whether the row is a word such as "Total", with only numbers or empty cells beside it."""
    label = _total_label(cells)
    return label is not None and not label["words"] and (len(cells) > 1 or "total" in label[0].lower())


def _total_label(cells: list[str]) -> re.Match[str] | None:
    """Matches the row's first cell that is not blank, if it names totals and only numbers follow it."""
    filled = filter(None, map(str.strip, cells))
    label = _TOTAL_LABEL.fullmatch(next(filled))
    return label if label and all(map(_NUMBER.fullmatch, filled)) else None


def _parse_numbers(cells: list[str]) -> dict[int, float]:
    numbers = {}
    for column, cell in enumerate(cells):
        if number := _NUMBER.fullmatch(cell.strip()):
            digits = _THOUSANDS.sub("", number[1]).replace(",", ".")
            numbers[column] = float(digits) if digits.count(".") < 2 else math.nan
    return numbers
