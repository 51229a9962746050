"""The training loop."""

from collections.abc import Callable
from dataclasses import dataclass

from covey.errors import Abandoned, Interrupted, SamplerError
from covey.observe.metrics import describe
from covey.observe.watch import Watch
from covey.records import Group
from covey.rewards.calling import Tally
from covey.rollout.audit import age, check_logprobs
from covey.rollout.supply import Supply
from covey.training.evaluation import Evaluation
from covey.training.signals import StopRequest
from covey.training.update import Learner


@dataclass
class Loop:
    steps: int
    supply: Supply
    learner: Learner
    evaluation: Evaluation | None
    done: int = 0

    def run(self, watch: Watch, stop: StopRequest, save: Callable[[bool], None]) -> None:
        """`save` is called after each step, with whether the run is about to end."""
        ranks = self.supply.collector.ranks
        with self.supply.running(stop.check):
            try:
                if self.evaluation and not self.done:
                    watch.record(0, self.evaluation.run(0, watch, stop), [])
                while self.done < self.steps and not any(ranks.gather(stop.signal or stop.is_finished)):
                    self._step(self.done + 1, watch, stop)
                    save(False)
            except Abandoned:
                pass
            except SamplerError:
                save(True)
                raise
            save(True)
        if self.done < self.steps:
            signal = max(ranks.gather(stop.signal))
            if signal or not any(ranks.gather(stop.is_finished)):
                raise Interrupted(signal)

    def _step(self, step: int, watch: Watch, stop: StopRequest) -> None:
        collector = self.supply.collector
        with watch.phase("step"):
            groups, metrics = self._collect(step, watch, stop)
            lag = age(groups, step - 1)
            check_logprobs(groups, self.learner.objective)
            with watch.phase("update") as progress:
                metrics |= self.learner.learn(groups, progress, None if lag else collector.engine.max_gap)
        self.done = step
        self.supply.commit()
        metrics |= describe(groups, self.learner.weights) | {"lag": lag}
        if collector.audit and collector.audit.gap is not None:
            metrics["sync_gap"] = collector.audit.gap
        try:
            if self.evaluation and self.evaluation.is_due(step, self.steps):
                self.supply.settle()
                metrics |= self.evaluation.run(step, watch, StopRequest())  # a resumed run could not make it up
        finally:
            watch.record(step, metrics, groups)

    def _collect(self, step: int, watch: Watch, stop: StopRequest) -> tuple[list[Group], dict[str, float]]:
        sampled: list[Group] = []
        tallies: list[Tally] = []

        def sample() -> list[Group]:
            groups, tally = self.supply.take(step, self.steps, lambda name: watch.phase(name, stop.check))
            sampled.extend(groups)
            tallies.append(tally)
            return groups

        resample, weights = self.learner.objective.resample, self.learner.weights
        groups = resample.fill(sample, weights) if resample else sample()
        self.supply.collector.panel.check_timeouts(tally := Tally.sum(tallies))
        if resample is None:
            return groups, tally.metrics
        # The groups that are kept leave out what the model always solves, so their reward understates it.
        everything = describe(sampled, weights)
        before = {f"resample/{key}": everything[key] for key in ("reward", "frac_reward_zero_std") if key in everything}
        return groups, tally.metrics | before | {"resample/rounds": len(tallies)}
