"""Requests on their way to an engine. More may arrive while it samples."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.engines.base import Completion, Request

IDLE = 0.25  # seconds that an engine with nothing to do waits between reports


@dataclass(eq=False)
class Order:
    """Its callbacks run on the engine's thread."""

    request: "Request"
    done: Callable[["Completion"], None]
    drew: Callable[[int], None] | None = None  # takes each token as it comes, from engines that can tell
    is_withdrawn: bool = False  # nobody is waiting for it any more


class Orders:
    """Any thread may add to them, until they are closed."""

    def __init__(self, orders: Iterable[Order] = (), is_open: bool = True) -> None:
        self._waiting, self.is_open = list(orders), is_open
        self._lock, self._changed = threading.Lock(), threading.Event()

    def add(self, orders: Iterable[Order]) -> None:
        with self._lock:
            self._waiting += orders
        self.wake()

    def close(self) -> None:
        self.is_open = False
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    def wait(self) -> None:
        """Until woken, or for a moment."""
        self._changed.wait(IDLE)
        self._changed.clear()

    def take(self) -> list[Order]:
        with self._lock:
            taken, self._waiting = self._waiting, []
        return [order for order in taken if not order.is_withdrawn]

    @property
    def are_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def are_over(self) -> bool:
        return not self.is_open and not self._waiting
