"""Choosing the rows to train on and to evaluate on, so that the second are never among the first."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.data.prompts import Prompts
from covey.data.rows import EVALUATION, Rows
from covey.data.source import Data
from covey.errors import InputError
from covey.relocation import marker_of
from covey.run.settings import Run

_SOURCE = re.compile(r"data\.path(\[\d+\]\.path)?")


@dataclass(frozen=True)
class Origin:
    """The run that trained a model. An evaluation of that model takes its rows as that run did."""

    folder: Path
    marker: dict[str, Any]

    @classmethod
    def of(cls, run: Run, folder: Path | None) -> "Origin | None":
        """`folder` holds the file of settings. If it is no run's, the one around the model may be."""
        for candidate in (folder, Path(run.model).parent if isinstance(run.model, str) else None):
            if candidate and "identity" in (marker := marker_of(candidate)):
                return cls(candidate, marker)
        return None

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.marker["identity"]["settings"])

    def held_out_of(self, data: Data) -> bool:
        """Whether the run held rows out of this source."""
        sources = [Path(str(value)).name for key, value in self.settings.items() if _SOURCE.fullmatch(key)]
        is_same = sources == [Path(member.name).name for member in data.members]
        return is_same and data.holdout is not None

    def check(self, run: Run, prompts: Prompts) -> None:
        """Format 1 has no list of the held-out rows. They are drawn again, and must have the checksum that they had."""
        if run.eval_data is not None or not self.held_out_of(run.data) or self.marker.get("holdout"):
            return
        if self.marker["identity"]["eval_data"] != prompts.checksum():
            raise InputError(
                f"data: the rows, or which of them fit, have changed since the run in {self.folder}, so there is no "
                "telling which it held out. Put them back, or name other rows with --data."
            )


def split_rows(run: Run) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those to evaluate on."""
    if run.eval_data is not None and run.data.holdout is not None:
        raise InputError("Give `eval_data` or `data.holdout`, not both.")
    if run.data.is_stream and run.steps is None:
        raise InputError("The data is a stream, which has no length and so no epochs. Set `steps`, or `data.rows`.")
    rows = Rows(run.data, run.seed)
    if run.eval_data is None:
        return rows, rows.held_out
    held_out = evaluated_rows(run, None)
    return rows.without(held_out), held_out


def evaluated_rows(run: Run, origin: Origin | None) -> Rows:
    """`eval_data`, or else the rows held out of `data`, or else all of those."""
    data = run.data if run.eval_data is None else run.eval_data.like(run.data)
    seed = origin.settings["seed"] if origin else run.seed
    if data.is_stream and data.holdout is None:
        raise InputError("Evaluation needs an end, which a stream may not have. Set `rows` to the number to score.")
    if run.eval_data is not None:
        if data.holdout is not None:
            raise InputError("eval_data.holdout has no effect. To evaluate on fewer rows, set eval_data.rows.")
        return Rows(data, seed, EVALUATION)
    record = None
    if origin and origin.held_out_of(data):
        if data.holdout != origin.settings["data.holdout"]:
            raise InputError(
                f"data.holdout was {origin.settings['data.holdout']} for the run in {origin.folder}, which trained on "
                "all the other rows. Leave it so, or name other rows with --data."
            )
        record = origin.marker.get("holdout")
    rows = Rows(data, seed, holdout=record)
    return rows.held_out or rows
