"""Gathers what the report shows from run folders, as plain data of bounded size."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import yaml

from covey.errors import printable
from covey.observe import logs
from covey.observe.folder import RunFolder
from covey.observe.report.curves import build_curves, compute_verdict, end_means, phase_seconds, rounded
from covey.observe.text import Turn, as_text, turns_of
from covey.redaction import redacted

TRAINING_STEPS = 20
EVALUATIONS = 5
_STEP_CHARACTERS = 60_000  # a step takes no further group once it has this much
_MEMBERS = 16  # of a group
_TURNS = 24
_CHARACTERS = 6_000  # of one prompt or completion, over its turns
# Every value stays the text that was written. libyaml's loader, where there is one, is ten times as fast.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def build_contents(folders: Sequence[Path], is_running: bool = False) -> dict[str, Any]:
    """Builds the JSON that the scripts in `assets/` draw, with an entry for each run."""
    return {
        "runs": [_run(folder) | {"name": name} for folder, name in zip(folders, _names(folders), strict=True)],
        "running": is_running,
        "written": time.strftime("%Y-%m-%d %H:%M %Z"),
    }


def _run(folder: Path) -> dict[str, Any]:
    metrics = build_curves(logs.lines(folder / "metrics.jsonl"))
    steps = metrics.pop("step").steps if metrics else [0]
    finite = {name: values for name, curve in metrics.items() if (values := curve.finite())}
    findings = list(logs.lines(folder / "findings.jsonl"))
    kinds = (str(line.get("kind")).partition("/") for line in findings)
    return {
        "step": steps[-1],
        "verdict": asdict(compute_verdict(metrics, [name for kind, _, name in kinds if kind == "never_earned"])),
        "ends": {
            # An evaluation is already a mean over many prompts, and the first is the model before training.
            name: list(map(rounded, (values[0], values[-1]) if name.startswith("eval_") else end_means(values)))
            for name, values in finite.items()
        },
        "curves": {name: metrics[name].thinned() for name in finite},
        "phases": phase_seconds(metrics),
        "findings": _findings(findings),
        "training": _sample_steps(folder / "rollouts.jsonl", TRAINING_STEPS),
        "evaluation": _sample_steps(folder / "eval_rollouts.jsonl", EVALUATIONS),
        "settings": _settings(folder / "run.yaml") | _checksums(folder),
    }


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*parts[-depth:])) for parts in paths]


def _findings(lines: Iterable[logs.Line]) -> list[dict[str, Any]]:
    """The run's findings. One that recurs in the same words, as a skipped update does, is shown once."""
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for line in lines:
        words = {key: _shorten(str(line.get(key) or "")) for key in ("summary", "evidence", "remedy")}
        examples = [_shorten(str(example), 1000) for example in islice(line.get("examples") or (), 5)]
        entry = words | {"step": line["step"], "examples": examples, "count": 0}
        first = found.setdefault(tuple(words.values()), entry)
        first |= {"last": line["step"], "count": first["count"] + 1}
    return list(found.values())


def _checksums(folder: Path) -> dict[str, str]:
    """The checksums of data and code, which show where two runs read different contents from the same files."""
    identity = RunFolder(folder).identity()
    sums = {key: identity.get(key) for key in ("data", "eval_data", "demonstrations")} | identity.get("files", {})
    return {f"checksum of {name}": str(value) for name, value in sums.items() if value is not None}


def _settings(path: Path) -> dict[str, str]:
    try:
        tree = yaml.load(path.read_bytes(), _LOADER)
    except (FileNotFoundError, yaml.YAMLError):
        return {}
    return dict(_flatten(redacted(tree), ())) if tree and isinstance(tree, dict) else {}


def _flatten(value: object, keys: tuple[object, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        value = f"[{', '.join(map(str, value))}]"
    if value and isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(inner, (*keys, key))
    else:
        yield ".".join(map(str, keys)), _shorten(str(value))


def _sample_steps(path: Path, count: int) -> list[dict[str, Any]]:
    """The groups of at most `count` evenly spaced steps of a log, among them the first and the last."""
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


def _shorten(text: str, limit: int = _CHARACTERS) -> str:
    """Cuts the middle out of a long text, since the answer is usually last."""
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
        "group": as_text(shown[0].get("group")),
        "prompt": _turns(opening or prompt, "user"),
        "members": [_member(line, len(opening)) for line in shown],
        "size": len(shown) + sum(1 for _ in lines),
    }


def _opening(prompt: object, episodes: list[list[Any]]) -> list[Any]:
    """The messages that all the episodes began with, which an agent or environment may have written itself."""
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
        "finish": as_text(line.get("finish")),
        "failures": _by_reward(line.get("failures")),
        "notes": _by_reward(line.get("reward_notes")),
        "extras": _shorten(as_text(line.get("extras")), 600),
    }


def _by_reward(texts: object) -> list[list[str]]:
    return [[name, _shorten(as_text(text), 600)] for name, text in texts.items()] if isinstance(texts, dict) else []


def _turns(messages: object, role: str) -> list[Turn]:
    if not isinstance(messages, list):
        messages = [{"role": role, "content": messages}]
    turns = [turn for message in messages for turn in turns_of(message)]
    if len(turns) > _TURNS + 1:
        turns[_TURNS // 2 : -_TURNS // 2] = [("…", f"[{len(turns) - _TURNS:,} turns left out]")]
    is_long = sum(len(text) for _, text in turns) > _CHARACTERS
    return [(who[:40], _shorten(text, _CHARACTERS // len(turns) if is_long else _CHARACTERS)) for who, text in turns]
