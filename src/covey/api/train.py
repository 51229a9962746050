"""Training a run from start to end, for Python and for the command line alike."""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from covey.api.summary import print_summary, warn_before_training
from covey.builders.loop import build_loop, build_observers, start_loop
from covey.config import resume, settings
from covey.config.plan import Plan
from covey.errors import Interrupted
from covey.model.allocator import keep_freed_memory
from covey.model.hardware import limit_host_threads
from covey.observe.console import Console
from covey.observe.events import Ending
from covey.observe.folder import REPORT
from covey.observe.observers import Observer
from covey.parallel.ranks import init_distributed
from covey.redaction import scrub_causes
from covey.training.loop import TrainLoop
from covey.training.signals import StopRequest


@dataclass(frozen=True)
class Result:
    """What a finished run leaves: its folder, the lines of its `metrics.jsonl`, and the trained model."""

    out: Path  # the run's folder
    metrics: list[dict[str, float]] = field(repr=False)  # one for each step, after any evaluation at step 0
    model: Any = field(repr=False)  # a transformers model; with `lora`, the peft model
    tokenizer: Any = field(repr=False)  # for a vision-language model, the processor


def train(file: str | os.PathLike[str] | None = None, /, **keys: Any) -> Result:
    """Train a model, or resume the run in `out`. Keywords are the keys of a run file, and override those in `file`.

    Rows, reward functions, a loaded model and its tokenizer can be passed as objects. A loaded model is trained in
    place. Raises `InputError` for a mistake in the settings or data, and `UserCodeError` if a reward raises. Ctrl-C
    raises `KeyboardInterrupt`, and another signal `SystemExit`. Each of these first saves the last whole step.
    """
    try:
        return run_training(settings.load(None if file is None else Path(file), keys))
    except Interrupted as stop:
        raise KeyboardInterrupt() if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None


def run_training(run: settings.Run, observers: Sequence[Observer] = ()) -> Result:
    """Trains a run whose settings have been read, and saves its model. Raises `Interrupted` after a signal."""
    with init_distributed(run.device) as ranks, torch.enable_grad(), ExitStack() as stack:
        console = Console(quiet=not ranks.is_rank0, label=run.label, completions=run.print_completions)
        stack.enter_context(console.showing_warnings())
        plan, stop = Plan.create(run, ranks), StopRequest()
        observers = [console, *build_observers(plan, stop), *observers]
        resume.lock_folder(plan, stack)
        start = resume.find_start(plan)
        warn_before_training(plan)
        loop, model = build_loop(plan, start, stop, stack)
        print_summary(console, loop, model, out=str(plan.folder.path))
        start_loop(loop, model, start, observers, loop.learner.reward_weights)
        with stop.listening(partial(console.say, "Stopping at the next safe point. Another Ctrl-C will not wait.")):
            _run_loop(loop, plan, console)
            done, history = loop.done, loop.observers.history
            del loop  # and with it the optimiser, which leaves room for saving
            model.weights.finish()
            ranks.on_rank0(lambda: plan.folder.save_model(done, model.weights.save, plan.preprocessor.save_pretrained))
    console.say(f"Saved the model in {plan.folder.path / 'model'}")
    if (report := plan.folder.path / REPORT).exists():
        console.say(f"The report is {report}")
    return Result(plan.folder.path, history, model.weights.user_model, plan.preprocessor)


def _run_loop(loop: TrainLoop, plan: Plan, console: Console) -> None:
    """Runs the loop, and if it ends early says how to resume."""
    try:
        with (
            loop.observers.running(loop.steps, loop.done, plan.resolved()),
            console.live_panel(loop.steps, loop.done),
            keep_freed_memory(),
            limit_host_threads(plan.device),
        ):
            loop.run()
            loop.observers.ending = ending = _find_ending(loop)
    except BaseException as error:
        scrub_causes(error)
        advice = "There is no checkpoint."
        if saved := loop.checkpoints.saved_step:
            advice = f"To resume from step {saved}, run the same again with --out {plan.folder.path}"
        with suppress(OSError):  # the terminal may be gone
            console.say(f"Stopped after step {loop.done}. {advice}")
        raise
    if ending.reason:
        console.say(ending.reason)
    _name_best_checkpoint(loop, plan, console)


def _name_best_checkpoint(loop: TrainLoop, plan: Plan, console: Console) -> None:
    best = loop.checkpoints.store.find_best().get(loop.checkpoints.comparable_after)
    if best and plan.eval_prompts and plan.run.eval_every:
        keep, (first, *later) = plan.run.keep_best, loop.observers.history
        scores = [score for line in later if (score := keep.score(line)) is not None]
        console.say(f"The checkpoint with the best {keep.metric} is {best}")
        start = keep.score(first) if loop.checkpoints.comparable_after < first["step"] == 0 else None
        if start is not None and scores and max(scores) <= start:
            console.say("It is no better than the model before training.", "yellow")


def _find_ending(loop: TrainLoop) -> Ending:
    """Says how a run ended that raised nothing."""
    if loop.done == loop.steps:
        return Ending("finished")
    if loop.has_stalled:
        keep = loop.checkpoints.keep_best
        reason = f"It ended after step {loop.done}, as {keep.metric} had not improved in {keep.patience} evaluation(s)."
        return Ending("finished", reason)
    return Ending("stopped", f"A callback ended the run after step {loop.done}.")
