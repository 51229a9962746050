"""An engine that answers at any time, except while its weights are being changed."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from covey.background import run_into_future, start_thread
from covey.engines.base import Engine
from covey.engines.request_queue import PendingRequest, RequestQueue
from covey.errors import InputError
from covey.rollout.conversation.base import ChatContext

T = TypeVar("T")


class Service:
    """One thread does all that touches the model. `loaded` is held while the engine samples."""

    def __init__(
        self, engine: Engine, chat_context: ChatContext, loaded: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._engine, self._loaded, self.chat_context = engine, loaded, replace(chat_context, submit=self._place)
        self._orders, self._lock, self._is_closed = RequestQueue(), threading.Lock(), False
        self._jobs = SimpleQueue[tuple[RequestQueue, Callable[[], None] | None]]()
        self._thread = start_thread(partial(self._work, self._orders), "covey-engine")

    def run_exclusive(self, work: Callable[[], T]) -> Future[T]:
        """Does `work` once the questions so far are answered. Later ones wait for it."""
        future = Future[T]()
        self._switch(partial(run_into_future, future, work))
        return future

    def close(self) -> None:
        if not self._is_closed:
            self._switch(None)
            for future in list(self.chat_context.pending):
                future.cancel()
            self._thread.join()

    def _switch(self, job: Callable[[], None] | None) -> None:
        with self._lock:
            self._check_open()
            former, self._orders, self._is_closed = self._orders, RequestQueue(), job is None
            self._jobs.put((self._orders, job))
        former.close()

    def _place(self, orders: list[PendingRequest]) -> None:
        for order in orders:
            order.isolated = Exception  # unlike a batch of training, a server outlives any one request's error
        with self._lock:
            self._check_open()
            self._orders.add(orders)

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("The trainer has been closed.")

    def _work(self, orders: RequestQueue) -> None:
        while True:
            while not orders.are_over:
                if orders.are_waiting:
                    self._serve(orders)
                else:
                    orders.wait()
            orders, job = self._jobs.get()
            if job is None:
                return
            job()

    def _serve(self, orders: RequestQueue) -> None:
        try:
            with self._loaded():
                self._engine.serve(orders, lambda _: None)
        except Exception as error:  # those who are waiting hear of it, and later questions get another try
            orders.take()
            for future in list(self.chat_context.pending):
                with suppress(InvalidStateError):
                    future.set_exception(error)
