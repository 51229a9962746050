"""Calling rewards with the arguments they name, and checking what they return."""

import asyncio
import copy
import inspect
import math
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from covey.errors import InputError, brief, user_code
from covey.records import Group, Prompt, Trajectory
from covey.rewards.scorer import Scorer

Attempt = tuple[Prompt, Trajectory]
_MOST_AT_ONCE = 64  # calls of async rewards
_LARGEST = 1e100  # its square must still be finite


@dataclass
class _Call:
    scorer: Scorer
    attempts: Sequence[Attempt]
    result: Any = None

    def __str__(self) -> str:
        places = list(dict.fromkeys(prompt.where for prompt, _ in self.attempts))
        if len(places) > 1:
            return f"Reward '{self.scorer.name}', on a batch of {len(places)} rows that starts with {places[0]},"
        return f"Reward '{self.scorer.name}', on {places[0]} {brief(self.attempts[0][0].row, 300)},"


class Panel:
    """All of a run's rewards. Plain functions run on the calling thread, async ones together on one lasting loop."""

    def __init__(self, scorers: Sequence[Scorer], steps: int) -> None:
        self.scorers, self._steps = scorers, steps
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def weights(self) -> dict[str, float]:
        return {scorer.name: scorer.weight for scorer in self.scorers}

    def score(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        """Fills in each trajectory's rewards. Returns the metrics that the functions logged."""
        attempts = [(group.prompt, trajectory) for group in groups for trajectory in group.trajectories]
        logged: dict[str, list[float]] = defaultdict(list)
        calls = [
            _Call(scorer, share)
            for scorer in self.scorers
            for share in ([attempts] if scorer.batched else [[attempt] for attempt in attempts])
        ]
        for call in calls:
            arguments = self._arguments(call, step, logged)
            with user_code(str(call)):
                call.result = call.scorer.function(**arguments)
        if pending := [call for call in calls if inspect.isawaitable(call.result)]:
            self._wait_for(_gather(pending))
        for call in calls:
            for (_, trajectory), value in zip(call.attempts, _numbers(call), strict=True):
                trajectory.rewards[call.scorer.name] = None if value is None else call.scorer.adjust(value, trajectory)
        return {name: sum(values) / len(values) for name, values in logged.items()}

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _arguments(self, call: _Call, step: int, logged: dict[str, list[float]]) -> dict[str, Any]:
        scorer, attempts = call.scorer, call.attempts
        columns = dict.fromkeys(name for prompt, _ in attempts for name in prompt.row)
        getters = {name: partial(_column, name) for name in columns} | _GETTERS
        whole: dict[str, Any] = {"step": step}
        if scorer.batched:
            getters |= _BATCH_GETTERS
            whole |= {
                "trainer_state": SimpleNamespace(global_step=step - 1, max_steps=self._steps),
                "log_metric": lambda name, value: logged[name].append(float(value)),
                "log_extra": partial(_log_extra, attempts),
            }
        # A column that only other rows have is None here, unless the function has a default for it.
        names = [name for name in scorer.wanted if name in getters or name in whole or name not in scorer.optional]
        if scorer.takes_all:
            fixed = getattr(scorer.function, "keywords", {})
            names += [name for name in (*getters, *whole) if name not in fixed]
        arguments = {}
        for name in names:
            values = [getters.get(name, partial(_column, name))(*attempt) for attempt in attempts]
            arguments[name] = whole[name] if name in whole else values if scorer.batched else values[0]
        return arguments

    def _wait_for(self, work: Any) -> None:
        # One loop for the whole run, since clients bind to the loop that first uses them; on its own thread, since a
        # notebook's thread already runs one.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], name="covey-rewards", daemon=True).start()
        asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _gather(calls: list[_Call]) -> None:
    gate = asyncio.Semaphore(_MOST_AT_ONCE)

    async def finish(call: _Call, work: Awaitable[Any]) -> None:
        async with gate:
            with user_code(str(call)):
                call.result = await work

    tasks = [asyncio.create_task(finish(call, call.result)) for call in calls]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _column(name: str, prompt: Prompt, _: Trajectory) -> Any:
    return copy.deepcopy(prompt.row.get(name))


def _as_trl_completion(prompt: Prompt, trajectory: Trajectory) -> Any:
    opening = prompt.row["prompt"]
    return trajectory.completion if isinstance(opening, str) else copy.deepcopy(trajectory.messages[len(opening) :])


_GETTERS: dict[str, Callable[[Prompt, Trajectory], Any]] = {
    "completion": lambda _, trajectory: trajectory.completion,
    "prompt": partial(_column, "prompt"),
    "messages": lambda _, trajectory: copy.deepcopy(trajectory.messages),
    "tokens": lambda _, trajectory: trajectory.tokens,
    "truncated": lambda _, trajectory: trajectory.truncated,
    "row": lambda prompt, _: copy.deepcopy(prompt.row),
}
_BATCH_GETTERS = {
    "completions": _as_trl_completion,
    "prompts": _GETTERS["prompt"],
    "completion_ids": _GETTERS["tokens"],
}


def _log_extra(attempts: Sequence[Attempt], column: str, values: Sequence[Any]) -> None:
    for (_, trajectory), value in zip(attempts, values, strict=True):
        trajectory.extras[column] = value


def _numbers(call: _Call) -> list[float | None]:
    if not call.scorer.batched:
        return [_number(call, call.result)]
    values = call.result.tolist() if hasattr(call.result, "tolist") else call.result
    if not isinstance(values, list | tuple):
        raise InputError(f"{call} returned {brief(values)}. It takes `completions`, so it must return a list.")
    if len(values) != len(call.attempts):
        raise InputError(f"{call} returned {len(values)} values for {len(call.attempts)} completions.")
    return [_number(call, value) for value in values]


def _number(call: _Call, value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = math.inf if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.inf
    if abs(number) > _LARGEST:
        raise InputError(f"{call} returned {brief(value)}. A reward is a finite number, or None if it does not apply.")
    return None if math.isnan(number) else number
