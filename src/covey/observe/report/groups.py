"""A bounded sample of a log's groups, as turns of plain text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from covey.errors import printable
from covey.observe import logs
from covey.observe.report.curves import rounded
from covey.observe.text import Turn, text_of, turns_of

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
    return printable(text)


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
    prompt = shown[0].get("prompt")
    opening = _opening(prompt, [line["messages"] for line in shown if isinstance(line.get("messages"), list)])
    return {
        "group": text_of(shown[0].get("group")),
        "prompt": _turns(opening or prompt, "user"),
        "members": [_member(line, len(opening)) for line in shown],
        "size": len(shown) + sum(1 for _ in lines),
    }


def _opening(prompt: object, episodes: list[list[Any]]) -> list[Any]:
    """What all the episodes began with. An agent or an environment may add to the row's prompt, or write its own."""
    given = list(map(turns_of, prompt)) if isinstance(prompt, list) else []
    opening: list[Any] = []
    for at, (message, *others) in enumerate(zip(*episodes, strict=False)):
        turns = turns_of(message)
        is_reply = isinstance(message, dict) and message.get("role") == "assistant" and [turns] != given[at : at + 1]
        if is_reply or any(turns_of(other) != turns for other in others):
            break
        opening.append(message)
    return opening


def _member(line: logs.Line, opening: int) -> dict[str, Any]:
    messages, rewards = line.get("messages"), line.get("rewards")
    content = line.get("final_text", line.get("completion"))
    reply = {"role": "assistant", "content": content, "reasoning_content": line.get("reasoning")}
    return {
        "turns": _turns(messages[opening:] if isinstance(messages, list) else [reply], "assistant"),
        "unclosed": line.get("reasoning_closed") is False,
        "rewards": [[name, rounded(value)] for name, value in rewards.items()] if isinstance(rewards, dict) else [],
        "advantage": rounded(line.get("advantage")),
        "finish": text_of(line.get("finish")),
        "failures": _by_reward(line.get("failures")),
        "notes": _by_reward(line.get("reward_notes")),
        "extras": shortened(text_of(line.get("extras")), 600),
    }


def _by_reward(texts: object) -> list[list[str]]:
    return [[name, shortened(text_of(text), 600)] for name, text in texts.items()] if isinstance(texts, dict) else []


def _turns(messages: object, role: str) -> list[Turn]:
    if not isinstance(messages, list):
        messages = [{"role": role, "content": messages}]
    turns = [turn for message in messages for turn in turns_of(message)]
    if len(turns) > _TURNS + 1:
        turns[_TURNS // 2 : -_TURNS // 2] = [("…", f"[{len(turns) - _TURNS:,} turns left out]")]
    is_long = sum(len(text) for _, text in turns) > _CHARACTERS
    return [(who[:40], shortened(text, _CHARACTERS // len(turns) if is_long else _CHARACTERS)) for who, text in turns]
