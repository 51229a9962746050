"""Runs one contender in a process of its own, and measures its memory."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil
import torch


def measure(module: str, *arguments: object, python: str = sys.executable) -> dict[str, float]:
    """Runs a module of this package, and returns the mean of each figure over the steps after the first, if any.

    `memory` is the peak in GB: of the process and its children, or on a GPU of the device.
    """
    with tempfile.TemporaryFile("w+") as output:
        command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.5)
        output.seek(0)
        lines = output.read().splitlines()
    _, status, usage = ended
    if status:
        raise ChildProcessError("\n".join([*lines[-30:], f"{' '.join(command)} failed"]))
    # Polling misses short peaks; the kernel's own high-water mark misses children.
    peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    figures = json.loads(next(line for line in reversed(lines) if line.startswith('{"')))
    memory = figures.pop("gpu_memory") or peak
    found = re.search(r"^memory +about ([\d.]+) GB", "\n".join(lines), re.MULTILINE)
    planned = {"estimate": float(found[1])} if found else {}
    return {name: fmean(values[1:] or values) for name, values in figures.items()} | {"memory": memory / 1e9} | planned


def report(figures: dict[str, list[float]], gpu_memory: int = 0) -> None:
    """Ends a contender's output with its figures, a value for each step."""
    print(json.dumps(figures | {"gpu_memory": gpu_memory}), flush=True)


def wait() -> None:
    """Waits for the GPU, if there is one."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def best_seconds(work: Callable[[], object]) -> float:
    """Returns the shortest of a dozen timings."""
    timings = []
    for _ in range(12):
        wait()
        started = time.perf_counter()
        work()
        wait()
        timings.append(time.perf_counter() - started)
    return min(timings)


def processor() -> str:
    """Returns the CPU's name."""
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.processor()
