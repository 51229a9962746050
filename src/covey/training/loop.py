"""The training loop."""

from collections.abc import Iterator
from dataclasses import dataclass

from covey.observe.metrics import describe, mean_of
from covey.observe.watch import Watch
from covey.records import Group, Prompt
from covey.rollout.collector import Collector
from covey.training.evaluation import Evaluation
from covey.training.update import Learner


@dataclass(frozen=True)
class Loop:
    steps: int
    batches: Iterator[list[Prompt]]
    collector: Collector
    learner: Learner
    evaluation: Evaluation | None

    def run(self, watch: Watch) -> None:
        if self.evaluation:
            watch.record(0, self.evaluation.run(0, watch), [])
        for step in range(1, self.steps + 1):
            with watch.phase("step"):
                groups, metrics = self._collect(step, watch)
                with watch.phase("update") as progress:
                    metrics |= self.learner.learn(groups, progress)
                    self.collector.engine.load(version=step)
            metrics |= describe(groups, self.learner.weights)
            metrics["lag"] = step - 1 - min(t.version for group in groups for t in group.trajectories)
            if self.evaluation and self.evaluation.is_due(step, self.steps):
                metrics |= self.evaluation.run(step, watch)
            watch.record(step, metrics, groups)

    def _collect(self, step: int, watch: Watch) -> tuple[list[Group], dict[str, float]]:
        rounds: list[list[Group]] = []
        logged: list[dict[str, float]] = []

        def sample() -> list[Group]:
            with watch.phase("sample") as progress:
                rounds.append(self.collector.sample(next(self.batches), progress))
            with watch.phase("reward"):
                logged.append(self.collector.panel.score(rounds[-1], step))
            return rounds[-1]

        if (resample := self.learner.objective.resample) is None:
            return sample(), logged[0]
        groups = resample.fill(sample, self.learner.weights)
        # The groups that are kept leave out what the model always solves, so their reward understates it.
        everything = describe([group for groups in rounds for group in groups], self.learner.weights)
        metrics = mean_of(logged) | {
            f"resample/{key}": everything[key] for key in ("reward", "frac_reward_zero_std") if key in everything
        }
        return groups, metrics | {"resample/rounds": len(rounds)}
