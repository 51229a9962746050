"""Calls the user's `callbacks` after each step."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from covey import plugins
from covey.errors import InputError, suggest, user_code
from covey.observe.observers import Observer
from covey.records import Group, Metrics

_FILLED = ("step", "metrics", "rollouts", "out", "stop")
Lines = Callable[[int, Sequence[Group]], Iterable[dict[str, Any]]]


class Callback(Observer):
    """Calls one function of the user's, and fills its parameters by name."""

    def __init__(self, given: Any, out: Path, lines: Lines, stop: Callable[[], None]) -> None:
        self._function = plugins.load_callable(given, "callbacks")
        self._name = f"Callback '{plugins.callable_name(self._function)}'"
        if isinstance(plugins.unwrap_partial(self._function), type):
            raise InputError(f"{self._name} is a class. Name a function, or an object of that class.")
        if plugins.is_async(self._function):
            raise InputError(f"{self._name} is async, but training waits for it. Write it with a plain `def`.")
        self._wanted = self._wanted_parameters()
        self._out, self._lines, self._stop = out, lines, stop

    def on_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        if not step:  # the evaluation before training
            return
        # Copies, so that the callback cannot change what the run reads later.
        lines = list(self._lines(step, groups)) if "rollouts" in self._wanted else []
        rollouts = json.loads(json.dumps(lines, default=str))
        values = {"step": step, "metrics": dict(metrics), "rollouts": rollouts, "out": self._out, "stop": self._stop}
        with user_code(f"{self._name}, after step {step},"):
            self._function(**{name: values[name] for name in self._wanted})

    def _wanted_parameters(self) -> list[str]:
        try:
            parameters = inspect.signature(self._function).parameters
        except ValueError:
            raise InputError(f"{self._name} has no signature to read. Wrap it in a function of your own.") from None
        for name, each in parameters.items():
            is_required = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if each.kind is each.POSITIONAL_ONLY:
                raise InputError(f"{self._name} is called by keyword, so its parameters need names such as `metrics`.")
            if is_required and name not in _FILLED:
                raise InputError(f"{self._name} asks for '{name}', which covey cannot fill. {suggest(name, _FILLED)}")
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        fixed = self._function.keywords if isinstance(self._function, functools.partial) else {}
        return [name for name in _FILLED if (takes_all or name in parameters) and name not in fixed]
