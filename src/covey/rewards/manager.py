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
from covey.records import EPISODE_KEY, Group, RewardResult, Trajectory, worst_reward
from covey.rewards.call import Attempt, Call
from covey.rewards.inline import MOST_AT_ONCE, Inline
from covey.rewards.pool import Pool
from covey.rewards.replies import last_reply
from covey.rewards.scorer import Scorer
from covey.rewards.worker import Outcome, user_traceback

_SHOWN = ("failed", "timeouts", "crashes", "errors", "late")  # `failed` counts completions, and the others calls


@dataclass
class RewardStats:
    """What scoring leaves besides the scores. Rewards go by name, and the episode by `EPISODE_KEY`."""

    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # its completions, and each kind of fault
    examples: dict[str, tuple[str, str]] = field(default_factory=dict)  # a failure, with its traceback if it has one

    @classmethod
    def merge(cls, tallies: Iterable["RewardStats"]) -> "RewardStats":
        total = cls()
        for tally in tallies:
            total.counts.update(tally.counts)
            total.examples |= tally.examples
            for name, values in tally.logged.items():
                total.logged[name] += values
        return total

    def count(self, name: str, trajectory: Trajectory) -> None:
        """Counts a completion that the reward has seen, and its failure if it has one."""
        self.counts[name, "completions"] += 1
        if failure := trajectory.failures.get(name):
            self.counts[name, "failed"] += 1
            if failure.startswith("raised"):
                self.examples[name] = failure, trajectory.reward_notes[name]
            else:
                self.examples.setdefault(name, (failure, ""))

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {name: fmean(values) for name, values in self.logged.items()}
        for (name, kind), count in self.counts.items():
            if kind in _SHOWN:
                metrics[f"episodes/{kind}" if name == EPISODE_KEY else f"rewards/{name}/{kind}"] = count
        return metrics


_PATIENCE = 3  # steps running in which a reward, or the episode, fails on most completions
_MOST_QUEUED_BYTES = 128 << 20


class RewardManager:
    """With no `workers`, every reward runs in this process."""

    def __init__(
        self, scorers: Sequence[Scorer], steps: int, workers: int = 0, deadline: float | None = None, seed: int = 0
    ) -> None:
        self.episode_weights: dict[str, float] = {}  # the weights of rewards that episodes bring with them
        self.scorers, self.steps, self.deadline, self.seed = scorers, steps, deadline, seed
        remote = {scorer.name: scorer.function for scorer in scorers if not scorer.in_process}
        self.pool = Pool(remote, workers, deadline) if workers and remote else None
        self.inline, self._strikes = Inline(), Counter[str]()
        self.working: set[str] = set()  # the rewards that have ever answered without an error

    @property
    def reward_weights(self) -> dict[str, float]:
        return {scorer.name: scorer.weight for scorer in self.scorers} | self.episode_weights

    @cached_property
    def unsendable(self) -> dict[str, str]:
        """The rewards that were meant for workers but must run here, and why."""
        return self.pool.unsendable() if self.pool else {}

    def is_remote(self, scorer: Scorer) -> bool:
        return self.pool is not None and not scorer.in_process and scorer.name not in self.unsendable

    def check_failures(self, tally: RewardStats) -> None:
        """Raises if a reward or the episode has failed on most completions, step after step. Call once per step."""
        for name in (EPISODE_KEY, *(scorer.name for scorer in self.scorers)):
            mostly = 2 * tally.counts[name, "failed"] > tally.counts[name, "completions"]
            self._strikes[name] = self._strikes[name] + 1 if mostly else 0
            if self._strikes[name] >= _PATIENCE:
                raise _persistent_failure(name, tally)

    def close(self) -> None:
        self.inline.close()
        if self.pool:
            self.pool.close()


class RewardBatch:
    """The scoring of one batch, which begins while the rest of it is still being sampled."""

    def __init__(self, panel: RewardManager, step: int) -> None:
        self._panel, self._step = panel, step
        self._sent: list[tuple[list[Call], Future[list[Outcome]]]] = []
        self._offered: set[int] = set()
        self._repeats = Counter[str]()
        self._queued_bytes = 0
        self._errors: dict[str, Exception] = {}  # by reward: the first that `on_error` let pass

    def submit(self, attempts: Sequence[Attempt]) -> None:
        """Starts the workers on finished trajectories."""
        attempts = [attempt for attempt in attempts if id(attempt[1]) not in self._offered]
        self._offered.update(id(trajectory) for _, trajectory in attempts)
        for scorer in self._panel.scorers:
            if self._panel.is_remote(scorer) and not scorer.batched and not scorer.is_async:
                for attempt in filter(_is_scorable, attempts):
                    self._send([Call(scorer, [attempt])])

    def finish(self, groups: Sequence[Group], waiting: Callable[[float], None] = lambda _: None) -> RewardStats:
        panel, tally, here = self._panel, RewardStats(), list[Call]()
        attempts = [(group.prompt, trajectory) for group in groups for trajectory in group.trajectories]
        self.submit(attempts)
        for _, trajectory in attempts:
            if trajectory.opening is not None:
                tally.count(EPISODE_KEY, trajectory)
        for scorer in panel.scorers if attempts else ():
            # A batch reward may rely on whole groups, so it is also shown the episodes that failed.
            batches = [attempts] if scorer.batched else [[attempt] for attempt in filter(_is_scorable, attempts)]
            calls = [Call(scorer, batch) for batch in batches]
            for _, trajectory in attempts:
                trajectory.rewards[scorer.name] = None
            if not panel.is_remote(scorer):
                here += calls
            elif scorer.batched or scorer.is_async:
                for start in range(0, len(calls), MOST_AT_ONCE):
                    self._send(calls[start : start + MOST_AT_ONCE])
        results = panel.inline.run([(c.scorer.function, c.arguments(self._step, panel.steps)) for c in here], waiting)
        for call, (outcome, seconds) in zip(here, results, strict=True):
            self._record(call, outcome, tally)
            if panel.deadline and seconds > panel.deadline:
                tally.counts[call.scorer.name, "late"] += 1
        places = {id(trajectory): place for place, (_, trajectory) in enumerate(attempts)}
        self._sent.sort(key=lambda sent: places[id(sent[0][0].attempts[0][1])])  # errors come in the rows' order
        for done, (calls, future) in enumerate(self._sent):
            while wait([future], timeout=0.25).not_done:
                waiting(done / len(self._sent))
            for call, outcome in zip(calls, future.result(), strict=True):
                self._record(call, outcome, tally)
        for scorer in panel.scorers:
            if scorer.on_error == "auto" and scorer.name in self._errors and scorer.name not in panel.working:
                raise self._errors[scorer.name]
            if scorer.needs_answer:
                _rank_unanswered_last(scorer, [trajectory for _, trajectory in attempts])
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
        self._queued_bytes += sum(len(packed) for packed, _ in jobs)
        if self._queued_bytes > _MOST_QUEUED_BYTES:  # each job holds a copy of its row, which may be large
            wait([future for _, future in self._sent])
            self._queued_bytes = 0

    def _record(self, call: Call, outcome: Outcome, tally: RewardStats) -> None:
        scorer = call.scorer
        if isinstance(outcome.error, InputError | UserCodeError):
            raise outcome.error
        if outcome.fault:
            tally.counts[scorer.name, outcome.fault] += 1
            results = [_failure(outcome)] * len(call.attempts)
        else:
            _record_logs(call, outcome, tally)
            results = call.results(outcome.value)
        for attempt, result in zip(call.attempts, results, strict=True):
            if not _is_scorable(attempt):
                continue
            if result.is_error:
                self._errors.setdefault(scorer.name, _exception(call, outcome, result))
                if scorer.on_error == "stop":
                    raise self._errors[scorer.name]
            elif result.value is not None or result.failure:
                self._panel.working.add(scorer.name)
            trajectory = attempt[1]
            if result.value is not None:
                trajectory.rewards[scorer.name] = scorer.adjust(result.value, trajectory)
            if result.failure:
                trajectory.failures[scorer.name] = result.failure
            if result.note:
                trajectory.reward_notes[scorer.name] = result.note
            tally.count(scorer.name, trajectory)


def _is_scorable(attempt: Attempt) -> bool:
    return EPISODE_KEY not in attempt[1].failures


def _rank_unanswered_last(scorer: Scorer, trajectories: Sequence[Trajectory]) -> None:
    """A model may well score an empty answer above a wrong one, which would teach the policy never to answer."""
    worst = worst_reward((each for each in trajectories if last_reply(each).is_closed), scorer.name, scorer.weight)
    for each in trajectories:
        if not last_reply(each).is_closed and each.rewards[scorer.name] is not None:
            each.rewards[scorer.name] = worst


def _record_logs(call: Call, outcome: Outcome, tally: RewardStats) -> None:
    for name, logged in outcome.metrics:
        tally.logged[name].append(logged)
    for column, values in outcome.extras.items():
        if len(values) != len(call.attempts):
            raise InputError(f"{call} gave log_extra {len(values)} values for {len(call.attempts)} completions.")
        for (_, trajectory), extra in zip(call.attempts, values, strict=True):
            trajectory.extras[column] = extra


def _failure(outcome: Outcome) -> RewardResult:
    """The result of a call that timed out, crashed or raised."""
    if (error := outcome.error) is None:
        return RewardResult(failure="passed reward_timeout" if outcome.fault == "timeouts" else "crashed its worker")
    trace = outcome.trace or user_traceback(error)
    return RewardResult(failure=f"raised {type(error).__name__}: {error}", note=trace, is_error=True)


def _exception(call: Call, outcome: Outcome, result: RewardResult) -> Exception:
    """What ends the run, if this error is to end it."""
    if outcome.error is None:
        return InputError(f"Reward '{call.scorer.name}' failed: {result.failure}")
    error = UserCodeError(f"{call} {result.failure}", outcome.trace)
    error.__cause__ = outcome.error
    return error


def _persistent_failure(name: str, tally: RewardStats) -> Exception:
    lasting = f"for {_PATIENCE} steps running"
    timeouts, crashes, errors = (tally.counts[name, kind] for kind in ("timeouts", "crashes", "errors"))
    if timeouts + crashes > errors:
        fault = "timed out" if timeouts >= crashes else "crashed its worker"
        remedy = "Make it faster, or raise reward_timeout" if timeouts >= crashes else "Try it with covey check"
        return InputError(f"Reward '{name}' {fault} on more than half its calls {lasting}. {remedy}.")
    what = "More than half the episodes failed"
    if name != EPISODE_KEY:
        what = f"Reward '{name}' failed on more than half the completions"
    failure, trace = tally.examples.get(name, ("see `failures` in rollouts.jsonl", ""))
    message = f"{what} {lasting}. One of the last: {failure}"
    return UserCodeError(message, trace) if trace else InputError(message)
