"""Running rewards in the trainer's own process, where a deadline cannot stop them."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from covey.rewards.worker import Outcome

MOST_AT_ONCE = 64  # calls of async rewards


class Inline:
    """Plain functions run on the calling thread, async ones together on one lasting loop."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, calls: Sequence[tuple[Callable[..., Any], dict[str, Any]]]) -> list[tuple[Outcome, float]]:
        """Each call's outcome, and its seconds."""
        outcomes, seconds = [Outcome() for _ in calls], [0.0] * len(calls)

        async def finish(index: int, work: Awaitable[Any], gate: asyncio.Semaphore) -> None:
            async with gate:
                started = time.monotonic()
                try:
                    outcomes[index].value = await work
                except (Exception, SystemExit) as error:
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
            asyncio.run_coroutine_threadsafe(gather(pending), self._running_loop()).result()
        return list(zip(outcomes, seconds, strict=True))

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        # One loop for the whole run, since clients bind to the loop that first uses them; on its own thread, since a
        # notebook's thread already runs one.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], name="covey-rewards", daemon=True).start()
        return self._loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
