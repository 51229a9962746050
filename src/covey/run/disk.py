"""Checking, before a run starts, that its disk can hold its checkpoints and its model."""

import shutil

from covey.errors import InputError
from covey.run.plan import Plan

_BY_THE_CLOCK = 4  # the most checkpoints to allow for when their number depends on how long steps take


def check_room(plan: Plan, trained: int, done: int, steps: int) -> None:
    """Refuses a run of `trained` parameters that would fill its disk between step `done` and step `steps`."""
    run, folder = plan.run, plan.folder
    has_reference = bool(run.objective.kl) and (run.lora is None or run.lora.reference == "start")
    reference_bytes = 4 if plan.is_sharded else plan.dtype.itemsize
    each = trained * (4 + run.optimizer.state_bytes + (reference_bytes if has_reference else 0))
    count = _most_checkpoints(plan, steps - done, held=len(list(folder.path.glob("checkpoints/step-*"))), steps=steps)
    needed = count * each + trained * plan.dtype.itemsize
    free = plan.ranks.first_does(lambda: shutil.disk_usage(folder.nearest_existing()).free)
    if needed <= free:
        return
    remedies = ["free some space", "name an `out` on a larger disk"]
    if count:
        remedies.append("lower keep_checkpoints")
    if run.lora is None and not plan.blueprint.is_adapted:
        remedies.append("train an adapter (lora: {rank: 16})")
    raise InputError(
        f"out: the run needs {_size(needed)} of disk, for its model and up to {count} checkpoint(s) of {_size(each)} "
        f"at once, and {folder.path} has {_size(free)} free. To make it fit: {'; '.join(remedies)}."
    )


def _most_checkpoints(plan: Plan, remaining: int, held: int, steps: int) -> int:
    """How many more checkpoints than the `held` ones are on disk at the worst moment."""
    run = plan.run
    if not run.keep_checkpoints:
        return 0
    every, evaluations = (plan.interval(interval, steps) for interval in (run.save_every, run.eval_every))
    saves = remaining // every + 1 if every else _BY_THE_CLOCK
    if evaluations and plan.eval_prompts:  # a new best is saved too
        saves += remaining // evaluations
    # The best is kept besides the newest, and the oldest goes only once its successor is whole.
    return min(remaining, saves, max(run.keep_checkpoints + 2 - held, 1))


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
