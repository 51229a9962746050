"""Looking after a run's folder: claiming it, going on from its checkpoint, and saving new ones."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

from torch import Tensor

from covey.data.feed import Place
from covey.errors import InputError
from covey.model.weights import Weights
from covey.records import Metrics
from covey.redaction import redacted
from covey.relocation import marker_of
from covey.run import disk, resume, runfile, secret_store
from covey.run.plan import Plan
from covey.training.checkpoints import Checkpoint, Shelf
from covey.training.loop import Loop
from covey.training.state import State, generators

_SECONDS_BETWEEN = 900  # when `save_every` is not set
# An error between a step's updates leaves the weights of no whole step. So a small state is copied after each step.
_MOST_COPIED_BYTES = 1 << 29

_Contents = tuple[dict[str, Tensor], dict[str, Any], list[Any]]  # tensors, the rest, and the batches sampled ahead


class Keeper:
    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        self._plan, self._ranks, self._warn = plan, plan.ranks, warn
        self._shelf = Shelf(plan.folder.path / "checkpoints", plan.run.keep_checkpoints, plan.ranks)
        self._identity = resume.identity(plan)
        self.checkpoint: Checkpoint | None = None
        self._saved, self._saved_at = 0, time.monotonic()
        self.ahead: list[Any] = []
        self._copy: _Contents | None = None  # of the last whole step
        self._best: float | None = None  # held-out reward

    def inspect(self) -> None:
        """Finds where the run would start, and changes nothing."""
        folder = self._plan.folder
        self._ranks.first_does(folder.check)
        self.checkpoint = self._shelf.newest(self._warn)
        if self.checkpoint is None:
            if self._ranks.first_does(folder.has_model):
                raise InputError(
                    f"out: {folder.path} already holds a run, with no checkpoint to go on from. Name another folder."
                )
            if self._ranks.first_does(folder.logged_steps) and (before := self._ranks.first_does(folder.identity)):
                resume.changes(before, self._identity, folder.path)
                self._warn(f"The run in {folder.path} ended before its first checkpoint, so it starts again.")
        else:
            self._inspect(self.checkpoint)
        plan = self._plan
        if not (plan.run.lora or plan.blueprint.is_adapted or plan.blueprint.sees_images):  # all of it is trained
            disk.check_room(plan, plan.blueprint.count_parameters() or 0, self._saved, self.steps)

    def _inspect(self, checkpoint: Checkpoint) -> None:
        folder = self._plan.folder
        changes = resume.changes(checkpoint.state["identity"], self._identity, folder.path)
        self._saved, self._best = checkpoint.step, checkpoint.state["best"]
        if changes and self._saved == self.steps and self._ranks.first_does(folder.has_model):
            raise InputError(
                f"out: {folder.path} already holds a finished run, and {changes[0]} Raise `steps` to go on with it, "
                "or name another folder."
            )
        for change in changes:
            self._warn(f"Since the checkpoint: {change}")
        if all(change.startswith(("steps ", "epochs ")) for change in changes):  # or they are sampled again
            self.ahead = checkpoint.ahead()
        if self._saved > self.steps:
            raise InputError(
                f"The run in {folder.path} has made {self._saved} steps, more than the {self.steps} asked."
            )

    @property
    def place(self) -> Place:
        return Place(*self.checkpoint.state["place"]) if self.checkpoint else Place()

    @property
    def steps(self) -> int:
        return self._plan.steps_from(self.checkpoint.step if self.checkpoint else 0, self.place.prompts)

    @property
    def sizes(self) -> dict[str, int]:
        """Chosen once for the whole run, since other batches would round differently."""
        return self.checkpoint.state["sizes"] if self.checkpoint else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._ranks.first_does(lambda: stack.enter_context(self._plan.folder.locked()))
            yield

    def begin(self, state: State, settings: dict[str, Any]) -> list[Metrics]:
        """Puts the run and its logs back to the checkpoint. Returns the metrics up to there."""
        folder = self._plan.folder
        self.check_room(state.weights)
        if self.checkpoint:
            state.restore(self.checkpoint)
        self._ranks.first_does(lambda: self._describe_run(settings))
        history = self._ranks.first_does(lambda: folder.rewind(self._saved, self._shelf.folders(after=self._saved)))
        if self._ranks.is_first and folder.superseded.exists():
            self._warn(f"What the run had written after step {self._saved} is now in {folder.superseded}.")
        if not all(self._ranks.gather((folder.path / "run.yaml").exists())):
            raise InputError(f"out: not every machine can see {folder.path}. Name a folder that they share.")
        return history

    def check_room(self, weights: Weights) -> None:
        trained = sum(parameter.numel() for parameter in weights.trained)
        disk.check_room(self._plan, trained, self._saved, self.steps)

    def _describe_run(self, settings: dict[str, Any]) -> None:
        folder = self._plan.folder
        secrets, error = secret_store.store(settings, earlier=marker_of(folder.path).get("secrets"))
        if error:
            self._warn(
                f"Could not keep the run's secret settings in {secret_store.folder()}: {error.strerror}. To resume, "
                "use the run file that has them."
            )
        facts = {"identity": self._identity, "secrets": secrets, "holdout": self._plan.prompts.rows.holdout_record()}
        folder.describe_run(runfile.render(redacted(settings)), facts)
        self._shelf.redact()

    def save(self, loop: Loop, state: State, history: list[Metrics], width: int, ending: bool) -> None:
        """Writes a checkpoint if one is due. A failure to write is a warning, since the run can go on without."""
        run, step = self._plan.run, loop.done
        if not (step and run.keep_checkpoints):
            return
        held_out = history[-1].get("eval_reward") if history else None
        if is_best := held_out is not None and (self._best is None or held_out > self._best):
            self._best = held_out
        if step == self._saved:
            if is_best and self.checkpoint and self.checkpoint.step == step:  # its evaluation has been made up
                self._shelf.amend(self.checkpoint, {"score": held_out, "best": held_out})
            return
        if any(self._ranks.gather(loop.learner.stepper.is_mid_step)):
            self._write(self._copy, f"the weights have had only part of step {step + 1}")
            return
        overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN
        every = self._plan.interval(run.save_every, loop.steps)
        self._copy = None
        if ending or is_best or (step % every == 0 if every else self._ranks.gather(overdue)[0]):
            self._write(self._contents(loop, state, history, width, ahead=loop.supply.stored()))
        elif run.updates_per_step * run.passes > 1:
            tensors, numbers, _ = self._contents(loop, state, history, width, ahead=[])
            if sum(tensor.nbytes for tensor in tensors.values()) <= _MOST_COPIED_BYTES:
                self._copy = {name: tensor.clone() for name, tensor in tensors.items()}, deepcopy(numbers), []

    def _contents(self, loop: Loop, state: State, history: list[Metrics], width: int, ahead: list[Any]) -> _Contents:
        tensors, numbers = state.capture(generators() if ahead else loop.generators)  # their rewards have drawn too
        settings = redacted(self._plan.resolved())
        numbers |= {
            "step": loop.done,
            "place": loop.supply.place,
            "score": history[-1].get("eval_reward" if loop.evaluation else "reward"),
            "identity": self._identity,
            "model": {key: settings[key] for key in ("model", "tokenizer", "lora", "quantize", "vision")},
            "best": self._best,
            "sizes": {"tokens": min(self._ranks.gather(loop.learner.policy.micro_batch_tokens)), "width": width},
        }
        return tensors, numbers, ahead

    def _write(self, contents: _Contents | None, why_none: str = "") -> None:
        self._saved_at, reason = time.monotonic(), why_none
        if contents:
            try:
                self._ranks.first_does(self._plan.folder.flush)
                self._shelf.write(*contents)
                self._saved = contents[1]["step"]
                return
            except InputError as error:
                reason = str(error).rstrip(".")
        earlier = f"That of step {self._saved} is still whole." if self._saved else "There is none yet."
        self._warn(f"Could not save a checkpoint: {reason}. {earlier}")

    @property
    def saved(self) -> int:
        return self._saved
