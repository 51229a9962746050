"""A run whose loop is its user's: the engine answers at any time, and scored groups are handed in."""

import atexit
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from covey import parts
from covey.errors import InputError
from covey.model.allocator import reusing_memory
from covey.observe.console import Console
from covey.observe.metrics import describe
from covey.observe.watch import Observer
from covey.parallel.ranks import Ranks
from covey.records import Group, Metrics, Prompt, Trajectory
from covey.rollout.audit import age, check_logprobs
from covey.rollout.chat.conversation import Conversation
from covey.rollout.service import Service
from covey.run import cautions, runfile
from covey.run.changes import changed_learner, changed_optimizer
from covey.run.keeper import Keeper
from covey.run.observers import observers_of, watch_of
from covey.run.plan import Plan
from covey.run.wiring import Wiring
from covey.run.without_data import run_without_data
from covey.training.signals import StopRequest, exiting_on_signals, fatal_signals, handling
from covey.training.state import State


class Session:
    def __init__(self, file: Path | None, keys: Mapping[str, Any]) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("A loop of your own runs in one process. For several, use `episode` with covey train.")
        self.run = run = run_without_data(parts.overlay(runfile.read(file) if file else {}, keys))
        run.endpoint.check_key()
        self.plan, console = Plan.of(run, Ranks()), Console(stderr=True)
        self._keeper = keeper = Keeper(self.plan, console.warned)
        observers = [_Warner(console), *observers_of(self.plan, StopRequest(), console.warned)]
        with ExitStack() as stack:
            stack.enter_context(keeper.locked())
            keeper.inspect()
            for warning in cautions.about_prompts(self.plan):
                console.warned(warning)
            self._wiring = wiring = stack.enter_context(closing(Wiring(self.plan, keeper.steps, keeper.sizes)))
            self._loop = wiring.loop(keeper.place, keeper.saved, ())
            self._state = State(wiring.weights, self._loop.learner, self.plan.ranks)
            history = keeper.begin(self._state, wiring.resolved())
            self._watch = watch_of(self.plan, observers, {} if run.teacher else self._loop.learner.weights, history)
            stack.enter_context(self._watch.running(self._loop.steps, self._loop.done, self.plan.resolved()))
            assert wiring.collector.stage is not None
            self.endpoint = wiring.collector.stage.endpoint
            self._service = stack.enter_context(
                closing(Service(wiring.engine, wiring.collector.stage.desk, self._loaded))
            )
            self.desk = self._service.desk
            self.endpoint.shared = Conversation(self.desk)
            self._signals = fatal_signals()
            stack.enter_context(exiting_on_signals())
            self._stack: ExitStack | None = stack.pop_all()
        atexit.register(self.close)  # a script may end, or fail, without closing it

    @property
    def done(self) -> int:
        return self._loop.done

    def learn(self, groups: Sequence[Sequence[Trajectory]], changes: Mapping[str, Any]) -> Future[Metrics]:
        """One step, on trajectories that have their reward. `changes` to the settings last for that step."""
        prompts = [
            Prompt({"prompt": g[0].messages[: g[0].opening]}, (), f"group {at}", at) for at, g in enumerate(groups)
        ]
        return self._service.between(partial(self._learn, list(map(Group, prompts, map(list, groups))), dict(changes)))

    def export(self, folder: Path) -> Future[None]:
        """The present weights or adapter, with the tokenizer."""

        def write() -> None:
            self._wiring.weights.save(folder)
            self.plan.preprocessor.save_pretrained(folder)

        return self._service.between(write)

    def close(self) -> None:
        """Saves a checkpoint and the model."""
        stack, self._stack = self._stack, None
        atexit.unregister(self.close)
        with stack or ExitStack(), handling(self._signals if stack else (), lambda _: None):  # it is ending anyway
            self._service.close()
            if stack and self.done:
                self._save(ending=True)
            if stack and self.done and not self._loop.learner.stepper.is_mid_step:
                weights = self._wiring.weights
                weights.finish()
                self.plan.folder.save_model(self.done, weights.save, self.plan.preprocessor.save_pretrained)

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        collector, prompt = self._loop.supply.collector, next(iter(self.plan.prompts))
        if collector.audit:
            with collector.ready():
                drawn = collector.load(prompt, self.done)
                collector.engine.rest()
            collector.audit.check(prompt, self.done, drawn)
        with collector.ready():
            collector.engine.load(self.done)
            yield
            collector.engine.rest()

    def _learn(self, groups: list[Group], changes: dict[str, Any]) -> Metrics:
        if self.done >= self._loop.steps:
            raise InputError(f"The run has made its {self._loop.steps} steps. Raise `steps`.")
        learner = changed_learner(self._loop.learner, self._wiring.weights, changes)
        lag, watch = age(groups, self.done), self._watch
        if lag and not learner.objective.correction and "old_logprobs" not in changes.get("objective", ()):
            learner.objective = replace(learner.objective, old_logprobs="sampler")
            check_logprobs(groups, learner.objective)
        try:
            learner.stepper.settings = changed_optimizer(self.run.optimizer, changes.get("optimizer") or {})
            with reusing_memory(), watch.phase("step"), watch.phase("update"):
                metrics = learner.learn(groups, max_gap=None if lag else self._wiring.engine.max_gap)
        finally:
            learner.stepper.settings = self.run.optimizer
        self._loop.count_step()
        watch.record(self.done, metrics | describe(groups, learner.weights) | {"lag": lag}, groups)
        self._save(ending=False)
        return dict(watch.history[-1])

    def _save(self, ending: bool) -> None:
        self._keeper.save(self._loop, self._state, self._watch.history, self._wiring.memory.width, ending)


class _Warner(Observer):
    def __init__(self, console: Console) -> None:
        self._console = console

    def warned(self, text: str) -> None:
        self._console.warned(text)
