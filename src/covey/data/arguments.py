"""Fills a function's parameters from a row, although a table's names have spaces and its numbers are text."""

import inspect
import re
from collections.abc import Collection
from typing import Any

from covey.errors import InputError, short_repr
from covey.records import Row

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_OPTIONAL_WORDS = ("typing", "Optional", "Union", "None", "NoneType")
_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false"}


def matching_columns(name: str, columns: Collection[str]) -> list[str]:
    """Lists the column of this name, or else those that differ only in case and punctuation, like `Unit Price`."""
    return [name] if name in columns else [column for column in columns if _words(column) == _words(name)]


def annotated_type(parameter: inspect.Parameter) -> str | None:
    """Returns "int", "float" or "bool" if the parameter is annotated as one of them, and otherwise None."""
    kinds = [word for word in _annotation_words(parameter) if word not in _OPTIONAL_WORDS]
    return kinds[0] if len(kinds) == 1 and kinds[0] in _EXPECTED else None


def read_argument(parameter: inspect.Parameter, row: Row) -> Any:
    """Returns the row's cell for a parameter. Text is converted to the parameter's `annotated_type`."""
    column, *others = matching_columns(parameter.name, row) or [parameter.name]
    if others:
        raise InputError(f"`{parameter.name}` could be `{column}` or `{others[0]}`. Rename one, with `data.columns`.")
    cell, kind = row.get(column), annotated_type(parameter)
    if kind is None or not isinstance(cell, str):
        return cell
    if not cell.strip() and parameter.default is not parameter.empty:
        return parameter.default
    if not cell.strip() and {"Optional", "None", "NoneType"} & set(_annotation_words(parameter)):
        return None
    whole = re.sub(r"\.0*$", "", cell.strip())  # pandas may write 3 as 3.0
    try:
        if kind == "bool":
            return _BOOLEANS[whole.lower()]
        return int(whole) if kind == "int" else float(cell)
    except (KeyError, ValueError):
        raise InputError(
            f"`{column}` is {short_repr(cell)}, but the parameter `{parameter.name}: {kind}` takes {_EXPECTED[kind]}. "
            f"Correct the cell, or annotate the parameter as `{'str' if cell.strip() else f'{kind} | None'}`."
        ) from None


def _annotation_words(parameter: inspect.Parameter) -> list[str]:
    """Splits an annotation into words. It may itself be text, so it is never evaluated."""
    return re.findall(r"\w+", inspect.formatannotation(parameter.annotation))


def _words(name: object) -> list[str]:
    return re.findall(r"[^\W_]+", str(name).lower())
