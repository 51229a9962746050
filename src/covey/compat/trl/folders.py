"""Where a TRL script's run goes. TRL resumes only when told to, and covey whenever `out` holds a run."""

import json
import os
from pathlib import Path

from covey.compat import trainers
from covey.errors import InputError
from covey.records import Metrics


def chosen(root: Path, resume: str | os.PathLike[str] | bool | None) -> Path:
    made, fresh = trainers.runs_in(root)
    if not resume:
        if made:
            trainers.console().say(f"{root} already holds a run, which is kept. This one goes in {fresh}.")
        return fresh
    named = (made or [root])[-1] if resume is True else Path(resume).absolute()
    folder = named.parent.parent if named.parent.name == "checkpoints" else named
    if not (saved := trainers.checkpoints_of(folder)):
        raise InputError(
            f"resume_from_checkpoint: {named} holds no checkpoint of covey's. To start from the weights in one of "
            "TRL's, pass its folder as `model`."
        )
    if named not in (folder, saved[0]):
        raise InputError(
            f"resume_from_checkpoint: a run goes on from its newest checkpoint, {saved[0]}. To go back to an earlier "
            "one, move the later ones away."
        )
    return folder


def lines_kept(folder: Path) -> list[Metrics]:
    """The metrics up to the newest checkpoint."""
    if not (saved := trainers.checkpoints_of(folder)) or not (folder / "metrics.jsonl").is_file():
        return []
    last, lines = int(saved[0].name.removeprefix("step-")), []
    with (folder / "metrics.jsonl").open(encoding="utf-8") as file:
        for line in map(json.loads, file):
            lines.append({name: value for name, value in line.items() if value is not None})
            if line["step"] >= last:  # what follows may have been cut short
                break
    return lines
