"""`covey demo`: trains a small model on the bundled task, and shows its answers before and after."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from covey.api.train import run_training
from covey.cli import orders
from covey.config import flags, settings
from covey.config.plan import new_folder
from covey.errors import InputError
from covey.observe.console import Console
from covey.observe.folder import RunFolder
from covey.observe.observers import Observer
from covey.observe.text import one_line
from covey.records import Group

_EXAMPLES = 3


class _Evaluations(Observer):
    """Keeps the groups of each evaluation."""

    def __init__(self) -> None:
        self.groups: list[Sequence[Group]] = []

    def on_eval(self, step: int, groups: Sequence[Group]) -> None:
        self.groups.append(groups)


def run_demo(words: Sequence[str]) -> None:
    """Writes the task's files into a new folder, and trains on them. `words` are the command's flags."""
    file, overrides = flags.parse(words, settings.Run)
    if file is not None:
        raise InputError(f"The demo takes no run file. Did you mean `covey train {file}`, or `--out {file}`?")
    if fixed := overrides.keys() & {"data", "eval_data", "rewards", "save_every", "keep_checkpoints"}:
        raise InputError(f"The demo has its own {fixed.pop()}. To use yours, run `covey train`.")
    if not isinstance(overrides.get("out"), str | None):
        raise InputError("--out takes one folder.")
    folder = Path(overrides.get("out") or new_folder("demo-")).expanduser().absolute()
    RunFolder(folder).check()
    if RunFolder(folder).has_model():
        raise InputError(f"--out: {folder} already holds a run. Name another folder.")
    file, console, evaluations = orders.write(folder), Console(), _Evaluations()
    console.say("A small model learns to turn a one-line order into JSON. After one example, it gets only scores.\n")
    run_training(settings.load(file, {"keep_checkpoints": 0, **overrides, "out": folder}), [evaluations])

    before, after = evaluations.groups[0], evaluations.groups[-1]
    missed = [pair for pair in zip(before, after, strict=True) if _accuracy(pair[:1]) < 1]
    console.say("\nThe first held-out orders that it got wrong before training:")
    for first, last in missed[:_EXAMPLES]:
        console.say()
        shown = {"order": first.prompt.row["prompt"][-1]["content"]}
        shown |= {"before": first.trajectories[0].completion, "after": last.trajectories[0].completion}
        console.table({name: one_line(text, 110) for name, text in shown.items()})
    change = f"{_accuracy(before):.0%} before, {_accuracy(after):.0%} after"
    console.say(f"\nExactly right on {len(after)} unseen orders: {change}.", "bold green")
    command = shlex.join([_program(), "train", os.path.relpath(file)])
    console.say(f"\nNext, edit demo.yaml or rewards.py in that folder, and run:\n  {command}")


def _program() -> str:
    """Returns how to call covey from this shell, in which its virtualenv may not be active."""
    beside_python = shutil.which("covey", path=os.path.dirname(sys.executable))
    return os.path.relpath(beside_python) if beside_python and not shutil.which("covey") else "covey"


def _accuracy(groups: Sequence[Group]) -> float:
    return fmean(trajectory.rewards["exact"] or 0 for group in groups for trajectory in group.trajectories)
