"""Sends a run's metrics and completions to experiment trackers: TensorBoard, and Weights & Biases."""

import configparser
import html
import json
import logging
import netrc
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Protocol
from urllib.parse import urlsplit

from covey.errors import InputError, first_line, printable
from covey.observe.folder import write_atomically
from covey.observe.observers import Observer
from covey.observe.text import turns_of
from covey.parts import Choice, Count
from covey.records import Group, Message, Metrics, Trajectory
from covey.redaction import redacted
from covey.rewards.replies import last_reply, split_messages

logger = logging.getLogger(__name__)

Table = list[dict[str, Any]]  # a row per completion
_MAX_FAILURES = 3  # in a row, after which a tracker is given up
_GIVEN_UP = "The run continues without it."


class Writer(Protocol):
    """An open connection to a tracker."""

    def write(self, step: int, metrics: Metrics, tables: Mapping[str, Table]) -> None:
        """Sends one step."""

    def close(self) -> None:
        """Sends what is pending."""


@dataclass(frozen=True)
class Tracker(ABC):
    """The settings that all trackers share. A subclass opens its own `Writer`."""

    completions: bool = False
    completions_every: Count = 1  # steps
    unique_prompts: bool = False  # only the first completion of each prompt

    package: ClassVar[str]  # also the name of covey's extra

    def __post_init__(self) -> None:
        if not self.completions and (self.unique_prompts or self.completions_every > 1):
            key = "unique_prompts" if self.unique_prompts else "completions_every"
            raise InputError(f"{key} acts on the table of completions. Set `completions: true`, or leave it out.")

    def why_unavailable(self, environment: Mapping[str, str]) -> str | None:
        """Returns why it cannot run here, with the remedy. Imports nothing and contacts nobody."""
        if find_spec(self.package) is None:
            return f"{self.package} is not installed: pip install {self.package}"
        return None

    def caution(self) -> str | None:
        """Returns a warning about settings that will have no effect. It is called just before `open`."""
        return None

    @abstractmethod
    def open(self, out: Path, done: int, settings: Mapping[str, Any]) -> Writer:
        """Opens it for a run that has made `done` steps. It may have seen later ones, which are now made again."""

    def table(self, step: int, groups: Sequence[Group]) -> Table:
        """Builds the table of a step's completions."""
        shown = [(group, trajectory) for group in groups for trajectory in group.trajectories]
        if self.unique_prompts:  # told apart by their place in the data, since only their images may differ
            firsts: dict[str, tuple[Group, Trajectory]] = {}
            for group, trajectory in shown:
                firsts.setdefault(group.prompt.where, (group, trajectory))
            shown = list(firsts.values())
        return [{"step": step} | _table_row(group, trajectory) for group, trajectory in shown]


class TrackerObserver(Observer):
    """Sends each step to one tracker. A failure is only a warning, since the run's folder has everything too."""

    def __init__(self, tracker: Tracker, out: Path) -> None:
        self._tracker, self._out = tracker, out
        self._writer: Writer | None = None
        self._eval_groups: Sequence[Group] = ()
        self._failures = 0

    def on_start(self, steps: int, done: int, settings: Mapping[str, Any]) -> None:
        with self._warn_on_error("could not start", _GIVEN_UP):
            if caution := self._tracker.caution():
                logger.warning(caution)
            self._writer = self._tracker.open(self._out, done, redacted(settings))

    def on_eval(self, step: int, groups: Sequence[Group]) -> None:
        self._eval_groups = groups

    def on_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        tracker, eval_groups, self._eval_groups = self._tracker, self._eval_groups, ()
        if self._writer is None or self._failures == _MAX_FAILURES:
            return
        is_due = step % tracker.completions_every == 0
        shown = {"completions": groups if is_due else (), "eval_completions": eval_groups}
        self._failures += 1  # until the write has succeeded
        consequence = _GIVEN_UP if self._failures == _MAX_FAILURES else "metrics.jsonl has the step."
        with self._warn_on_error(f"failed at step {step}", consequence):
            tables = {name: tracker.table(step, each) for name, each in shown.items() if each and tracker.completions}
            self._writer.write(step, metrics, tables)
            self._failures = 0

    def on_end(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with self._warn_on_error("could not finish", "It may lack the last steps."):
                writer.close()

    @contextmanager
    def _warn_on_error(self, what: str, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning(f"{self._tracker.package} {what}: {first_line(error).rstrip('.')}. {consequence}")


def _table_row(group: Group, trajectory: Trajectory) -> dict[str, Any]:
    """One completion's columns. An episode's prompt is its opening messages, which the data may not hold."""
    if (opening := trajectory.opening) is None:
        prompt, completion = group.prompt.row["prompt"], trajectory.completion
    else:
        prompt, completion = trajectory.messages[:opening], _text(split_messages(trajectory)[opening:])
    row: dict[str, Any] = {"prompt": printable(_text(prompt)), "completion": printable(completion)}
    if (reply := last_reply(trajectory)).reasoning is not None:
        row |= {"reasoning": printable(reply.reasoning), "final_text": printable(reply.text)}
    row |= {f"rewards/{name}": value for name, value in trajectory.rewards.items()}
    return row | {"advantage": trajectory.advantage, "finish": trajectory.finish}


def _text(said: str | Sequence[Message]) -> str:
    if isinstance(said, str):
        return said
    return "\n".join(f"{who}: {text}" for message in said for who, text in turns_of(message))


@dataclass(frozen=True)
class TensorBoard(Tracker):
    """Logs to TensorBoard event files in the run's folder."""

    package: ClassVar = "tensorboard"

    def open(self, out: Path, done: int, settings: Mapping[str, Any]) -> Writer:
        return _TensorBoardWriter(out / "tensorboard", done, settings)


class _TensorBoardWriter:
    """Writes metrics as scalars, and completions as text."""

    def __init__(self, folder: Path, done: int, settings: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first = done + 1 if done else 0
        self._file = SummaryWriter(str(folder), purge_step=first)  # readers drop what earlier files have from there on
        self._file.add_text("settings", _verbatim(json.dumps(settings, indent=2)), first)

    def write(self, step: int, metrics: Metrics, tables: Mapping[str, Table]) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._file.add_scalar(name, value, step)
        for name, rows in tables.items():
            self._file.add_text(name, "\n\n".join(map(_entry, rows)), step)
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _entry(row: Mapping[str, Any]) -> str:
    texts = ("prompt", "completion", "reasoning", "final_text")
    facts = {key: value for key, value in row.items() if key not in ("step", *texts)}
    numbers = ", ".join(f"{key} {round(x, 3) if isinstance(x, float) else x}" for key, x in facts.items())
    completion = row["completion"]
    if "reasoning" in row and f"reasoning: {row['reasoning']}" not in completion:  # an episode's has them apart already
        completion = f"reasoning: {row['reasoning']}\nassistant: {row['final_text']}"
    return _verbatim(f"{numbers}\n\n{row['prompt']}\n\n{completion}")


def _verbatim(text: str) -> str:
    """Escapes text, which TensorBoard would read as Markdown: a completion could load an image from anywhere."""
    return f"<pre>{html.escape(text)}</pre>"


@dataclass(frozen=True)
class Wandb(Tracker):
    """Logs to Weights & Biases. Where a key is unset, wandb's own variable applies."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    offline: bool = False

    package: ClassVar = "wandb"

    def why_unavailable(self, environment: Mapping[str, str]) -> str | None:
        if missing := super().why_unavailable(environment):
            return missing
        chosen = _wandb_settings(environment)
        is_local = self.offline or chosen.get("mode") in ("offline", "dryrun", "disabled")
        if is_local or _open_wandb_run() or _has_wandb_login(chosen, environment):
            return None
        return "wandb has no login: run `wandb login`, or set WANDB_MODE=offline"

    def caution(self) -> str | None:
        given = [key for key in ("project", "entity", "name", "group", "tags", "offline") if getattr(self, key)]
        if given and _open_wandb_run():
            return f"track: covey logs to the open wandb run, so {', '.join(given)} must be set in its wandb.init."
        return None

    def open(self, out: Path, done: int, settings: Mapping[str, Any]) -> Writer:
        return _WandbWriter(self, out, done, settings)


class _WandbWriter:
    """Writes to the user's open wandb run or to its own. `wandb.json` keeps the id and last step, for a resume."""

    def __init__(self, tracker: Wandb, out: Path, done: int, settings: Mapping[str, Any]) -> None:
        self._wandb, self._state_file = import_module("wandb"), out / "wandb.json"
        before: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            before = json.loads(self._state_file.read_bytes()) if done else {}
        self._is_ours = _open_wandb_run() is None
        self._run = _open_wandb_run() or self._start(tracker, out, before.get("id"))
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # wandb's own count also moves when the user logs
        self._record_step(before["step"] if before.get("id") == self._run.id else -1)

    def write(self, step: int, metrics: Metrics, tables: Mapping[str, Table]) -> None:
        # wandb cannot take back a step that is made again after a resume, but the last may gain its evaluation.
        if step < self._last or (step == self._last and "time/eval" not in metrics):
            return
        self._run.log(metrics | {name: self._table(rows) for name, rows in tables.items()})
        self._record_step(step)

    def close(self) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(sys.exception() is not None))  # the one that is ending the run

    def _start(self, tracker: Wandb, out: Path, earlier: str | None) -> Any:
        return self._wandb.init(
            project=tracker.project or _wandb_settings(os.environ).get("project") or "covey",
            entity=tracker.entity,
            name=tracker.name or os.environ.get("WANDB_NAME") or out.name,
            group=tracker.group,
            tags=tracker.tags or None,
            mode="offline" if tracker.offline else None,
            dir=os.environ.get("WANDB_DIR") or out,
            id=earlier,
            resume="allow" if earlier else None,
            settings={"console": "off"},  # or it would record every redraw of the live panel
        )

    def _table(self, rows: Table) -> Any:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        return self._wandb.Table(columns=columns, data=[list(map(row.get, columns)) for row in rows])

    def _record_step(self, step: int) -> None:
        self._last = step
        write_atomically(self._state_file, json.dumps({"id": self._run.id, "step": step}) + "\n")


def _open_wandb_run() -> Any:
    """The wandb run that the user's script or a sweep has begun, if any."""
    return getattr(sys.modules.get("wandb"), "run", None)


def _wandb_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Reads wandb's settings from its files and variables. Asking wandb itself would start its service."""
    everywhere = Path(os.path.expanduser(environment.get("WANDB_CONFIG_DIR", "~/.config/wandb")))
    here = [Path(environment.get("WANDB_DIR", "."), name) for name in ("wandb", ".wandb")]
    files = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, ValueError):
        files.read(folder / "settings" for folder in (everywhere, *here))
    variables = {name[6:].lower(): value for name, value in environment.items() if name.startswith("WANDB_") and value}
    return (dict(files["default"]) if "default" in files else {}) | variables


def _has_wandb_login(chosen: Mapping[str, str], environment: Mapping[str, str]) -> bool:
    if chosen.get("api_key") or chosen.get("identity_token_file"):
        return True
    host = urlsplit(chosen.get("base_url", "https://api.wandb.ai")).netloc
    for file in [environment["NETRC"]] if environment.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with suppress(OSError, ValueError, netrc.NetrcParseError):
            return host in netrc.netrc(os.path.expanduser(file)).hosts
    return False


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb}
AnyTracker = Annotated[Tracker, Choice(TRACKERS)]
