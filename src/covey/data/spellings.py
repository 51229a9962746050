"""Putting a row's messages and tools in transformers' spelling, whatever wrote and stored them."""

from contextlib import suppress
from typing import Any

from covey.data import columns
from covey.data.arrow import ColumnType, KeyOrders, Restorer, Types, shows_padding
from covey.data.messages import conversation, standard_messages, standard_tool, structured
from covey.data.shapes import MESSAGES_AS_TEXT, is_empty, schemas
from covey.errors import InputError
from covey.records import Row

_OF_MESSAGES = frozenset((*columns.PROMPTS, "rejected", "history")) - {"input_ids"}
_USUAL_ROLES = frozenset(("system", "user", "assistant", "tool", "human", "gpt"))


class Speller:
    """Respells the rows of one source. `tools` are the schemas for rows that have none of their own."""

    def __init__(self, tools: list[Any] | None) -> None:
        self._has_tools, self._orders = bool(tools), KeyOrders()
        standard = tools and _standard_tools(Restorer({}, shows_padding(tools), KeyOrders()).tools(tools, "tools"))
        self._respelt_tools = None if repr(standard) == repr(tools) else standard

    def changes(self, row: Row, types: Types) -> Row:
        """The columns that are spelt otherwise, with their new values."""
        try:
            return self._changes(row, types)
        except RecursionError:
            raise InputError("the prompt's tools or messages are nested too deeply.") from None

    def _changes(self, row: Row, types: Types) -> Row:
        cells = {}
        for name in sorted(_OF_MESSAGES & row.keys()):
            turns = _turns(row[name], name)
            if turns and (types.get(name, ColumnType()).has_json_text or not all(map(_is_usual, turns))):
                cells[name] = turns
        responses = {name: row[name] for name in columns.RESPONSES if isinstance(row.get(name), dict | list)}
        column, tools = self._own_tools(row)
        changes: Row = {"tools": self._respelt_tools} if self._respelt_tools else {}
        if not (cells or responses or tools):
            return changes
        restorer = Restorer(types, shows_padding([tools, cells]), self._orders)
        if tools:
            changes["tools"] = _standard_tools(restorer.tools(tools, column))
        for name, turns in cells.items():
            # If the column is the prompt, the error is raised when it is read as that. NumPy's arrays raise the second.
            with suppress(InputError, ValueError):
                changes[name] = standard_messages(restorer.messages(turns, name))
                if repr(changes[name]) == repr(conversation(turns)):
                    del changes[name]
        for name, cell in responses.items():
            if all(isinstance(turn, dict) and "role" in turn for turn in (cell if isinstance(cell, list) else [cell])):
                changes[name] = restorer.messages(cell, name)
        return {name: cell for name, cell in changes.items() if repr(cell) != repr(row.get(name))}

    def _own_tools(self, row: Row) -> tuple[str, list[Any]]:
        if not is_empty(row.get("tools")):
            return "tools", _listed(row["tools"])
        # OpenAI's older name for them. The column could also mean something else.
        is_text = isinstance(row.get("prompt"), str) and not MESSAGES_AS_TEXT.match(row["prompt"])
        if not (self._has_tools or is_text or is_empty(row.get("functions"))):
            with suppress(InputError):
                if any(
                    isinstance(each, dict) and {"name", "parameters"} <= each.keys()
                    for each in schemas(row["functions"])
                ):
                    return "functions", _listed(row["functions"])
        return "tools", []


def _listed(tools: Any) -> list[Any]:
    return [tools] if isinstance(tools, dict) or callable(tools) else list(structured(tools, "tools"))


def _standard_tools(tools: list[Any]) -> list[Any]:
    return [tool if callable(tool) else standard_tool(tool) for tool in schemas(tools)]


def _turns(cell: Any, column: str) -> list[Any]:
    if isinstance(cell, str) and (column in columns.CONVERSATIONS or MESSAGES_AS_TEXT.match(cell)):
        with suppress(InputError):
            cell = structured(cell, column)
    return list(cell) if isinstance(cell, list | tuple) else []


def _is_usual(turn: Any) -> bool:
    """Most messages are a role and a text, and need no further look."""
    if not (isinstance(turn, dict) and len(turn) == 2 and all(isinstance(value, str) for value in turn.values())):
        return False
    return turn.get("role", turn.get("from")) in _USUAL_ROLES and ("content" in turn or "value" in turn)
