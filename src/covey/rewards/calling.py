"""Scoring a batch with all of a run's rewards."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import cloudpickle

from covey.errors import InputError, UserCodeError, first_line
from covey.records import Group
from covey.rewards.call import Attempt, Call
from covey.rewards.inline import MOST_AT_ONCE, Inline
from covey.rewards.pool import Pool
from covey.rewards.scorer import Scorer
from covey.rewards.worker import Outcome

_PATIENCE = 3  # steps running in which most of a reward's calls time out


@dataclass
class Tally:
    """What scoring leaves besides the scores."""

    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by reward: its calls, and each kind of fault

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.counts.update(tally.counts)
            for name, values in tally.logged.items():
                total.logged[name] += values
        return total

    @property
    def metrics(self) -> dict[str, float]:
        faults = {f"rewards/{name}/{kind}": count for (name, kind), count in self.counts.items() if kind != "calls"}
        return {name: fmean(values) for name, values in self.logged.items()} | faults


class Panel:
    """With no `workers`, every reward runs in this process."""

    def __init__(
        self, scorers: Sequence[Scorer], steps: int, workers: int = 0, deadline: float | None = None, seed: int = 0
    ) -> None:
        self.given: dict[str, float] = {}  # the weights of rewards that episodes bring with them
        self.scorers, self.steps, self.deadline, self.seed = scorers, steps, deadline, seed
        remote = {scorer.name: scorer.function for scorer in scorers if not scorer.in_process}
        self.pool = Pool(remote, workers, deadline) if workers and remote else None
        self.inline, self._strikes = Inline(), Counter[str]()

    @property
    def weights(self) -> dict[str, float]:
        return {scorer.name: scorer.weight for scorer in self.scorers} | self.given

    @cached_property
    def unsendable(self) -> dict[str, str]:
        """The rewards that were meant for workers but must run here, and why."""
        return self.pool.unsendable() if self.pool else {}

    def is_remote(self, scorer: Scorer) -> bool:
        return self.pool is not None and not scorer.in_process and scorer.name not in self.unsendable

    def check_timeouts(self, tally: Tally) -> None:
        """Call once per step."""
        for name in self.weights:
            timeouts, crashes, calls = (tally.counts[name, kind] for kind in ("timeouts", "crashes", "calls"))
            mostly = 2 * (timeouts + crashes) > calls
            self._strikes[name] = self._strikes[name] + 1 if mostly else 0
            if self._strikes[name] >= _PATIENCE:
                fault = "timed out" if timeouts >= crashes else "crashed its worker"
                remedy = "Make it faster, or raise reward_timeout" if timeouts >= crashes else "Try it with covey check"
                raise InputError(
                    f"Reward '{name}' {fault} on more than half its calls for {_PATIENCE} steps running. {remedy}."
                )

    def close(self) -> None:
        self.inline.close()
        if self.pool:
            self.pool.close()


class Round:
    """The scoring of one batch, which begins while the rest of it is still being sampled."""

    def __init__(self, panel: Panel, step: int) -> None:
        self._panel, self._step = panel, step
        self._sent: list[tuple[list[Call], Future[list[Outcome]]]] = []
        self._offered: set[int] = set()
        self._repeats = Counter[str]()

    def offer(self, attempts: Sequence[Attempt]) -> None:
        """Starts the workers on finished trajectories."""
        attempts = [attempt for attempt in attempts if id(attempt[1]) not in self._offered]
        self._offered.update(id(trajectory) for _, trajectory in attempts)
        for scorer in self._panel.scorers:
            if self._panel.is_remote(scorer) and not scorer.batched and not scorer.is_async:
                for attempt in attempts:
                    self._send([Call(scorer, [attempt])])

    def finish(self, groups: Sequence[Group], waiting: Callable[[float], None] = lambda _: None) -> Tally:
        panel, tally, here = self._panel, Tally(), list[Call]()
        attempts = [(group.prompt, trajectory) for group in groups for trajectory in group.trajectories]
        self.offer(attempts)
        for scorer in panel.scorers if attempts else ():
            calls = [Call(scorer, attempts)] if scorer.batched else [Call(scorer, [attempt]) for attempt in attempts]
            for _, trajectory in attempts:
                trajectory.rewards[scorer.name] = None
            if not panel.is_remote(scorer):
                here += calls
            elif scorer.batched or scorer.is_async:
                for start in range(0, len(calls), MOST_AT_ONCE):
                    self._send(calls[start : start + MOST_AT_ONCE])
        results = panel.inline.run([(c.scorer.function, c.arguments(self._step, panel.steps)) for c in here])
        for call, (outcome, seconds) in zip(here, results, strict=True):
            _record(call, outcome, tally)
            if panel.deadline and seconds > panel.deadline:
                tally.counts[call.scorer.name, "late"] += 1
        places = {id(trajectory): place for place, (_, trajectory) in enumerate(attempts)}
        self._sent.sort(key=lambda sent: places[id(sent[0][0].attempts[0][1])])  # errors come in the rows' order
        for done, (calls, future) in enumerate(self._sent):
            while wait([future], timeout=0.25).not_done:
                waiting(done / len(self._sent))
            for call, outcome in zip(calls, future.result(), strict=True):
                _record(call, outcome, tally)
        return tally

    def _send(self, calls: list[Call]) -> None:
        assert self._panel.pool is not None
        jobs = []
        for call in calls:
            prompt, trajectory = call.attempts[0]
            key = self._panel.seed, self._step, call.scorer.name, prompt.serial, trajectory.tokens
            self._repeats[identity := repr(key)] += 1  # equal completions in a group
            seed = zlib.crc32(f"{identity} {self._repeats[identity]}".encode())
            arguments = call.arguments(self._step, self._panel.steps)
            try:
                jobs.append((cloudpickle.dumps(arguments), seed))
            except Exception as error:  # rows made in Python can hold anything
                raise InputError(
                    f"{call} cannot be sent its arguments ({first_line(error)}). Give it `in_process: true`."
                ) from None
        self._sent.append((calls, self._panel.pool.submit(calls[0].scorer.name, jobs)))


def _record(call: Call, outcome: Outcome, tally: Tally) -> None:
    scorer, error = call.scorer, outcome.error
    if isinstance(error, InputError | UserCodeError):
        raise error
    if error is not None and scorer.on_error == "stop":
        raise UserCodeError(f"{call} raised {type(error).__name__}: {error}", outcome.trace) from error
    tally.counts[scorer.name, "calls"] += 1
    if outcome.fault:
        tally.counts[scorer.name, outcome.fault] += 1
        return
    for name, logged in outcome.metrics:
        tally.logged[name].append(logged)
    for column, values in outcome.extras.items():
        if len(values) != len(call.attempts):
            raise InputError(f"{call} gave log_extra {len(values)} values for {len(call.attempts)} completions.")
        for (_, trajectory), extra in zip(call.attempts, values, strict=True):
            trajectory.extras[column] = extra
    for (_, trajectory), value in zip(call.attempts, call.numbers(outcome.value), strict=True):
        trajectory.rewards[scorer.name] = None if value is None else scorer.adjust(value, trajectory)
