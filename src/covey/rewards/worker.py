"""A reward worker: a process that takes calls on its standard input, and answers each on its standard output."""

import asyncio
import contextlib
import ctypes
import inspect
import os
import pickle
import random
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from covey import plugins
from covey.errors import InputError, short_repr
from covey.records import FailedZero

Fault = Literal["timeouts", "crashes", "errors"]


@dataclass
class Outcome:
    value: Any = None
    fault: Fault | None = None
    error: BaseException | None = None
    trace: str = ""  # of `error`, whose own does not survive the journey
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def with_loggers(self, arguments: dict[str, Any]) -> dict[str, Any]:
        loggers = {
            "log_metric": lambda name, value: self.metrics.append((name, float(value))),
            "log_extra": lambda column, values: self.extras.update({column: list(values)}),
        }
        return arguments | {name: logger for name, logger in loggers.items() if arguments.get(name) is LOGGER}


LOGGER = Ellipsis  # holds a logger's place among the arguments, and is itself again when unpickled


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a reward prints must not land among the replies
    if sys.platform == "linux":  # die with the trainer, even in mid-call
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals every process; the trainer needs time to save
    if os.name == "posix":
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def send(message: Any) -> None:
        replies.write(pickle.dumps(message))
        replies.flush()

    sys.path[:], sources, packed = pickle.load(requests)
    sys.meta_path.append(plugins.SourceImporter(sources))
    functions, faults = {}, {}
    for name, function in packed.items():
        try:
            functions[name] = pickle.loads(function)
        except Exception as error:
            faults[name] = f"{type(error).__name__}: {error}"
    send(faults)
    loop = asyncio.new_event_loop()  # one for all calls, since clients bind to the loop that first uses them
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            name, calls, deadline = pickle.load(requests)
            pending = [
                _start(functions[name], index, arguments, seed, deadline, send)
                for index, (arguments, seed) in enumerate(calls)
            ]
            if tasks := [loop.create_task(work) for work in pending if work]:
                loop.run_until_complete(asyncio.wait(tasks))


def _start(
    function: Callable[..., Any],
    index: int,
    packed: bytes,
    seed: int,
    deadline: float | None,
    send: Callable[[Any], None],
) -> Any:
    """Answers the call, or returns a coroutine that will."""
    outcome = Outcome()

    def answer(value: Any = None, error: BaseException | None = None) -> None:
        outcome.value = _portable(value)
        if error is not None:
            outcome.fault, outcome.error, outcome.trace = "errors", _portable_error(error), user_traceback(error)
        outcome.extras = {column: [_portable(item) for item in values] for column, values in outcome.extras.items()}
        sys.stdout.flush()
        send((index, outcome))

    async def finish(work: Any) -> None:
        _seed(seed)
        limit = asyncio.timeout(deadline)
        try:
            async with limit:
                value = await work
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            outcome.fault = "timeouts" if limit.expired() else None
            answer(error=None if limit.expired() else error)
        else:
            answer(value)

    _seed(seed)
    try:
        value = function(**outcome.with_loggers(pickle.loads(packed)))
    except (Exception, SystemExit) as error:
        return answer(error=error)
    return finish(value) if inspect.isawaitable(value) else answer(value)


def _seed(seed: int) -> None:
    """So that a score does not depend on which worker gives it."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def user_traceback(error: BaseException) -> str:
    report, ours = traceback.TracebackException.from_exception(error), os.path.dirname(plugins.__file__) + os.sep
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format())


class _Shown(str):
    """Stands for a value that cannot be sent."""

    __repr__ = str.__str__


def _portable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_portable, value))
    try:
        return pickle.loads(pickle.dumps(value)) if value is None or not _is_number(value) else float(value)
    except Exception:
        return _Shown(short_repr(value))


def _is_number(value: Any) -> bool:
    return type(value) not in (bool, int, float, FailedZero) and hasattr(value, "__float__")


def _portable_error(error: BaseException) -> BaseException:
    if isinstance(error, InputError):
        return InputError(str(error))
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy
