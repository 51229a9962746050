"""Reads Parquet, and undoes what Arrow does to messages and tool schemas there, in `datasets` and in pandas.

Arrow gives the mappings at one place in a column a single type. So each has the keys of all the others, as nulls and in
the order of their first appearance, and a whole number is a float if any other row has a float there.
"""

import json
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from covey.chat.messages import normalize_tool, to_plain
from covey.errors import InputError, first_line

_MAY_BE_NULL = ("default", "const")  # the keywords of a JSON Schema whose value can be a real null
_TYPED_BY_SCHEMA = (*_MAY_BE_NULL, "enum", "examples")


class ColumnType(NamedTuple):
    """A column's Arrow type, and whether its values of JSON type are still text."""

    kind: Any = None
    has_json_text: bool = False


Types = Mapping[str, ColumnType]


def column_types(schema: Any, decoded: Container[str] = ()) -> Types:
    """Returns the column types of an Arrow schema. In the `decoded` columns, `datasets` has parsed the JSON."""
    return {
        column.name: ColumnType(column.type, "arrow.json" in str(column.type) and column.name not in decoded)
        for column in schema
    }


class ArrowRow(dict[str, Any]):
    """A row that was stored by Arrow, with the types of its columns."""

    def __init__(self, cells: Mapping[str, Any], types: Types) -> None:
        super().__init__(cells)
        self.types = types


def read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    """Reads the rows of a Parquet file."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            types = column_types(file.schema_arrow)
            rows = (ArrowRow(row, types) for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def shows_padding(value: Any) -> bool:
    """Whether a value has been through Arrow: pandas then has arrays in it, and a schema has null properties."""
    if isinstance(value, Mapping):
        properties = value.get("properties")
        if isinstance(properties, Mapping) and any(each is None for each in properties.values()):
            return True
        return any(map(shows_padding, value.values()))
    return any(map(shows_padding, value)) if isinstance(value, list | tuple) else bool(getattr(value, "ndim", 0))


class KeyOrders:
    """Infers the order in which the keys of one source's mappings were written."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = defaultdict(set)
        self._are_intact: dict[tuple[str, frozenset[str]], bool] = {}

    def ordered(self, place: str, mapping: dict[str, Any], hint: Sequence[Any]) -> dict[str, Any]:
        """Reorders the keys to follow `hint`, unless they first appeared together, when Arrow kept their order."""
        key = place, frozenset(mapping)
        is_intact = self._are_intact.setdefault(key, self._seen[place].isdisjoint(mapping))
        self._seen[place].update(mapping)
        return mapping if is_intact else {name: mapping[name] for name in (*hint, *mapping) if name in mapping}


class Restorer:
    """Restores one row's cells. Where no Arrow type is known, `is_padded` says whether they have been through Arrow."""

    def __init__(self, types: Types, is_padded: bool, orders: KeyOrders) -> None:
        self._types, self._is_padded, self._orders = types, is_padded, orders
        self._parameters: dict[str, Any] = {}  # by the tool's name
        self._has_json_text = False  # of the cell that is being restored

    def tools(self, cell: Any, column: str) -> Any:
        """Restores a cell of tools. Call this first: the schemas tell which arguments of the calls are real."""
        tools = self._restore_cell(cell, column, "schema")
        for tool in tools if isinstance(tools, list) else [tools]:
            if isinstance(tool, dict) and isinstance(function := normalize_tool(tool).get("function"), dict):
                self._parameters[str(function.get("name"))] = function.get("parameters")
        return tools

    def messages(self, cell: Any, column: str) -> Any:
        """Restores a cell of messages."""
        return self._restore_cell(cell, column, "message")

    def _restore_cell(self, cell: Any, column: str, place: str) -> Any:
        kind, self._has_json_text = self._types.get(column, ColumnType())
        return self._restore(to_plain(cell), kind, place)

    def _restore(self, value: Any, kind: Any, place: str, keeps_floats: bool = False) -> Any:
        """Restores a value. `place` is what it is part of: `message`, `arguments`, `schema` or `properties`."""
        if getattr(kind, "extension_name", None) == "arrow.json":
            return json.loads(value) if self._has_json_text and isinstance(value, str) else value
        if kind is None and not self._is_padded:
            return value
        if isinstance(value, float) and value.is_integer() and not keeps_floats:
            return int(value)
        if isinstance(value, list) and hasattr(kind, "item_type"):  # a map, which has its own keys in their order
            return {key: self._restore(item, kind.item_type, place) for key, item in value}
        if isinstance(value, list):
            return [self._restore(item, getattr(kind, "value_type", None), place, keeps_floats) for item in value]
        return self._restore_mapping(value, kind, place) if isinstance(value, dict) else value

    def _restore_mapping(self, value: dict[str, Any], kind: Any, place: str) -> dict[str, Any]:
        kinds = {each.name: each.type for each in getattr(kind, "fields", ())}
        restored: dict[str, Any] = {}
        for key, item in value.items():
            if item is None:
                if _is_real_null(key, value, kinds.get(key), place):
                    restored[key] = None
            elif place == "message" and key == "arguments":
                restored[key] = self._restore_arguments(item, kinds.get(key), str(value.get("name")))
            elif place == "schema" and key == "properties":
                restored[key] = self._restore(item, kinds.get(key), "properties")
                if self._is_struct(item, kinds.get(key)):
                    restored[key] = self._orders.ordered(key, restored[key], _strings(value.get("required")))
            else:
                is_float = place == "schema" and key in _TYPED_BY_SCHEMA and "integer" not in _schema_types(value)
                inner = "schema" if place == "properties" else place
                restored[key] = self._restore(item, kinds.get(key), inner, keeps_floats=is_float)
        return restored

    def _restore_arguments(self, given: Any, kind: Any, name: str) -> Any:
        arguments = self._restore(given, kind, "arguments")
        if not self._is_struct(given, kind):
            return arguments
        schema = self._parameters.get(name)
        if not (isinstance(schema, dict) and isinstance(declared := schema.get("properties"), dict)):
            return arguments
        required = _strings(schema.get("required"))
        kept = {
            key: arguments.get(key)
            for key in given
            if given[key] is not None or (key in declared and (key in arguments or key in required))
        }
        return self._orders.ordered("arguments", kept, list(declared))

    def _is_struct(self, value: Any, kind: Any) -> bool:
        return isinstance(value, dict) and (self._is_padded if kind is None else hasattr(kind, "fields"))


def _is_real_null(key: str, mapping: dict[str, Any], kind: Any, place: str) -> bool:
    is_always_null = str(kind) == "null"  # so some row had that null as its own
    if place == "schema" and key in _MAY_BE_NULL:
        return is_always_null or (key == "default" and "null" in _schema_types(mapping))
    return place == "arguments" and is_always_null


def _schema_types(schema: dict[str, Any]) -> list[str]:
    options = [each for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for each in schema[key]]
    types = [name for each in (schema, *options) if isinstance(each, dict) for name in _strings(each.get("type"))]
    return [*types, "null"] if schema.get("nullable") else types


def _strings(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]
