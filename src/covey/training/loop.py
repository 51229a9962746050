"""The training loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from covey.errors import Abandoned, Interrupted
from covey.observe.metrics import describe
from covey.observe.watch import Watch
from covey.parallel.failures import raise_on_all
from covey.parallel.watchdog import have_all_failed
from covey.records import Group, Metrics
from covey.rewards.calling import Tally
from covey.rollout.audit import age, check_logprobs
from covey.rollout.supply import Supply
from covey.training.evaluation import Evaluation
from covey.training.signals import StopRequest
from covey.training.state import generators
from covey.training.update import Learner


@dataclass
class Loop:
    """Samples, updates and evaluates until `steps` are done, and saves however that ends."""

    steps: int
    supply: Supply
    learner: Learner
    evaluation: Evaluation | None
    done: int = 0
    # As of the last whole step, since one that is abandoned may have drawn from them.
    generators: dict[str, Any] = field(default_factory=generators)

    def run(self, watch: Watch, stop: StopRequest, save: Callable[[bool], None]) -> None:
        """`save` is called after each step, with whether the run is about to end."""
        ranks, is_abandoned = self.supply.collector.ranks, False
        with self.supply.running(stop.check):
            try:
                self._evaluate_start(watch, stop)
                save(False)
                while self.done < self.steps and not any(ranks.gather(stop.signal or stop.is_finished)):
                    self._step(self.done + 1, watch, stop)
                    save(False)
            except Abandoned:
                is_abandoned = True
            except BaseException:
                if have_all_failed(ranks.size):  # saving takes every rank
                    save(True)
                raise
            save(True)
        if self.done < self.steps or is_abandoned:
            signal = max(ranks.gather(stop.signal))
            if signal or not any(ranks.gather(stop.is_finished)):
                raise Interrupted(signal)

    def count_step(self) -> None:
        """Marks the weights as those of a whole step, which a checkpoint may hold."""
        self.done += 1
        self.generators = generators()
        self.learner.stepper.end_step()

    def _step(self, step: int, watch: Watch, stop: StopRequest) -> None:
        collector = self.supply.collector
        with watch.phase("step"):
            groups, metrics = self._collect(step, watch, stop)
            lag = age(groups, step - 1)
            check_logprobs(groups, self.learner.objective)
            with watch.phase("update") as progress:
                metrics |= self.learner.learn(groups, progress, None if lag else collector.engine.max_gap)
        self.supply.commit()
        self.count_step()
        try:
            metrics |= describe(groups, self.learner.weights) | {"lag": lag}
            if collector.audit and collector.audit.gap is not None:
                metrics["sync_gap"] = collector.audit.gap
            if self.evaluation and self.evaluation.is_due(step, self.steps):
                metrics |= self._evaluate(self.evaluation, watch, stop)
        finally:
            self._record(metrics, groups, watch)

    def _evaluate_start(self, watch: Watch, stop: StopRequest) -> None:
        """Evaluates the untrained model, or makes up the evaluation in which a resumed run had ended."""
        if self.evaluation is None:
            return
        logged = watch.history[-1] if watch.history and watch.history[-1]["step"] == self.done else {}
        is_due = self.done == 0 or self.evaluation.is_due(self.done, self.steps)
        if is_due and "time/eval" not in logged:
            self._record(logged | self._evaluate(self.evaluation, watch, stop), [], watch)

    def _evaluate(self, evaluation: Evaluation, watch: Watch, stop: StopRequest) -> Metrics:
        self.supply.settle()
        metrics = evaluation.run(self.done, watch, stop)
        self.generators = generators()
        return metrics

    def _record(self, metrics: Metrics, groups: list[Group], watch: Watch) -> None:
        """Only the first rank has logs and callbacks, so the others must hear if those fail."""
        error = None
        try:
            watch.record(self.done, metrics, groups)
        except Exception as raised:
            error = raised
        raise_on_all(self.supply.collector.ranks, error)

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
