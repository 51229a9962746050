"""Reading rows as they are stored."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from covey.data.text import read_text
from covey.errors import InputError, brief
from covey.records import Row


def read(source: Any) -> Iterator[tuple[str, Row]]:
    """Each row, after the words that tell a person where to find it."""
    if isinstance(source, str):
        rows = _json_lines(Path(source))
    elif isinstance(source, Iterable):
        rows = ((f"row {number}", row) for number, row in enumerate(source, 1))
    else:
        raise InputError(f"Data must be a file or a list of rows, not {brief(source)}.")
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f'{where}: a row must be an object such as {{"prompt": "..."}}, not {brief(row)}.')
        yield where, dict(row)


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{path}, line {number}: not valid JSON: {error.msg} at column {error.colno}."
                ) from None
