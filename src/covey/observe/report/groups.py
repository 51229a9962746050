"""A bounded sample of a log's groups, as turns of plain text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from covey.errors import inert
from covey.observe.report import logs
from covey.observe.report.curves import rounded

_STEP_CHARACTERS = 60_000  # a step takes no further group once it has this much
_MEMBERS = 16
_TURNS = 24
_CHARACTERS = 6_000  # of one prompt or completion, over its turns


def sample(path: Path, count: int) -> list[dict[str, Any]]:
    """At most `count` evenly spaced steps, with the first and the last."""
    found: list[dict[str, Any]] = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        opening, last = next(logs.lines_from(file, 0), None), logs.last_step(file)
        if opening is None or last is None:
            return []
        for place in range(count):
            wanted = opening["step"] + (last - opening["step"]) * place // (count - 1)
            if not found or wanted > found[-1]["step"]:
                by_step = groupby(logs.lines_from(file, wanted), lambda line: line["step"])
                found += [_step(step, lines) for step, lines in islice(by_step, 1)]
    return found


def shortened(text: str, limit: int = _CHARACTERS) -> str:
    """Keeps both ends: the answer is usually last."""
    if len(text) > limit + 40:
        text = f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-limit // 2 :]}"
    return inert(text)


def _step(step: int, lines: Iterator[logs.Line]) -> dict[str, Any]:
    groups: list[dict[str, Any]] = []
    size = 0
    for _, members in groupby(lines, lambda line: line.get("group")):
        if size >= _STEP_CHARACTERS:
            return {"step": step, "groups": groups, "whole": False}
        groups.append(_group(members))
        size += len(json.dumps(groups[-1], ensure_ascii=False))
    return {"step": step, "groups": groups, "whole": True}


def _group(lines: Iterator[logs.Line]) -> dict[str, Any]:
    shown = list(islice(lines, _MEMBERS))
    return {
        "group": _text(shown[0].get("group")),
        "prompt": _turns(shown[0].get("prompt"), "user"),
        "members": list(map(_member, shown)),
        "size": len(shown) + sum(1 for _ in lines),
    }


def _member(line: logs.Line) -> dict[str, Any]:
    prompt, messages, rewards = line.get("prompt"), line.get("messages"), line.get("rewards")
    if isinstance(prompt, list) and isinstance(messages, list):
        opening = [_turn(message) for message in prompt]
        if opening == [_turn(message) for message in messages[: len(prompt)]]:  # the group shows it, once
            messages = messages[len(prompt) :]
    return {
        "turns": _turns(messages or line.get("completion"), "assistant"),
        "rewards": [[name, rounded(value)] for name, value in rewards.items()] if isinstance(rewards, dict) else [],
        "advantage": rounded(line.get("advantage")),
        "finish": _text(line.get("finish")),
        "extras": shortened(_text(line.get("extras")), 600),
    }


def _turns(messages: object, role: str) -> list[tuple[str, str]]:
    if not isinstance(messages, list):
        messages = [{"role": role, "content": messages}]
    turns = [turn for message in messages for turn in _turn(message)]
    if len(turns) > _TURNS + 1:
        turns[_TURNS // 2 : -_TURNS // 2] = [("…", f"[{len(turns) - _TURNS:,} turns left out]")]
    is_long = sum(len(text) for _, text in turns) > _CHARACTERS
    return [(who[:40], shortened(text, _CHARACTERS // len(turns) if is_long else _CHARACTERS)) for who, text in turns]


def _turn(message: object) -> list[tuple[str, str]]:
    """A message's reasoning, its text and each of its tool calls, by who speaks."""
    if not isinstance(message, dict):
        return [("", _text(message))]
    content, thought = message.get("content"), message.get("reasoning_content")
    text = "\n".join(map(_part, content)) if isinstance(content, list) else _text(content)
    calls = [("call", _call(call)) for call in message.get("tool_calls") or ()]
    said = [(_text(message.get("role")), text)] if text or not calls else []
    return ([("reasoning", _text(thought))] if thought else []) + said + calls


def _part(part: object) -> str:
    """Pictures are only named: they would make the file huge."""
    return _text(part.get("text", f"[{part.get('type')}]") if isinstance(part, dict) else part)


def _call(call: object) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name}({_text(arguments)})"
    return _text(call)


def _text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
