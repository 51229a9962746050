"""Reads rows from Excel and OpenDocument workbooks. Every cell becomes text, as in a CSV file."""

import datetime
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from covey.data import splits
from covey.data.columns import PROMPTS, fold_name
from covey.data.readers import tables
from covey.errors import InputError, first_line, suggest
from covey.notices import warn_unread


def read(
    path: Path, prompts: Collection[str], sheet: str | None, split: str, defaults: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    """Reads the rows of the named sheet, or else of the visible sheets that hold prompts and belong to the split."""
    try:
        # Given a file and not its name, calamine tells the format by the content.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = {name: workbook.get_sheet_by_name(name) for name in _sheet_names(workbook, path, sheet)}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {first_line(error)}. Save the rows as CSV.") from None
    headers = {}
    for name, cells in sheets.items():
        if header := tables.find_header(list(islice(_read_records(cells), tables.HEADER_SAMPLE)), prompts):
            headers[name] = header
    for name in _choose_sheets(headers, path, split, defaults):
        yield from tables.read_rows(_read_records(sheets[name]), headers[name], f"{path}, sheet '{name}', row")


def _sheet_names(workbook: CalamineWorkbook, path: Path, asked: str | None) -> list[str]:
    if asked is not None:
        if asked not in workbook.sheet_names:
            raise InputError(f"subset: {path} has no sheet '{asked}'. {suggest(asked, workbook.sheet_names)}")
        return [asked]
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    hidden = [sheet.name for sheet in sheets if sheet.visible != SheetVisibleEnum.Visible]
    warn_unread(path, hidden, "the sheet is hidden.")
    return [sheet.name for sheet in sheets if sheet.name not in hidden]


def _choose_sheets(headers: dict[str, tables.Header], path: Path, split: str, defaults: Sequence[str]) -> list[str]:
    columns = {name: {fold_name(cell) for cell in header.cells} - {""} for name, header in headers.items()}
    prompted = [name for name, header in headers.items() if header.names_prompt or columns[name] & PROMPTS]
    if prompted:
        warn_unread(path, [name for name in headers if name not in prompted], "the sheet has no prompt column.")
    by_path = {Path(name): name for name in prompted or headers}
    chosen = [by_path[each] for each in splits.select(list(by_path), split, defaults, str(path))]
    for name in chosen:
        if columns[name] != columns[chosen[0]]:  # one may be notes on the other, with a line for each of its columns
            raise InputError(
                f"{path}: the sheets '{chosen[0]}' and '{name}' have different columns. Choose one with `subset`."
            )
    return chosen


def _read_records(sheet: CalamineSheet) -> Iterator[tables.Record]:
    for number, values in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_cell_text, values))
        if any(map(str.strip, cells)):
            yield number, cells


def _cell_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):  # every number is stored as one, and a spreadsheet shows 15 digits of it
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{Decimal(f'{value:.15g}'):f}"
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.total_seconds() < 0 else ""
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value).replace("\r\n", "\n")
