"""What `model.log` records."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from statistics import fmean, pstdev
from typing import Any

from covey.compat.art.options import no_effect
from covey.compat.art.trajectories import TrajectoryGroup, groups_of
from covey.errors import InputError, short_repr

_SECTIONS = ("reward/", "loss/", "offpolicy/", "pipeline/", "throughput/", "costs/", "time/", "data/")


def grouped(items: Iterable[Any]) -> list[TrajectoryGroup]:
    """Loose trajectories and errors make one group."""
    groups, loose = list[Any](), list[Any]()
    for item in items:
        (groups if isinstance(item, TrajectoryGroup) else loose).append(item)
    return groups_of(groups + ([TrajectoryGroup(loose)] if loose else []))


def summary(groups: Sequence[TrajectoryGroup], extra: Mapping[str, Any], split: str) -> dict[str, float]:
    samples = [{**t.metrics, "reward": t.reward, "exception_rate": 0} for group in groups for t in group]
    samples += [{"exception_rate": 1} for group in groups for _ in group.exceptions]
    samples += [{f"group_{name}": value for name, value in group.metrics.items()} for group in groups]
    metrics = means(samples)
    rewards = [[float(t.reward) for t in group] for group in groups if len(group) > 1]
    if spreads := [pstdev(each) if all(map(math.isfinite, each)) else math.nan for each in rewards]:
        metrics["reward_std_dev"] = fmean(spreads)
    bare = (*(_SECTIONS if split in ("train", "val", "test") else ()), f"{split}/")
    return {key if key.startswith(bare) else f"{split}/{key}": v for key, v in (metrics | means([extra])).items()}


def means(samples: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Each key's mean over the samples that have it."""
    values: dict[str, list[float]] = {}
    for key, value in (pair for sample in samples for pair in sample.items()):
        if not hasattr(value, "__float__"):
            raise InputError(
                f"The metric '{key}' must be a number, not {short_repr(value)}. Text belongs in `metadata`."
            )
        values.setdefault(key, []).append(float(value))
    return {key: fmean(each) for key, each in values.items()}


def rows(groups: Sequence[TrajectoryGroup]) -> list[dict[str, Any]]:
    """Nested values are JSON text, since their shapes differ from row to row."""
    found = []
    for index, group in enumerate(groups):
        for t in group:
            nested = {"messages": t.messages(), "tools": t.tools, "metrics": t.metrics, "metadata": t.metadata}
            nested |= {"additional_histories": [each.messages() for each in t.additional_histories], "logs": t.logs}
            nested |= {"group_metadata": group.metadata, "group_metrics": group.metrics, "group_logs": group.logs}
            texts = {key: json.dumps(value, default=str) for key, value in nested.items()}
            found.append({"group_index": index, "reward": float(t.reward), **texts})
    return found


def uses_wandb(trackers: Sequence[str] | None) -> bool:
    for name in (name for name in trackers or () if name != "wandb"):
        raise InputError(f"report_metrics can only hold 'wandb', not {short_repr(name)}.")
    is_wanted = bool(os.environ.get("WANDB_API_KEY") if trackers is None else trackers)
    if is_wanted and find_spec("wandb") is None:
        if trackers:
            raise InputError("report_metrics names wandb, which is not installed: pip install wandb.")
        no_effect("WANDB_API_KEY", "wandb is not installed")
        return False
    return is_wanted


def wandb_run(project: str, name: str) -> Any:
    run = import_module("wandb").init(project=project, name=name, id=name, resume="allow", reinit="create_new")
    run.define_metric("*", step_metric="training_step")
    return run
