"""What all experiment trackers share: their settings, their tables of completions, and failing without harm."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Protocol

from covey.errors import InputError, first_line, printable
from covey.observe.observers import Observer
from covey.observe.text import turns_of
from covey.parts import Count
from covey.records import Group, Message, Metrics, Trajectory
from covey.redaction import redacted
from covey.rewards.replies import last_reply, split_messages

logger = logging.getLogger(__name__)

Table = list[dict[str, Any]]  # a row per completion

_PATIENCE = 3  # failures in a row


class Writer(Protocol):
    def write(self, step: int, metrics: Metrics, tables: Mapping[str, Table]) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Tracker(ABC):
    completions: bool = False
    completions_every: Count = 1  # steps
    unique_prompts: bool = False  # only the first completion of each prompt

    package: ClassVar[str]  # also the name of covey's extra

    def __post_init__(self) -> None:
        if not self.completions and (self.unique_prompts or self.completions_every > 1):
            key = "unique_prompts" if self.unique_prompts else "completions_every"
            raise InputError(f"{key} acts on the table of completions. Set `completions: true`, or leave it out.")

    def why_unavailable(self, environment: Mapping[str, str]) -> str | None:
        """Why it cannot run here, with the remedy. Imports nothing and contacts nobody."""
        if find_spec(self.package) is None:
            return f"{self.package} is not installed: pip install {self.package}"
        return None

    def caution(self) -> str | None:
        """About settings that will have no effect. Asked just before `open`."""
        return None

    @abstractmethod
    def open(self, out: Path, done: int, settings: Mapping[str, Any]) -> Writer:
        """For a run that has made `done` steps. The tracker may have seen later ones, which are now made again."""

    def table(self, step: int, groups: Sequence[Group]) -> Table:
        shown = [(group, trajectory) for group in groups for trajectory in group.trajectories]
        if self.unique_prompts:  # told apart by their place in the data, since only their pictures may differ
            firsts: dict[str, tuple[Group, Trajectory]] = {}
            for group, trajectory in shown:
                firsts.setdefault(group.prompt.where, (group, trajectory))
            shown = list(firsts.values())
        return [{"step": step} | _row(group, trajectory) for group, trajectory in shown]


class TrackerObserver(Observer):
    """Feeds one tracker. The run's folder has everything too, so no failure here is worth a run."""

    def __init__(self, tracker: Tracker, out: Path) -> None:
        self._tracker, self._out = tracker, out
        self._writer: Writer | None = None
        self._held_out: Sequence[Group] = ()
        self._failures = 0

    def on_start(self, steps: int, done: int, settings: Mapping[str, Any]) -> None:
        with self._harmless("could not start", "The run goes on without it."):
            if caution := self._tracker.caution():
                logger.warning(caution)
            self._writer = self._tracker.open(self._out, done, redacted(settings))

    def on_eval(self, step: int, groups: Sequence[Group]) -> None:
        self._held_out = groups

    def on_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        tracker, held_out, self._held_out = self._tracker, self._held_out, ()
        if self._writer is None or self._failures == _PATIENCE:
            return
        shown = {"completions": groups if step % tracker.completions_every == 0 else (), "eval_completions": held_out}
        self._failures += 1
        outlook = "The run goes on without it." if self._failures == _PATIENCE else "metrics.jsonl has the step."
        with self._harmless(f"failed at step {step}", outlook):
            tables = {name: tracker.table(step, each) for name, each in shown.items() if each and tracker.completions}
            self._writer.write(step, metrics, tables)
            self._failures = 0

    def on_end(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with self._harmless("could not finish", "It may lack the last steps."):
                writer.close()

    @contextmanager
    def _harmless(self, what: str, outlook: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning(f"{self._tracker.package} {what}: {first_line(error).rstrip('.')}. {outlook}")


def _row(group: Group, trajectory: Trajectory) -> dict[str, Any]:
    """An episode's prompt is what the policy was first asked, which the data's row may not hold."""
    if (opening := trajectory.opening) is None:
        prompt, completion = group.prompt.row["prompt"], trajectory.completion
    else:
        prompt, completion = trajectory.messages[:opening], _text(split_messages(trajectory)[opening:])
    reply = last_reply(trajectory)
    apart = (
        {}
        if reply.reasoning is None
        else {"reasoning": printable(reply.reasoning), "final_text": printable(reply.text)}
    )
    return (
        {"prompt": printable(_text(prompt)), "completion": printable(completion)}
        | apart
        | {f"rewards/{name}": value for name, value in trajectory.rewards.items()}
        | {"advantage": trajectory.advantage, "finish": trajectory.finish}
    )


def _text(said: str | Sequence[Message]) -> str:
    if isinstance(said, str):
        return said
    return "\n".join(f"{who}: {text}" for message in said for who, text in turns_of(message))
