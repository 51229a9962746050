"""Evaluating the model on held-out rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from covey.data.prompts import Prompts
from covey.observe.metrics import group_metrics
from covey.observe.observers import Observers
from covey.records import Group, Metrics, Trajectory
from covey.rollout.collector import Collector
from covey.training.signals import StopRequest


@dataclass(frozen=True)
class PassCriterion:
    """The setting `eval_pass`: when a completion counts as solved, for pass@k."""

    reward: str | None = None  # None: the first
    at_least: float = 1.0

    shorthand: ClassVar = "reward"

    def pass_at_k(self, groups: Sequence[Group], reward_weights: Mapping[str, float]) -> Metrics:
        """The chance that one of k completions passes, estimated without bias from all of a group's."""
        name, size = self.reward or next(iter(reward_weights)), len(groups[0].trajectories)
        # A group to which the reward does not apply is left out; a single missing value is unsolved.
        failures = [
            sum(not self._solves(trajectory, name, reward_weights) for trajectory in group.trajectories)
            for group in groups
            if any(t.rewards[name] is not None or t.failed_on(name) for t in group.trajectories)
        ]
        ks = sorted({size, *(2**power for power in range(size.bit_length()))}) if failures else []
        return {f"pass@{k}": fmean(1 - math.comb(failed, k) / math.comb(size, k) for failed in failures) for k in ks}

    def _solves(self, trajectory: Trajectory, name: str, reward_weights: Mapping[str, float]) -> bool:
        value = trajectory.rewards[name]
        return value is not None and value >= self.at_least and not trajectory.has_failed({**reward_weights, name: 1})


@dataclass(frozen=True)
class Evaluator:
    """Samples and scores the held-out prompts, `every` so many steps and after the last."""

    prompts: Prompts
    collector: Collector
    criterion: PassCriterion
    every: int | None
    losses: Callable[[Sequence[Group]], Metrics] | None = None  # for a run that has no reward

    def is_due(self, step: int, steps: int) -> bool:
        """Whether to evaluate after that step, in a run of `steps`."""
        return step == steps or (self.every is not None and step % self.every == 0)

    def run(self, step: int, observers: Observers, stop: StopRequest) -> Metrics:
        """Evaluates the present weights, logs the completions, and returns the `eval_` metrics."""
        with observers.phase("eval", stop.check) as progress:
            groups, stats = self.collector.collect(list(self.prompts), step, lambda _: nullcontext(progress))
            losses = self.losses(groups) if self.losses else {}
        observers.log_eval(step, groups)
        reward_weights = self.collector.reward_manager.reward_weights
        metrics = stats.metrics | losses | _drop_unreliable_means(group_metrics(groups, reward_weights), reward_weights)
        if reward_weights:
            metrics |= self.criterion.pass_at_k(groups, reward_weights)
        return {f"eval_{name}": value for name, value in metrics.items()}


def _drop_unreliable_means(metrics: Metrics, names: Iterable[str]) -> Metrics:
    """Drops a mean in which failures got the same value as all the rest: the worst seen may then be the best too."""
    if not metrics.get("completions/failed"):
        return metrics
    stds = {"reward": "reward_std"} | {f"rewards/{name}/mean": f"rewards/{name}/std" for name in names}
    unreliable = {mean for mean, std in stds.items() if metrics.get(std) == 0}
    return {key: value for key, value in metrics.items() if key not in unreliable}
