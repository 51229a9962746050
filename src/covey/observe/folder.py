"""The run folder."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

import covey
from covey.errors import InputError
from covey.observe.watch import Metrics, Observer
from covey.records import Group

FORMAT = 1
Detail = Literal["text", "tokens", "none"]

_MARKER = "covey.json"
_LOGS = ("metrics.jsonl", "rollouts.jsonl", "eval_rollouts.jsonl")


class RunFolder(Observer):
    def __init__(self, path: Path, detail: Detail) -> None:
        self.path, self._detail = path, detail

    def check(self) -> None:
        """Refuses a folder in which a run would destroy something. One whose run never made a step is reused."""
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir():
            raise InputError(f"out: {nearest} is a file. Name a folder.")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"out: {nearest} cannot be written to. Name another folder.")
        taken = [name for name in ("run.yaml", *_LOGS, "model") if (self.path / name).exists()]
        if (self.path / _MARKER).exists():
            if "model" in taken or ("metrics.jsonl" in taken and '"time/step"' in self._start_of("metrics.jsonl")):
                raise InputError(f"out: {self.path} already holds a run. Name another folder, or delete that one.")
        elif taken:
            raise InputError(f"out: the run would overwrite {self.path / taken[0]}. Name another folder.")

    @contextmanager
    def claimed(self, settings: str) -> Iterator[None]:
        """Holds the folder for one run. The operating system lets go of the lock if the process dies."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"out: another run is using {self.path}. Name another folder.") from None
        except OSError as error:
            raise InputError(f"out: cannot write to {self.path}: {error.strerror}.") from None
        try:
            self.check()
            (self.path / _MARKER).write_text(json.dumps({"format": FORMAT, "covey": covey.__version__}) + "\n")
            (self.path / "run.yaml").write_text(settings, encoding="utf-8")
            for name in _LOGS:
                (self.path / name).unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def evaluated(self, step: int, groups: Sequence[Group]) -> None:
        self._append("eval_rollouts.jsonl", self._lines(step, groups))

    def recorded(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        self._append("rollouts.jsonl", self._lines(step, groups))
        self._append(
            "metrics.jsonl", [{name: value if math.isfinite(value) else None for name, value in metrics.items()}]
        )

    def save(self, *parts: Callable[[Path], object]) -> None:
        """Written under another name first, so that `model/` is whole whenever it exists."""
        draft = self.path / "model.partial"
        shutil.rmtree(draft, ignore_errors=True)
        for write in parts:
            write(draft)
        draft.rename(self.path / "model")

    def _lines(self, step: int, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
        for index, group in enumerate(groups if self._detail != "none" else ()):
            for trajectory in group.trajectories:
                line = {
                    "step": step,
                    "group": index,
                    "prompt": group.prompt.row["prompt"],
                    "completion": trajectory.completion,
                    "rewards": trajectory.rewards,
                    "advantage": trajectory.advantage,
                    "finish": trajectory.finish,
                }
                if trajectory.extras:
                    line["extras"] = trajectory.extras
                if self._detail == "tokens":
                    line["sequences"] = [
                        {"tokens": t.tokens, "mask": list(map(int, t.mask)), "logprobs": t.logprobs}
                        for t in trajectory.transcripts
                    ]
                yield line

    def _append(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        if text := "".join(json.dumps(line, default=str) + "\n" for line in lines):
            with (self.path / name).open("a", encoding="utf-8") as file:
                file.write(text)

    def _start_of(self, name: str) -> str:
        with (self.path / name).open(encoding="utf-8", errors="replace") as file:
            return file.readline() + file.readline()
