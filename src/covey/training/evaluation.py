"""Scoring the model on held-out rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from covey.data.prompts import Prompts
from covey.observe.metrics import describe
from covey.observe.watch import Watch
from covey.records import Group, Trajectory
from covey.rollout.collector import Collector
from covey.training.signals import StopRequest


@dataclass(frozen=True)
class Passing:
    """What counts as solved, for pass@k."""

    reward: str | None = None  # None: the first
    at_least: float = 1.0

    shorthand: ClassVar = "reward"

    def rates(self, groups: Sequence[Group], weights: Mapping[str, float]) -> dict[str, float]:
        """The chance that one of k completions passes, estimated without bias from all of a group's."""
        name, size = self.reward or next(iter(weights)), len(groups[0].trajectories)
        # A row to which the reward does not apply is left out; a single missing score is unsolved.
        rows = [g.trajectories for g in groups]
        rows = [row for row in rows if any(t.rewards[name] is not None or t.failed_on(name) for t in row)]
        failures = [sum(not self._solves(each, name, weights) for each in row) for row in rows]
        ks = sorted({size, *(2**power for power in range(size.bit_length()))}) if failures else []
        return {f"pass@{k}": fmean(1 - math.comb(failed, k) / math.comb(size, k) for failed in failures) for k in ks}

    def _solves(self, trajectory: Trajectory, name: str, weights: Mapping[str, float]) -> bool:
        score = trajectory.rewards[name]
        return score is not None and score >= self.at_least and not trajectory.has_failed({**weights, name: 1})


@dataclass(frozen=True)
class Evaluation:
    prompts: Prompts
    collector: Collector
    passing: Passing
    every: int | None
    losses: Callable[[Sequence[Group]], dict[str, float]] | None = None  # for a run that has no reward

    def is_due(self, step: int, steps: int) -> bool:
        return step == steps or (self.every is not None and step % self.every == 0)

    def run(self, step: int, watch: Watch, stop: StopRequest) -> dict[str, float]:
        with watch.phase("eval", stop.check) as progress:
            groups, tally = self.collector.collect(list(self.prompts), step, step, lambda _: nullcontext(progress))
            losses = self.losses(groups) if self.losses else {}
        watch.evaluated(step, groups)
        weights = self.collector.panel.weights
        metrics = tally.metrics | losses | _without_flattered_means(describe(groups, weights), weights)
        if weights:
            metrics |= self.passing.rates(groups, weights)
        return {f"eval_{name}": value for name, value in metrics.items()}


def _without_flattered_means(metrics: dict[str, float], names: Iterable[str]) -> dict[str, float]:
    """A failure counts at the worst value seen. If every value is that one, it may well be the best too."""
    if not metrics.get("completions/failed"):
        return metrics
    spreads = {"reward": "reward_std"} | {f"rewards/{name}/mean": f"rewards/{name}/std" for name in names}
    flattered = {mean for mean, spread in spreads.items() if metrics.get(spread) == 0}
    return {key: value for key, value in metrics.items() if key not in flattered}
