"""Runs every test and benchmark that needs a GPU, the most important first, and stops at a time limit.

Each job's output is kept, so the same command goes on from the job that it was stopped in.
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from benchmarks.gpu.workloads import WORKLOADS


def build_jobs(folder: Path, peer_python: str) -> dict[str, list[str]]:
    """Returns each job's arguments to Python, by name."""
    tests = [str(file) for file in sorted(Path("tests").rglob("test_*.py")) if "mark.gpu" in file.read_text("utf-8")]
    timed = ["-m", "benchmarks.gpu", "--steps", "2", "--peer-python", peer_python, "--workloads"]
    return {
        "tests": ["-m", "pytest", "-q", "-m", "gpu and not vllm", *tests],
        "demo": ["-m", "covey", "demo", "--out", str(folder / f"demo-{time.time_ns()}")],
        **{name: [*timed, name] for name in WORKLOADS if "toy" not in name},
        "partial": ["-m", "benchmarks.partial", "tail"],
    }


def run_jobs(jobs: dict[str, list[str]], folder: Path, seconds: float) -> dict[str, str]:
    """Runs the jobs that have no log in the folder yet. Returns each one's state: passed, failed or waiting."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline, states, is_first = time.monotonic() + seconds, {}, True
    for name, arguments in jobs.items():
        logs = {state: folder / f"{name}.{state}.log" for state in ("passed", "failed", "waiting")}
        states[name] = next((state for state in ("passed", "failed") if logs[state].exists()), "waiting")
        if states[name] == "waiting" and time.monotonic() < deadline:
            status = run_until(arguments, logs["waiting"], deadline)
            if status is not None or is_first:  # a job that takes the whole limit would hold up the rest for ever
                states[name] = "passed" if status == 0 else "failed"
                logs["waiting"].rename(logs[states[name]])
            is_first = False
        print(f"{name}: {states[name]}", flush=True)
    return states


def run_until(arguments: list[str], log: Path, deadline: float) -> int | None:
    """Runs Python, and returns its exit status, or None if it had to be stopped."""
    with log.open("w", encoding="utf-8") as output:
        process = psutil.Popen([sys.executable, *arguments], stdout=output, stderr=subprocess.STDOUT)
        with suppress(psutil.TimeoutExpired):
            return process.wait(max(deadline - time.monotonic(), 0))
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        print("Stopped at the time limit.", file=output)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.checklist", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-checklist"), help="the folder of the logs")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has TRL and vLLM")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    states = run_jobs(build_jobs(options.out, options.peer_python), options.out, 60 * options.minutes)
    print(f"The logs are in {options.out}. Run this again for the jobs that are waiting; delete a log to repeat a job.")
    sys.exit(set(states.values()) != {"passed"})


if __name__ == "__main__":
    main()
