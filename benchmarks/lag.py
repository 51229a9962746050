"""How much `lag: 1` saves when scoring a batch takes as long as an update."""

import argparse
import tempfile
import time
from functools import partial
from statistics import fmean

import covey
from benchmarks.workloads import MODEL, WORKLOADS, hashed

STEPS = 6


def slow(completions: list, seconds: float) -> list[float]:
    """Scores a batch after sleeping."""
    time.sleep(seconds)
    return [hashed(completion[0]["content"]) for completion in completions]


def seconds(engine: str, lag: int, pause: float, steps: int = STEPS) -> dict[str, float]:
    """Returns each phase's mean time over the middle steps: under `lag` the first samples twice, the last never."""
    with tempfile.TemporaryDirectory() as out:
        lines = covey.train(
            model=MODEL,
            data=WORKLOADS["math"].rows(steps),
            rewards=[{"use": partial(slow, seconds=pause), "name": "slow"}],
            steps=steps,
            prompts_per_step=2,
            sampling={"max_tokens": 32, "ignore_eos": True},
            engine=engine,
            lag=lag,
            keep_checkpoints=0,
            out=f"{out}/run",
        ).metrics[1:-1]
    return {phase: fmean(line[f"time/{phase}"] for line in lines) for phase in ("step", "sample", "reward", "update")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lag", description=__doc__)
    parser.add_argument("--engine", default="builtin", help="as in a run file")
    engine = parser.parse_args().engine
    pause = seconds(engine, 0, 0, steps=3)["update"]
    found = [seconds(engine, lag, pause) for lag in (0, 1)]
    print("| Lag | Step | Sampling | Waiting for rewards | Update |\n|---|---|---|---|---|")
    for lag, phases in enumerate(found):
        print(f"| {lag} | {' | '.join(f'{value:.1f} s' for value in phases.values())} |")
    print(f"The reward sleeps {pause:.1f} s. Lag cuts a step by {1 - found[1]['step'] / found[0]['step']:.0%}.")


if __name__ == "__main__":
    main()
