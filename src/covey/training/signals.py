"""Requests to stop at the next safe moment: Ctrl-C, another signal that would end the process, or a callback's."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from queue import SimpleQueue
from typing import Any

from covey.errors import Aborted

# Besides SIGTERM: a closed terminal, and the warnings that job schedulers send before a time limit.
_FATAL = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


def fatal_signals() -> list[int]:
    """The signals that would now end this process. One that is ignored, as under nohup, or handled is left out."""
    known = [getattr(signal, name) for name in _FATAL if hasattr(signal, name)]
    return [kind for kind in known if signal.getsignal(kind) == signal.SIG_DFL]


@contextmanager
def handle_signals(kinds: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Sends those signals to `handle`. Python lets only the main thread do that, so elsewhere it does nothing."""
    process = os.getpid()

    def handler(kind: int, _: Any) -> None:
        if os.getpid() != process:  # a child that the user's code forked
            signal.signal(kind, signal.SIG_DFL)
            signal.raise_signal(kind)
        handle(kind)

    before = {kind: signal.signal(kind, handler) for kind in kinds if _is_main_thread()}
    try:
        yield
    finally:
        for kind, former in before.items():
            if _is_main_thread() and signal.getsignal(kind) is handler:
                signal.signal(kind, signal.SIG_DFL if former is None else former)


def exit_on_signals() -> AbstractContextManager[None]:
    """Turns a fatal signal into `SystemExit`, so that `with` blocks and exit handlers run."""

    def leave(kind: int) -> None:
        raise SystemExit(128 + kind)

    return handle_signals(fatal_signals(), leave)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class StopRequest:
    """Whether the run has been asked to stop, and by which signal."""

    def __init__(self) -> None:
        self.signal = 0
        self.is_finished = False
        self._received = SimpleQueue[int]()  # a handler may put to it, but must not print

    def finish(self) -> None:
        """Makes the present step the run's last. Unlike a signal, that is a proper end."""
        self.is_finished = True

    @contextmanager
    def listening(self, acknowledge: Callable[[], None]) -> Iterator[None]:
        """Turns signals into a request to stop. `acknowledge` is called at a first Ctrl-C, on another thread."""
        waiter = threading.Thread(target=self._await_ctrl_c, args=[acknowledge], daemon=True)
        waiter.start()
        try:
            with handle_signals({signal.SIGINT, signal.SIGTERM, *fatal_signals()}, self._note):
                yield
        finally:
            self._received.put(0)
            waiter.join()

    def check(self) -> None:
        """Raises `Aborted` if a signal has come."""
        if self.signal:
            raise Aborted

    def _await_ctrl_c(self, acknowledge: Callable[[], None]) -> None:
        if self._received.get() == signal.SIGINT:
            acknowledge()

    def _note(self, kind: int) -> None:
        if kind == signal.SIGINT == self.signal:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = self.signal or kind
        self._received.put(kind)
