"""A model's files."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from covey.errors import InputError, first_line, short_repr


@dataclass(frozen=True)
class Folder:
    path: Path

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"{step:04d}"

    def steps(self) -> list[int]:
        return sorted(int(each.name) for each in self.path.glob("checkpoints/*") if each.name.isdecimal())

    @property
    def newest(self) -> int:
        return max(self.steps(), default=0)

    def keep_newest_and_best(self, metric: str) -> None:
        steps, scores = self.steps(), dict[int, list[float]]()
        for line in self._history():
            if line.get("step") in steps and line.get(metric) is not None and not math.isnan(line[metric]):
                scores.setdefault(line["step"], []).append(line[metric])
        best = max(scores, key=lambda step: (fmean(scores[step]), step), default=None)
        for step in set(steps[:-1]) - {best}:
            shutil.rmtree(self.checkpoint(step))

    def append(self, line: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "history.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def add_trajectories(self, split: str, step: int, rows: list[dict[str, Any]]) -> None:
        import pyarrow
        from pyarrow import parquet

        file = self.path / "trajectories" / split / f"{step:04d}.parquet"
        file.parent.mkdir(parents=True, exist_ok=True)
        earlier = parquet.read_table(file).to_pylist() if file.exists() else []
        first = max((row["group_index"] + 1 for row in earlier), default=0)
        rows = [row | {"group_index": first + row["group_index"]} for row in rows]
        parquet.write_table(pyarrow.Table.from_pylist(earlier + rows), draft := file.with_suffix(".draft"))
        draft.replace(file)

    def read_state(self) -> dict[str, Any] | None:
        file = self.path / "state.json"
        try:
            return dict(json.loads(file.read_text(encoding="utf-8"))) if file.exists() else None
        except (ValueError, TypeError) as error:
            raise InputError(f"{file} does not hold a JSON object: {first_line(error)}") from None

    def write_state(self, state: dict[str, Any]) -> None:
        try:
            text = json.dumps(dict(state), indent=2)
        except (ValueError, TypeError) as error:
            raise InputError(f"The state must be a dict that JSON can hold: {first_line(error)}") from None
        self.path.mkdir(parents=True, exist_ok=True)
        (draft := self.path / "state.draft").write_text(text, encoding="utf-8")
        draft.replace(self.path / "state.json")

    def _history(self) -> list[dict[str, Any]]:
        file = self.path / "history.jsonl"
        try:
            return list(map(json.loads, file.read_text(encoding="utf-8").splitlines())) if file.exists() else []
        except ValueError as error:
            raise InputError(f"{file} has a damaged line: {first_line(error)}") from None


def check_name(name: object, key: str) -> None:
    if not isinstance(name, str) or not name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{key} names a folder inside the output, which {short_repr(name)} cannot.")
