"""Reports a run's events as transformers does: through `TrainerState`, its log, and callbacks."""

import copy
import logging
import math
import os
import time
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from covey.compat import trainers
from covey.compat.trl.config import GRPOConfig
from covey.config.settings import Run
from covey.errors import Aborted, user_code
from covey.observe.metrics import average_metrics
from covey.observe.observers import Observer
from covey.records import Group, Metrics

logger = logging.getLogger(__name__)

EPISODE = "episode"  # the tool loop's own reward, which is never given
_NEVER_FIRED = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end", "on_prediction_step")
_IGNORED_REQUESTS = ("should_save", "should_evaluate", "should_epoch_stop")


class Callbacks:
    """A script's `TrainerCallback`s, with the `TrainerState` and `TrainerControl` that they are given."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._warned = trainer, set[str]()
        self.members: list[Any] = []
        self.reset()

    def reset(self) -> None:
        """Starts a new state and control."""
        is_local_first = int(os.environ.get("LOCAL_RANK", 0)) == 0
        self.state = TrainerState(is_world_process_zero=trainers.is_rank0(), is_local_process_zero=is_local_first)
        self.control = TrainerControl()

    def add(self, callback: Any) -> None:
        """Adds a callback or an instance of a class, and warns of its methods that will never be called."""
        self.members.append(callback := callback() if isinstance(callback, type) else callback)
        for event in _NEVER_FIRED:
            if getattr(type(callback), event, None) not in (None, getattr(TrainerCallback, event)):
                self.warn_once(f"{type(callback).__name__}.{event} is never called: covey reports whole steps.")

    def fire(self, event: str, **given: Any) -> None:
        """Calls the method `event` of each callback, on rank 0."""
        trainer = self._trainer
        given |= {"model": trainer.model, "processing_class": trainer.processing_class}
        given |= dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader"))
        for callback in self.members if trainers.is_rank0() else ():
            with user_code(f"{type(callback).__name__}.{event}"):
                if method := getattr(callback, event, None):
                    self.control = method(trainer.args, self.state, self.control, **given) or self.control
        for request in [each for each in _IGNORED_REQUESTS if getattr(self.control, each)]:
            setattr(self.control, request, False)
            self.warn_once(f"A callback set control.{request}, which has no effect: the config's intervals decide.")

    def log(self, logs: Metrics) -> None:
        """Appends metrics to the state's history, and fires `on_log`."""
        logs = {key: value for key, value in logs.items() if f"rewards/{EPISODE}/missing" not in key}
        logs["epoch"] = self.state.epoch or 0.0
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control.should_log = False
        self.fire("on_log", logs=logs)

    def warn_once(self, text: str) -> None:
        """Logs a warning, unless this trainer has logged it before."""
        if text not in self._warned:
            self._warned.add(text)
            logger.warning(text)


class Progress(Observer):
    """Observes one call of `train`, and fires the callbacks. TRL's `global_step` counts optimiser updates."""

    def __init__(self, callbacks: Callbacks, args: GRPOConfig, run: Run, earlier: Sequence[Metrics]) -> None:
        self._callbacks, self._args, self._run, self.state = callbacks, args, run, callbacks.state
        self._updates = run.updates_per_step * run.passes
        rows = run.data.path
        self._steps_per_epoch = len(rows) / run.prompts_per_step if isinstance(rows, Sized) else float(run.steps or 1)
        steps = run.steps or math.ceil((run.epochs or 1) * self._steps_per_epoch)
        self.state.max_steps = steps * self._updates
        self.state.num_train_epochs = math.ceil(steps / self._steps_per_epoch)
        share = self.state.max_steps if args.logging_steps < 1 else 1
        self.state.logging_steps = max(math.ceil(args.logging_steps * share), 1)
        self._unlogged: list[Metrics] = []
        self._losses: list[float] = []
        self._started, self._in_epoch, self._saved = time.perf_counter(), False, self._checkpoints()
        self.catch_up(earlier)

    def catch_up(self, lines: Sequence[Metrics]) -> None:
        """Logs the steps that this observer did not see, without firing callbacks."""
        members, self._callbacks.members = self._callbacks.members, []
        for line in lines:
            if line["step"] * self._updates > self.state.global_step:
                self.on_step(int(line["step"]), line, ())
        self._callbacks.members = members

    def state_at(self, reward_state: Any) -> TrainerState:
        """Returns the state for a reward, which under `lag` is ahead of training."""
        state = copy.copy(self.state)
        state.global_step = max(reward_state.global_step, 0) * self._updates
        return state

    def on_progress(self, phase: str, share: float) -> None:
        if phase != "step":
            return
        self._fire_on_save()
        if self._callbacks.control.should_training_stop:
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                raise Aborted
            self._callbacks.warn_once("A callback asked to stop, which has no effect with several processes.")
        if not self._in_epoch:
            self._in_epoch = True
            self._callbacks.fire("on_epoch_begin")
        self._callbacks.fire("on_step_begin")

    def on_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        state, callbacks = self.state, self._callbacks
        last_step, last_epoch = state.global_step, state.epoch or 0
        state.global_step, state.epoch = step * self._updates, step / self._steps_per_epoch
        held_out = {key: value for key, value in metrics.items() if key.startswith("eval_")}
        ends_epoch = int(state.epoch) > int(last_epoch)
        if step:
            self._unlogged.append({key: metrics[key] for key in metrics if key not in held_out and key != "step"})
            self._losses.append(metrics.get("loss", 0.0))
            callbacks.fire("on_step_end")
            on_interval = state.global_step // state.logging_steps > last_step // state.logging_steps
            is_due = {"steps": on_interval, "epoch": ends_epoch}.get(self._args.logging_strategy)
            if is_due or callbacks.control.should_log or (step == 1 and self._args.logging_first_step):
                callbacks.log(average_metrics(self._unlogged))
                self._unlogged = []
        if held_out and (step or self._args.eval_on_start):
            callbacks.log(held_out)
            callbacks.fire("on_evaluate", metrics=held_out)
        if ends_epoch:
            self._end_epoch()

    def finish(self) -> Metrics:
        """Fires the last events, and returns the summary of the run."""
        self._end_epoch()
        self._fire_on_save()
        seconds, steps, run = time.perf_counter() - self._started, len(self._losses), self._run
        summary = {
            "train_runtime": seconds,
            "train_samples_per_second": steps * run.prompts_per_step * run.group_size / seconds,
            "train_steps_per_second": self.state.global_step / seconds,
            "train_loss": math.fsum(self._losses) / max(steps, 1),
        }
        self._callbacks.log(summary)
        self._callbacks.fire("on_train_end")
        return summary | {"epoch": self.state.epoch or 0.0}

    def _end_epoch(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self._callbacks.fire("on_epoch_end")

    def _checkpoints(self) -> set[Path]:
        return set(trainers.list_checkpoints(Path(self._run.out or "")))

    def _fire_on_save(self) -> None:
        before, self._saved = self._saved, self._checkpoints()
        if self._saved - before:
            self._callbacks.fire("on_save")
