"""Running a batch of episodes concurrently on an event loop, while the engine samples their turns."""

import asyncio
import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import replace
from traceback import format_exception

from covey.background import CallThread, EventLoop
from covey.engines.base import Engine, PendingRequest, Progress, Sampling
from covey.errors import InputError, UserCodeError, short_repr
from covey.records import EPISODE_KEY, Prompt, Trajectory
from covey.rewards.worker import user_traceback
from covey.rollout.conversation.base import ChatContext
from covey.rollout.conversation.recording import REFUSAL, Limits, Recording
from covey.rollout.endpoint.server import Endpoint
from covey.rollout.episodes.episode_fn import EpisodeContext, EpisodeFn
from covey.rollout.policy import Policy

_TICK_SECONDS = 0.05
_SPARE_THREADS = 32  # besides one for each episode, which a paused one keeps
_GRACE_SECONDS = 10.0  # for a cancelled episode to clean up
_MAX_REFUSALS = 20  # after a limit; an agent that retries more often than this will never give up

Key = tuple[int, ...]


class _StallMeter:
    """Measures how long the event loop has been blocked, which does not count against the episodes that waited."""

    def __init__(self) -> None:
        self._past, self._due = 0.0, float("inf")

    @property
    def seconds(self) -> float:
        return self._past + max(time.monotonic() - self._due, 0)

    async def tick(self) -> None:
        self._due = float("inf")
        while True:
            self._past, self._due = self.seconds, time.monotonic() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)


class EpisodeStream:
    """Episodes that run on an event loop. `running` is done when all have ended after `end`, or one was fatal."""

    running: Future[None]

    def __init__(self, loop: EventLoop, first_error: Callable[[], Exception | None]) -> None:
        self._loop, self._first_error = loop, first_error
        self.recordings: set[Recording] = set()  # of the episodes that are running
        self.added: asyncio.Queue[tuple[Prompt, Key] | None] = asyncio.Queue()

    def add(self, prompt: Prompt, key: Key) -> None:
        """Starts an episode, as soon as `limits.at_once` allows."""
        self._loop.submit(self.added.put((prompt, key)))

    def end(self) -> None:
        """Says that no more will be added."""
        self._loop.submit(self.added.put(None))

    @property
    def longest_idle(self) -> float:
        """The most seconds that a running episode has spent outside the engine."""
        return max((each.idle_seconds for each in list(self.recordings)), default=0)

    @property
    def has_queued(self) -> bool:
        """Whether an episode is known to be waiting for others to end."""
        return any(each.is_queued for each in list(self.recordings))

    def check(self, has_ended: bool) -> None:
        """Raises an episode's fatal error. Once a batch `has_ended`, so is the first if no episode has ever worked."""
        if self.running.done():
            self.running.result()
        if has_ended and (error := self._first_error()):
            raise error


class EpisodeRunner:
    """Runs the user's episode function, within its limits, and turns each episode into a trajectory."""

    def __init__(self, episode_fn: EpisodeFn, chat_context: ChatContext, limits: Limits, endpoint: Endpoint) -> None:
        self.episode_fn, self.chat_context, self.limits, self.endpoint = episode_fn, chat_context, limits, endpoint
        self._loop, self._stalls = EventLoop("covey-episodes", threads=limits.at_once + _SPARE_THREADS), _StallMeter()
        self._has_worked = False  # an episode has ended without an exception
        self._first_error: UserCodeError | None = None  # under `on_error: auto`

    def run(
        self,
        engine: Engine,
        sampling: Sampling,
        episodes: Sequence[tuple[Prompt, Key]],
        progress: Progress,
        finished: Callable[[int, Trajectory], None],
    ) -> None:
        """Runs one episode for each prompt and key. The engine, `progress` and `finished` run on this thread."""
        ended, done = deque[tuple[Key, Trajectory]](), 0
        indices = {key: index for index, (_, key) in enumerate(episodes)}

        def report(_: float) -> None:
            nonlocal done
            while ended:
                key, trajectory = ended.popleft()
                finished(indices[key], trajectory)
                done += 1
            progress(done / max(len(episodes), 1))

        with self.stream(engine, sampling, lambda *pair: ended.append(pair)) as stream:
            for prompt, key in episodes:
                stream.add(prompt, key)
            stream.end()
            engine.run(report, until=stream.running)
            stream.check(has_ended=True)
            report(1)

    @contextmanager
    def stream(
        self, engine: Engine, sampling: Sampling, on_end: Callable[[Key, Trajectory], None]
    ) -> Iterator["EpisodeStream"]:
        """Runs episodes as they are added, until the context ends. `on_end` is called on the event loop's thread."""
        is_over, gate = threading.Event(), asyncio.Semaphore(self.limits.at_once)

        def submit(requests: list[PendingRequest]) -> None:
            if not is_over.is_set():  # a thread that outlives its episode must not reach the engine's next batch
                engine.submit(requests)

        context = replace(self.chat_context, sampling=sampling, submit=submit, abort=engine.abort, pending=set())

        async def run_one(prompt: Prompt, key: Key) -> None:
            async with gate:
                stream.recordings.add(recording := Recording(context, self.limits, prompt, key))
                trajectory = await self._run_episode(recording)
                stream.recordings.remove(recording)
            on_end(key, trajectory)

        async def run_all() -> None:
            ticking = asyncio.create_task(self._stalls.tick())
            await asyncio.sleep(0)
            try:
                async with asyncio.TaskGroup() as group:
                    while episode := await stream.added.get():
                        group.create_task(run_one(*episode))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from failures.exceptions[0].__cause__
            finally:
                ticking.cancel()
                is_over.set()
                context.cancel_pending()  # those of threads or processes that outlive their episodes

        stream = EpisodeStream(self._loop, lambda: None if self._has_worked else self._first_error)
        stream.running = self._loop.submit(run_all())
        try:
            yield stream
        finally:
            stream.running.cancel()
            is_over.wait(2 * _GRACE_SECONDS)

    def close(self) -> None:
        """Stops the episodes' servers, the endpoint and the event loop."""
        wait([self._loop.submit(self.episode_fn.close())], _GRACE_SECONDS)
        self.endpoint.close()
        self._loop.close()

    async def _run_episode(self, recording: Recording) -> Trajectory:
        prompt, rewards = recording.prompt, dict[str, float | None].fromkeys(self.episode_fn.reward_weights)
        with closing(CallThread()) as thread:
            policy = Policy(recording, self.endpoint)
            context = EpisodeContext(copy.deepcopy(prompt.row), recording, policy, thread, rewards)
            task = asyncio.create_task(self._call_episode_fn(context))
            try:
                await self._wait_within_limits(task, recording)
            finally:
                self.endpoint.unregister(recording)
                if task.cancel():
                    await asyncio.wait([task], timeout=_GRACE_SECONDS)
        error = task.result() if task.done() and not task.cancelled() else None
        trajectory = recording.trajectory(rewards)
        if error is None or _is_refusal(error):
            self._has_worked = True
            if trajectory.finish == "time" and policy.reward is None:
                trajectory.failures[EPISODE_KEY] = "passed limits.seconds"
                _fill_in_reply(trajectory, prompt)
            return trajectory
        if recording.limit_reached and not isinstance(error, InputError):  # another program may report it in any way
            self._has_worked = True
            trajectory.counts["errors_after_limit"], trajectory.extras["error"] = 1, "".join(format_exception(error))
            return trajectory
        return self._record_failure(trajectory, prompt, error)

    def _record_failure(self, trajectory: Trajectory, prompt: Prompt, error: BaseException) -> Trajectory:
        """Records an episode's exception as a failure, or raises it if it is to end the run."""
        where = f"The episode on {prompt.where} {short_repr(prompt.row, 300)}"
        if isinstance(error, InputError):
            raise InputError(f"{where}: {error}") from None
        failure, on_error = f"raised {type(error).__name__}: {error}", self.episode_fn.on_error(prompt.row)
        fatal = UserCodeError(f"{where} {failure}")
        fatal.__cause__ = error
        if on_error == "stop":
            raise fatal
        if on_error == "auto":
            self._first_error = self._first_error or fatal
        trajectory.rewards = dict.fromkeys(trajectory.rewards)
        trajectory.failures[EPISODE_KEY], trajectory.reward_notes[EPISODE_KEY] = failure, user_traceback(error)
        _fill_in_reply(trajectory, prompt)
        return trajectory

    async def _call_episode_fn(self, context: EpisodeContext) -> BaseException | None:
        """Runs the episode, and returns its exception if it raises one."""
        try:
            async with context.cleanup:
                await self.episode_fn.run(context)
        except (Exception, SystemExit) as error:  # which would end the whole event loop
            return error
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return error  # from something that the episode awaited
        return None

    async def _wait_within_limits(self, task: asyncio.Task[BaseException | None], recording: Recording) -> None:
        limit = (self.limits.seconds or float("inf")) - self._stalls.seconds
        while not task.done() and recording.refusals <= _MAX_REFUSALS:
            if (left := limit + self._stalls.seconds + recording.queued_seconds - recording.idle_seconds) <= 0:
                recording.refuse("time")
                return
            await asyncio.wait([task], timeout=min(max(left, 0.01), 1))


def _fill_in_reply(trajectory: Trajectory, prompt: Prompt) -> None:
    """Gives an empty reply to an episode that failed before its first turn, since batch rewards read every reply."""
    if not trajectory.counts["turns"]:
        opening = trajectory.messages or prompt.messages
        trajectory.messages, trajectory.opening = [*opening, {"role": "assistant", "content": ""}], len(opening)


def _is_refusal(error: BaseException | None) -> bool:
    """Whether an error is a limit's refusal. A client wraps that in an error of its own, but keeps its words."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_refusal, error.exceptions))
    return error is not None and (REFUSAL in str(error) or _is_refusal(error.__cause__))
