"""The run folder."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

import covey
from covey.errors import InputError
from covey.observe.findings.finding import Finding
from covey.observe.rollouts import Detail, json_number, rollout_lines
from covey.observe.watch import Observer
from covey.records import Group, Metrics

FORMAT = 1

REPORT = "report.html"
MARKER = "covey.json"
_LOGS = ("metrics.jsonl", "rollouts.jsonl", "eval_rollouts.jsonl", "findings.jsonl")


class RunFolder(Observer):
    def __init__(self, path: Path, detail: Detail) -> None:
        self.path, self._detail = path, detail

    def check(self) -> None:
        """Refuses a folder in which a run would destroy something that is not a run's."""
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir():
            raise InputError(f"out: {nearest} is a file. Name a folder.")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"out: {nearest} cannot be written to. Name another folder.")
        taken = [name for name in ("run.yaml", *_LOGS, "model", "checkpoints", REPORT) if (self.path / name).exists()]
        if taken and not (self.path / MARKER).exists():
            raise InputError(f"out: the run would overwrite {self.path / taken[0]}. Name another folder.")
        if self._marker().get("format", FORMAT) > FORMAT:
            raise InputError(f"out: {self.path} was written by a newer covey. Upgrade covey.")

    def is_finished(self) -> bool:
        return (self.path / "model").exists()

    def unfinished(self) -> dict[str, Any]:
        """The identity of the run that the folder holds, if that has made a step."""
        has_steps = (self.path / "metrics.jsonl").exists() and '"time/step"' in self._start_of("metrics.jsonl")
        return self.identity() if has_steps else {}

    def identity(self) -> dict[str, Any]:
        return dict(self._marker().get("identity") or {})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for one run. The operating system lets go of the lock if the process dies."""
        self.check()
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"out: another run is using {self.path}. Name another folder.") from None
        except OSError as error:
            raise InputError(f"out: cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            if not (self.path / MARKER).exists():  # the run never began
                with suppress(OSError):
                    (self.path / ".lock").unlink()
                    for folder in made:
                        folder.rmdir()
            lock.release()

    def begin(self, settings: str, identity: dict[str, Any], sizes: Mapping[str, int]) -> list[Metrics]:
        """Cuts the logs back to these sizes, and returns the metrics that remain."""
        marker = {"format": FORMAT, "covey": covey.__version__, "identity": identity}
        with self._writing():
            for name, text in ((MARKER, json.dumps(marker) + "\n"), ("run.yaml", settings)):
                (self.path / ".draft").write_text(text, encoding="utf-8")
                (self.path / ".draft").replace(self.path / name)
            for log in (self.path / name for name in _LOGS):
                if not sizes.get(log.name):
                    log.unlink(missing_ok=True)
                elif log.exists() and log.stat().st_size > sizes[log.name]:
                    os.truncate(log, sizes[log.name])
        lines = []
        with suppress(FileNotFoundError, ValueError), (self.path / "metrics.jsonl").open(encoding="utf-8") as file:
            for line in file:
                lines.append({name: math.nan if value is None else value for name, value in json.loads(line).items()})
        return lines

    def flushed(self) -> dict[str, int]:
        """The size of each log, once it is safely on disk."""
        sizes = {}
        for name in (name for name in _LOGS if (self.path / name).exists()):
            with self._writing(), (self.path / name).open("ab") as file:
                os.fsync(file.fileno())
                sizes[name] = file.tell()
        return sizes

    def evaluated(self, step: int, groups: Sequence[Group]) -> None:
        self._append("eval_rollouts.jsonl", rollout_lines(step, groups, self._detail))

    def recorded(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        self._append("rollouts.jsonl", rollout_lines(step, groups, self._detail))
        self._append("metrics.jsonl", [{name: json_number(value) for name, value in metrics.items()}])

    def found(self, step: int, finding: Finding) -> None:
        self._append("findings.jsonl", [{"step": step, **vars(finding)}])

    def kinds_found(self) -> list[str]:
        with suppress(OSError, ValueError, KeyError), (self.path / "findings.jsonl").open(encoding="utf-8") as file:
            return [json.loads(line)["kind"] for line in file]
        return []

    def save(self, *parts: Callable[[Path], object]) -> None:
        """Written under another name first, so that `model/` is whole whenever it exists."""
        model, draft, former = (self.path / name for name in ("model", "model.partial", "model.former"))
        with self._writing():
            for leftover in (draft, former):
                shutil.rmtree(leftover, ignore_errors=True)
            for write in parts:
                write(draft)
            if model.exists():
                model.rename(former)
            draft.rename(model)
            shutil.rmtree(former, ignore_errors=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"out: cannot write to {self.path}: {getattr(error, 'strerror', None) or error}. Put that right "
                "and run again, to go on from the last checkpoint."
            ) from None

    def _marker(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / MARKER).read_bytes()))
        return {}

    def _append(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        if text := "".join(json.dumps(line, default=str) + "\n" for line in lines):
            with self._writing(), (self.path / name).open("a", encoding="utf-8") as file:
                file.write(text)

    def _start_of(self, name: str) -> str:
        with (self.path / name).open(encoding="utf-8", errors="replace") as file:
            return file.readline() + file.readline()
