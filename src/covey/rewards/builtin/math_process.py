"""A child process that runs math-verify under a time limit.

math-verify's own limits work only on a Unix main thread, cannot stop arithmetic in C, and make a timeout look like a
wrong answer. So its callers turn them off, and the child ends itself when a call takes too long.
"""

import atexit
import faulthandler
import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any

SECONDS = 10.0  # for one answer
_LOCK = threading.Lock()


def call(function: str, *arguments: Any) -> Any:
    """Calls `module:function` in the child, with JSON both ways. Raises `TimeoutError` if the child does not answer."""
    with _LOCK:
        child = _child(os.getpid())
        reply = ""
        try:
            print(json.dumps([function, arguments, SECONDS]), file=child.stdin, flush=True)
            reply = child.stdout.readline()
        finally:
            if not reply:  # or its late answer would be taken for the next one's
                _stop(child)
                _child.cache_clear()
    if not reply:
        raise TimeoutError(f"math-verify gave no verdict within {SECONDS:g} s")
    return json.loads(reply)


@cache
def _child(parent: int) -> Any:
    """Starts the child. The cache is keyed by the `parent`'s process id, so that a forked process starts its own."""
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve; _serve()"
    # A session of its own shields it from Ctrl-C.
    child: Any = subprocess.Popen(
        [sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    atexit.register(_stop, child)
    if not child.stdout.readline():
        raise RuntimeError(f"the math-verify process could not start, and ended with status {child.wait()}")
    return child


def _stop(child: Any) -> None:
    if child.returncode is None:
        child.kill()
        child.communicate()


def _serve() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process; the trainer needs time to save
    replies, sys.stdout = sys.stdout, sys.stderr
    import_module("math_verify")  # slow, so it must not count against an answer's time
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own limits are off
    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            function, arguments, seconds = json.loads(line)
            faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)  # needs neither signals nor the GIL
            result = pkgutil.resolve_name(function)(*arguments)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(result), file=replies, flush=True)
