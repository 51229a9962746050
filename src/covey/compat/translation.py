"""Another tool's way of describing a run, and what it comes to in covey's keys."""

import os
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from covey import parts
from covey.compat.options import Option
from covey.compat.reader import OptionReader, changed_variables
from covey.config import runfile
from covey.errors import InputError, printable

if TYPE_CHECKING:  # converting needs no torch
    from covey.config.settings import Run
    from covey.observe.console import Console

Keys = dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    title: str
    options: Mapping[str, Option]
    training: Callable[[OptionReader], Keys]
    serving: Callable[[OptionReader], Keys] | None = None  # the keys of `covey serve`

    def translate(
        self, options: Mapping[str, Any], overrides: Mapping[str, Any], is_live: bool = True, serves: bool = False
    ) -> "Translation":
        sheet = OptionReader(self.options, options, overrides, is_live)
        keys = (self.serving if serves and self.serving else self.training)(sheet)
        if serves and not self.serving:
            keys.pop("engine", None)  # that is the trainer's
        environment = changed_variables(sheet["environment"] or {})
        return Translation(self.title, keys, overrides, *sheet.outcome(), sheet.problems, sheet.remarks, environment)


@dataclass(frozen=True)
class Translation:
    title: str
    keys: Keys
    overrides: Mapping[str, Any]
    translated: Mapping[str, str]  # option: the keys that it decides
    idle: Mapping[str, str]  # option: why it has no effect
    problems: Mapping[str, str]  # option: why it cannot be translated
    remarks: list[str]
    environment: Mapping[str, str | None]  # None unsets a variable

    def accept(self) -> None:
        """Refuses a config that was not translated whole. Otherwise sets the variables that it asks for."""
        if self.problems:
            listed = "".join(f"\n  {name}: {why}" for name, why in self.problems.items())
            raise InputError(f"Some of {self.title}'s options cannot be used as they are.{listed}")
        for name, value in self.environment.items():
            if not name or "=" in name or "\0" in f"{name}{value}":
                raise InputError(f"{name!r} cannot be set in the environment.")
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def to_run(self) -> "Run":
        self.accept()
        from covey.config import settings

        return settings.from_mapping(self.keys, self.overrides)

    def print_summary(self, console: "Console") -> None:
        for line in [*self._account(), ""]:
            console.say(line)

    def run_file(self) -> str:
        keys = parts.overlay(self.keys, self.overrides)
        for one, other in (("steps", "epochs"), ("epochs", "steps")):
            if self.overrides.get(one) is not None:
                keys.pop(other, None)
        notes = [*self._account(), f"Save this in the folder from which you ran {self.title}, since paths start there."]
        if variables := [name for name, value in self.environment.items() if value is not None]:
            notes.append(f"Set in the environment: {', '.join(variables)}.")
        notes += [f"NOT CONVERTED: {name}: {why}" for name, why in self.problems.items()]
        needed = {"model": ["model"], "data": ["data"], "rewards": ["rewards", "teacher", "episode"]}
        notes += [f"STILL NEEDED: {key}" for key, any_of in needed.items() if not any(map(keys.get, any_of))]
        comments = (f"# {line}\n" for note in notes for line in printable(note).splitlines())
        return "".join(comments) + runfile.render(parts.dump(keys))

    def _account(self) -> Iterator[str]:
        yield f"Read as {self.title}'s options."
        keys = {name: key.partition(",")[0].partition(".")[0] for name, key in self.translated.items()}
        yield from _listed("Translated:", (f"{key} <- {names}" for key, names in _by_value(keys)))
        yield from _listed("No effect here:", (f"{names}: {why}" for why, names in _by_value(self.idle)))
        yield from self.remarks


def _by_value(pairs: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for value in dict.fromkeys(pairs.values()):
        yield value, ", ".join(name for name in pairs if pairs[name] == value)


def _listed(heading: str, items: Iterator[str]) -> list[str]:
    lines = [line for item in items for line in textwrap.wrap(item, 116, initial_indent="  ", subsequent_indent="    ")]
    return [heading, *lines] if lines else []
