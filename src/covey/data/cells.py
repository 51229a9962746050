"""Filling a function's parameter from a row, though a table's names have spaces and its numbers are text."""

import inspect
import re
from collections.abc import Collection
from typing import Any

from covey.errors import InputError, brief
from covey.records import Row

_ANNOTATION = re.compile(r"(?:Optional\[)?(int|float|bool)(?:\]| \| None)?")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MEANINGS = {"int": "a whole number", "float": "a number", "bool": "true or false"}


def column_for(parameter: str, columns: Collection[str]) -> str | None:
    """Failing its own name, the only one that differs in case and punctuation alone, as `Unit Price` does."""
    if parameter in columns:
        return parameter
    alike = [column for column in columns if _words(column) == _words(parameter)]
    return alike[0] if len(alike) == 1 else None


def kind_of(parameter: inspect.Parameter, is_batch: bool = False) -> str | None:
    """What its annotation asks a text to be read as. Annotations may themselves be text, so none is evaluated."""
    given = parameter.annotation
    text = given if isinstance(given, str) else inspect.formatannotation(given)
    match = _ANNOTATION.fullmatch(text.partition("[")[2].removesuffix("]") if is_batch else text)
    return match and match[1]


def cell_for(parameter: str, row: Row, kind: str | None) -> Any:
    column = column_for(parameter, row)
    cell = None if column is None else row[column]
    if kind is None or not isinstance(cell, str):
        return cell
    try:
        return _read(cell.strip(), kind) if cell.strip() else None
    except (KeyError, ValueError):
        raise InputError(
            f"`{column}` is {brief(cell)}, but the parameter `{parameter}: {kind}` takes {_MEANINGS[kind]}. "
            "Correct the cell, or annotate the parameter as `str`."
        ) from None


def _read(text: str, kind: str) -> float:
    if kind == "bool":
        return _TRUTHS[text.lower()]
    return float(text) if kind == "float" else int(re.sub(r"\.0*$", "", text))  # pandas may write 3 as 3.0


def _words(name: object) -> list[str]:
    return re.findall(r"[^\W_]+", str(name).lower())
