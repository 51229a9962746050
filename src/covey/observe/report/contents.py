"""Everything that the page shows, gathered from run folders as plain data."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from covey.observe import logs
from covey.observe.folder import RunFolder
from covey.observe.report import groups
from covey.observe.report.curves import curves, phases, rounded
from covey.observe.report.verdict import ends, verdict
from covey.redaction import redacted

TRAINING_STEPS = 20
EVALUATIONS = 5
# Every value stays the text that was written. libyaml's loader, where there is one, is ten times as fast.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def contents(folders: Sequence[Path], is_running: bool = False) -> dict[str, Any]:
    return {
        "runs": [_run(folder) | {"name": name} for folder, name in zip(folders, _names(folders), strict=True)],
        "running": is_running,
        "written": time.strftime("%Y-%m-%d %H:%M %Z"),
    }


def _run(folder: Path) -> dict[str, Any]:
    metrics = curves(logs.lines(folder / "metrics.jsonl"))
    steps = metrics.pop("step").steps if metrics else [0]
    finite = {name: values for name, curve in metrics.items() if (values := curve.finite())}
    findings = list(logs.lines(folder / "findings.jsonl"))
    kinds = (str(line.get("kind")).partition("/") for line in findings)
    return {
        "step": steps[-1],
        "verdict": asdict(verdict(metrics, [name for kind, _, name in kinds if kind == "never_earned"])),
        "ends": {
            # An evaluation is already a mean over many prompts, and the first is the model before training.
            name: list(map(rounded, (values[0], values[-1]) if name.startswith("eval_") else ends(values)))
            for name, values in finite.items()
        },
        "curves": {name: metrics[name].thinned() for name in finite},
        "phases": phases(metrics),
        "findings": _findings(findings),
        "training": groups.sample(folder / "rollouts.jsonl", TRAINING_STEPS),
        "evaluation": groups.sample(folder / "eval_rollouts.jsonl", EVALUATIONS),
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
    """One that recurs in the same words, as a skipped update does, is shown once."""
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for line in lines:
        words = {key: groups.shortened(str(line.get(key) or "")) for key in ("summary", "evidence", "remedy")}
        examples = [groups.shortened(str(example), 1000) for example in islice(line.get("examples") or (), 5)]
        first = found.setdefault(
            tuple(words.values()), words | {"step": line["step"], "examples": examples, "count": 0}
        )
        first |= {"last": line["step"], "count": first["count"] + 1}
    return list(found.values())


def _checksums(folder: Path) -> dict[str, str]:
    """Two runs may name the same files, and have found different things in them."""
    identity = RunFolder(folder).identity()
    sums = {key: identity.get(key) for key in ("data", "eval_data", "demonstrations")} | identity.get("files", {})
    return {f"checksum of {name}": str(value) for name, value in sums.items() if value is not None}


def _settings(path: Path) -> dict[str, str]:
    try:
        tree = yaml.load(path.read_bytes(), _LOADER)
    except (FileNotFoundError, yaml.YAMLError):
        return {}
    return dict(_flat(redacted(tree), ())) if tree and isinstance(tree, dict) else {}


def _flat(value: object, keys: tuple[object, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        value = f"[{', '.join(map(str, value))}]"
    if value and isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(inner, (*keys, key))
    else:
        yield ".".join(map(str, keys)), groups.shortened(str(value))
