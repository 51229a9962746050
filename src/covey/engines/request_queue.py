"""Requests on their way to an engine. More may arrive while it samples."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from covey.errors import InputError

if TYPE_CHECKING:
    from covey.engines.base import Completion, Request

IDLE = 0.25  # seconds that an engine with nothing to do waits between reports


@dataclass(eq=False)
class PendingRequest:
    """One completion that an engine is asked for. Its callbacks run on the engine's thread."""

    request: "Request"
    done: Callable[["Completion"], None]
    drew: Callable[[int], None] | None = None  # takes each token as it comes, from engines that can tell
    failed: Callable[[Exception], None] | None = None  # called instead of `done`; if None, every error ends `serve`
    isolated: type[Exception] = InputError  # the errors that go to `failed`; any other ends `serve`
    caller: int = 0  # the same for orders that were added together, such as the `n` choices of one chat request
    is_withdrawn: bool = False  # nobody is waiting for it any more
    is_continuation: bool = False  # it continues an order that has just ended, whose keys are still cached

    def can_fail_alone(self, error: Exception) -> bool:
        """Whether the engine may go on with the other orders after this one has met `error`."""
        return self.failed is not None and isinstance(error, self.isolated)

    def fail(self, error: Exception) -> None:
        """Withdraws the order and gives `error` to its caller, or raises it if the order cannot fail alone."""
        if self.failed is None or not self.can_fail_alone(error):
            raise error
        self.is_withdrawn = True
        self.failed(error)


class RequestQueue:
    """Any thread may add to them, until they are closed."""

    def __init__(self, orders: Iterable[PendingRequest] = (), is_open: bool = True) -> None:
        self._waiting, self._is_open = list(orders), is_open
        self._lock, self._changed = threading.Lock(), threading.Event()
        self._callers = count(1)

    def add(self, orders: Iterable[PendingRequest]) -> None:
        """Queues the orders of one caller."""
        with self._lock:
            caller = next(self._callers)
            for order in orders:
                order.caller = caller
                self._waiting.append(order)
        self.wake()

    def close(self) -> None:
        self._is_open = False
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    def wait(self) -> None:
        """Until woken, or for a moment."""
        self._changed.wait(IDLE)
        self._changed.clear()

    def take(self) -> list[PendingRequest]:
        with self._lock:
            taken, self._waiting = self._waiting, []
        return [order for order in taken if not order.is_withdrawn]

    @property
    def is_open(self) -> bool:
        """Whether more may be added."""
        return self._is_open

    @property
    def are_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def are_over(self) -> bool:
        return not self.is_open and not self._waiting
