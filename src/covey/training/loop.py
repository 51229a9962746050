"""The training loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from covey.data.prompts import Prompts
from covey.observe.metrics import describe, describe_evaluation
from covey.observe.watch import Watch
from covey.records import Prompt
from covey.rollout.collector import Collector
from covey.training.update import Learner


@dataclass(frozen=True)
class Evaluation:
    prompts: Prompts
    collector: Collector
    every: int | None

    def is_due(self, step: int, steps: int) -> bool:
        return step in (0, steps) or (self.every is not None and step % self.every == 0)

    def run(self, step: int, watch: Watch) -> dict[str, float]:
        with watch.phase("eval") as progress:
            groups = self.collector.sample(list(self.prompts), progress)
            logged = self.collector.panel.score(groups, step)
        watch.evaluated(step, groups)
        return describe_evaluation(groups, self.collector.panel.weights, logged)


@dataclass(frozen=True)
class Loop:
    steps: int
    prompts: Iterator[Prompt]
    prompts_per_step: int
    collector: Collector
    learner: Learner
    evaluation: Evaluation | None

    def run(self, watch: Watch) -> None:
        if self.evaluation:
            watch.record(0, self.evaluation.run(0, watch), [])
        for step in range(1, self.steps + 1):
            with watch.phase("step"):
                with watch.phase("sample") as progress:
                    groups = self.collector.sample(list(islice(self.prompts, self.prompts_per_step)), progress)
                with watch.phase("reward"):
                    metrics = self.collector.panel.score(groups, step)
                with watch.phase("update") as progress:
                    metrics |= self.learner.learn(groups, progress)
                    self.collector.engine.load(version=step)
            metrics |= describe(groups, self.collector.panel.weights)
            metrics["lag"] = step - 1 - min(t.version for group in groups for t in group.trajectories)
            if self.evaluation and self.evaluation.is_due(step, self.steps):
                metrics |= self.evaluation.run(step, watch)
            watch.record(step, metrics, groups)
