"""A run whose loop is its user's: the engine answers at any time, and scored groups are handed in."""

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
from covey.model.hardware import wait_for
from covey.objectives.objective import Objective
from covey.observe.console import Console
from covey.observe.findings.doctor import Doctor
from covey.observe.metrics import describe
from covey.observe.watch import Observer, Watch
from covey.parallel.ranks import Ranks
from covey.records import Group, Metrics, Prompt, Trajectory
from covey.rollout.chat.conversation import Conversation
from covey.rollout.service import Service
from covey.run import cautions, runfile, settings, trial
from covey.run.keeper import Keeper
from covey.run.observers import observers_of
from covey.run.plan import Plan
from covey.run.wiring import Wiring
from covey.training.loop import age, check_logprobs
from covey.training.optimizer import Optimizer
from covey.training.signals import StopRequest
from covey.training.state import State
from covey.training.update import Learner

REWARD = "reward"
_ENDLESS = 10**9  # steps
_OF_THE_LOOP = (
    *("data", "eval_data", "rewards", "reward_timeout", "reward_workers", "episode", "tools", "environment", "epochs"),
    *("lag", "parallel", "shuffle", "eval_every", "eval_group_size", "eval_sampling", "eval_pass"),
    *("print_completions", "label", "callbacks"),
)
OF_THE_TEMPLATE = {"chat_template", "template_args"}
_COUNTS = {"updates_per_step", "passes", "micro_batch_tokens", "logits_per_pass"}
_CHANGEABLE = {"lr", "max_grad_norm", "rows_power", "follow_reward_std"}


def run_without_data(given: Mapping[str, Any]) -> settings.Run:
    """The settings of a run of episodes that covey does not play, on one row that holds nothing."""
    template = parts.keyed(given.get("data"), "path")
    for key in (key for key in _OF_THE_LOOP if given.get(key) is not None):
        if key != "data" or template.keys() - OF_THE_TEMPLATE:
            raise InputError(f"`{key}` has no effect when the loop is yours. Leave it out.")
    stand_ins = {"data": {"path": [{"row": 0}], **template}, "episode": {"use": _by_the_user, "name": REWARD}}
    run = settings.load(None, {"steps": _ENDLESS, "reward_workers": 0, **given} | stand_ins)
    if run.objective.resample:
        raise InputError("objective.resample draws prompts, which is your loop's work. Set it to null.")
    if run.steps == _ENDLESS and (run.optimizer.schedule != "constant" or 0 < run.optimizer.warmup < 1):
        raise InputError("The optimizer's schedule needs the length of the run. Set `steps`.")
    return run


def _by_the_user(row: Any, policy: Any) -> None:
    """Stands for the episodes that the user plays, so that the run is planned for them. Nothing calls it."""


class Session:
    def __init__(self, file: Path | None, keys: Mapping[str, Any]) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("A loop of your own runs in one process. For several, use `episode` with covey train.")
        self.run = run = run_without_data(parts.overlay(runfile.read(file) if file else {}, keys))
        run.endpoint.check_key()
        self.plan, console = Plan.of(run, Ranks()), Console(stderr=True)
        self._keeper = keeper = Keeper(self.plan, console.warned)
        observers = [self.plan.folder, _Warner(console), *observers_of(self.plan, StopRequest(), console.warned)]
        with ExitStack() as stack:
            stack.enter_context(keeper.locked())
            keeper.inspect()
            for warning in cautions.about_prompts(self.plan):
                console.warned(warning)
            self._wiring = wiring = stack.enter_context(closing(Wiring(self.plan, keeper.steps, keeper.sizes)))
            self._loop = wiring.loop(keeper.place, keeper.saved, ())
            self._state = State(wiring.weights, self._loop.learner, self.plan.ranks)
            history = keeper.begin(self._state, wiring.resolved())
            setting = trial.setting_of(self.plan, {} if run.teacher else self._loop.learner.weights)
            doctor = Doctor(setting, history, self.plan.folder.kinds_found())
            self._watch = Watch(observers, partial(wait_for, self.plan.device), doctor)
            self._watch.history += history
            stack.enter_context(self._watch.running(self._loop.steps, self._loop.done, self.plan.resolved()))
            assert wiring.collector.stage is not None
            self.endpoint = wiring.collector.stage.endpoint
            self._service = stack.enter_context(
                closing(Service(wiring.engine, wiring.collector.stage.desk, self._loaded))
            )
            self.desk = self._service.desk
            self.endpoint.shared = Conversation(self.desk)
            self._stack: ExitStack | None = stack.pop_all()

    @property
    def done(self) -> int:
        return self._loop.done

    def learn(self, groups: Sequence[Sequence[Trajectory]], changes: Mapping[str, Any]) -> Future[Metrics]:
        """One step, on trajectories with a reward under `REWARD`. `changes` to the settings last for that step."""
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
        with stack or ExitStack():
            self._service.close()
            if stack and self.done:
                self._save(ending=True)
                self._wiring.weights.finish()
                self.plan.folder.save(self._wiring.weights.save, self.plan.preprocessor.save_pretrained)

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        collector, prompt = self._loop.supply.collector, next(iter(self.plan.prompts))
        if collector.audit:
            with collector.ready():
                drawn = collector.load(prompt, self.done)
            collector.audit.check(prompt, self.done, drawn)
        with collector.ready():
            collector.engine.load(self.done)
            yield
            collector.engine.rest()

    def _learn(self, groups: list[Group], changes: dict[str, Any]) -> Metrics:
        if self.done >= self._loop.steps:
            raise InputError(f"The run has made its {self._loop.steps} steps. Raise `steps`.")
        learner, lag, watch = self._changed(changes), age(groups, self.done), self._watch
        if lag and not learner.objective.correction and "old_logprobs" not in changes.get("objective", ()):
            learner.objective = replace(learner.objective, old_logprobs="sampler")
            check_logprobs(groups, learner.objective)
        try:
            learner.stepper.settings = self._optimizer(changes.get("optimizer") or {})
            with reusing_memory(), watch.phase("step"), watch.phase("update"):
                metrics = learner.learn(groups)
        finally:
            learner.stepper.settings = self.run.optimizer
        self._loop.done += 1
        watch.record(self.done, metrics | describe(groups, learner.weights) | {"lag": lag}, groups)
        self._save(ending=False)
        return dict(watch.history[-1])

    def _changed(self, changes: dict[str, Any]) -> Learner:
        learner = self._loop.learner
        for key in changes.keys() - {"objective", "optimizer", "reference", *_COUNTS}:
            raise InputError(f"`{key}` cannot change from step to step.")
        counts: dict[str, Any] = {key: parts.build(parts.Count, changes[key], key) for key in changes.keys() & _COUNTS}
        path = learner.policy.path
        path = replace(path, head=replace(path.head, height=counts.pop("logits_per_pass", None)))
        if "micro_batch_tokens" in counts or path.head.height:
            tokens = counts.pop("micro_batch_tokens", learner.policy.micro_batch_tokens)
            counts["policy"] = replace(learner.policy, path=path, micro_batch_tokens=tokens)
        learner = replace(learner, **counts)
        if "objective" in changes:
            keys = parts.overlay(parts.dump(learner.objective, Objective), changes["objective"])
            learner.objective = parts.build(Objective, keys, "objective")
            if learner.objective.distillation != self.run.objective.distillation:
                raise InputError("objective.term cannot change from step to step, to or from gkd.")
        if changes.get("reference"):
            learner.reference = self._wiring.weights.other_reference(str(changes["reference"]))
        if not learner.objective.kl:
            learner.reference = None
        elif learner.reference is None:
            raise InputError("objective.kl needs a reference: set it when the trainer starts, or pass `reference`.")
        return learner

    def _optimizer(self, changes: Mapping[str, Any]) -> Optimizer:
        for key in changes.keys() - _CHANGEABLE:
            raise InputError(f"optimizer.{key} cannot change from step to step.")
        return parts.build(type(self.run.optimizer), vars(self.run.optimizer) | dict(changes), "optimizer")

    def _save(self, ending: bool) -> None:
        self._keeper.save(self._loop, self._state, self._watch.history, self._wiring.memory.width, ending)


class _Warner(Observer):
    def __init__(self, console: Console) -> None:
        self._console = console

    def warned(self, text: str) -> None:
        self._console.warned(text)
