"""Background threads: an event loop of covey's own, and a thread for the user's blocking functions."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def start_thread(work: Callable[[], object], name: str) -> threading.Thread:
    """Starts a daemon thread whose current CUDA device is the calling thread's. A plain thread's is always device 0."""
    select_device = _device_selector()

    def run() -> None:
        select_device()
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def _device_selector() -> Callable[[], None]:
    """Returns a function that makes the calling thread's CUDA device the current one of whichever thread runs it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)  # not imported here: reward workers do without torch
    if cuda is None or not cuda.is_initialized():
        return lambda: None
    return partial(cuda.set_device, cuda.current_device())


class EventLoop:
    """An asyncio loop in its own thread, since a notebook's thread already runs one.

    It starts on first use and lasts until closed, because clients bind to the loop that first uses them.
    """

    def __init__(self, name: str, threads: int | None = None) -> None:
        self._name, self._threads = name, threads  # the most for `asyncio.to_thread`, each started on demand
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedules a coroutine from any other thread."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(ThreadPoolExecutor(self._threads, initializer=_device_selector()))
            start_thread(partial(_run_loop, self._loop), self._name)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        """Stops the loop, which cancels its unfinished tasks."""
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on a loop of its own, and waits for its result."""
    with closing(EventLoop("covey-once")) as loop:
        return loop.submit(work).result()


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    for task in (unfinished := asyncio.all_tasks(loop)):
        task.cancel()
    if unfinished:
        loop.run_until_complete(asyncio.wait(unfinished, timeout=5))
    loop.close()


class CallThread:
    """Calls the user's functions from async code. Plain ones share a daemon thread, so a hang cannot block exit."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None

    async def call(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Awaits an async function, or runs a plain one in the thread."""
        if inspect.iscoroutinefunction(function):
            return await function(*args, **keywords)
        if self._jobs is None:
            self._jobs = SimpleQueue()
            start_thread(partial(_run_jobs, self._jobs), "covey-calls")
        future = Future[Any]()
        self._jobs.put(partial(run_into_future, future, partial(function, *args, **keywords)))
        try:
            result = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.close()  # it may never return, so later calls get another thread
            raise
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        """Lets the thread end after the calls that it already has."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits all, as `asyncio.gather` does, but an error in one also cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def run_into_future(future: Future[T], work: Callable[[], T]) -> None:
    """Runs `work` and puts its result or exception in `future`, unless that has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except (StopIteration, SystemExit) as error:  # an event loop can carry neither
            future.set_exception(failure := RuntimeError(repr(error)))
            failure.__cause__ = error
        except BaseException as error:
            future.set_exception(error)


def _run_jobs(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
