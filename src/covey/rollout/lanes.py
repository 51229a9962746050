"""Where a batch's sampling and scoring run: here and now, or beside the update."""

import queue
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from covey.background import start_thread
from covey.engines.base import Progress
from covey.errors import Abandoned

T = TypeVar("T")


class Lane:
    """Does each job at once. An error is kept in its future, since the other ranks must hear of it."""

    def start(self, work: Callable[[Progress], T], progress: Progress) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(work(progress))
        except Exception as error:
            future.set_exception(error)
        return future

    def wait(self, progress: Progress, future: Future[Any] | None = None) -> None:
        """Until that job is done, or else all of them."""

    def close(self) -> None:
        pass


class SideLane(Lane):
    """Does its jobs in order, on a thread of its own. They end early if `check` raises `Abandoned`."""

    def __init__(self, name: str, check: Callable[[], None]) -> None:
        self._check, self._share, self._is_closed = check, 0.0, False
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        # A daemon, so that a reward which never returns cannot keep a failed run alive.
        self._thread = start_thread(self._work, name)

    def start(self, work: Callable[[Progress], T], progress: Progress) -> Future[T]:
        self._last = future = Future[T]()
        self._jobs.put(partial(self._do, work, future))
        return future

    def wait(self, progress: Progress, future: Future[Any] | None = None) -> None:
        while (future := future or self._last) and wait([future], 0.25).not_done:
            with suppress(Abandoned):  # the job notices that itself
                progress(self._share)

    def close(self) -> None:
        self._is_closed = True
        self._jobs.put(None)
        self._thread.join(2)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()

    def _do(self, work: Callable[[Progress], T], future: Future[T]) -> None:
        try:
            self._report(0)
            future.set_result(work(self._report))
        except BaseException as error:
            future.set_exception(error)

    def _report(self, share: float) -> None:
        if self._is_closed:
            raise Abandoned
        self._check()
        self._share = share


class Lanes(NamedTuple):
    sampling: Lane = Lane()
    scoring: Lane = Lane()
