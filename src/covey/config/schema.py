"""A run file's keys, for editors and for the manual. Both come from the settings' own classes."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter

from covey import parts
from covey.config.settings import Run

Schema = dict[str, Any]


def schema() -> Schema:
    """A JSON schema. It knows keys and types; what depends on other keys is left to `covey check`."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "covey run file"} | _object(Run)


def reference() -> str:
    """In Markdown."""
    opening = [
        "# Every key",
        "",
        "Written by `covey schema --markdown`. [Settings](settings.md) explains the keys. A key in brackets belongs to",
        "that choice alone. For completion and checks in an editor, run `covey schema > covey.schema.json` and start a",
        "run file with `# yaml-language-server: $schema=covey.schema.json`.",
        "",
        "| Key | Takes | Default |",
        "|---|---|---|",
    ]
    return "\n".join([*opening, *_rows(Run, "")]) + "\n"


def _of(kind: Any) -> Schema:
    hint, marks = parts.unwrap(kind)
    if parts.find_mark(marks, parts.CustomField) or hint is Any:  # type: ignore[type-abstract]
        return {}
    if choice := parts.find_mark(marks, parts.Choice):
        users = {"type": ["string", "array"], "pattern": "[.:]"}
        options = [_object(each, choice.key, {"const": name}) for name, each in choice.builtin.items()]
        own = {"type": "object", "required": [choice.key], "properties": {choice.key: users}}
        forms = [{"enum": list(choice.builtin)}, users, *options, own]
    elif dataclasses.is_dataclass(hint):
        bare = parts.field_types(hint).get(getattr(hint, "shorthand", ""))
        forms = [_object(hint), *([{"allOf": [_of(bare), {"not": {"type": "object"}}]}] if bare else [])]
        forms += [{"type": "boolean"}] * parts.allows_none(kind)
    elif get_origin(hint) is tuple and get_args(hint)[-1] is ...:
        forms = [item := _of(get_args(hint)[0]), {"type": "array", "items": item}]
    else:
        return TypeAdapter(kind).json_schema()
    return {"anyOf": [*forms, {"type": "null"}]}


def _object(kind: Any, key: str = "", name: Schema | None = None) -> Schema:
    others = getattr(kind, "other_keys", None)
    properties = {each: _of(hint) for each, hint in parts.field_types(kind).items() if each != others}
    return {
        "type": "object",
        "properties": properties | ({key: name} if key else {}),
        "additionalProperties": bool(others),
    }


def _rows(kind: Any, prefix: str) -> Iterator[str]:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name, declared in parts.field_types(kind).items():
        if name == getattr(kind, "other_keys", None):
            continue
        key, (hint, marks) = prefix + name, parts.unwrap(declared)
        if is_list := get_origin(hint) is tuple and get_args(hint)[-1] is ...:
            hint, marks = parts.unwrap(get_args(hint)[0])
        choice, is_part = parts.find_mark(marks, parts.Choice), dataclasses.is_dataclass(hint)
        takes = ", ".join(f"`{each}`" for each in choice.builtin) if choice else "keys" if is_part else _words(declared)
        takes += ", or a list" * (is_list and (is_part or bool(choice)))
        yield f"| `{key}` | {takes} | {_default(fields[name], choice)} |"
        if choice:
            rows = [list(_rows(each, f"{key}.")) for each in choice.builtin.values()]
            for row in dict.fromkeys(row for own in rows for row in own):
                users = [each for each, own in zip(choice.builtin, rows, strict=True) if row in own]
                yield row if len(users) == len(rows) else row.replace("` |", f"` ({', '.join(users)}) |", 1)
        elif is_part and (name == "data") == (not prefix and name.endswith("data")):  # its keys are listed once
            yield from _rows(hint, f"{key}.")


def _words(kind: Any) -> str:
    def each(form: Schema) -> Iterator[str]:
        if "anyOf" in form:
            yield from (word for inner in form["anyOf"] for word in each(inner))
        elif "enum" in form or "const" in form:
            yield from (f"`{value}`" for value in form.get("enum") or [form["const"]])
        elif form.get("type") != "null":
            word = str(form.get("type", "any"))
            yield {"object": "mapping", "array": "list", "string": "text"}.get(word, word)

    return ", ".join(dict.fromkeys(each(_of(kind))))


def _default(field: "dataclasses.Field[Any]", choice: parts.Choice | None) -> str:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if value is dataclasses.MISSING:
        return "required"
    if choice and value:
        return f"`{choice.name(value)}`"
    is_plain = not dataclasses.is_dataclass(value) and value not in (None, (), {})
    return f"`{value if isinstance(value, str) else json.dumps(value)}`" if is_plain else ""
