"""Running an engine on a thread of its own, so that it answers chat requests at any time."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from covey.background import run_into_future, start_thread
from covey.engines.base import Engine, PendingRequest
from covey.errors import InputError
from covey.rollout.conversation.base import ChatContext

T = TypeVar("T")
_Work = list[PendingRequest] | Callable[[], None] | None  # one caller's requests, an exclusive job, or the end


class Service:
    """Does all that touches the model on one thread, in order of arrival. `awake` is entered while it samples."""

    def __init__(self, engine: Engine, context: ChatContext, awake: Callable[[], AbstractContextManager[None]]) -> None:
        self._engine, self._awake = engine, awake
        self.chat_context = replace(context, submit=self._submit, abort=engine.abort)
        self._backlog, self._changed, self._is_closed = deque[_Work](), threading.Condition(), False
        self._stop: Future[None] | None = None  # set while the engine takes requests, and ends its `run`
        self._thread = start_thread(self._work, "covey-engine")

    def run_exclusive(self, job: Callable[[], T]) -> Future[T]:
        """Runs `job` once the requests so far are answered. Later ones wait for it."""
        future = Future[T]()
        self._enqueue(partial(run_into_future, future, job))
        return future

    def close(self) -> None:
        """Cancels the requests that are not answered yet, and waits for the jobs."""
        if not self._is_closed:
            self._enqueue(None)
            self.chat_context.cancel_pending()
            self._thread.join()

    def _submit(self, requests: list[PendingRequest]) -> None:
        for pending in requests:
            pending.isolated_errors = Exception  # unlike a batch of training, a server outlives any request's error
        self._enqueue(requests)

    def _enqueue(self, work: _Work) -> None:
        with self._changed:
            if self._is_closed:
                raise InputError("The trainer has been closed.")
            self._is_closed = work is None
            self._backlog.append(work)
            self._feed_engine()
            self._changed.notify()

    def _feed_engine(self) -> None:
        """While the engine runs, submits the backlog's requests up to the first job, and at that lets it finish."""
        while self._stop and self._backlog:
            if isinstance(work := self._backlog[0], list):
                self._engine.submit(work)
                self._backlog.popleft()
            else:
                self._stop.set_result(None)
                self._stop = None

    def _work(self) -> None:
        while job := self._next_job():
            job()

    def _next_job(self) -> Callable[[], None] | None:
        """Waits for work. Requests stay in the backlog until the engine is awake."""
        with self._changed:
            self._changed.wait_for(lambda: self._backlog)
            if isinstance(work := self._backlog[0], list):
                return self._sample
            self._backlog.popleft()
            return work

    def _sample(self) -> None:
        try:
            with self._awake():
                with self._changed:
                    self._stop = stop = Future[None]()
                    self._feed_engine()
                self._engine.run(until=stop)
        except Exception as error:  # it fails the requests so far, and later ones get another try
            with self._changed:
                self._stop = None
                self._backlog = deque(work for work in self._backlog if not isinstance(work, list))
            for future in list(self.chat_context.pending):
                with suppress(InvalidStateError):
                    future.set_exception(error)
