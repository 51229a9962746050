"""Messages as plain text, for the report and for the trackers' tables."""

import json

Turn = tuple[str, str]  # who speaks, and what


def turns_of(message: object) -> list[Turn]:
    """A message's reasoning, its text and each of its tool calls."""
    if not isinstance(message, dict):
        return [("", text_of(message))]
    content, thought = message.get("content"), message.get("reasoning_content")
    text = "\n".join(map(_part, content)) if isinstance(content, list) else text_of(content)
    calls = [("call", _call(call)) for call in message.get("tool_calls") or ()]
    said = [(text_of(message.get("role")), text)] if text or not calls else []
    return ([("reasoning", text_of(thought))] if thought else []) + said + calls


def text_of(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _part(part: object) -> str:
    """Pictures are only named: they would make the file huge."""
    if not isinstance(part, dict):
        return text_of(part)
    return f"[{part.get('type')}]" if part.get("text") is None else text_of(part["text"])


def _call(call: object) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name}({text_of(arguments)})"
    return text_of(call)
