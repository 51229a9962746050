"""Summaries of scored groups, under the names that other trainers use."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from covey.records import EPISODE_LIMITS, Group, Trajectory, counted_rewards, weighted_rewards, worst_reward
from covey.rewards.replies import all_replies

UNCLOSED = "completions/unclosed_reasoning_ratio"
_COUNTS = ("turns", "sequences", "tool_calls", "tool_failures", "greedy_turns", "errors_after_limit")


def group_metrics(groups: Sequence[Group], weights: Mapping[str, float]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    if not trajectories:
        return {}
    metrics: dict[str, float] = {}
    if all(trajectory.is_given for trajectory in trajectories):
        metrics, weights = {"completions/from_data": 1}, {}
    metrics |= _of_rewards(groups, trajectories, weights)
    lengths = [len(trajectory.tokens) for trajectory in trajectories]
    metrics |= {
        "completions/mean_length": fmean(trajectory.length for trajectory in trajectories),
        "completions/min_length": min(trajectory.length for trajectory in trajectories),
        "completions/max_length": max(trajectory.length for trajectory in trajectories),
        "completions/clipped_ratio": fmean(trajectory.truncated for trajectory in trajectories),
    }
    metrics |= _of_reasoning([trajectory for trajectory in trajectories if trajectory.reply or trajectory.replies])
    entropies = [t.entropy for t in trajectories if t.entropy is not None and t.transcripts]
    if len(entropies) == sum(map(bool, lengths)) > 0:
        metrics["entropy"] = fmean(entropies, list(filter(None, lengths)))
        metrics |= {"entropy/mean": fmean(entropies), "entropy/min": min(entropies), "entropy/max": max(entropies)}
    return metrics | _of_episodes([trajectory for trajectory in trajectories if trajectory.counts])


def _of_rewards(
    groups: Sequence[Group], trajectories: Sequence[Trajectory], weights: Mapping[str, float]
) -> dict[str, float]:
    """Failures count at the worst value. A mean of failures alone is left out, since even 0 might flatter it."""
    metrics: dict[str, float] = {}
    totals = [math.fsum(terms) for row in counted_rewards(groups, weights) if (terms := weighted_rewards(row, weights))]
    failed = sum(each.has_failed(weights) for each in trajectories)
    if len(totals) > failed:
        metrics |= {"reward": fmean(totals), "reward_std": _std(totals)}
    if failed:
        metrics["completions/failed"] = failed
    if weights:
        metrics["frac_reward_zero_std"] = fmean(not group.has_signal(weights) for group in groups)
    for name, weight in weights.items():
        scored = [value for t in trajectories if (value := t.rewards[name]) is not None and not t.failed_on(name)]
        if scored:
            worst = worst_reward(trajectories, name, weight)
            values = scored + [worst for each in trajectories if each.failed_on(name)]
            metrics |= {f"rewards/{name}/mean": fmean(values), f"rewards/{name}/std": _std(values)}
        metrics[f"rewards/{name}/missing"] = len(trajectories) - len(scored)
    return metrics


def _of_reasoning(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Nothing for a model that does not reason. An episode's lengths are summed over its turns."""
    rows = list(map(all_replies, trajectories))
    if all(reply.reasoning is None for replies in rows for reply in replies):
        return {}
    return {
        "completions/reasoning_length": fmean(sum(reply.reasoning_tokens for reply in replies) for replies in rows),
        "completions/answer_length": fmean(sum(reply.answer_tokens for reply in replies) for replies in rows),
        UNCLOSED: fmean(not replies[-1].is_closed for replies in rows),
    }


def _of_episodes(episodes: Sequence[Trajectory]) -> dict[str, float]:
    if not episodes:
        return {}
    total = {name: sum(t.counts.get(name, 0) for t in episodes) for name in _COUNTS}
    metrics = {"num_turns": total["turns"] / len(episodes), "episodes/sequences": total["sequences"] / len(episodes)}
    for limit in EPISODE_LIMITS:
        metrics[f"episodes/out_of_{limit}"] = fmean(episode.finish == limit for episode in episodes)
    if any("tool_calls" in episode.counts for episode in episodes):
        metrics["tools/call_frequency"] = total["tool_calls"] / len(episodes)
        metrics["tools/failure_frequency"] = total["tool_failures"] / max(total["tool_calls"], 1)
    return metrics | {f"episodes/{name}": total[name] for name in ("greedy_turns", "errors_after_limit") if total[name]}


def _std(values: list[float]) -> float:
    return stdev(values) if len(values) > 1 else 0.0


def average_metrics(reports: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each metric's mean over the reports that have it."""
    names = dict.fromkeys(name for report in reports for name in report)
    return {name: fmean(report[name] for report in reports if name in report) for name in names}
