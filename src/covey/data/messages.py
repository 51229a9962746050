"""Conversations, in the spellings that datasets use."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from covey.errors import InputError, brief
from covey.records import Message

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_response", "observation", "observations", "tool_response"), "tool"),
}
_CALLS = ("function_call", "tool_call")
_SPELLINGS = ("role", "from", "content", "value")
_TEXT_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=['"}\]])\s+(?=['"{\[])""")
_MOST_SYNTAX = 300_000  # characters outside quotes in a Python literal, whose parser takes 700 bytes for each


def structured(cell: Any, column: str, kind: type = list) -> Any:
    """A list or mapping, which a table can only hold as text: JSON, or Python as pandas writes it."""
    value = cell.tolist() if hasattr(cell, "tolist") else list(cell) if isinstance(cell, tuple) else cell
    for parse in (json.loads, _python):
        if isinstance(value, str):
            try:
                value = parse(value)
            except InputError as error:
                raise InputError(f"`{column}` {error}") from None
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, kind):
        raise InputError(
            f"`{column}` must be a {kind.__name__}, or one as JSON text, not {brief(cell)}. If it means something "
            f"else, rename it with `columns: {{{column}: NAME}}`."
        )
    return value


def _python(text: str) -> Any:
    """NumPy prints an array without commas, and that is what pandas and `datasets` then save in a table."""
    if len(text) > _MOST_SYNTAX and len(_TEXT_OR_GAP.sub("", text)) > _MOST_SYNTAX:
        raise InputError("is not JSON, and has too many items to be read as Python. Write it as JSON.")
    return ast.literal_eval(_TEXT_OR_GAP.sub(lambda match: match[1] or ", ", text))


def conversation(turns: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for message in map(_message, turns):
        if messages and "tool_calls" in message and not message["content"] and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def from_history(history: list[Any]) -> list[Message]:
    if all(isinstance(turn, Mapping) for turn in history):
        return conversation(history)
    for pair in history:
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            raise InputError(f"`history` must hold [query, response] pairs, not {brief(pair)}.")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in history)
    return conversation([{"role": role, "content": text} for turn in turns for role, text in turn])


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _message(turn: Any) -> Message:
    # Arrow gives every message the keys of all the others, as nulls.
    keys = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, Mapping) else {}
    role = keys.get("role", keys.get("from"))
    content = keys.get("content", keys.get("value", "" if keys.get("tool_calls") else None))
    if not (isinstance(role, str) and isinstance(content, str | list)):
        raise InputError(f"a message needs a `role` and a text `content`, unlike {brief(turn)}.")
    role = role.strip().lower()
    if role in _CALLS:
        call = structured(content, role, dict)
        return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    others = {key: value for key, value in keys.items() if key not in _SPELLINGS and value != []}
    content = content if isinstance(content, str) else list(map(_part, content))
    return {"role": _ROLES.get(role, role), "content": content, **others}


def _part(part: Any) -> dict[str, Any]:
    """Text, or an image with its source under `image` if it has one."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    keys = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    kind = str(keys.get("type") or next(iter(keys), "")).removeprefix("input_").removesuffix("_url")
    if kind == "text" and isinstance(keys.get("text"), str):
        return {"type": "text", "text": keys["text"]}
    if kind == "image":
        source = next((keys[key] for key in ("image", "image_url", "url", "path") if key in keys), None)
        return {"type": "image"} if source is None else {"type": "image", "image": source}
    if kind in ("video", "audio"):
        raise InputError(f"a message holds {kind}, which covey cannot train on. Use text and images.")
    raise InputError(f"a message's content can hold parts of type text or image, but not {brief(part)}.")
