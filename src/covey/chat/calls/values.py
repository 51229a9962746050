"""A cursor over a reply, and the values in it: JSON, Python's literals, and bare text typed by a schema."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import Any

# Stands for a function's name in a format's literals.
NAME = "zq_probe_one"

_WORD = re.compile(r"\s*([\w.\-/$@+]+)")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
# Some templates do not escape quotes, so a quote only ends a string where something can follow one.
_STRINGS = {q: re.compile(rf"((?:[^\\{q}]|\\.|{q}(?!\s*(?:[,:)\]}}]|\Z)))*){q}", re.S) for q in "'\""}
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt']""")
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_DECODER = json.JSONDecoder(strict=False)


class Unreadable(ValueError):
    """A call was begun and cannot be read. The message is meant for the model."""

    def __init__(self, message: str = "The tool call is cut off or not in the required format.") -> None:
        super().__init__(message)


@lru_cache(maxsize=256)
def _pattern(literal: str) -> re.Pattern[str]:
    words = re.findall(r"\w+|\S", literal)
    return re.compile("".join(r"\s*" + (r"[\w.\-]+" if word == NAME else re.escape(word)) for word in words))


class Cursor:
    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def take(self, literal: str) -> bool:
        """Steps over the literal if it comes next, however it is spaced."""
        match = _pattern(literal).match(self.text, self.at)
        if match:
            self.at = match.end()
        return match is not None

    def need(self, literal: str) -> None:
        if not self.take(literal):
            raise Unreadable

    def match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.at)
        if not match:
            raise Unreadable
        self.at = match.end()
        return match[1]

    def word(self) -> str:
        return self.match(_WORD)

    def until(self, literal: str) -> str:
        start, end = self.at, self.text.find(literal, self.at)
        if end < 0:
            raise Unreadable
        self.at = end + len(literal)
        return self.text[start:end]

    def json(self) -> Any:
        while self.text[self.at : self.at + 1].isspace():
            self.at += 1
        try:
            value, self.at = _DECODER.raw_decode(self.text, self.at)
        except ValueError:
            raise Unreadable("The tool call is empty, cut off or not valid JSON.") from None
        return value

    def literal(self, quote: str = "") -> Any:
        """A value in JSON's spelling or Python's. `quote` is a token that encloses strings with no escapes."""
        if quote and self.take(quote):
            return self.until(quote)
        for mark, string in _STRINGS.items():
            if self.take(mark):
                return _ESCAPE.sub(lambda m: "'" if m[0] == "\\'" else json.loads(f'"{m[0]}"'), self.match(string))
        if self.take("{"):
            return self.pairs(":", "}", quote)
        if self.take("["):
            items: list[Any] = []
            while self._has_more("]", is_first=not items):
                items.append(self.literal(quote))
            return items
        word = self.word()
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)

    def pairs(self, equals: str, close: str, quote: str) -> dict[str, Any]:
        pairs: dict[str, Any] = {}
        while self._has_more(close, is_first=not pairs):
            key = self.word() if _WORD.match(self.text, self.at) else self.literal(quote)
            if not isinstance(key, str):
                raise Unreadable
            self.need(equals)
            pairs[key] = self.literal(quote)
        return pairs

    def _has_more(self, close: str, is_first: bool) -> bool:
        if is_first or self.take(","):
            return not self.take(close)
        self.need(close)
        return False


def typed(text: str, schema: Any) -> Any:
    """What unquoted text means under a parameter's schema. Text that is no literal stays text."""
    kinds = _kinds(schema)
    cursor = Cursor(text)
    try:
        value = cursor.literal()
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str) or text[cursor.at :].strip():
        return text
    fits = _TYPES[type(value)] in kinds or (type(value) is int and "number" in kinds)
    return value if fits or "string" not in kinds else text


def _kinds(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    kind = schema.get("type", [])
    kinds = list(kind) if isinstance(kind, list) else [kind]
    kinds += [_TYPES.get(type(choice), "string") for choice in schema.get("enum") or ()]
    return kinds + [kind for key in ("anyOf", "oneOf") for option in schema.get(key) or () for kind in _kinds(option)]
