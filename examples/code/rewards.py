"""Scores generated Python by running the row's tests in a child process. Needs Linux.

This is NOT a security sandbox. The limits stop accidents such as endless loops. The code still runs as you, with your
files and your network, and code written to tamper with the checker can. Train in a container that you can throw away.
"""

import asyncio
import contextlib
import json
import math
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHILD = Path(__file__).with_name("child.py")
CODE_BLOCK = re.compile(r"```(?:python3?|py)?[ \t]*\n(.*?)```", re.DOTALL)
WORKERS = ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # one per core, so that solutions do not starve each other


async def passes_tests(completion, tests, seconds=5, memory_mb=512, output_kb=64):
    """1 if the last code block, or else the whole completion, passes every test."""
    if not tests:
        return None
    code = (CODE_BLOCK.findall(completion) or [completion])[-1]
    limits = {
        "RLIMIT_CPU": math.ceil(seconds) + 1,
        "RLIMIT_AS": int(memory_mb * 2**20),
        "RLIMIT_FSIZE": int(output_kb * 2**10),
        "RLIMIT_CORE": 0,
    }
    job = {"code": code, "tests": [tests] if isinstance(tests, str) else tests, "limits": limits}
    return float(await asyncio.wrap_future(WORKERS.submit(_run, job, seconds)))


def _run(job, seconds):
    # Exit status 0 proves nothing, as `exit()` gives it too. The child writes this receipt after the last test.
    receipt = secrets.token_hex(16)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as output,  # a file, so that RLIMIT_FSIZE bounds it
        tempfile.TemporaryFile() as receipts,
    ):
        message = json.dumps(job | {"receipt": receipt, "receipt_fd": receipts.fileno()}).encode()
        with subprocess.Popen(
            [sys.executable, "-I", CHILD],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env={},
            pass_fds=[receipts.fileno()],
            start_new_session=True,
        ) as child:
            try:
                child.communicate(message, timeout=seconds)
            except subprocess.TimeoutExpired:
                return False
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # also whatever the solution started
        receipts.seek(0)
        return receipts.read() == receipt.encode()
