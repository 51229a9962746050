"""Summaries of scored groups, under the names that other trainers use."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from covey.records import Group


def describe(groups: Sequence[Group], weights: Mapping[str, float]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    metrics: dict[str, float] = {}
    if totals := [total for group in groups for total in group.totals(weights)]:
        metrics |= {"reward": fmean(totals), "reward_std": _std(totals)}
    metrics["frac_reward_zero_std"] = fmean(not group.has_signal(weights) for group in groups)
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
        metrics |= {"entropy/mean": fmean(entropies), "entropy/min": min(entropies), "entropy/max": max(entropies)}
    return metrics


def _std(values: list[float]) -> float:
    return stdev(values) if len(values) > 1 else 0.0


def mean_of(reports: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each metric's mean over the reports that have it."""
    names = dict.fromkeys(name for report in reports for name in report)
    return {name: fmean(report[name] for report in reports if name in report) for name in names}
