"""Runs many rollouts at once, and collects their trajectories."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from itertools import islice
from typing import Any

from covey import parts
from covey.background import gather_or_cancel
from covey.compat.art.trajectories import GatherProgress, TrajectoryGroup, check_groups, count_tokens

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
    """Awaits the groups, and keeps their order. `max_exceptions` is a count of rollouts, or below 1 their share."""

    async def finish(pending: Pending) -> list[TrajectoryGroup]:
        try:
            group = await pending if inspect.isawaitable(pending) else pending
        except Exception as error:
            if progress.has_too_many_failures:
                raise
            progress.expect(1)
            progress.fail(error)
            return []
        for trajectory in check_groups([group])[0]:
            count_tokens(trajectory)
        result = await after_each(group) if after_each else group
        return [] if result is None else check_groups(result if isinstance(result, list) else [result])

    with GatherProgress(pbar_desc, max_exceptions, max_metrics) as progress:
        return [group for some in await gather_or_cancel(map(finish, groups)) for group in some]


async def gather_trajectories(
    trajectories: Iterable[Awaitable[Any]],
    *,
    pbar_desc: str | None = "gather",
    max_exceptions: float = 0,
    max_metrics: int | None = None,
) -> list[Any]:
    """Awaits the rollouts, and keeps their order. An exception that is allowed takes the place of its trajectory."""
    rollouts = list(trajectories)
    with GatherProgress(pbar_desc, max_exceptions, max_metrics) as progress:
        progress.expect(len(rollouts))
        return await gather_or_cancel(map(progress.track, rollouts))


async def trajectory_group_batches(
    groups: Iterable[Pending],
    *,
    batch_size: int,
    max_batch_exceptions: float = 0,
    max_concurrent_batches: int = 1,
    skip_batches: int = 0,
    pbar_desc: str | None = "batches",
) -> AsyncIterator[list[TrajectoryGroup]]:
    """Yields batches of groups. With `max_concurrent_batches` above 1, later ones are sampled during training."""
    size = parts.build(parts.Count, batch_size, "batch_size")
    max_running = parts.build(parts.Count, max_concurrent_batches, "max_concurrent_batches")
    source, running = iter(groups), deque[asyncio.Task[list[TrajectoryGroup]]]()
    for skipped in islice(source, size * parts.build(parts.CountOrZero, skip_batches, "skip_batches")):
        if inspect.iscoroutine(skipped):
            skipped.close()
    try:
        while True:
            while len(running) < max_running and (batch := list(islice(source, size))):
                gathering = gather_trajectory_groups(batch, pbar_desc=pbar_desc, max_exceptions=max_batch_exceptions)
                running.append(asyncio.create_task(gathering))
            if not running:
                return
            yield await running.popleft()
    finally:
        for task in running:
            task.cancel()
