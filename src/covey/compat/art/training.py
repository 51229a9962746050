"""The functions with which ART's backends build their options and sum up a step."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from covey.compat.art.options import Options
from covey.compat.art.reports import means
from covey.compat.art.trajectories import TrajectoryGroup, groups_of
from covey.compat.art.types import TrainConfig
from covey.errors import InputError

__all__ = [
    "TrajectoryBatchSummary",
    "aggregate_rl_training_metrics",
    "average_metric_samples",
    "build_rl_train_configs",
    "build_training_summary_metrics",
    "summarize_trajectory_groups",
]

GRADIENT_STEPS = "data/step_num_gradient_steps"
_ALWAYS = {
    "advantage_balance": 0.0,
    "importance_sampling_level": "token",
    "kl_penalty_coef": 0.0,
    "mask_prob_ratio": False,
    "ppo": False,
    "precalculate_logprobs": False,
    "scale_rewards": True,
}


@dataclass(frozen=True)
class TrajectoryBatchSummary:
    num_scenarios: int
    num_trajectories: int
    num_groups_submitted: int
    num_groups_trainable: int
    scenario_ids: list[str]


def build_rl_train_configs(*, learning_rate: float, **options: Any) -> tuple[TrainConfig, dict[str, Any]]:
    given = {key: value for key, value in options.items() if value is not None}
    checked = Options.of({"learning_rate": learning_rate, **given})
    config = TrainConfig(learning_rate=checked.learning_rate, kl_penalty_coef=checked.kl_penalty_coef)
    return config, _ALWAYS | {"ppo": checked.loss_fn == "ppo"} | given


def average_metric_samples(samples: Iterable[Mapping[str, float]]) -> dict[str, float]:
    samples = list(samples)
    if len(counts := {sample[GRADIENT_STEPS] for sample in samples if GRADIENT_STEPS in sample}) > 1:
        raise InputError(f"{GRADIENT_STEPS} must be the same in every sample, not {sorted(counts)}.")
    return means(samples)


def summarize_trajectory_groups(trajectory_groups: Iterable[TrajectoryGroup]) -> TrajectoryBatchSummary:
    groups, ids = groups_of(trajectory_groups), []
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
    names = ["scenarios", "trajectories", "groups_submitted", *["groups_trainable"] * include_trainable_groups]
    return {f"data/step_num_{name}": float(getattr(summary, f"num_{name}")) for name in names}


def aggregate_rl_training_metrics(
    *,
    training_metrics: Iterable[Mapping[str, float]],
    trajectory_groups: Iterable[TrajectoryGroup],
    trainer_started: float,
) -> dict[str, float]:
    """`trainer_started` is a reading of time.monotonic."""
    counts = build_training_summary_metrics(
        summarize_trajectory_groups(trajectory_groups), include_trainable_groups=True
    )
    seconds = {"time/step_trainer_s": time.monotonic() - trainer_started}
    return seconds | counts | average_metric_samples(training_metrics)
