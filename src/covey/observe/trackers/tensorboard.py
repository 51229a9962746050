"""TensorBoard."""

import html
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from covey.observe.trackers.base import Table, Tracker, Writer
from covey.records import Metrics


@dataclass(frozen=True)
class TensorBoard(Tracker):
    package: ClassVar = "tensorboard"

    def open(self, out: Path, done: int, settings: Mapping[str, Any]) -> Writer:
        return _Events(out / "tensorboard", done, settings)


class _Events:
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
    scores = ", ".join(f"{key} {round(x, 3) if isinstance(x, float) else x}" for key, x in facts.items())
    completion = row["completion"]
    if "reasoning" in row and f"reasoning: {row['reasoning']}" not in completion:  # an episode's has them apart already
        completion = f"reasoning: {row['reasoning']}\nassistant: {row['final_text']}"
    return _verbatim(f"{scores}\n\n{row['prompt']}\n\n{completion}")


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, in which a completion could load an image from anywhere."""
    return f"<pre>{html.escape(text)}</pre>"
