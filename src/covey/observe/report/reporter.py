"""Writing the report: during a run, and on request."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from covey.errors import InputError, first_line
from covey.observe.folder import REPORT
from covey.observe.observers import Observer
from covey.observe.report import page
from covey.observe.report.contents import contents
from covey.records import Group, Metrics
from covey.relocation import MARKER

logger = logging.getLogger(__name__)

_LEAST_WAIT = 5.0
_WAIT_PER_COST = 200  # half a percent of the run, which leaves room for the last refresh


class Reporter(Observer):
    """Keeps a run's report fresh. It reads the folder, so it goes after the observers that write there."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._due = 0.0
        self._is_failing = False

    def on_start(self, steps: int, done: int, settings: Mapping[str, Any]) -> None:
        self._due = monotonic() + _LEAST_WAIT

    def on_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        if monotonic() >= self._due:
            self._refresh(is_running=True)

    def on_end(self) -> None:
        self._refresh(is_running=False)

    def _refresh(self, is_running: bool) -> None:
        started = monotonic()
        try:
            page.write(contents([self._path], is_running), self._path / REPORT)
            self._is_failing = False
        except Exception as error:  # no report is worth a run
            if not self._is_failing:
                logger.warning(
                    f"{self._path / REPORT} was not written, which does not affect the run: {first_line(error)}"
                )
            self._is_failing = True
        now = monotonic()
        self._due = now + max(_LEAST_WAIT, _WAIT_PER_COST * (now - started))


def report(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Writes one run's report, or a comparison of several, and returns its path."""
    out = out or (folders[0] / REPORT if len(folders) == 1 else Path("comparison.html"))
    if out.suffix.lower() not in (".html", ".htm"):  # a browser needs the suffix, and no log gets overwritten
        raise InputError(f"--out: {out} is not an HTML file. Give a name that ends in .html.")
    try:
        for folder in folders:
            _check(folder)
        data = contents(folders)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    try:
        page.write(data, out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
    return out


def _check(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder that a run wrote, its `out`.")
    if not any((folder / name).is_file() for name in ("metrics.jsonl", MARKER)):
        inner = min((file.parent for file in folder.glob("*/metrics.jsonl")), default=None)
        remedy = f"Did you mean {inner}?" if inner else "Name the folder that a run wrote, its `out`."
        raise InputError(f"{folder} holds no run: it has no metrics.jsonl. {remedy}")
