"""Reads rows from CSV, TSV and Markdown tables, as spreadsheets and people save them. Every cell stays text."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TextIO

from covey import text_files as texts
from covey.data.readers import tables
from covey.errors import InputError

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_FENCE = re.compile(r"```\w*")
_MARKDOWN_RULE = re.compile(r"\s*(:?-+:?)?\s*")  # one cell of the line below a Markdown table's header
_UNESCAPED_BAR = re.compile(r"(?<!\\)\|")


@dataclass(frozen=True)
class _Layout:
    """How a text table is written."""

    separator: str
    header_line: int = 0
    padded: bool = False  # a space follows each separator
    quoted: bool = True
    is_markdown: bool = False


class _TextAfterQuote(InputError):
    """Text follows a closing quote, so the file may use no quoting."""


def read(text: TextIO, name: str, prompts: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Reads the rows of a table. Its header is found by `prompts`, the names of columns that could hold a prompt."""
    csv.field_size_limit(max(csv.field_size_limit(), texts.MAX_ROW_CHARACTERS + 1))
    layout, header = _detect_layout(text, name, prompts)
    records = (record for record in _read_records(text, name, layout) if record[0] >= layout.header_line)
    if (first := next(records, None)) is None or header is None:
        return
    if layout.is_markdown:
        next(records)  # the rule
    advice = f"Give each column a cell, and put quotes around any that holds {layout.separator!r}."
    if layout.is_markdown:
        advice = "Give each column a cell, and write a bar inside one as \\|."
    yield from tables.read_rows(records, replace(header, cells=first[1]), f"{name}, line", advice)


def _detect_layout(text: TextIO, name: str, prompts: Collection[str]) -> tuple[_Layout, tables.Header | None]:
    declared = _SEPARATOR_LINE.fullmatch(text.readline(1000))
    tried = [_try_separator(text, name, separator, prompts) for separator in (declared[1] if declared else ",;\t|")]
    (fit, layout, header), *others = sorted(tried, key=lambda each: each[0], reverse=True)
    if others and others[0][0] == fit and fit[-1] > 1:
        raise InputError(
            f"{name}, line {layout.header_line}: cells may be separated by {layout.separator!r} or by "
            f"{others[0][1].separator!r}. Say which in a first line such as `sep={layout.separator}`."
        )
    if layout.separator == "\t":  # scripts write tabs without any quoting, while spreadsheets quote
        try:
            for _ in _read_records(text, name, layout):
                pass
        except _TextAfterQuote:
            layout = replace(layout, quoted=False)
    return layout, header


def _try_separator(
    text: TextIO, name: str, separator: str, prompts: Collection[str]
) -> tuple[tuple[float, ...], _Layout, tables.Header | None]:
    """Finds the best header under a separator. Returns how well it fits the rows below, the layout and the header."""
    sample: list[tables.Record] = []
    with suppress(InputError):  # reading the file reports it, if this separator is the right one
        sample.extend(islice(_read_records(text, name, _Layout(separator), lenient=True), tables.HEADER_SAMPLE))
    if (header := tables.find_header(sample, prompts)) is None:
        return (False, False, False, 0, 0), _Layout(separator), None
    cells, width = header.cells, tables.filled_width(header.cells)
    below = [other for line, other in sample if line > header.number] or [cells]
    if separator == "|" and len(below[0]) > 1 and all(map(_MARKDOWN_RULE.fullmatch, below[0])):
        layout = _Layout(separator, header.number, quoted=False, is_markdown=True)
    else:
        padded = len(cells) > 1 and all(cell[:1] == " " for cell in cells[1:width] or cells[1:])
        layout = _Layout(separator, header.number, padded=padded)
    agreeing = sum(len(other) == len(cells) for other in below) / len(below)
    return (header.names_prompt, header.is_full, width > 1, agreeing, width), layout, header


def _read_records(text: TextIO, name: str, layout: _Layout, lenient: bool = False) -> Iterator[tables.Record]:
    """Yields each record that is not blank, with the number of the line that it starts on."""
    start, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(texts.MAX_ROW_CHARACTERS + 1):
            size += len(line)
            if size > texts.MAX_ROW_CHARACTERS:
                raise texts.row_too_large(f"{name}, line {start}")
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
            if layout.is_markdown:
                cells = _markdown_cells("|".join(cells))
            if "".join(cells).strip() and not (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
                yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        remedy = 'Inside a quoted cell, write a quote as "".'
        if "end of data" in str(error):
            raise InputError(f"{name}, line {start}: a quote is opened and never closed. {remedy}") from None
        raise _TextAfterQuote(f"{name}, line {start}: text follows a closing quote. {remedy}") from None


def _markdown_cells(line: str) -> list[str]:
    cells = _UNESCAPED_BAR.split(line.strip().removeprefix("|"))
    if not cells[-1]:  # the bar that closes the row
        cells.pop()
    return [cell.strip().replace("\\|", "|") for cell in cells]
