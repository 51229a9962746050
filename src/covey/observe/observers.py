"""Timing the loop's phases, and telling every observer what happens."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from covey.observe.findings.base import Finding
from covey.observe.findings.diagnostics import Diagnostics
from covey.records import Group, Metrics


class Observer:
    """Override the events you care about."""

    def on_start(self, steps: int, done: int, settings: Mapping[str, Any]) -> None: ...

    def on_progress(self, phase: str, share: float) -> None: ...

    def on_eval(self, step: int, groups: Sequence[Group]) -> None: ...

    def on_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None: ...

    def warned(self, text: str) -> None: ...

    def on_finding(self, step: int, finding: Finding) -> None:
        self.warned(f"Step {step}: {finding}")

    def on_end(self) -> None:
        """However the run ended."""


class Observers:
    def __init__(
        self,
        observers: Sequence[Observer],
        settle: Callable[[], None],
        doctor: Diagnostics | None = None,
        history: Sequence[Metrics] = (),
    ) -> None:
        self.history = list(history)
        self._observers, self._settle, self._doctor = observers, settle, doctor
        self._seconds: Metrics = {}

    @contextmanager
    def running(self, steps: int, done: int, settings: Mapping[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for observer in self._observers:
                observer.on_start(steps, done, settings)
                stack.callback(observer.on_end)
            yield

    @contextmanager
    def phase(self, name: str, check: Callable[[], None] = lambda: None) -> Iterator[Callable[[float], None]]:
        """`check` is called at each report of progress, and may cut the phase short by raising."""

        def progress(share: float) -> None:
            check()
            tell(share)

        def tell(share: float) -> None:
            for observer in self._observers:
                observer.on_progress(name, share)

        started = time.perf_counter()
        tell(0)
        yield progress
        self._settle()
        self._seconds[f"time/{name}"] = self._seconds.get(f"time/{name}", 0) + time.perf_counter() - started

    def log_eval(self, step: int, groups: Sequence[Group]) -> None:
        for observer in self._observers:
            observer.on_eval(step, groups)

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        """Logs a step. Recorded again, as when its evaluation is made up, it replaces its line."""
        if self.history and self.history[-1]["step"] == step:
            self.history.pop()
        line = {"step": step} | metrics | self._seconds | {"step": step}
        self._seconds = {}
        self.history.append(line)
        for observer in self._observers:
            observer.on_step(step, line, groups)
        for finding in self._doctor.examine(line, groups) if self._doctor else ():
            for observer in self._observers:
                observer.on_finding(step, finding)
