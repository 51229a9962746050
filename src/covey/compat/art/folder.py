"""A model's folder in ART's layout: checkpoints, logged metrics and trajectories, and the script's state."""

import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from covey.compat.art.trajectories import TrajectoryGroup
from covey.errors import InputError, first_line, short_repr


@dataclass(frozen=True)
class Folder:
    """The files in `<base_path>/<project>/models/<name>`."""

    path: Path

    def checkpoint(self, step: int) -> Path:
        """The folder of the adapter after that step."""
        return self.path / "checkpoints" / f"{step:04d}"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        return sorted(int(each.name) for each in self.path.glob("checkpoints/*") if each.name.isdecimal())

    @property
    def newest(self) -> int:
        return max(self.steps(), default=0)

    def keep_newest_and_best(self, metric: str) -> None:
        """Deletes every checkpoint but the newest, and the one with the highest logged mean of `metric`."""
        steps, values = self.steps(), dict[int, list[float]]()
        for line in self._read_history():
            if line.get("step") in steps and line.get(metric) is not None and not math.isnan(line[metric]):
                values.setdefault(line["step"], []).append(line[metric])
        best = max(values, key=lambda step: (fmean(values[step]), step), default=None)
        for step in set(steps[:-1]) - {best}:
            shutil.rmtree(self.checkpoint(step))

    def append_history(self, line: dict[str, Any]) -> None:
        """Adds a line of metrics to `history.jsonl`."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "history.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def append_trajectories(self, split: str, step: int, groups: Sequence[TrajectoryGroup]) -> None:
        """Adds a row for each trajectory to the step's Parquet file. Nested values vary in shape, so they are JSON."""
        import pyarrow
        from pyarrow import parquet

        file = self.path / "trajectories" / split / f"{step:04d}.parquet"
        file.parent.mkdir(parents=True, exist_ok=True)
        rows = parquet.read_table(file).to_pylist() if file.exists() else []
        for index, group in enumerate(groups, max((row["group_index"] + 1 for row in rows), default=0)):
            for t in group:
                nested = {"messages": t.messages(), "tools": t.tools, "metrics": t.metrics, "metadata": t.metadata}
                nested |= {"additional_histories": [each.messages() for each in t.additional_histories], "logs": t.logs}
                nested |= {"group_metadata": group.metadata, "group_metrics": group.metrics, "group_logs": group.logs}
                texts = {key: json.dumps(value, default=str) for key, value in nested.items()}
                rows.append({"group_index": index, "reward": float(t.reward), **texts})
        parquet.write_table(pyarrow.Table.from_pylist(rows), partial := file.with_suffix(".draft"))
        partial.replace(file)

    def read_state(self) -> dict[str, Any] | None:
        """Reads `state.json`, or returns None if there is none."""
        file = self.path / "state.json"
        try:
            return dict(json.loads(file.read_text(encoding="utf-8"))) if file.exists() else None
        except (ValueError, TypeError) as error:
            raise InputError(f"{file} does not hold a JSON object: {first_line(error)}") from None

    def write_state(self, state: dict[str, Any]) -> None:
        """Replaces `state.json` atomically."""
        try:
            text = json.dumps(dict(state), indent=2)
        except (ValueError, TypeError) as error:
            raise InputError(f"The state must be a dict that JSON can hold: {first_line(error)}") from None
        self.path.mkdir(parents=True, exist_ok=True)
        (partial := self.path / "state.draft").write_text(text, encoding="utf-8")
        partial.replace(self.path / "state.json")

    def _read_history(self) -> list[dict[str, Any]]:
        file = self.path / "history.jsonl"
        try:
            return list(map(json.loads, file.read_text(encoding="utf-8").splitlines())) if file.exists() else []
        except ValueError as error:
            raise InputError(f"{file} has a damaged line: {first_line(error)}") from None


def check_name(name: object, key: str) -> None:
    """Refuses a name that would lead out of the output folder."""
    if not isinstance(name, str) or not name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{key} names a folder inside the output, which {short_repr(name)} cannot.")
