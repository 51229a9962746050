"""Parses the command line, on which any run-file key is a flag."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from covey import parts
from covey.config import runfile
from covey.errors import InputError

Flag = tuple[str, list[str]]  # its name, and the words after it

_FLAG = re.compile(r"--[A-Za-z_][\w.-]*(=.*)?", re.DOTALL)


def parse(words: Sequence[str], schema: type) -> tuple[Path | None, dict[str, Any]]:
    """Splits `[FILE] --a.b 1 --c=2 --list x y --switch` into the file and nested settings."""
    file, flags = split(words)
    return file, to_settings(flags, schema)


def split(words: Sequence[str]) -> tuple[Path | None, list[Flag]]:
    """Splits a command line into its run file, which may come first or last, and its flags."""
    leading: list[str] = []
    flags: list[Flag] = []
    for word in words:
        if _FLAG.fullmatch(word):
            name, equals, value = word[2:].partition("=")
            flags.append((name, [value] if equals else []))
        else:
            (flags[-1][1] if flags else leading).append(word)
    if not leading and flags and len(flags[-1][1]) > 1 and flags[-1][1][-1].lower().endswith((".yaml", ".yml")):
        leading.append(flags[-1][1].pop())
    if len(leading) > 1:
        raise InputError(f"Unexpected '{leading[1]}'. Give one run file, then settings as flags: --steps 10.")
    return Path(leading[0]) if leading else None, flags


def to_settings(flags: Sequence[Flag], schema: type) -> dict[str, Any]:
    """Turns flags into nested settings. The dataclass `schema` says which values must stay text."""
    settings: dict[str, Any] = {}
    seen = set()
    for name, texts in flags:
        keys = name.replace("-", "_").split(".")
        if tuple(keys) in seen:
            raise InputError(f"--{name} is given twice. For a list, write all the values after one --{name}.")
        seen.add(tuple(keys))
        values = [_parse_value(text, parts.type_at(schema, keys)) for text in texts]
        setting: Any = True if not values else values[0] if len(values) == 1 else values
        for key in reversed(keys):
            setting = {key: setting}
        settings = parts.overlay(settings, setting)
    return settings


def _parse_value(text: str, wanted: Any) -> Any:
    """Parses numbers, booleans and bracketed YAML, unless text is wanted. Anything else stays as typed."""
    if text == "null":
        return None
    if wanted is str or (wanted == tuple[str, ...] and not text.startswith(('["', "['", "[]"))):
        return text
    try:
        value = runfile.parse(text, Path.cwd())
    except yaml.YAMLError:
        return text
    bracketed = isinstance(value, list | dict) and text.lstrip().startswith(("[", "{"))
    return value if bracketed or (isinstance(value, int | float) and not any(map(str.isspace, text))) else text
