"""Timing the loop's phases, and telling every observer what happens."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from covey.records import Group

Metrics = dict[str, float]


class Observer:
    """Override the events you care about."""

    def began(self, steps: int, done: int, settings: Mapping[str, Any]) -> None: ...

    def progressed(self, phase: str, share: float) -> None: ...

    def evaluated(self, step: int, groups: Sequence[Group]) -> None: ...

    def recorded(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None: ...

    def warned(self, text: str) -> None: ...

    def ended(self) -> None:
        """However the run ended."""


class Watch:
    def __init__(self, observers: Sequence[Observer], settle: Callable[[], None]) -> None:
        self.history: list[Metrics] = []
        self._observers, self._settle = observers, settle
        self._seconds: Metrics = {}
        self._warned: set[str] = set()

    @contextmanager
    def running(self, steps: int, done: int, settings: Mapping[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for observer in self._observers:
                observer.began(steps, done, settings)
                stack.callback(observer.ended)
            yield

    @contextmanager
    def phase(self, name: str, check: Callable[[], None] = lambda: None) -> Iterator[Callable[[float], None]]:
        """`check` is called at each report of progress, and may cut the phase short by raising."""

        def progress(share: float) -> None:
            check()
            tell(share)

        def tell(share: float) -> None:
            for observer in self._observers:
                observer.progressed(name, share)

        started = time.perf_counter()
        tell(0)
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
        warnings = {
            key: f"Step {step}: {text} Later ones are only counted." for key, text in reward_faults(line).items()
        }
        if line.get("episodes/greedy_turns"):
            warnings["greedy"] = f"Step {step}: turns asked for at temperature 0 have no gradient, and are not trained."
        if line.get("episodes/errors_after_limit"):
            warnings["late"] = (
                f"Step {step}: an episode raised after its limit. rollouts.jsonl has the error, under `extras`."
            )
        if line.get("tools/failure_frequency") == 1:
            warnings["tools"] = f"Step {step}: every tool call failed. rollouts.jsonl has the errors, under `messages`."
        if line.get("skipped_updates"):
            warnings[f"skipped {step}"] = (
                f"Step {step}: the loss or its gradient was not finite, so the update was skipped."
            )
        elif trouble := _trouble(line):
            warnings[trouble] = f"Step {step} taught nothing: {trouble}"
        for key in [key for key in warnings if key not in self._warned]:
            self._warned.add(key)
            for observer in self._observers:
                observer.warned(warnings[key])


_FAULTS = {
    "timeouts": "passed reward_timeout, and were stopped and counted as missing",
    "crashes": "crashed their worker, and were counted as missing",
    "errors": "raised, and were counted as missing",
    "late": "passed reward_timeout, but cannot be stopped in the trainer's process",
}


def reward_faults(metrics: Metrics) -> dict[str, str]:
    found = {}
    for key, count in metrics.items():
        name, _, kind = key.removeprefix("eval_").removeprefix("rewards/").rpartition("/")
        if kind in _FAULTS and "rewards/" in key:
            found[key] = f"{count:g} call(s) of the reward '{name}' {_FAULTS[kind]}."
    return found


def _trouble(line: Metrics) -> str | None:
    if line.get("ratio_stopped") == 1:
        return "the mean ratio was over objective.ratio_stop in every update."
    if line.get("tokens/trained") != 0:
        return None
    if line.get("episodes/sequences") == 0:
        return "no episode sampled from the policy. Does the agent use policy.chat or policy.base_url?"
    if "reward" not in line and "frac_reward_zero_std" in line:
        return "every reward was missing."
    if line.get("frac_reward_zero_std") == 1:
        return "within each group all completions had the same reward."
    return "the completions that mattered were truncated and are masked. Raise sampling.max_tokens."
