"""Timing the loop's phases, and telling every observer what happens."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from covey.records import Group

Metrics = dict[str, float]


class Observer:
    """Override the events you care about."""

    def progressed(self, phase: str, share: float) -> None: ...

    def evaluated(self, step: int, groups: Sequence[Group]) -> None: ...

    def recorded(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None: ...

    def warned(self, text: str) -> None: ...


class Watch:
    def __init__(self, observers: Sequence[Observer], settle: Callable[[], None]) -> None:
        self.history: list[Metrics] = []
        self._observers, self._settle = observers, settle
        self._seconds: Metrics = {}
        self._warned: set[str] = set()

    @contextmanager
    def phase(self, name: str) -> Iterator[Callable[[float], None]]:
        def progress(share: float) -> None:
            for observer in self._observers:
                observer.progressed(name, share)

        started = time.perf_counter()
        progress(0)
        yield progress
        self._settle()
        self._seconds[f"time/{name}"] = self._seconds.get(f"time/{name}", 0) + time.perf_counter() - started

    def evaluated(self, step: int, groups: Sequence[Group]) -> None:
        for observer in self._observers:
            observer.evaluated(step, groups)

    def record(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        line = {"step": step} | metrics | self._seconds | {"step": step}
        self._seconds = {}
        self.history.append(line)
        for observer in self._observers:
            observer.recorded(step, line, groups)
        if (trouble := _trouble(line)) and trouble not in self._warned:
            self._warned.add(trouble)
            for observer in self._observers:
                observer.warned(f"Step {step} taught nothing: {trouble}")


def _trouble(line: Metrics) -> str | None:
    if not math.isfinite(line.get("grad_norm", 0)):
        return "its gradient was not finite, so the update was skipped."
    if line.get("ratio_stopped") == 1:
        return "the mean ratio was over objective.ratio_stop in every update."
    if line.get("tokens/trained") != 0:
        return None
    if "reward" not in line:
        return "every reward returned None."
    if line["frac_reward_zero_std"] == 1:
        return "within each group all completions had the same reward."
    return "the completions that mattered were truncated and are masked. Raise sampling.max_tokens."
