"""When a run evaluates and saves, where to, and what it prints."""

from pathlib import Path
from typing import Any

from covey.compat.reader import OptionReader, present
from covey.compat.shared.batches import Batches
from covey.relocation import MARKER

_ALL = 1_000_000
_STRATEGIES = {"no": "no", "false": "no", "steps": "steps", "true": "steps", "epoch": "epoch", "best": "best"}


def strategy(sheet: OptionReader, role: str, otherwise: str) -> str:
    return str(sheet.choice(role, _STRATEGIES, otherwise))


def saving(sheet: OptionReader, batches: Batches, usual: str = "steps") -> dict[str, Any]:
    if (when := strategy(sheet, "save_strategy", usual)) == "no":
        return {"keep_checkpoints": 0}
    every = _every(sheet, batches, when, "save_steps", "saves_per_epoch")
    return present(save_every=every, keep_checkpoints=max(sheet["save_total_limit"] or 0, 0) or _ALL)


def evaluating(sheet: OptionReader, batches: Batches, when: str, usual_steps: float | None = None) -> dict[str, Any]:
    every = _every(sheet, batches, when, "eval_steps", "evals_per_epoch", usual_steps)
    return present(eval_every=every, eval_group_size=sheet["num_generations_eval"] or batches.group)


def _every(
    sheet: OptionReader, batches: Batches, when: str, steps: str, per_epoch: str, usual: float | None = None
) -> float | str | None:
    if when == "steps" and (updates := sheet[steps] or usual):
        return updates if updates < 1 else batches.steps(updates)
    if when != "epoch":
        return None
    return f"epoch/{times}" if (times := sheet[per_epoch] or 1) > 1 else "epoch"


def resumed(sheet: OptionReader) -> dict[str, Any]:
    """`out`, if a checkpoint is named."""
    if not isinstance(named := sheet["resume_from_checkpoint"], str):
        return {}
    path = Path(named).absolute()
    for folder in (folder for folder in (path, path.parent.parent) if (folder / MARKER).exists()):
        newest = max(folder.glob("checkpoints/step-*[0-9]"), default=path)
        if path not in (folder, newest):
            sheet.refuse("resume_from_checkpoint", f"a run goes on from its newest checkpoint, {newest.name}.")
        return {"out": str(folder)}
    sheet.refuse("resume_from_checkpoint", "it is no run of covey's. To start from its weights, name it as the model.")
    return {}


def printing(sheet: OptionReader, batches: Batches) -> dict[str, Any]:
    if not sheet["log_completions"]:
        return {}
    count = sheet["num_completions_to_print"]
    return {"print_completions": batches.prompts * batches.group if count is None else count}
