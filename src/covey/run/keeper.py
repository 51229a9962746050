"""Looking after a run's folder: claiming it, going on from its checkpoint, and saving new ones."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from covey.data.feed import Place
from covey.errors import InputError
from covey.records import Metrics
from covey.run import resume
from covey.run.plan import Plan
from covey.training.checkpoints import Checkpoint, Shelf
from covey.training.loop import Loop
from covey.training.state import State, generators

_SECONDS_BETWEEN = 900  # when `save_every` is not set


class Keeper:
    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        self._plan, self._ranks, self._warn = plan, plan.ranks, warn
        self._shelf = Shelf(plan.folder.path / "checkpoints", plan.run.keep_checkpoints, plan.ranks)
        self._identity = resume.identity(plan)
        self.checkpoint: Checkpoint | None = None
        self._saved, self._saved_at = 0, time.monotonic()
        self.ahead: list[Any] = []
        self._best: float | None = None  # held-out reward
        self._generators = generators()

    def inspect(self) -> None:
        """Finds where the run would start, and changes nothing."""
        folder = self._plan.folder
        self._ranks.first_does(folder.check)
        self.checkpoint = self._shelf.newest(self._warn)
        if self.checkpoint is None:
            if self._ranks.first_does(folder.is_finished):
                raise InputError(
                    f"out: {folder.path} already holds a run, with no checkpoint to go on from. Name another folder."
                )
            if before := self._ranks.first_does(folder.unfinished):
                resume.changes(before, self._identity, folder.path)
                self._warn(f"The run in {folder.path} ended before its first checkpoint, so it starts again.")
            return
        changes = resume.changes(self.checkpoint.state["identity"], self._identity, folder.path)
        self._saved, self._best = self.checkpoint.step, self.checkpoint.state["best"]
        if changes and self._saved == self.steps and self._ranks.first_does(folder.is_finished):
            raise InputError(
                f"out: {folder.path} already holds a finished run, and {changes[0]} Raise `steps` to go on with it, "
                "or name another folder."
            )
        for change in changes:
            self._warn(f"Since the checkpoint: {change}")
        if all(change.startswith(("steps ", "epochs ")) for change in changes):  # or they are sampled again
            self.ahead = self.checkpoint.ahead()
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

    def begin(self, state: State, resolved: str) -> list[Metrics]:
        """Puts the run and its logs back to the checkpoint. Returns the metrics up to there."""
        folder, checkpoint = self._plan.folder, self.checkpoint
        if checkpoint:
            state.restore(checkpoint)
        self._ranks.first_does(lambda: self._shelf.forget_after(self._saved))
        sizes = checkpoint.state["logs"] if checkpoint else {}
        history = self._ranks.first_does(lambda: folder.begin(resolved, self._identity, sizes))
        if not all(self._ranks.gather((folder.path / "run.yaml").exists())):
            raise InputError(f"out: not every machine can see {folder.path}. Name a folder that they share.")
        return history

    def save(self, loop: Loop, state: State, history: list[Metrics], width: int, ending: bool) -> None:
        run, step = self._plan.run, loop.done
        if not ending:  # an abandoned step may have drawn from them since
            self._generators = generators()
        held_out = history[-1].get("eval_reward") if step != self._saved else None
        if is_best := held_out is not None and (self._best is None or held_out > self._best):
            self._best = held_out
        overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN
        every = self._plan.interval(run.save_every, loop.steps)
        is_due = ending or is_best or (step % every == 0 if every else self._ranks.gather(overdue)[0])
        if not is_due or step == self._saved or not run.keep_checkpoints:
            return
        if ahead := loop.supply.stored():  # their rewards have drawn too
            self._generators = generators()
        tensors, numbers = state.capture(self._generators)
        numbers |= {
            "step": step,
            "place": loop.supply.place,
            "score": history[-1].get("eval_reward" if loop.evaluation else "reward"),
            "identity": self._identity,
            "model": {key: self._plan.resolved()[key] for key in ("model", "tokenizer", "lora", "quantize", "vision")},
            "best": self._best,
            "sizes": {"tokens": min(self._ranks.gather(loop.learner.policy.micro_batch_tokens)), "width": width},
            "logs": self._ranks.first_does(self._plan.folder.flushed),
        }
        self._saved_at = time.monotonic()
        try:
            self._shelf.write(tensors, numbers, ahead)
            self._saved = step
        except InputError as error:
            earlier = f"That of step {self._saved} is still whole." if self._saved else "There is none yet."
            self._warn(f"Could not save a checkpoint at step {step}: {error}. {earlier}")

    @property
    def saved(self) -> int:
        return self._saved
