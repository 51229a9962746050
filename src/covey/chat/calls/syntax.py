"""The shapes that tool calls take, and how each is read. The literals in them come from `learning`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.chat.calls.values import NAME, Cursor, Unreadable, typed

Schemas = dict[str, Any]  # each function's parameters, by its name


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Parsed:
    content: str  # the text outside the calls; the whole reply if there are none
    calls: list[Call]
    fault: str | None  # for the model: why a call that it began cannot be read


def _call(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not name:
        raise Unreadable("The tool call does not name a function.")
    if not isinstance(arguments, dict):
        raise Unreadable("The arguments of a tool call must be a JSON object.")
    # NaN and lone surrogates parse, but could not be sent on or tokenised.
    json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    return Call(name, arguments)


@dataclass(frozen=True)
class Whole:
    """`{"name": "f", "arguments": {"k": 1}}`"""

    name_key: str
    arguments_key: str
    before_name: str
    after_name: str

    def read(self, cursor: Cursor, schemas: Schemas) -> Call:
        found = cursor.json()
        if not isinstance(found, dict):
            raise Unreadable("A tool call must be a JSON object.")
        keys = [key for key in (self.arguments_key, "arguments", "parameters") if key in found]
        return _call(found.get(self.name_key), found[keys[0]] if keys else {})


@dataclass(frozen=True)
class Named:
    """`f[ARGS]{"k": 1}`"""

    after_name: str

    def read(self, cursor: Cursor, schemas: Schemas) -> Call:
        name = cursor.word()
        if not cursor.take(self.after_name):
            # Models vary the header before its last tag: gpt-oss writes its channel on either side of the name.
            last = re.search(r"<[^<>]+>\s*$", self.after_name)
            if not last or "{" in cursor.until(last[0].strip()):
                raise Unreadable
        return _call(name, cursor.json())


@dataclass(frozen=True)
class Inline:
    """`f(k=1, s="x")` or `f{k:1,s:<quote>x<quote>}`"""

    after_name: str
    equals: str
    close: str
    quote: str

    def read(self, cursor: Cursor, schemas: Schemas) -> Call:
        name = cursor.word()
        cursor.need(self.after_name)
        return _call(name, cursor.pairs(self.equals, self.close, self.quote))


@dataclass(frozen=True)
class Tagged:
    """`f<key>k</key><value>1</value>`, where only the schema tells 1 from "1" unless the tags do."""

    after_name: str
    before_key: str
    before_string: str
    before_other: str
    after_value: str

    def read(self, cursor: Cursor, schemas: Schemas) -> Call:
        name, arguments = cursor.word(), {}
        cursor.need(self.after_name)
        # The template's own padding is no part of a value, but any further space is.
        left = self.before_string[len(self.before_string.rstrip()) :]
        right = self.after_value[: -len(self.after_value.lstrip())]
        while cursor.take(self.before_key):
            key = cursor.word()
            if not (is_string := cursor.take(self.before_string)):
                cursor.need(self.before_other)
            text = cursor.until(self.after_value.strip()).removeprefix(left).removesuffix(right)
            if self.before_string == self.before_other:
                arguments[key] = typed(text, _inside(schemas, name, "properties", key))
            else:
                arguments[key] = text if is_string else typed(text, None)
        return _call(name, arguments)


Body = Whole | Named | Inline | Tagged


@dataclass(frozen=True)
class Layout:
    """Calls are written `lead marker begin BODY (between BODY)* closing end`."""

    body: Body
    marker: str
    begin: str
    closing: str
    between: str = ""
    lead: str = ""
    end: str = ""  # the tag that ends the turn, which may be left in the reply if it is not an end token

    def parse(self, text: str, tools: Sequence[dict[str, Any]]) -> Parsed:
        functions = [tool.get("function", tool) for tool in tools]
        schemas = {function.get("name"): function.get("parameters") for function in functions}
        cursor = Cursor(text)
        calls: list[Call] = []
        outside, done = [], 0
        while (start := self._next(cursor, schemas, is_first=not calls)) >= 0:
            try:
                found = self._run(cursor, schemas)
            except (ValueError, RecursionError) as error:
                return Parsed(text, [], str(error if isinstance(error, Unreadable) else Unreadable()))
            header = self.lead.replace(NAME, found[0].name)
            outside.append(text[done:start].removesuffix(header))
            calls += found
            done = cursor.at
        return Parsed(("".join(outside) + text[done:]).strip() if calls else text, calls, None)

    def end_of_call(self, text: str, start: int) -> int | None:
        """Where the call ends that starts there. None if none does, or if it cannot be read."""
        cursor = Cursor(text, start)
        if self._next(cursor, {}, is_first=True) < 0:
            return None
        try:
            self._run(cursor, {})
        except (ValueError, RecursionError):
            return None
        return cursor.at

    def _next(self, cursor: Cursor, schemas: Schemas, is_first: bool) -> int:
        """Where the next call starts, with the cursor moved past its marker; -1 if there is none."""
        text, start = cursor.text, cursor.at
        if self.marker:
            start = text.find(self.marker, start)
            if start >= 0:
                cursor.at = start + len(self.marker)
            return start
        # With no marker, only a reply that looks like a call from its start is one: JSON may be an answer.
        if not (cursor.take("<|python_tag|>") or cursor.take(";") or is_first):
            return -1
        ahead = Cursor(text, cursor.at)
        if not isinstance(self.body, Whole):
            return start if ahead.take(self.begin + " " + NAME + " " + self.body.after_name) else -1
        if not ahead.take(self.begin + "{"):
            return -1
        ahead.take('"type": "function",')
        if not ahead.take(f'"{self.body.name_key}": "'):
            return -1
        is_call = any(text.startswith(f'{name}"', ahead.at) for name in schemas) or any(
            ahead.take(f'{NAME}", "{key}"') for key in (self.body.arguments_key, "arguments")
        )
        return start if is_call else -1

    def _run(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        cursor.need(self.begin)
        calls = [self.body.read(cursor, schemas)]
        while True:
            # Where only space parts calls, another follows unless the closing does.
            if self.between.strip():
                has_more = cursor.take(self.between)
            else:
                has_more = bool(self.between and self.closing) and not Cursor(cursor.text, cursor.at).take(self.closing)
            if not has_more:
                break
            calls.append(self.body.read(cursor, schemas))
        cursor.need(self.closing)
        cursor.take(self.end)
        return calls


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
