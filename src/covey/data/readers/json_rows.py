"""Reads rows from JSON, whether one a line, indented, in an array, or in an array inside one object."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from covey import text_files as texts
from covey.data.columns import fold_name
from covey.errors import InputError, short_repr

_CHUNK = 1 << 18
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_COMMENT_STARTS = "/#`"  # these begin comment lines and code fences


def read(text: TextIO, name: str, prompts: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Reads the rows of a JSON file. If it is one object with none of the columns `prompts`, that may hold the rows."""
    scanner, first = _Scanner(text, name), True
    while start := scanner.peek():
        if start == "[":
            yield from _read_array(scanner)
        elif start == "," and not first:
            scanner.skip()
        else:
            where, value = scanner.where, scanner.value()
            if first and not scanner.peek() and (rows := _rows_by_column(value) or _nested_rows(value, prompts, name)):
                yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
            else:
                yield where, value
        first = False


def _read_array(scanner: "_Scanner") -> Iterator[tuple[str, Any]]:
    opened, number = scanner.where, 0
    scanner.skip()
    while (start := scanner.peek()) != "]":
        if not start:
            raise InputError(f"{opened}: not valid JSON: this array never ends. Was the file cut short?")
        if start == ",":
            scanner.skip()
        else:
            number += 1
            yield f"{scanner.where}, row {number}", scanner.value()
    scanner.skip()


def _rows_by_column(value: Any) -> list[Any] | None:
    """Returns the rows of what pandas writes by default, each column's cells by row number; otherwise None."""
    if not (isinstance(value, dict) and value and all(isinstance(cells, dict) for cells in value.values())):
        return None
    numbers = next(iter(value.values())).keys()
    if not all(map(str.isdigit, numbers)) or any(cells.keys() != numbers for cells in value.values()):
        return None
    return [{column: cells[number] for column, cells in value.items()} for number in numbers]


def _nested_rows(value: Any, prompts: Collection[str], name: str) -> list[Any] | None:
    if not isinstance(value, dict) or any(fold_name(key) in prompts for key in value):
        return None
    keys = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    keys = [key for key in keys if any(fold_name(column) in prompts for column in value[key][0])] or keys
    if len(keys) > 1:
        raise InputError(f"{name} holds several arrays of rows: {', '.join(keys)}. Save each in a file of its own.")
    return value[keys[0]] if keys else None


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        raise ValueError(f"'{next(key for key, value in pairs if made.pop(key, pairs) is pairs)}' is given twice")
    return made


class _Scanner:
    """Passes the standard decoder one value at a time, so that a large file is never in memory whole."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder(object_pairs_hook=_dict_without_duplicates).raw_decode

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Skips white space and comments, and returns the next character; empty at the end of the file."""
        while True:
            self._move_to(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at == len(self._buffer):
                if not self._read_more():
                    return ""
            elif self._buffer[self._at] not in _COMMENT_STARTS:
                return self._buffer[self._at]
            elif (end := self._buffer.find("\n", self._at)) >= 0:
                self._move_to(end)
            elif not self._read_more():
                return ""

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                may_continue = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if not (may_continue and self._read_more()):
                    raise self._input_error(error) from None
            except (ValueError, RecursionError) as error:
                reason = error if isinstance(error, ValueError) else "it is nested too deeply"
                raise InputError(f"{self.where}: not valid JSON: {reason}. Mend or remove the row.") from None
            else:
                self._move_to(end)
                return value

    def _input_error(self, error: json.JSONDecodeError) -> InputError:
        line = self._line + self._buffer.count("\n", self._at, error.pos)
        found = self._buffer[error.pos : error.pos + 30].partition("\n")[0]
        place = f"{short_repr(found)} on line {line}" if found else "the end of the line"
        return InputError(
            f"{self.where}: not valid JSON: {error.msg.removesuffix(' at')} at {place}. Mend or remove the row."
        )

    def _move_to(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held >= texts.MAX_ROW_CHARACTERS:
            raise texts.row_too_large(self.where)
        if more := self._text.read(min(max(_CHUNK, held), texts.MAX_ROW_CHARACTERS - held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
