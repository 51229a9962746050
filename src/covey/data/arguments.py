"""Filling a function's parameter from a row, though a table's names have spaces and its numbers are text."""

import inspect
import re
from collections.abc import Collection
from typing import Any

from covey.errors import InputError, short_repr
from covey.records import Row

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MEANINGS = {"int": "a whole number", "float": "a number", "bool": "true or false"}


def matching_columns(name: str, columns: Collection[str]) -> list[str]:
    """That of this name, or else those that differ from it only in case and punctuation, as `Unit Price` does."""
    return [name] if name in columns else [column for column in columns if _words(column) == _words(name)]


def annotated_type(parameter: inspect.Parameter) -> str | None:
    """What its annotation asks a text to be read as."""
    kinds = [word for word in _annotation(parameter) if word not in ("typing", "Optional", "Union", "None", "NoneType")]
    return kinds[0] if len(kinds) == 1 and kinds[0] in _MEANINGS else None


def read_argument(parameter: inspect.Parameter, row: Row) -> Any:
    column, *others = matching_columns(parameter.name, row) or [parameter.name]
    if others:
        raise InputError(f"`{parameter.name}` could be `{column}` or `{others[0]}`. Rename one, with `data.columns`.")
    cell, kind = row.get(column), annotated_type(parameter)
    if kind is None or not isinstance(cell, str):
        return cell
    if not cell.strip() and parameter.default is not parameter.empty:
        return parameter.default
    if not cell.strip() and {"Optional", "None", "NoneType"} & set(_annotation(parameter)):
        return None
    try:
        return _read(cell.strip(), kind)
    except (KeyError, ValueError):
        raise InputError(
            f"`{column}` is {short_repr(cell)}, but the parameter `{parameter.name}: {kind}` takes {_MEANINGS[kind]}. "
            f"Correct the cell, or annotate the parameter as `{'str' if cell.strip() else f'{kind} | None'}`."
        ) from None


def _read(text: str, kind: str) -> float:
    whole = re.sub(r"\.0*$", "", text)  # pandas may write 3 as 3.0
    return _TRUTHS[whole.lower()] if kind == "bool" else int(whole) if kind == "int" else float(text)


def _annotation(parameter: inspect.Parameter) -> list[str]:
    """Its words. An annotation may itself be text, so none is evaluated."""
    return re.findall(r"\w+", inspect.formatannotation(parameter.annotation))


def _words(name: object) -> list[str]:
    return re.findall(r"[^\W_]+", str(name).lower())
