"""Running rewards in the trainer's own process, where a deadline cannot stop them."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import wait
from typing import Any

from covey.background import EventLoop
from covey.rewards.worker import Outcome

MOST_AT_ONCE = 64  # calls of async rewards


class Inline:
    """Plain functions run on the calling thread, async ones together on one lasting loop."""

    def __init__(self) -> None:
        self._loop = EventLoop("covey-rewards")

    def run(
        self, calls: Sequence[tuple[Callable[..., Any], dict[str, Any]]], waiting: Callable[[float], None]
    ) -> list[tuple[Outcome, float]]:
        """Each call's outcome, and its seconds. If `waiting` raises, the async calls are cancelled."""
        outcomes, seconds = [Outcome() for _ in calls], [0.0] * len(calls)

        async def finish(index: int, work: Awaitable[Any], gate: asyncio.Semaphore) -> None:
            async with gate:
                started = time.monotonic()
                try:
                    outcomes[index].value = await work
                except (Exception, SystemExit, asyncio.CancelledError) as error:  # a reward may raise that itself
                    outcomes[index].fault, outcomes[index].error = "errors", error
                seconds[index] += time.monotonic() - started

        async def gather(pending: list[int]) -> None:
            gate = asyncio.Semaphore(MOST_AT_ONCE)
            await asyncio.gather(*(finish(index, outcomes[index].value, gate) for index in pending))

        for index, (function, arguments) in enumerate(calls):
            started, outcome = time.monotonic(), outcomes[index]
            try:
                outcome.value = function(**outcome.with_loggers(arguments))
            except (Exception, SystemExit) as error:
                outcome.fault, outcome.error = "errors", error
            seconds[index] = time.monotonic() - started
        if pending := [index for index, outcome in enumerate(outcomes) if inspect.isawaitable(outcome.value)]:
            running = self._loop.submit(gather(pending))
            try:
                while wait([running], timeout=0.25).not_done:
                    waiting(0)
                running.result()
            finally:
                running.cancel()
        return list(zip(outcomes, seconds, strict=True))

    def close(self) -> None:
        self._loop.close()
