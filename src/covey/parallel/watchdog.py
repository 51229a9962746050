"""Ends every process soon after one fails, and reports the first cause."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from covey.errors import Interrupted, first_line, printable

_HEARTBEAT = 1.0  # seconds between heartbeats
_TIMEOUT = 40.0  # seconds without a heartbeat, after which a rank counts as dead
_FAILURE_BARRIER = timedelta(seconds=15)  # for all ranks to meet after an error
_RUNS, _FAILURES = count(), count()


class Watchdog:
    """Sends heartbeats to the rendezvous store and checks the next rank's, on a thread of its own."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._next = rank, (rank + 1) % size
        self._prefix = f"run/{next(_RUNS)}"
        self._done, self._last_contact = threading.Event(), time.monotonic()

    @contextmanager
    def monitor(self) -> Iterator[None]:
        """Runs the watchdog while the context lasts, and tells the other ranks about an error that leaves it."""
        store = _connect(self._prefix)
        threading.Thread(target=self._beat, args=[_connect(self._prefix)], name="covey-watchdog", daemon=True).start()
        # A store that has vanished can leave a request hanging, so this thread never talks to it.
        threading.Thread(target=self._check_store_contact, name="covey-watchdog-timer", daemon=True).start()
        try:
            yield
        except Interrupted:
            raise
        except BaseException as error:
            cause = f"rank {self._rank} failed: {first_line(error)}"
            if _is_lost_contact(error):  # another rank failed, so wait for its cause to be reported
                with suppress(RuntimeError):
                    store.compare_set("cause", "", "a process was killed, or its machine was lost")
                time.sleep(_TIMEOUT)
            self._done.set()
            with suppress(RuntimeError):
                store.compare_set("cause", "", cause)
            time.sleep(3 * _HEARTBEAT)  # the store may end with this process, and the others have yet to read it
            raise
        finally:
            self._done.set()

    def _beat(self, store: Store) -> None:
        last, changed = 0, time.monotonic()
        try:
            while not self._done.wait(_HEARTBEAT):
                store.add(f"beat/{self._rank}", 1)
                self._last_contact = time.monotonic()
                if (beats := store.add(f"beat/{self._next}", 0)) != last:
                    last, changed = beats, time.monotonic()
                elif time.monotonic() - changed > _TIMEOUT:
                    store.compare_set("cause", "", f"rank {self._next} has not answered for {_TIMEOUT:.0f} seconds")
                if store.check(["cause"]):
                    self._exit(store.get("cause").decode())
        except RuntimeError:
            time.sleep(3 * _HEARTBEAT)  # at a normal end, the first machine may leave a moment before this one
            self._exit("the first machine's processes have gone")

    def _check_store_contact(self) -> None:
        while not self._done.wait(_HEARTBEAT):
            if time.monotonic() - self._last_contact > _TIMEOUT + 5:
                self._exit(f"the first machine has not answered for {_TIMEOUT:.0f} seconds")

    def _exit(self, cause: str) -> None:
        if not self._done.is_set():
            print(printable(f"error: rank {self._rank} is stopping, because {cause}"), file=sys.stderr, flush=True)
            os._exit(1)  # the main thread may be waiting in a collective, which nothing else interrupts


def have_all_failed(size: int) -> bool:
    """Tells whether all `size` ranks call this within seconds. One that does not is dead or inside a collective."""
    if size == 1:
        return True
    try:
        store = _connect(f"failure/{next(_FAILURES)}")
        if store.add("failed", 1) == size:
            store.set("all", "")
        store.wait(["all"], _FAILURE_BARRIER)
    except RuntimeError:
        return False
    return True


def _connect(prefix: str) -> Store:
    """Connects to torchrun's rendezvous store."""
    address, restarts = os.environ["MASTER_ADDR"], os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = TCPStore(address, int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=_TIMEOUT))
    return PrefixStore(f"covey/{restarts}/{prefix}", store)


def _is_lost_contact(error: BaseException) -> bool:
    is_network = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
    return isinstance(error, RuntimeError) and is_network
