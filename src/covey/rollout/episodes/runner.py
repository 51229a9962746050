"""Playing a batch of episodes at once, while the engine serves them all."""

import asyncio
import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from traceback import format_exception

from covey.background import CallThread, EventLoop
from covey.engines.base import Engine, Progress, Sampling
from covey.engines.request_queue import RequestQueue
from covey.errors import InputError, UserCodeError, short_repr
from covey.records import EPISODE_KEY, Prompt, Trajectory
from covey.rewards.worker import user_traceback
from covey.rollout.conversation.base import ChatContext
from covey.rollout.conversation.recording import REFUSAL, Limits, Recording
from covey.rollout.endpoint.server import Endpoint
from covey.rollout.episodes.episode_fn import EpisodeContext, EpisodeFn
from covey.rollout.policy import Policy

_BEAT = 0.05
_GRACE = 10.0  # seconds for a cancelled episode to clean up
_MOST_REFUSALS = 20  # after a limit; an agent that asks more often than this will never give up

Attempt = tuple[Prompt, tuple[int, ...]]  # with the key of its draws


class _Pulse:
    """Measures how long the event loop has been blocked, which is no fault of the episodes that waited."""

    def __init__(self) -> None:
        self._past, self._due = 0.0, float("inf")

    @property
    def stalled(self) -> float:
        return self._past + max(time.monotonic() - self._due, 0)

    async def beat(self) -> None:
        self._due = float("inf")
        while True:
            self._past, self._due = self.stalled, time.monotonic() + _BEAT
            await asyncio.sleep(_BEAT)


class EpisodeRunner:
    def __init__(self, script: EpisodeFn, chat_context: ChatContext, limits: Limits, endpoint: Endpoint) -> None:
        self.episode_fn, self.chat_context, self._limits, self.endpoint = script, chat_context, limits, endpoint
        self._loop, self._pulse = EventLoop("covey-episodes"), _Pulse()
        self._has_worked = False  # an episode has ended without an exception
        self._first_error: UserCodeError | None = None  # under `on_error: auto`

    def run(
        self,
        engine: Engine,
        sampling: Sampling,
        attempts: Sequence[Attempt],
        progress: Progress,
        finished: Callable[[int, Trajectory], None],
    ) -> None:
        """`finished` is called on this thread."""
        orders, ended, unwound, done = RequestQueue(), deque[tuple[int, Trajectory]](), threading.Event(), 0
        chat_context, gate = (
            replace(self.chat_context, sampling=sampling, submit=orders.add),
            asyncio.Semaphore(self._limits.at_once),
        )

        async def one(index: int) -> None:
            async with gate:
                ended.append((index, await self._episode(Recording(chat_context, self._limits, *attempts[index]))))

        async def every() -> None:
            beating = asyncio.create_task(self._pulse.beat())
            await asyncio.sleep(0)
            try:
                async with asyncio.TaskGroup() as group:
                    for index in range(len(attempts)):
                        group.create_task(one(index))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from failures.exceptions[0].__cause__
            finally:
                beating.cancel()
                for future in list(chat_context.pending):  # asked from threads or processes that outlive their episodes
                    future.cancel()
                orders.close()
                unwound.set()

        def report(_: float) -> None:
            nonlocal done
            while ended:
                finished(*ended.popleft())
                done += 1
            progress(done / max(len(attempts), 1))

        playing = self._loop.submit(every())
        try:
            engine.serve(orders, report)
            playing.result()
            if self._first_error and not self._has_worked:
                raise self._first_error
            report(1)
        finally:
            playing.cancel()
            unwound.wait(2 * _GRACE)

    def close(self) -> None:
        self.endpoint.close()
        self._loop.close()

    async def _episode(self, recording: Recording) -> Trajectory:
        prompt, rewards = recording.prompt, dict[str, float | None].fromkeys(self.episode_fn.reward_weights)
        with closing(CallThread()) as sideline:
            policy = Policy(recording, self.endpoint)
            task = asyncio.create_task(
                self._guarded(EpisodeContext(copy.deepcopy(prompt.row), recording, policy, sideline, rewards))
            )
            try:
                await self._within_limits(task, recording)
            finally:
                self.endpoint.unregister(recording)
                if task.cancel():
                    await asyncio.wait([task], timeout=_GRACE)
        error = task.result() if task.done() and not task.cancelled() else None
        trajectory = recording.trajectory(dict(rewards))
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
        return self._failed(trajectory, prompt, error)

    def _failed(self, trajectory: Trajectory, prompt: Prompt, error: BaseException) -> Trajectory:
        """Records an episode's exception as a failure, or raises it if it is to end the run."""
        place = f"The episode on {prompt.where} {short_repr(prompt.row, 300)}"
        if isinstance(error, InputError):
            raise InputError(f"{place}: {error}") from None
        failure, on_error = f"raised {type(error).__name__}: {error}", self.episode_fn.on_error(prompt.row)
        ending = UserCodeError(f"{place} {failure}")
        ending.__cause__ = error
        if on_error == "stop":
            raise ending
        if on_error == "auto":
            self._first_error = self._first_error or ending
        trajectory.rewards = dict.fromkeys(trajectory.rewards)
        trajectory.failures[EPISODE_KEY], trajectory.reward_notes[EPISODE_KEY] = failure, user_traceback(error)
        _fill_in_reply(trajectory, prompt)
        return trajectory

    async def _guarded(self, scene: EpisodeContext) -> BaseException | None:
        try:
            await self.episode_fn.run(scene)
        except (Exception, SystemExit) as error:  # which would end the whole event loop
            return error
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return error  # from something that the episode awaited
        return None

    async def _within_limits(self, task: asyncio.Task[BaseException | None], recording: Recording) -> None:
        before = self._pulse.stalled
        while not task.done() and recording.refusals <= _MOST_REFUSALS:
            if (left := (self._limits.seconds or float("inf")) + self._pulse.stalled - before - recording.idle) <= 0:
                recording.end("time")
                return
            await asyncio.wait([task], timeout=min(max(left, 0.01), 1))


def _fill_in_reply(trajectory: Trajectory, prompt: Prompt) -> None:
    """Batch rewards read every episode's reply, so one that failed before its first turn gets an empty one."""
    if not trajectory.counts["turns"]:
        opening = trajectory.messages or prompt.messages
        trajectory.messages, trajectory.opening = [*opening, {"role": "assistant", "content": ""}], len(opening)


def _is_refusal(error: BaseException | None) -> bool:
    """A client wraps it in an error of its own, but keeps its words."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_refusal, error.exceptions))
    return error is not None and (REFUSAL in str(error) or _is_refusal(error.__cause__))
