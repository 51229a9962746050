"""Partial rollouts: more groups are in flight than a step needs, and the step takes the first that finish.

Time is counted in slices, in each of which every unfinished trajectory may sample the same number of tokens. So which
groups form a step depends on token counts, and never on the clock, the engine or the number of ranks.
"""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

from covey.engines.base import Completion, PendingRequest, Progress
from covey.engines.pausing import Key, Log, PausingEngine
from covey.parallel.failures import raise_on_all
from covey.parts import Count
from covey.records import Group, Prompt, Trajectory
from covey.rollout.collector import Collector, ScoredGroups
from covey.rollout.episodes.runner import EpisodeStream
from covey.rollout.loader import LoaderState, PromptLoader
from covey.rollout.stored_batches import dump_log, load_log
from covey.rollout.weight_sync import Phases

logger = logging.getLogger(__name__)

_USUAL_SECONDS = 600  # stands in for `limits.seconds` where that is off
_STALLED = (
    "partial_rollouts: an episode waits for a full server, or has waited for half of limits.seconds, so the paused "
    "ones now run to their end, and the run may not repeat exactly. If episodes share a pool or a lock, set "
    "limits.at_once to its size."
)


@dataclass(frozen=True)
class PartialRollouts:
    """The `partial_rollouts` settings of a run."""

    slice_tokens: Count | Literal["auto"] = "auto"  # an eighth of `sampling.max_tokens`, or in episodes a half

    shorthand: ClassVar = "slice_tokens"

    @staticmethod
    def count_in_flight(prompts_per_step: int, lag: int) -> int:
        """Returns how many groups are in flight. On average one then waits half as long as `lag` allows."""
        return prompts_per_step + math.ceil(prompts_per_step * lag / 2)


class _Entry(NamedTuple):
    """A group in flight."""

    prompt: Prompt
    drawn_from: LoaderState
    step: int  # in which it was started


class InFlightGroups:
    """The groups that have been started and not yet taken. Each is sampled by one rank, and known to all."""

    def __init__(
        self, collector: Collector, engine: PausingEngine, loader: PromptLoader, settings: PartialRollouts, lag: int
    ) -> None:
        self._collector, self._engine, self._loader, self._lag = collector, engine, loader, lag
        default = math.ceil(collector.sampling.max_tokens / (2 if collector.episode_runner else 8))
        self._slice_tokens = default if settings.slice_tokens == "auto" else settings.slice_tokens
        self._entries: dict[int, _Entry] = {}  # by serial, oldest first
        self._finished: list[int] = []  # the serials of the groups that have ended, in that order
        self._ended: dict[Key, Trajectory] = {}  # of this rank's attempts
        self._unstarted: list[Prompt] = []
        self._stored_logs: dict[str, Any] = {}
        self._episodes: EpisodeStream | None = None
        self._is_settled, self._has_stalled = Future[None](), False
        self.commit()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the episodes in flight alive, from one step to the next."""
        runner, collector = self._collector.episode_runner, self._collector
        if runner is None:
            yield
            return
        self._engine.on_pause = self._check_settled
        with runner.stream(collector.engine, collector.sampling, self._end_episode) as self._episodes:
            self._episodes.running.add_done_callback(lambda _: self._check_settled())
            yield

    def take(self, step: int, steps: int, phase: Phases) -> ScoredGroups:
        """Starts new groups, samples until a step's worth have ended, and scores those."""
        collector, size, chosen, error = self._collector, self._loader.size, None, None
        wanted = min(PartialRollouts.count_in_flight(size, self._lag), size * (steps - step + 1))
        while len(self._entries) < wanted and self._draw(step, steps):
            pass
        first = next(iter(self._entries.values())).prompt
        awake = collector.weight_sync.engine_awake(first, collector.sampling.max_tokens, phase)
        with phase("sample") as progress, awake:
            tokens = 0  # the first slice only starts the new groups, and after a resume replays the others
            while chosen is None and error is None:
                error = self._run_slice(tokens, partial(_report, progress, len(self._finished) / size))
                chosen, tokens = self._choose(step), self._slice_tokens
        if error:
            raise error
        assert chosen is not None

        prompts = [self._entries.pop(serial).prompt for serial in chosen]
        self._finished = [serial for serial in self._finished if serial not in chosen]
        own = {at: self._build_group(prompt) for at, prompt in enumerate(prompts) if self._is_own(prompt)}
        return collector.score(prompts, own, step, phase)

    def commit(self) -> None:
        """Notes the present state as that of a whole step, which a checkpoint may hold."""
        groups = [(*each.drawn_from, each.step) for each in self._entries.values()]
        self.state = {"groups": groups, "finished": list(self._finished)}
        started = (each.prompt for each in self._entries.values() if not self._unstarted)
        attempts = (key for prompt in started if self._is_own(prompt) for key in self._collector.keys(prompt))
        self._logs: dict[Key, Log] = {key: self._engine.copy_log(key) for key in attempts}

    def dump_logs(self) -> dict[str, Any]:
        """Returns all that had been sampled for the groups in `state`, as plain data. Every rank must call it."""
        shares = self._collector.ranks.all_gather({str(key): dump_log(log) for key, log in self._logs.items()})
        return self._stored_logs | {key: log for share in shares for key, log in share.items()}

    def restore(self, state: dict[str, Any], logs: dict[str, Any]) -> None:
        """Draws a checkpoint's groups again. Whatever `logs` lacks of them will be sampled anew."""
        end, self._stored_logs, self._finished = self._loader.state, logs, list(state["finished"])
        for rows, serial, step in state["groups"]:
            self._loader.seek(LoaderState(rows, serial))
            self._draw(step, steps=step)
        self._loader.seek(end)
        self.commit()

    def _draw(self, step: int, steps: int) -> bool:
        """Adds the next prompt's group. Returns false if the data has ended."""
        before = self._loader.state
        for prompt in self._loader.take(step, steps, count=1):
            self._entries[prompt.serial] = _Entry(prompt, before, step)
            self._unstarted.append(prompt)
            return True
        return False

    def _run_slice(self, tokens: int, progress: Progress) -> Exception | None:
        """Lets each trajectory sample that many tokens, and notes which groups have ended. Returns any rank's error."""
        error = None
        try:
            self._sample(tokens, progress)
        except Exception as raised:
            error = raised
        try:
            raise_on_all(self._collector.ranks, error)
        except Exception as raised:
            return raised
        own = (each.prompt for each in self._entries.values() if self._is_own(each.prompt))
        ended = [prompt.serial for prompt in own if all(key in self._ended for key in self._collector.keys(prompt))]
        every = {serial for serials in self._collector.ranks.all_gather(ended) for serial in serials}
        self._finished = [each for each in self._finished if each in every] + sorted(every - set(self._finished))
        return None

    def _sample(self, tokens: int, progress: Progress) -> None:
        new, self._unstarted, logs, self._stored_logs = self._unstarted, [], self._stored_logs, {}
        for prompt in filter(self._is_own, new):
            for key in self._collector.keys(prompt):
                self._engine.track(key, load_log(logs.get(str(key), {})))
                self._start(prompt, key)
        self._engine.begin_slice(tokens)
        if self._episodes is None:
            self._collector.engine.run(progress)
            return
        self._is_settled = Future[None]()
        self._check_settled()

        def watch(share: float) -> None:
            progress(share)
            self._release_if_stalled()

        self._collector.engine.run(watch, until=self._is_settled)
        self._episodes.check(has_ended=len(self._ended) == self._engine.count_tracked())

    def _release_if_stalled(self) -> None:
        """Lets paused episodes run to their end if another waits for them, or is about to time out, as it may be."""
        assert self._episodes
        assert self._collector.episode_runner
        limit = self._collector.episode_runner.limits.seconds or _USUAL_SECONDS
        is_stalled = self._episodes.has_queued or self._episodes.longest_idle > limit / 2
        if is_stalled and self._engine.count_paused():
            self._engine.begin_slice(sys.maxsize)
            if not self._has_stalled:
                logger.warning(_STALLED)
            self._has_stalled = True

    def _start(self, prompt: Prompt, key: Key) -> None:
        def on_done(completion: Completion) -> None:
            self._ended[key] = self._collector.to_trajectory(prompt, completion)

        if self._episodes:
            self._episodes.add(prompt, key)
        else:
            self._collector.engine.submit([PendingRequest(self._collector.to_request(prompt, key), on_done)])

    def _end_episode(self, key: Key, trajectory: Trajectory) -> None:
        self._ended[key] = trajectory
        self._check_settled()

    def _check_settled(self) -> None:
        """Ends the slice once each episode has ended or is paused, however long its tools have taken."""
        episodes, runner, is_settled = self._episodes, self._collector.episode_runner, self._is_settled
        assert episodes
        assert runner
        playing = min(self._engine.count_tracked() - len(self._ended), runner.limits.at_once)
        if episodes.running.done() or playing <= self._engine.count_paused():
            with suppress(InvalidStateError):  # two threads call this
                is_settled.set_result(None)

    def _choose(self, step: int) -> list[int] | None:
        """Returns the step's groups, or None until they have ended. The oldest come first if `lag` needs them to."""
        size, serials = self._loader.size, list(self._entries)
        slack = (size * (each.step + self._lag - step) for each in self._entries.values())  # room in later steps
        due = serials[: max(0, *(count - room for count, room in enumerate(slack, 1)))]
        chosen = [*due, *(serial for serial in self._finished if serial not in due)][:size]
        is_ready = len(chosen) == min(size, len(serials)) and set(chosen) <= set(self._finished)
        return sorted(chosen) if is_ready else None

    def _build_group(self, prompt: Prompt) -> Group:
        keys: Sequence[Key] = self._collector.keys(prompt)
        for key in keys:
            self._engine.forget(key)
        return Group(prompt, list(map(self._ended.pop, keys)))

    def _is_own(self, prompt: Prompt) -> bool:
        return prompt.serial % self._collector.ranks.size == self._collector.ranks.rank


def _report(progress: Progress, share: float, _: float) -> None:
    """Reports the share of a step's groups that have ended, in place of a slice's own progress."""
    progress(min(share, 1))
