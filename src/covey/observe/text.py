"""Formats messages, completions and durations as plain text, for the console, the report and the trackers."""

import json

from covey.errors import printable
from covey.records import Trajectory
from covey.rewards.replies import last_reply

Turn = tuple[str, str]  # who speaks, and what


def turns_of(message: object) -> list[Turn]:
    """Splits a message into its reasoning, its text and each of its tool calls."""
    if not isinstance(message, dict):
        return [("", as_text(message))]
    content, thought = message.get("content"), message.get("reasoning_content")
    text = "\n".join(map(_part, content)) if isinstance(content, list) else as_text(content)
    calls = [("call", _call(call)) for call in message.get("tool_calls") or ()]
    said = [(as_text(message.get("role")), text)] if text or not calls else []
    return ([("reasoning", as_text(thought))] if thought else []) + said + calls


def as_text(value: object) -> str:
    """Returns text as it is, None as no text, and anything else as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _part(part: object) -> str:
    """The text of one part of a message. An image is only named, since it would make the report huge."""
    if not isinstance(part, dict):
        return as_text(part)
    return f"[{part.get('type')}]" if part.get("text") is None else as_text(part["text"])


def _call(call: object) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name}({as_text(arguments)})"
    return as_text(call)


def one_line(text: str, limit: int) -> str:
    """Makes text a single printable line of at most `limit` characters."""
    line = printable(text).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= limit else line[: limit - 3] + "..."


def duration(seconds: float) -> str:
    """Formats seconds as `42s`, `3m 05s` or `1h 20m`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def labelled(trajectory: Trajectory, reasoning_width: int) -> str:
    """Returns the completion, with any reasoning labelled and shortened, to leave room for the answer."""
    reply = last_reply(trajectory)
    if reply.reasoning is None:
        return trajectory.completion
    answer = f"[answer] {reply.text}" if reply.is_closed else "[no answer: the reasoning never ended]"
    return f"[reasoning] {one_line(reply.reasoning, reasoning_width)} {answer}"
