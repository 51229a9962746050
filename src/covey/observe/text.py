"""Showing other people's text in a terminal."""

import json

from covey.errors import printable
from covey.records import Trajectory
from covey.rewards.replies import last_reply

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


def one_line(text: str, limit: int) -> str:
    line = printable(text).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= limit else line[: limit - 3] + "..."


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h {minutes % 60:02}m" if minutes >= 60 else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
    )


def labelled(trajectory: Trajectory, reasoning_width: int) -> str:
    """The completion, with any reasoning labelled and shortened so that a line has room for the answer."""
    reply = last_reply(trajectory)
    if reply.reasoning is None:
        return trajectory.completion
    answer = f"[answer] {reply.text}" if reply.is_closed else "[no answer: the reasoning never ended]"
    return f"[reasoning] {one_line(reply.reasoning, reasoning_width)} {answer}"
