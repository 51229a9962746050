"""Where a batch is sampled and scored: on the trainer's thread, or under `lag` on threads beside the update."""

import queue
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from covey.background import start_thread
from covey.engines.base import Progress
from covey.errors import Aborted

T = TypeVar("T")


class InlineExecutor:
    """Runs each job at once, on the calling thread."""

    def submit(self, job: Callable[[Progress], T], progress: Progress) -> Future[T]:
        """Starts the job. Its error is kept in the future, since every rank must raise it."""
        future: Future[T] = Future()
        try:
            future.set_result(job(progress))
        except Exception as error:
            future.set_exception(error)
        return future

    def wait(self, progress: Progress, future: Future[Any] | None = None) -> None:
        """Waits until that job is done, or without one until all are."""

    def close(self) -> None:
        """Aborts the jobs that have not finished."""


class ThreadExecutor(InlineExecutor):
    """Runs its jobs in order, on a thread of its own. They end early if `check_stop` raises `Aborted`."""

    def __init__(self, name: str, check_stop: Callable[[], None]) -> None:
        self._check_stop, self._share_done, self._is_closed = check_stop, 0.0, False
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        # A daemon, unlike a ThreadPoolExecutor's, so that a reward which never returns cannot keep a failed run alive.
        self._thread = start_thread(self._work, name)

    def submit(self, job: Callable[[Progress], T], progress: Progress) -> Future[T]:
        self._last = future = Future[T]()
        self._jobs.put(partial(self._run, job, future))
        return future

    def wait(self, progress: Progress, future: Future[Any] | None = None) -> None:
        while (future := future or self._last) and wait([future], 0.25).not_done:
            with suppress(Aborted):  # the job notices that itself
                progress(self._share_done)

    def close(self) -> None:
        self._is_closed = True
        self._jobs.put(None)
        self._thread.join(2)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()

    def _run(self, job: Callable[[Progress], T], future: Future[T]) -> None:
        try:
            self._report(0)
            future.set_result(job(self._report))
        except BaseException as error:
            future.set_exception(error)

    def _report(self, share: float) -> None:
        if self._is_closed:
            raise Aborted
        self._check_stop()
        self._share_done = share


class Executors(NamedTuple):
    """The executors of a batch's two stages."""

    sampling: InlineExecutor = InlineExecutor()
    scoring: InlineExecutor = InlineExecutor()
