"""Collecting many rollouts at once."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from itertools import islice
from typing import Any

from covey import parts
from covey.background import gather_or_cancel
from covey.compat.art.tally import Tally
from covey.compat.art.trajectories import TrajectoryGroup, count_tokens, groups_of, outcome

Pending = Awaitable[TrajectoryGroup] | TrajectoryGroup
AfterEach = Callable[[TrajectoryGroup], Awaitable[TrajectoryGroup | list[TrajectoryGroup] | None]]


async def gather_trajectory_groups(
    groups: Iterable[Pending],
    *,
    pbar_desc: str | None = "gather",
    max_exceptions: float = 0,
    max_metrics: int | None = None,
    after_each: AfterEach | None = None,
) -> list[TrajectoryGroup]:
    """Keeps the groups' order. `max_exceptions` is a count of rollouts, or below 1 their share."""
    tally = Tally(pbar_desc, max_exceptions, max_metrics)

    async def finish(pending: Pending) -> list[TrajectoryGroup]:
        try:
            group = await pending if inspect.isawaitable(pending) else pending
        except Exception as error:
            if tally.is_exceeded:
                raise
            tally.expect(1)
            tally.failed(error)
            return []
        for trajectory in groups_of([group])[0]:
            count_tokens(trajectory)
        result = await after_each(group) if after_each else group
        return [] if result is None else groups_of(result if isinstance(result, list) else [result])

    with tally.counting():
        return [group for some in await gather_or_cancel(map(finish, groups)) for group in some]


async def gather_trajectories(
    trajectories: Iterable[Awaitable[Any]],
    *,
    pbar_desc: str | None = "gather",
    max_exceptions: float = 0,
    max_metrics: int | None = None,
) -> list[Any]:
    """Keeps their order. An error that is allowed takes the place of its trajectory."""
    tally, rollouts = Tally(pbar_desc, max_exceptions, max_metrics), list(trajectories)
    tally.expect(len(rollouts))
    with tally.counting():
        return await gather_or_cancel(outcome(rollout, tally) for rollout in rollouts)


async def trajectory_group_batches(
    groups: Iterable[Pending],
    *,
    batch_size: int,
    max_batch_exceptions: float = 0,
    max_concurrent_batches: int = 1,
    skip_batches: int = 0,
    pbar_desc: str | None = "batches",
) -> AsyncIterator[list[TrajectoryGroup]]:
    """With more than one concurrent batch, later ones are sampled while the caller trains on this one."""
    size = parts.build(parts.Count, batch_size, "batch_size")
    most = parts.build(parts.Count, max_concurrent_batches, "max_concurrent_batches")
    source, running = iter(groups), deque[asyncio.Task[list[TrajectoryGroup]]]()
    for skipped in islice(source, size * parts.build(parts.CountOrZero, skip_batches, "skip_batches")):
        if inspect.iscoroutine(skipped):
            skipped.close()
    try:
        while True:
            while len(running) < most and (batch := list(islice(source, size))):
                gathering = gather_trajectory_groups(batch, pbar_desc=pbar_desc, max_exceptions=max_batch_exceptions)
                running.append(asyncio.create_task(gathering))
            if not running:
                return
            yield await running.popleft()
    finally:
        for task in running:
            task.cancel()
