"""Parses the text of tool calls. Four syntaxes cover the known models, and `calls` detects their literals."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

Schemas = dict[str, Any]  # each function's parameters, by its name

NAME = "zq_probe_one"  # stands for a function's name in a format's literals
_WORD = re.compile(r"\s*([\w.\-/$@+]+)")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
# Some templates do not escape quotes, so a quote only ends a string where something can follow one.
_STRINGS = {q: re.compile(rf"((?:[^\\{q}]|\\.|{q}(?!\s*(?:[,:)\]}}]|\Z)))*){q}", re.S) for q in "'\""}
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt']""")
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Call:
    """A parsed tool call."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Parsed:
    """A reply's text, split into content and tool calls."""

    content: str  # the text outside the calls; the whole reply if there are none
    calls: list[Call]
    fault: str | None  # for the model: why a call that it began cannot be read


class UnreadableCall(ValueError):
    """A tool call was begun and cannot be parsed. The message is meant for the model."""

    def __init__(self, message: str = "The tool call is cut off or not in the required format.") -> None:
        super().__init__(message)


def _build_call(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not name:
        raise UnreadableCall("The tool call does not name a function.")
    if not isinstance(arguments, dict):
        raise UnreadableCall("The arguments of a tool call must be a JSON object.")
    # NaN and lone surrogates parse, but could not be sent on or tokenised.
    json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    return Call(name, arguments)


@dataclass(frozen=True)
class Whole:
    """A call that is one JSON object: `{"name": "f", "arguments": {"k": 1}}`."""

    name_key: str
    arguments_key: str
    before_name: str
    after_name: str

    def parse(self, cursor: Cursor, schemas: Schemas) -> Call:
        found = cursor.json()
        if not isinstance(found, dict):
            raise UnreadableCall("A tool call must be a JSON object.")
        keys = [key for key in (self.arguments_key, "arguments", "parameters") if key in found]
        return _build_call(found.get(self.name_key), found[keys[0]] if keys else {})


@dataclass(frozen=True)
class Named:
    """A call that is a name and then its arguments in JSON: `f[ARGS]{"k": 1}`."""

    after_name: str

    def parse(self, cursor: Cursor, schemas: Schemas) -> Call:
        name = cursor.read()
        if not cursor.skip(self.after_name):
            # Models vary the header before its last tag: gpt-oss writes its channel on either side of the name.
            last = re.search(r"<[^<>]+>\s*$", self.after_name)
            if not last or "{" in cursor.until(last[0].strip()):
                raise UnreadableCall
        return _build_call(name, cursor.json())


@dataclass(frozen=True)
class Inline:
    """A call that is written like code: `f(k=1, s="x")` or `f{k:1,s:<quote>x<quote>}`."""

    after_name: str
    equals: str
    close: str
    quote: str

    def parse(self, cursor: Cursor, schemas: Schemas) -> Call:
        name = cursor.read()
        cursor.expect(self.after_name)
        return _build_call(name, cursor.pairs(self.equals, self.close, self.quote))


@dataclass(frozen=True)
class Tagged:
    """A call with tags around each argument: `f<key>k</key><value>1</value>`. The schema may tell 1 from "1"."""

    after_name: str
    before_key: str
    before_string: str
    before_other: str
    after_value: str

    def parse(self, cursor: Cursor, schemas: Schemas) -> Call:
        name, arguments = cursor.read(), {}
        cursor.expect(self.after_name)
        # The template's own padding is no part of a value, but any further space is.
        left = self.before_string[len(self.before_string.rstrip()) :]
        right = self.after_value[: -len(self.after_value.lstrip())]
        while cursor.skip(self.before_key):
            key = cursor.read()
            if not (is_string := cursor.skip(self.before_string)):
                cursor.expect(self.before_other)
            text = cursor.until(self.after_value.strip()).removeprefix(left).removesuffix(right)
            if self.before_string == self.before_other:
                arguments[key] = _parse_typed(text, _get(_get(schemas.get(name), "properties"), key))
            else:
                arguments[key] = text if is_string else _parse_typed(text, None)
        return _build_call(name, arguments)


Body = Whole | Named | Inline | Tagged  # each one's `parse` reads one call at the cursor


@dataclass(frozen=True)
class Layout:
    """How a model writes the calls of a reply: `lead marker begin BODY (between BODY)* closing end`."""

    body: Body
    marker: str
    begin: str
    closing: str
    between: str = ""
    lead: str = ""
    end: str = ""  # the tag that ends the turn, which may be left in the reply if it is not an end token

    def parse(self, text: str, tools: Sequence[dict[str, Any]]) -> Parsed:
        """Parses all the calls in the text. If one is unreadable, the result has a fault and no calls."""
        functions = [tool.get("function", tool) for tool in tools]
        schemas = {function.get("name"): function.get("parameters") for function in functions}
        cursor = Cursor(text)
        calls: list[Call] = []
        outside, done = [], 0
        while (start := self._find_call(cursor, schemas, is_first=not calls)) >= 0:
            try:
                found = self._read_calls(cursor, schemas)
            except (ValueError, RecursionError) as error:
                return Parsed(text, [], str(error if isinstance(error, UnreadableCall) else UnreadableCall()))
            outside.append(text[done:start].removesuffix(self.lead.replace(NAME, found[0].name)))
            calls += found
            done = cursor.at
        return Parsed(("".join(outside) + text[done:]).strip() if calls else text, calls, None)

    def end_of_call(self, text: str, start: int) -> int | None:
        """Returns the end of the call that begins at `start`, or None if no readable call does."""
        cursor = Cursor(text, start)
        with suppress(ValueError, RecursionError):
            if self._find_call(cursor, {}, is_first=True) >= 0:
                self._read_calls(cursor, {})
                return cursor.at
        return None

    def _find_call(self, cursor: Cursor, schemas: Schemas, is_first: bool) -> int:
        """Returns the start of the next call and moves the cursor past its marker; -1 if there is none."""
        text, start = cursor.text, cursor.at
        if self.marker:
            start = text.find(self.marker, start)
            if start >= 0:
                cursor.at = start + len(self.marker)
            return start
        # With no marker, only a reply that looks like a call from its start is one: JSON may be an answer.
        if not (cursor.skip("<|python_tag|>") or cursor.skip(";") or is_first):
            return -1
        ahead = Cursor(text, cursor.at)
        if not isinstance(self.body, Whole):
            return start if ahead.skip(self.begin + " " + NAME + " " + self.body.after_name) else -1
        if not ahead.skip(self.begin + "{"):
            return -1
        ahead.skip('"type": "function",')
        if not ahead.skip(f'"{self.body.name_key}": "'):
            return -1
        is_call = any(text.startswith(f'{name}"', ahead.at) for name in schemas) or any(
            ahead.skip(f'{NAME}", "{key}"') for key in (self.body.arguments_key, "arguments")
        )
        return start if is_call else -1

    def _read_calls(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        cursor.expect(self.begin)
        calls = [self.body.parse(cursor, schemas)]
        while self._skip_between(cursor):
            calls.append(self.body.parse(cursor, schemas))
        cursor.expect(self.closing)
        cursor.skip(self.end)
        return calls

    def _skip_between(self, cursor: Cursor) -> bool:
        if self.between.strip():
            return cursor.skip(self.between)
        # Where only white space separates calls, another follows unless the closing does.
        return bool(self.between and self.closing) and not Cursor(cursor.text, cursor.at).skip(self.closing)


@lru_cache(maxsize=256)
def _spacing_free_pattern(literal: str) -> re.Pattern[str]:
    words = re.findall(r"\w+|\S", literal)
    return re.compile("".join(r"\s*" + (r"[\w.\-]+" if word == NAME else re.escape(word)) for word in words))


class Cursor:
    """A position in a text. Each method parses what comes next and moves past it, or raises `UnreadableCall`."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def skip(self, literal: str) -> bool:
        """Skips the literal if it comes next, however it is spaced, and returns whether it did."""
        if match := _spacing_free_pattern(literal).match(self.text, self.at):
            self.at = match.end()
        return match is not None

    def expect(self, literal: str) -> None:
        """Skips the literal, which must come next."""
        if not self.skip(literal):
            raise UnreadableCall

    def read(self, pattern: re.Pattern[str] = _WORD) -> str:
        """Reads the first group of the pattern, which by default matches a name."""
        if not (match := pattern.match(self.text, self.at)):
            raise UnreadableCall
        self.at = match.end()
        return match[1]

    def until(self, literal: str) -> str:
        """Reads the text before the next occurrence of the literal, and skips that too."""
        start, end = self.at, self.text.find(literal, self.at)
        if end < 0:
            raise UnreadableCall
        self.at = end + len(literal)
        return self.text[start:end]

    def json(self) -> Any:
        """Reads a JSON value."""
        while self.text[self.at : self.at + 1].isspace():
            self.at += 1
        try:
            value, self.at = _DECODER.raw_decode(self.text, self.at)
        except ValueError:
            raise UnreadableCall("The tool call is empty, cut off or not valid JSON.") from None
        return value

    def literal(self, quote: str = "") -> Any:
        """Reads a JSON or Python value. `quote` is a token that encloses strings with no escapes."""
        if quote and self.skip(quote):
            return self.until(quote)
        for mark, string in _STRINGS.items():
            if self.skip(mark):
                return _ESCAPE.sub(lambda m: "'" if m[0] == "\\'" else json.loads(f'"{m[0]}"'), self.read(string))
        if self.skip("{"):
            return self.pairs(":", "}", quote)
        if self.skip("["):
            items: list[Any] = []
            while self._has_more("]", is_first=not items):
                items.append(self.literal(quote))
            return items
        word = self.read()
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)

    def pairs(self, equals: str, close: str, quote: str) -> dict[str, Any]:
        """Reads comma-separated `KEY equals VALUE` pairs up to `close`."""
        pairs: dict[str, Any] = {}
        while self._has_more(close, is_first=not pairs):
            key = self.read() if _WORD.match(self.text, self.at) else self.literal(quote)
            if not isinstance(key, str):
                raise UnreadableCall
            self.expect(equals)
            pairs[key] = self.literal(quote)
        return pairs

    def _has_more(self, close: str, is_first: bool) -> bool:
        if is_first or self.skip(","):
            return not self.skip(close)
        self.expect(close)
        return False


def _parse_typed(text: str, schema: Any) -> Any:
    """Parses unquoted text as the type that a parameter's schema gives. Text that is no literal stays text."""
    kinds = _schema_types(schema)
    cursor = Cursor(text)
    try:
        value = cursor.literal()
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str) or text[cursor.at :].strip():
        return text
    fits = _TYPES[type(value)] in kinds or (type(value) is int and "number" in kinds)
    return value if fits or "string" not in kinds else text


def _schema_types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    kind = schema.get("type", [])
    kinds = list(kind) if isinstance(kind, list) else [kind]
    kinds += [_TYPES.get(type(choice), "string") for choice in schema.get("enum") or ()]
    options = [option for key in ("anyOf", "oneOf") for option in schema.get(key) or ()]
    return kinds + [kind for option in options for kind in _schema_types(option)]


def _get(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
