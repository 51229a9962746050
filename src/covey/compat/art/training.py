"""ART's functions that build a training call's options and sum up a step, and the metrics of `model.log`."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

from covey.compat.art.options import TrainOptions
from covey.compat.art.trajectories import TrajectoryGroup, check_groups
from covey.compat.art.types import TrainConfig
from covey.errors import InputError, short_repr

__all__ = [
    "TrajectoryBatchSummary",
    "aggregate_rl_training_metrics",
    "average_metric_samples",
    "build_rl_train_configs",
    "build_training_summary_metrics",
    "summarize_trajectory_groups",
]

GRADIENT_STEPS = "data/step_num_gradient_steps"
_METRIC_SECTIONS = ("reward/", "loss/", "offpolicy/", "pipeline/", "throughput/", "costs/", "time/", "data/")
_ALWAYS_LISTED = (
    *("advantage_balance", "importance_sampling_level", "kl_penalty_coef"),
    *("mask_prob_ratio", "precalculate_logprobs", "scale_rewards"),
)


@dataclass(frozen=True)
class TrajectoryBatchSummary:
    """The counts of one training call's groups and trajectories."""

    num_scenarios: int
    num_trajectories: int
    num_groups_submitted: int
    num_groups_trainable: int
    scenario_ids: list[str]


def build_rl_train_configs(*, learning_rate: float, **options: Any) -> tuple[TrainConfig, dict[str, Any]]:
    """Checks a training call's options, and splits them into the `config` and `_config` of `model.train`."""
    given = {key: value for key, value in options.items() if value is not None}
    checked = TrainOptions.parse({"learning_rate": learning_rate, **given})
    config = TrainConfig(learning_rate=checked.learning_rate, kl_penalty_coef=checked.kl_penalty_coef)
    return config, {key: getattr(TrainOptions, key) for key in _ALWAYS_LISTED} | {
        "ppo": checked.loss_fn == "ppo"
    } | given


def average_metric_samples(samples: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Averages each metric over the samples that have it."""
    samples = list(samples)
    if len(counts := {sample[GRADIENT_STEPS] for sample in samples if GRADIENT_STEPS in sample}) > 1:
        raise InputError(f"{GRADIENT_STEPS} must be the same in every sample, not {sorted(counts)}.")
    return _mean_by_key(samples)


def summarize_trajectory_groups(trajectory_groups: Iterable[TrajectoryGroup]) -> TrajectoryBatchSummary:
    """Counts the groups and trajectories. A group is trainable if its rewards differ."""
    groups, ids = check_groups(trajectory_groups), []
    for group in groups:
        found = (each.get("scenario_id") for each in (group.metadata, *(t.metadata for t in group)))
        ids += [str(each) for each in found if each is not None][:1]
    return TrajectoryBatchSummary(
        num_scenarios=len(groups),
        num_trajectories=sum(len(group) + len(group.exceptions) for group in groups),
        num_groups_submitted=len(groups),
        num_groups_trainable=sum(len({t.reward for t in group}) > 1 for group in groups),
        scenario_ids=list(dict.fromkeys(ids)),
    )


def build_training_summary_metrics(
    summary: TrajectoryBatchSummary, *, include_trainable_groups: bool
) -> dict[str, float]:
    """The summary's counts as `data/step_num_*` metrics."""
    names = ["scenarios", "trajectories", "groups_submitted"]
    if include_trainable_groups:
        names.append("groups_trainable")
    return {f"data/step_num_{name}": float(getattr(summary, f"num_{name}")) for name in names}


def aggregate_rl_training_metrics(
    *,
    training_metrics: Iterable[Mapping[str, float]],
    trajectory_groups: Iterable[TrajectoryGroup],
    trainer_started: float,
) -> dict[str, float]:
    """Joins a step's duration, counts and averaged metrics. `trainer_started` is a reading of `time.monotonic`."""
    summary = summarize_trajectory_groups(trajectory_groups)
    counts = build_training_summary_metrics(summary, include_trainable_groups=True)
    seconds = {"time/step_trainer_s": time.monotonic() - trainer_started}
    return seconds | counts | average_metric_samples(training_metrics)


def compute_log_metrics(groups: Sequence[TrajectoryGroup], extra: Mapping[str, Any], split: str) -> dict[str, float]:
    """The means that `model.log` records. Names outside ART's sections are prefixed with the split."""
    samples = [{**t.metrics, "reward": t.reward, "exception_rate": 0} for group in groups for t in group]
    samples += [{"exception_rate": 1} for group in groups for _ in group.exceptions]
    samples += [{f"group_{name}": value for name, value in group.metrics.items()} for group in groups]
    metrics = _mean_by_key(samples)
    if rewards := [[float(t.reward) for t in group] for group in groups if len(group) > 1]:
        metrics["reward_std_dev"] = fmean(pstdev(r) if all(map(math.isfinite, r)) else math.nan for r in rewards)
    metrics |= _mean_by_key([extra])
    sections = (*(_METRIC_SECTIONS if split in ("train", "val", "test") else ()), f"{split}/")
    return {key if key.startswith(sections) else f"{split}/{key}": value for key, value in metrics.items()}


def _mean_by_key(samples: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for key, value in (pair for sample in samples for pair in sample.items()):
        if not hasattr(value, "__float__"):
            raise InputError(f"The metric '{key}' must be a number, not {short_repr(value)}. Put text in `metadata`.")
        values.setdefault(key, []).append(float(value))
    return {key: fmean(each) for key, each in values.items()}
