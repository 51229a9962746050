"""Summaries of scored groups, under the names that other trainers use."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from covey.records import Group


def describe(groups: Sequence[Group], weights: Mapping[str, float]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    totals = [[total for t in group.trajectories if (total := t.total(weights)) is not None] for group in groups]
    metrics: dict[str, float] = {}
    if scored := [total for group in totals for total in group]:
        metrics |= {"reward": fmean(scored), "reward_std": _std(scored)}
    metrics["frac_reward_zero_std"] = fmean(
        not group or math.isclose(min(group), max(group), rel_tol=1e-12) for group in totals
    )
    for name in weights:
        if values := [value for t in trajectories if (value := t.rewards[name]) is not None]:
            metrics |= {f"rewards/{name}/mean": fmean(values), f"rewards/{name}/std": _std(values)}
        metrics[f"rewards/{name}/missing"] = len(trajectories) - len(values)
    lengths = [len(trajectory.tokens) for trajectory in trajectories]
    metrics |= {
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(trajectory.truncated for trajectory in trajectories),
    }
    entropies = [t.entropy for t in trajectories if t.entropy is not None]
    if len(entropies) == len(trajectories):
        metrics["entropy"] = fmean(entropies, lengths)
    return metrics


def describe_evaluation(
    groups: Sequence[Group], weights: Mapping[str, float], logged: Mapping[str, float]
) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in {**logged, **describe(groups, weights)}.items()}


def _std(values: list[float]) -> float:
    return stdev(values) if len(values) > 1 else 0.0
