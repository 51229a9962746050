"""Requests to stop at the next safe moment: Ctrl-C, SIGTERM, or a callback's."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from covey.errors import Abandoned


class StopRequest:
    def __init__(self) -> None:
        self.signal, self._process = 0, os.getpid()
        self.is_finished = False
        self._heard = SimpleQueue[int]()  # a handler may put to it, but must not print

    def finish(self) -> None:
        """Makes the present step the run's last. Unlike a signal, that is a proper end."""
        self.is_finished = True

    @contextmanager
    def listening(self, acknowledge: Callable[[], None]) -> Iterator[None]:
        """`acknowledge` is called at a first Ctrl-C, on another thread."""
        waiter = threading.Thread(target=self._await_ctrl_c, args=[acknowledge], daemon=True)
        waiter.start()
        is_main = threading.current_thread() is threading.main_thread()
        before = {kind: signal.signal(kind, self._note) for kind in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for kind, handler in before.items():
                signal.signal(kind, signal.SIG_DFL if handler is None else handler)
            self._heard.put(0)
            waiter.join()

    def check(self) -> None:
        if self.signal:
            raise Abandoned

    def _await_ctrl_c(self, acknowledge: Callable[[], None]) -> None:
        if self._heard.get() == signal.SIGINT:
            acknowledge()

    def _note(self, kind: int, _: Any) -> None:
        if os.getpid() != self._process:  # a child that a reward forked
            signal.signal(kind, signal.SIG_DFL)
            signal.raise_signal(kind)
        if kind == signal.SIGINT == self.signal:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = self.signal or kind
        self._heard.put(kind)
