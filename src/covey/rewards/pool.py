"""Running rewards in worker processes, each call under a deadline."""

import contextlib
import io
import marshal
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import CodeType
from typing import Any

import cloudpickle
import psutil

from covey import plugins
from covey.errors import InputError, first_line
from covey.rewards.worker import Outcome

Job = tuple[bytes, int]  # pickled arguments, and a seed
_GRACE = 2.0  # seconds past the deadline in which async calls can still be cancelled


class Pool:
    """Workers start as they are needed, each driven by a thread of its own."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], size: int, deadline: float | None) -> None:
        self._deadline, self._packed = deadline, {}
        self._unsendable: dict[str, str] = {}
        for name, function in functions.items():
            try:
                self._packed[name] = _packed(function)
            except Exception as error:  # pickling runs the user's code
                self._unsendable[name] = first_line(error)
        self._threads = ThreadPoolExecutor(size, "covey-rewards")
        self._own, self._lock = threading.local(), threading.Lock()
        self._workers: set[_Worker] | None = set()  # None once closed
        self._first = self._threads.submit(lambda: self._worker().faults if self._packed else {})

    def unsendable(self) -> dict[str, str]:
        """The rewards that a worker cannot load, and why."""
        return self._unsendable | self._first.result()

    def submit(self, name: str, jobs: Sequence[Job]) -> "Future[list[Outcome]]":
        """Several jobs at once are for an async reward, whose calls then run together."""
        return self._threads.submit(self._run, name, jobs)

    def close(self) -> None:
        with self._lock:
            workers, self._workers = self._workers or set(), None
        for worker in workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)

    def _worker(self) -> "_Worker":
        worker: _Worker | None = getattr(self._own, "worker", None)
        if worker is None or not worker.is_alive:
            with self._lock:
                if self._workers is None:
                    raise RuntimeError("the reward workers are closed")
                self._workers = {each for each in self._workers if each.is_alive}
                self._workers.add(worker := _Worker())
            self._own.worker = worker
            worker.load(self._packed)
        return worker

    def _run(self, name: str, jobs: Sequence[Job]) -> list[Outcome]:
        worker, outcomes = self._worker(), dict[int, Outcome]()
        if name in worker.faults:
            raise InputError(f"A new worker cannot load the reward '{name}': {worker.faults[name]}")
        patience = self._deadline and self._deadline + _GRACE * (len(jobs) > 1)
        try:
            worker.send((name, jobs, self._deadline))
            while len(outcomes) < len(jobs):
                index, outcomes[index] = worker.receive(patience)
        except (queue.Empty, EOFError) as error:
            worker.kill()
            if len(jobs) == 1:
                return [Outcome(fault="timeouts" if isinstance(error, queue.Empty) else "crashes")]
        # One call that never yields takes its neighbours with it, so those are tried again, each alone.
        return [outcomes.get(index) or self._run(name, [job])[0] for index, job in enumerate(jobs)]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):  # cloudpickle drops its file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def _packed(function: Callable[..., Any]) -> bytes:
    _Pickler(packed := io.BytesIO()).dump(function)
    return packed.getvalue()


class _Worker:
    def __init__(self) -> None:
        start = f"import sys; sys.path[:] = {sys.path!r}; from covey.rewards.worker import main; main()"
        # Its own session keeps Ctrl-C from it, and lets it be killed with all that it started.
        self._process = subprocess.Popen(
            [sys.executable, "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.faults: dict[str, str] = {}
        threading.Thread(target=self._read, name="covey-replies", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def load(self, functions: Mapping[str, bytes]) -> None:
        try:
            self.send((sys.path, dict(plugins.SOURCES), functions))
            self.faults = self.receive(None)
        except EOFError:
            raise InputError(
                "A reward worker died while loading the rewards. To run them without workers, set reward_workers: 0."
            ) from None

    def send(self, message: Any) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()
        except (OSError, ValueError):
            raise EOFError from None

    def receive(self, seconds: float | None) -> Any:
        if (reply := self._replies.get(timeout=seconds)) is EOFError:
            raise EOFError
        return reply

    def kill(self) -> None:
        doomed = []
        if self.is_alive:
            with contextlib.suppress(psutil.Error):
                doomed = psutil.Process(self._process.pid).children(recursive=True)
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL) if os.name == "posix" else self._process.kill()
        for child in doomed:  # those that left its session
            with contextlib.suppress(psutil.Error):
                child.kill()
        self._process.wait()
        self._replies.put(EOFError)
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.close()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as replies, contextlib.suppress(Exception):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(EOFError)
