"""Rows in CSV and TSV, as spreadsheets and people save them. Every cell stays the text that was typed."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median_low
from typing import Any, TextIO

from covey.data import text as texts
from covey.data.columns import folded
from covey.errors import InputError, brief

_SAMPLE = 50  # the header is among the first this many rows
_MOST_DETAILS = 4  # rows above the header that are as wide as the table, such as "Exported,today"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_FENCE = re.compile(r"```\w*")


@dataclass(frozen=True)
class _Layout:
    separator: str
    header_line: int = 0
    padded: bool = False  # a space follows each separator
    quoted: bool = True


class _TextAfterQuote(InputError):
    pass


def read(text: TextIO, name: str, prompts: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The header is the first row with one of the columns `prompts`, or failing that the first full row."""
    csv.field_size_limit(max(csv.field_size_limit(), texts.MOST_CHARACTERS + 1))
    layout = _layout(text, name, prompts)
    records = ((line, cells) for line, cells in _records(text, name, layout) if line >= layout.header_line)
    line, header = next(records, (0, []))
    columns = _columns(header, f"{name}, line {line}")
    width = _reach(columns)
    for line, cells in records:
        where = f"{name}, line {line}"
        if len(cells) < width or _reach(cells) > width:
            raise InputError(
                f"{where}: the row has {len(cells)} cell(s), but the header on line {layout.header_line} names "
                f"{width}. Give each column a cell, and put quotes around any that holds {layout.separator!r}."
            )
        row = dict(zip(columns, cells, strict=False))
        if "" in row:
            if stray := [cell for column, cell in zip(columns, cells, strict=False) if not column and cell.strip()]:
                raise InputError(f"{where}: {brief(stray[0])} is in a column without a name. Name it in the header.")
            del row[""]
        if width == 1 or cells != header:  # files joined end to end repeat their header
            yield where, row


def _columns(header: list[str], where: str) -> list[str]:
    """In lower case, but for names that only their case tells apart."""
    uses = Counter(map(folded, header))
    names = [folded(cell) if uses[folded(cell)] == 1 else cell.strip() for cell in header]
    if names and not names[0] and "index" not in names:
        names[0] = "index"  # pandas leaves its row numbers unnamed
    for name, times in Counter(names).items():
        if name and times > 1:
            raise InputError(f"{where}: the header names '{name}' twice. Rename one of them.")
    return names


def _layout(text: TextIO, name: str, prompts: Collection[str]) -> _Layout:
    declared = _SEPARATOR_LINE.fullmatch(text.readline(1000))
    tried = [_try(text, name, separator, prompts) for separator in (declared[1] if declared else ",;\t|")]
    (fit, layout), *others = sorted(tried, key=lambda pair: pair[0], reverse=True)
    if others and others[0][0] == fit and fit[-1] > 1:
        raise InputError(
            f"{name}, line {layout.header_line}: cells may be separated by {layout.separator!r} or by "
            f"{others[0][1].separator!r}. Say which in a first line such as `sep={layout.separator}`."
        )
    if layout.separator == "\t":  # scripts write tabs without any quoting, while spreadsheets quote
        try:
            for _ in _records(text, name, layout):
                pass
        except _TextAfterQuote:
            return replace(layout, quoted=False)
    return layout


def _try(text: TextIO, name: str, separator: str, prompts: Collection[str]) -> tuple[tuple[float, ...], _Layout]:
    """The best header under this separator, and how well it fits the rows below it."""
    sample: list[tuple[int, list[str]]] = []
    with suppress(InputError):  # reading the file reports it, if this separator is the right one
        sample.extend(islice(_records(text, name, _Layout(separator), lenient=True), _SAMPLE))
    best: tuple[tuple[float, ...], _Layout] = (False, False, False, 0, 0), _Layout(separator)
    rank, full_above = None, 0
    for at, (line, cells) in enumerate(sample):
        width, below = _reach(cells), [other for _, other in sample[at + 1 :]] or [cells]
        names = {folded(cell).strip('"') for cell in cells} & set(prompts)
        if full_above:  # then "question" may be a mere value, as it is when it recurs or comes late
            names -= {folded(cell) for other in below if other != cells for cell in other}
        named = bool(names) and full_above <= _MOST_DETAILS and not (full_above and at == len(sample) - 1)
        full = width >= median_low(map(_reach, below)) and all(map(str.strip, cells[1:width]))
        full_above += full
        if rank is None or (named, full) > rank:
            rank = named, full
            agreeing = sum(len(other) == len(cells) for other in below) / len(below)
            padded = len(cells) > 1 and all(cell[:1] == " " for cell in cells[1:width] or cells[1:])
            best = (named, full, width > 1, agreeing, width), _Layout(separator, line, padded)
    return best


def _records(text: TextIO, name: str, layout: _Layout, lenient: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something, with the line that it starts on."""
    start, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(texts.MOST_CHARACTERS + 1):
            size += len(line)
            if size > texts.MOST_CHARACTERS:
                raise texts.too_large(f"{name}, line {start}")
            if size == len(line):  # a row may open with a joined file's byte-order mark, or DOS's end of file
                line = line.lstrip("\ufeff\x1a")
            yield "\n" if start == 1 and _SEPARATOR_LINE.fullmatch(line) else line

    text.seek(0)
    reader = csv.reader(
        lines(),
        delimiter=layout.separator,
        skipinitialspace=layout.padded,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        strict=not lenient,
    )
    try:
        for cells in reader:
            if "".join(cells).strip() and not (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
                yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        remedy = 'Inside a quoted cell, write a quote as "".'
        if "end of data" in str(error):
            raise InputError(f"{name}, line {start}: a quote is opened and never closed. {remedy}") from None
        raise _TextAfterQuote(f"{name}, line {start}: text follows a closing quote. {remedy}") from None


def _reach(cells: list[str]) -> int:
    """How many cells there are, up to the last that holds something."""
    reach = len(cells)
    while reach and not cells[reach - 1].strip():
        reach -= 1
    return reach
