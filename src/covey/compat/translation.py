"""A dialect, and the result of translating one of its configs into run-file keys."""

import os
import shlex
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from covey import parts
from covey.compat.options import Option
from covey.compat.reader import Keys, OptionReader, changed_variables
from covey.config import runfile
from covey.errors import InputError, printable

if TYPE_CHECKING:  # converting needs no torch
    from covey.config.settings import Run
    from covey.observe.console import Console


@dataclass(frozen=True)
class Dialect:
    """Another tool's config format: the table of its options, and the functions that translate them."""

    title: str
    options: Mapping[str, Option]
    training: Callable[[OptionReader], Keys]  # returns the keys of a run file
    serving: Callable[[OptionReader], Keys] | None = None  # returns those of `covey serve`

    def translate(
        self,
        options: Mapping[str, Any],
        overrides: Mapping[str, Any],
        is_live: bool = True,
        serves: bool = False,
        leave_out: Sequence[str] | None = None,
    ) -> "Translation":
        """Translates a config. `overrides` are run-file keys. Unless `is_live`, no model, data or server is read.

        `leave_out` is the flag `--leave-out`. It is None for a Python script, which has no such flag.
        """
        opts = OptionReader(self.options, options, overrides, is_live, leave_out or ())
        keys = (self.serving if serves and self.serving else self.training)(opts)
        if serves and not self.serving:
            keys.pop("engine", None)  # it describes the trainer's engine, not a server
        environment = changed_variables(opts["environment"] or {})
        translated, no_effect = opts.report()
        return Translation(
            title=self.title,
            keys=keys,
            overrides=overrides,
            translated=translated,
            no_effect=no_effect,
            problems=opts.problems,
            left_out=[name for name in leave_out or () if f"--leave-out {name}" not in opts.problems],
            removable=[] if leave_out is None else opts.removable,
            remarks=opts.remarks,
            environment=environment,
        )


@dataclass(frozen=True)
class Translation:
    """The run-file keys that a config comes to, and what became of each of its options."""

    title: str
    keys: Keys
    overrides: Mapping[str, Any]
    translated: Mapping[str, str]  # option: the keys that it decides
    no_effect: Mapping[str, str]  # option: why it has no effect
    problems: Mapping[str, str]  # option: why it cannot be translated
    left_out: Sequence[str]  # at the user's wish
    removable: Sequence[str]  # the problems that `--leave-out` would remove
    remarks: list[str]
    environment: Mapping[str, str | None]  # None unsets a variable

    def accept(self) -> None:
        """Raises if an option could not be translated. Otherwise sets the environment variables of the config."""
        if self.problems:
            listed = "".join(f"\n  {name}: {why}" for name, why in self.problems.items())
            advice = "".join(f"\n{line}" for line in self._leave_out_advice())
            raise InputError(f"Some of {self.title}'s options cannot be used as they are.{listed}{advice}")
        for name, value in self.environment.items():
            if not name or "=" in name or "\0" in f"{name}{value}":
                raise InputError(f"{name!r} cannot be set in the environment.")
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def to_run(self) -> "Run":
        """Accepts the translation, and builds the run's settings."""
        self.accept()
        from covey.config import settings

        return settings.from_mapping(self.keys, self.overrides)

    def print_summary(self, console: "Console") -> None:
        """Prints which options were translated, and which have no effect."""
        for line in [*self._summary(), ""]:
            console.say(line)

    def to_run_file(self) -> str:
        """Returns the text of a run file, with the summary and any problems as comments."""
        keys = parts.overlay(self.keys, self.overrides)
        for one, other in (("steps", "epochs"), ("epochs", "steps")):
            if self.overrides.get(one) is not None:
                keys.pop(other, None)
        notes = [*self._summary(), f"Save this in the folder from which you ran {self.title}, since paths start there."]
        if variables := [name for name, value in self.environment.items() if value is not None]:
            notes.append(f"Set in the environment: {', '.join(variables)}.")
        notes += [f"NOT CONVERTED: {name}: {why}" for name, why in self.problems.items()]
        notes += self._leave_out_advice()
        needed = {
            "model": keys.get("model"),
            "data": parts.as_mapping(keys.get("data"), "path").get("path"),
            "rewards": any(map(keys.get, ("rewards", "teacher", "episode"))),
        }
        notes += [f"STILL NEEDED: {key}" for key, is_there in needed.items() if not is_there]
        comments = (f"# {line}\n" for note in notes for line in printable(note).splitlines())
        return "".join(comments) + runfile.render(parts.dump(keys))

    def _summary(self) -> Iterator[str]:
        yield f"Read as {self.title}'s options."
        keys = {name: key.partition(",")[0].partition(".")[0] for name, key in self.translated.items()}
        yield from _section("Translated:", keys, "{value} <- {names}")
        yield from _section("No effect here:", self.no_effect, "{names}: {value}")
        if self.left_out:
            yield f"Left out, as asked: {', '.join(self.left_out)}."
        yield from self.remarks

    def _leave_out_advice(self) -> Iterator[str]:
        if self.removable:
            which = "these" if len(self.removable) == len(self.problems) else "the ones that a run can lack"
            yield f"To go on without {which}, which may change the result, add:"
            yield f"  --leave-out {shlex.join([*self.left_out, *self.removable])}"


def _section(heading: str, options: Mapping[str, str], form: str) -> Iterator[str]:
    """Lists the options under a heading. Those with the same value share an entry."""
    if options:
        yield heading
    for value in dict.fromkeys(options.values()):
        entry = form.format(value=value, names=", ".join(name for name in options if options[name] == value))
        yield from textwrap.wrap(entry, 116, initial_indent="  ", subsequent_indent="    ")
