"""Training and checking, for Python and for the command line alike."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from covey.model.allocator import reusing_memory
from covey.model.hardware import wait_for
from covey.observe.console import Console
from covey.observe.terminal import one_line
from covey.observe.watch import Observer, Watch
from covey.run import cautions, settings
from covey.run.plan import Plan
from covey.run.wiring import Wiring


@dataclass(frozen=True)
class Result:
    """What a finished run leaves: its folder, the lines of its `metrics.jsonl`, and the trained model."""

    out: Path
    metrics: list[dict[str, float]] = field(repr=False)
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)


def train(file: str | os.PathLike[str] | None = None, /, **keys: Any) -> Result:
    """Train a model. Keywords are the keys of a run file, and override those in `file`.

    Rows, reward functions, a loaded model and its tokenizer can be passed as objects. A loaded model is trained in
    place. Raises `InputError` for a mistake in the settings or data, and `UserCodeError` if a reward raises.
    """
    return execute(settings.load(None if file is None else Path(file), keys))


def execute(run: settings.Run, observers: Sequence[Observer] = ()) -> Result:
    plan, console = Plan.of(run), Console()
    plan.folder.check()
    with torch.enable_grad(), closing(_announced(plan, console)) as wiring, plan.folder.claimed(wiring.resolved()):
        watch = Watch([plan.folder, console, *observers], partial(wait_for, plan.device))
        with console.following(plan.steps), reusing_memory():
            wiring.loop().run(watch)
        wiring.weights.release()
        plan.folder.save(wiring.weights.save, plan.preprocessor.save_pretrained)
    console.say(f"Saved the model in {plan.folder.path / 'model'}")
    return Result(plan.folder.path, watch.history, wiring.weights.outer, plan.preprocessor)


def check(run: settings.Run) -> None:
    """Does all that training would before its first update, on one prompt, and writes nothing."""
    plan, console = Plan.of(run), Console()
    plan.folder.check()
    with closing(_announced(plan, console)) as wiring:
        collector = replace(wiring.collector, group_size=2)
        (group,) = collector.sample(list(islice(plan.prompts, 1)))
        wiring.panel.score([group], step=1)
    console.say(f"Tried the rewards on {group.prompt.where}:")
    for trajectory in group.trajectories:
        values = ", ".join(
            f"{name} {'None' if value is None else f'{value:g}'}" for name, value in trajectory.rewards.items()
        )
        console.say(f"  {values}  <-  {one_line(trajectory.completion, 100)}")
    for name in wiring.panel.weights:
        if all(trajectory.rewards[name] is None for trajectory in group.trajectories):
            console.warned(
                f"Reward '{name}' gave no score here. If it should apply to this row, does it lack a `return`?"
            )
    console.say("Ready to train.", "green")


def evaluate(run: settings.Run) -> dict[str, float]:
    """Scores the model on `eval_data`, or without it on `data`. Writes nothing, and talks on standard error."""
    plan, console = Plan.of(run, training=False), Console(stderr=True)
    assert plan.eval_prompts is not None
    for warning in dict.fromkeys(cautions.about_prompts(plan)):
        console.warned(warning)
    with closing(Wiring(plan, trainable=False)) as wiring, console.following(steps=0):
        return wiring.evaluation(plan.eval_prompts).run(0, Watch([console], partial(wait_for, plan.device)))


def _announced(plan: Plan, console: Console) -> Wiring:
    for warning in (*cautions.about_prompts(plan), *cautions.about_training(plan)):
        console.warned(warning)
    wiring = Wiring(plan)
    console.table(wiring.summary())
    if wiring.memory.needed > wiring.memory.available:
        console.warned("This run may not fit in memory. Try gradient_checkpointing, or a lower sampling.max_tokens.")
    console.say()
    return wiring
