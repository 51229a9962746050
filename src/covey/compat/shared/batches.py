"""From batches of completions on each device to covey's steps."""

import math
import os
from dataclasses import dataclass
from typing import Any

from covey.compat.reader import OptionReader, present
from covey.compat.shared.processes import accelerate_settings


@dataclass(frozen=True)
class Batches:
    prompts: int
    group: int
    updates: int = 1
    passes: int = 1
    micro_batches: int = 1  # that the peer puts into an update, over all its processes

    def steps(self, updates: float) -> int:
        return math.ceil(updates / (self.updates * self.passes))

    def keys(self, sheet: OptionReader) -> dict[str, Any]:
        """With the length of the run."""
        most = max(sheet["max_steps"] or 0, 0)
        sheet.mark_no_effect(f"{sheet.name('max_steps')} decides", "num_train_epochs")
        return present(
            steps=self.steps(most) or None,
            epochs=None if most else sheet["num_train_epochs"],
            prompts_per_step=self.prompts,
            group_size=self.group,
            updates_per_step=self.updates if self.updates > 1 else None,
            passes=self.passes if self.passes > 1 else None,
            seed=sheet["seed"],
            shuffle=sheet["shuffle"],
        )


def world_size(sheet: OptionReader) -> int:
    """How many processes the config was written for."""
    if each := sheet["num_processes"]:
        return int(each * (sheet["num_machines"] or 1))
    found = str(accelerate_settings(sheet).get("num_processes") or os.environ.get("WORLD_SIZE"))
    return max(int(found), 1) if found.isdigit() else 1


def in_completions(sheet: OptionReader, group: int, takes_both: bool = False) -> Batches:
    """The arithmetic of ms-swift, TRL and Axolotl. `takes_both` allows two ways to size a round, if they agree."""
    world, passes = max(world_size(sheet) // (sheet["context_parallel_size"] or 1), 1), sheet["num_iterations"]
    if each_update := sheet["global_batch_size"]:
        at_once, accumulated = each_update, 1
    else:
        at_once, accumulated = sheet["per_device_train_batch_size"] * world, sheet["gradient_accumulation_steps"]
    total, pieces = sheet["generation_batch_size"], sheet["steps_per_generation"]
    if total and pieces and not (takes_both and total == at_once * pieces):
        valid = f"Set it to {at_once * pieces}, or leave" if takes_both else "Leave"
        sheet.refuse("generation_batch_size", f"steps_per_generation also sizes a round. {valid} one of them out.")
    elif total and total % at_once:
        near = ", ".join(str(at_once * times) for times in range(max(total // at_once - 1, 1), total // at_once + 3))
        sheet.refuse("generation_batch_size", f"it must be a multiple of {at_once}, such as {near}.")
    pieces = pieces or max((total or 0) // at_once, 0) or accumulated
    total = at_once * pieces
    if total % group and not sheet.overrides.keys() & {"prompts_per_step", "group_size"}:
        sheet.refuse("num_generations", f"it must divide a round's {total} completions. {_valid(total, world)}")
    prompts = max(total // group, 1)
    if pieces % accumulated == 0:
        batches = Batches(prompts, group, pieces // accumulated, passes)
    elif accumulated % (pieces * passes) == 0:  # several rounds in one update, and so all on the same weights
        batches = Batches(prompts * accumulated // (pieces * passes), group)
    elif accumulated % pieces == 0 and pieces * passes % accumulated == 0:
        batches = Batches(prompts, group, 1, pieces * passes // accumulated)
    else:
        sized_by = "generation_batch_size" if "generation_batch_size" in sheet else "steps_per_generation"
        sizes = [accumulated * times * (at_once if "batch" in sized_by else 1) for times in (1, 2, 3)]
        sheet.refuse(sized_by, f"an update would straddle two rounds. Valid values: {str(sizes)[1:-1]}, ...")
        batches = Batches(prompts, group)
    sheet.remarks.append(
        f"The batch of {world} process(es) is {batches.prompts} prompt(s) x {group} completions, "
        f"in {batches.updates * batches.passes} update(s)."
    )
    return Batches(batches.prompts, group, batches.updates, batches.passes, world * accumulated)


def check_evaluation(sheet: OptionReader, group: int) -> None:
    total = (sheet["per_device_eval_batch_size"] or sheet.peek("per_device_train_batch_size")) * world_size(sheet)
    if total % group and not sheet.overrides.keys() & {"prompts_per_step", "group_size", "eval_group_size"}:
        sizes = [size for size in range(1, 3 * group + 1) if size * world_size(sheet) % group == 0][:3]
        sheet.refuse(
            "per_device_eval_batch_size",
            f"an evaluation batch's {total} completions must be groups of {group}. "
            f"Valid values: {str(sizes)[1:-1]}, ...",
        )


def _valid(total: int, world: int) -> str:
    sizes = ", ".join(str(size) for size in range(2, min(total, 4096) + 1) if total % size == 0)
    hint = " If the config was written for several GPUs, give their number with --num_processes." * (world == 1)
    return (f"Valid values: {sizes}." if sizes else "No value does, so raise the batch size.") + hint
