"""Playing a batch of episodes at once, while the engine serves them all."""

import asyncio
import copy
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from covey.background import EventLoop, Sideline
from covey.engines.base import Engine, Progress, Sampling
from covey.engines.orders import Orders
from covey.errors import InputError, UserCodeError, brief
from covey.records import Prompt, Trajectory
from covey.rollout.chat.conversation import Desk
from covey.rollout.chat.recording import Limits, Recording
from covey.rollout.endpoint.server import Endpoint
from covey.rollout.episodes.script import Scene, Script
from covey.rollout.policy import Policy

_GRACE = 10.0  # seconds for a cancelled episode to clean up
_MOST_REFUSALS = 20  # after a limit; an agent that asks more often than this will never give up

Attempt = tuple[Prompt, tuple[int, ...]]  # with the key of its draws


class Stage:
    def __init__(self, script: Script, desk: Desk, limits: Limits, endpoint: Endpoint) -> None:
        self._script, self.desk, self._limits, self.endpoint = script, desk, limits, endpoint
        self._loop = EventLoop("covey-episodes")

    def play(
        self,
        engine: Engine,
        sampling: Sampling,
        attempts: Sequence[Attempt],
        progress: Progress,
        finished: Callable[[int, Trajectory], None],
    ) -> None:
        """`finished` is called on this thread."""
        orders, ended, unwound, done = Orders(), deque[tuple[int, Trajectory]](), threading.Event(), 0
        desk, gate = replace(self.desk, sampling=sampling, place=orders.add), asyncio.Semaphore(self._limits.at_once)

        async def one(index: int) -> None:
            async with gate:
                ended.append((index, await self._episode(Recording(desk, self._limits, *attempts[index]))))

        async def every() -> None:
            try:
                async with asyncio.TaskGroup() as group:
                    for index in range(len(attempts)):
                        group.create_task(one(index))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from failures.exceptions[0].__cause__
            finally:
                for future in list(desk.pending):  # asked from threads or processes that outlive their episodes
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
            report(1)
        finally:
            playing.cancel()
            unwound.wait(2 * _GRACE)

    def close(self) -> None:
        self.endpoint.close()
        self._loop.close()

    async def _episode(self, recording: Recording) -> Trajectory:
        prompt, rewards = recording.prompt, dict[str, float | None].fromkeys(self._script.weights)
        with closing(Sideline()) as sideline:
            policy = Policy(recording, self.endpoint)
            task = asyncio.create_task(
                self._guarded(Scene(copy.deepcopy(prompt.row), recording, policy, sideline, rewards))
            )
            try:
                await self._within_limits(task, recording)
            finally:
                self.endpoint.dismiss(recording)
                if task.cancel():
                    await asyncio.wait([task], timeout=_GRACE)
        # However a client reports a refusal, it is the limit that ended the episode.
        error = task.result() if task.done() and not task.cancelled() else None
        if error is None or (recording.refusals and not isinstance(error, InputError)):
            return recording.trajectory(dict(rewards))
        place = f"The episode on {prompt.where} {brief(prompt.row, 300)}"
        if isinstance(error, InputError):
            raise InputError(f"{place}: {error}") from None
        raise UserCodeError(f"{place} raised {type(error).__name__}: {error}") from error

    async def _guarded(self, scene: Scene) -> BaseException | None:
        try:
            await self._script.play(scene)
        except (Exception, SystemExit) as error:  # which would end the whole event loop
            return error
        return None

    async def _within_limits(self, task: asyncio.Task[BaseException | None], recording: Recording) -> None:
        while not task.done() and recording.refusals <= _MOST_REFUSALS:
            if (left := (self._limits.seconds or float("inf")) - recording.idle) <= 0:
                recording.end("time")
                return
            await asyncio.wait([task], timeout=min(max(left, 0.01), 1))
