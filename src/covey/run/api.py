"""Training and checking, for Python and for the command line alike."""

import os
import signal
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from covey.errors import Interrupted
from covey.model.allocator import reusing_memory
from covey.model.hardware import light_host, wait_for
from covey.observe.console import Console
from covey.observe.findings.faults import reward_faults
from covey.observe.folder import REPORT
from covey.observe.watch import Observer, Watch
from covey.parallel.ranks import joined
from covey.redaction import scrub_causes
from covey.run import cautions, settings, trial
from covey.run.keeper import Keeper
from covey.run.observers import observers_of, watch_of
from covey.run.plan import Plan
from covey.run.summary import summary
from covey.run.wiring import Wiring
from covey.training.signals import StopRequest
from covey.training.state import State


@dataclass(frozen=True)
class Result:
    """What a finished run leaves: its folder, the lines of its `metrics.jsonl`, and the trained model."""

    out: Path
    metrics: list[dict[str, float]] = field(repr=False)
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)


def train(file: str | os.PathLike[str] | None = None, /, **keys: Any) -> Result:
    """Train a model, or go on with the run in `out`. Keywords are the keys of a run file, and override those in `file`.

    Rows, reward functions, a loaded model and its tokenizer can be passed as objects. A loaded model is trained in
    place. Raises `InputError` for a mistake in the settings or data, and `UserCodeError` if a reward raises. Ctrl-C
    raises `KeyboardInterrupt`, and another signal `SystemExit`. Each of these first saves the last whole step.
    """
    try:
        return execute(settings.load(None if file is None else Path(file), keys))
    except Interrupted as stop:
        raise KeyboardInterrupt() if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None


def execute(run: settings.Run, observers: Sequence[Observer] = ()) -> Result:
    with joined(run.device) as ranks, torch.enable_grad():
        plan = Plan.of(run, ranks)
        console = Console(quiet=not ranks.is_first, label=run.label, completions=run.print_completions)
        keeper, stop = Keeper(plan, console.warned), StopRequest()
        asked_for = observers_of(plan, stop, console.warned)
        with keeper.locked(), closing(_announced(plan, keeper, console, str(plan.folder.path))) as wiring:
            loop = wiring.loop(keeper.place, keeper.saved, keeper.ahead)
            state = State(wiring.weights, loop.learner, ranks)
            history = keeper.begin(state, wiring.resolved())
            watch = watch_of(plan, [console, *asked_for, *observers], loop.learner.weights, history)
            with stop.listening(partial(console.say, "Stopping at the next safe point. Another Ctrl-C will not wait.")):
                try:
                    with (
                        watch.running(loop.steps, loop.done, plan.resolved()),
                        console.following(loop.steps, loop.done),
                        reusing_memory(),
                        light_host(plan.device),
                    ):
                        loop.run(watch, stop, partial(keeper.save, loop, state, watch.history, wiring.memory.width))
                except BaseException as error:
                    scrub_causes(error)
                    again = f"To go on from step {keeper.saved}, run the same again with --out {plan.folder.path}"
                    with suppress(OSError):  # the terminal may be gone
                        console.say(
                            f"Stopped after step {loop.done}. {again if keeper.saved else 'There is no checkpoint.'}"
                        )
                    raise
                if (done := loop.done) < loop.steps:
                    console.say(f"A callback ended the run after step {done}.")
                del loop, state  # and with them the optimiser, which leaves room for saving
                wiring.weights.finish()
                ranks.first_does(
                    lambda: plan.folder.save_model(done, wiring.weights.save, plan.preprocessor.save_pretrained)
                )
        console.say(f"Saved the model in {plan.folder.path / 'model'}")
        if (report := plan.folder.path / REPORT).exists():
            console.say(f"The report is {report}")
    return Result(plan.folder.path, watch.history, wiring.weights.outer, plan.preprocessor)


def check(run: settings.Run) -> None:
    """Does all that training would before its first update, on a few prompts, and writes nothing."""
    with joined(run.device) as ranks, torch.enable_grad():
        plan, console = Plan.of(run, ranks), Console(quiet=not ranks.is_first)
        keeper = Keeper(plan, console.warned)
        observers_of(plan, StopRequest(), console.warned)  # refuses a tracker or callback that could not run
        out = str(plan.folder.path) if run.out else "a new folder under runs/"
        with closing(_announced(plan, keeper, console, out)) as wiring, reusing_memory():
            keeper.check_room(wiring.weights)
            is_well = trial.try_out(wiring, keeper.steps - keeper.saved, console)
    console.say("Ready to train." + " Read the warnings first." * (not is_well), "green" if is_well else "yellow")


def evaluate(run: settings.Run, settings_folder: Path | None = None) -> dict[str, float] | None:
    """Scores the model on `eval_data`, or without it on `data`. Talks on standard error. Later ranks give None.

    If the settings or the model come from a run's folder, the rows are those that the run held out.
    """
    with joined(run.device) as ranks:
        plan = Plan.of(run, ranks, training=False, settings_folder=settings_folder)
        console = Console(stderr=True, quiet=not ranks.is_first)
        assert plan.eval_prompts is not None
        for warning in dict.fromkeys(cautions.about_prompts(plan)):
            console.warned(warning)
        with closing(Wiring(plan)) as wiring, console.following(steps=0):
            watch = Watch([console], partial(wait_for, plan.device))
            metrics = wiring.evaluation(plan.eval_prompts).run(0, watch, StopRequest())
    for fault in reward_faults(metrics).values():
        console.warned(fault)
    return metrics if ranks.is_first else None


def _announced(plan: Plan, keeper: Keeper, console: Console, out: str) -> Wiring:
    keeper.inspect()
    for warning in (*cautions.about_prompts(plan), *cautions.about_training(plan)):
        console.warned(warning)
    wiring = Wiring(plan, keeper.steps, keeper.sizes)
    for name, why in wiring.panel.unsendable.items():
        console.warned(f"Reward '{name}' runs in this process, with no deadline: a worker cannot load it ({why}).")
    place = f"after step {keeper.saved}" + ", its last. To train on, raise `steps`" * (keeper.saved == keeper.steps)
    console.table(summary(wiring) | {"out": out} | ({"resuming": place} if keeper.saved else {}))
    console.say()
    return wiring
