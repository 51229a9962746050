"""A config's options while they are translated. It notes which are read, so that none is ignored in silence."""

import json
import os
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from covey import parts
from covey.compat.options import Option, find
from covey.compat.roles import NULLABLE, ROLES
from covey.compat.shell.unresolved import why_unresolved
from covey.errors import InputError, short_repr, suggest
from covey.text_files import read_text

_UNUSED = "nothing in this run uses that"
_NO, _YES = ("false", "no", "f", "n", "0"), ("true", "yes", "t", "y", "1")  # as transformers reads a switch
_OFF: tuple[Any, ...] = (None, False, 0, "", "0.0", "none", [], {}, *_NO)
_SECRET = re.compile("(token|key|secret|password)$")


class Exports(dict[str, str | None]):
    """The variables that a shell script sets for its command, and as None those that it unsets."""


def changed_variables(variables: Mapping[str, Any]) -> dict[str, str | None]:
    """The values that these variables get. A script replaces those that are set already; a config file does not."""
    if isinstance(variables, Exports):
        return dict(variables)
    return {name: os.environ.get(name, str(value)) for name, value in variables.items()}


class OptionReader:
    def __init__(
        self, options: Mapping[str, Option], given: Mapping[str, Any], overrides: Mapping[str, Any], is_live: bool
    ) -> None:
        self.overrides = overrides  # keys of a run file, which will be laid over the translation
        self.is_live = is_live  # whether models, data and servers may be looked at
        self.idle: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        self.remarks: list[str] = []
        self._options, self._values, self._read = options, dict[str, Any](), set[str]()
        self._given = given
        self._roles: dict[str, list[Option]] = {}
        for option in options.values():
            self._roles.setdefault(option.role, []).append(option)
        for name, value in given.items():
            self.give(name, value)

    def give(self, name: str, value: Any) -> None:
        option = find(self._options, name)
        if option is None:
            if value is not None:
                near = suggest(name, self._options)
                self.problems[name] = "covey does not know it." + f" {near}" * near.startswith("Did")
        elif value is None and option.role not in NULLABLE:
            self._values.pop(name, None)
        elif option.status == "honoured":
            try:
                self._values[name] = None if value is None else _typed(ROLES[option.role].kind, value, name)
            except InputError as error:
                self.problems[name] = str(error).removeprefix(name).lstrip(": ")
        elif option.objection and (why := option.objection(value)):
            self.problems[name] = why
        elif option.status == "no_effect":
            self.idle[name] = option.note
        elif (value.lower() if isinstance(value, str) else value) not in _OFF and not _same(value, option.default):
            self.problems[name] = f"{option.note}."

    def __contains__(self, role: str) -> bool:
        """Whether the config gives it."""
        return self._giver(role) is not None

    def __getitem__(self, role: str) -> Any:
        """As `peek`, and it now counts as translated."""
        if giver := self._giver(role):
            self._read.add(giver.name)
        return self.peek(role)

    def peek(self, role: str) -> Any:
        """Its value, or its default. None if the dialect has no such option."""
        assert role in ROLES, role
        if giver := self._giver(role):
            return self._values[giver.name]
        return self._roles[role][0].default if role in self._roles else None

    def given(self, role: str) -> Any:
        """Without the default."""
        return self[role] if self._giver(role) else None

    def every(self, role: str) -> list[Any]:
        """The values under all of its names."""
        names = [option.name for option in self._roles.get(role, ()) if option.name in self._values]
        self._read.update(names)
        return [self._values[name] for name in names]

    def choice(self, role: str, choices: Mapping[str, Any], otherwise: Any = None) -> Any:
        """What the option's value stands for."""
        if (value := self[role]) is not None and str(value).lower() not in choices:
            self.refuse(role, f"covey has no {short_repr(str(value))}. Choose from: {', '.join(choices)}.")
        return choices.get(str(value).lower(), otherwise) if value is not None else otherwise

    def name(self, role: str) -> str:
        """As the config spells it."""
        option = self._giver(role) or next(iter(self._roles.get(role, ())), None)
        return option.name if option else role

    def refuse(self, role: str, why: str) -> None:
        self.problems.setdefault(self.name(role), why)

    def mark_no_effect(self, why: str, *roles: str) -> None:
        """Why these have no effect, if they are given and stay unread."""
        self.idle |= {self.name(role): why for role in roles if role in self}

    def within(self, role: str, keys: Mapping[str, Any], read: Container[str], **idle: str) -> None:
        """Accounts for the keys of an option that is a mapping. `idle` has the reasons for those without effect."""
        for key in (key for key, value in keys.items() if value is not None and key not in read):
            if key in idle:
                self.idle[f"{self.name(role)}.{key}"] = idle[key]
            else:
                self.refuse(role, f"covey does not know its `{key}`.")

    @property
    def model(self) -> Any:
        """The one that will be trained."""
        return self.overrides.get("model") or self.peek("model")

    @property
    def values_by_name(self) -> dict[str, Any]:
        """Those that are given, under each of their names."""
        return {name: self.peek(each.role) for name, each in self._options.items() if each.role and each.role in self}

    @property
    def given_values(self) -> dict[str, Any]:
        """Each of its option's type, without what may be a secret."""
        given = {name: self._values.get(name, value) for name, value in self._given.items()}
        single = {
            name: value[0]
            for name, value in given.items()
            if isinstance(value, tuple) and not isinstance(self._given[name], list)
        }
        return {
            name: value for name, value in (given | single).items() if value is not None and not _SECRET.search(name)
        }

    def outcome(self) -> tuple[dict[str, str], dict[str, str]]:
        """The options that were translated, each with its keys; and those without effect, each with the reason."""
        sound = [name for name in self._values if name not in self.problems]
        translated = {name: self._options[name].maps_to for name in sound if name in self._read}
        unread = {name: self._why_unread(self._options[name]) for name in sound if name not in translated}
        return translated, unread | {name: why for name, why in self.idle.items() if name not in translated}

    def _why_unread(self, option: Option) -> str:
        winner = self.name(option.role)
        return _UNUSED if winner == option.name else f"{winner} is given too"

    def _giver(self, role: str) -> Option | None:
        return next((option for option in self._roles.get(role, ()) if option.name in self._values), None)


def present(**keys: Any) -> dict[str, Any]:
    """Without those that are unset."""
    return {
        key: list(v) if isinstance(v, tuple) else v for key, v in keys.items() if v is not None and v not in ((), {})
    }


def _same(value: Any, accepted: Any) -> bool:
    return accepted is not None and str(value).lower() == str(accepted).lower()


def _typed(kind: Any, value: Any, name: str) -> Any:
    if isinstance(value, Exports):
        for variable, text in value.items():
            if why := why_unresolved(text or ""):
                raise InputError(f"only a shell could work out {variable} ({why}). Write its value out.")
        return value
    value = _plain(value)
    if why := why_unresolved(*map(str, value if isinstance(value, list) else [value])):
        raise InputError(f"only a shell could work out its value ({why}). Write it out, or give it as a flag.")
    if kind in (dict, list) and isinstance(value, str):
        try:
            value = json.loads(value if value.lstrip().startswith(("{", "[")) else read_text(Path(value)))
        except json.JSONDecodeError as error:
            raise InputError(f"it must be JSON, or a file of it: {error}.") from None
    if kind == bool | str and isinstance(value, str):
        return value.lower() in _YES if value.lower() in (*_NO, *_YES) else value
    return parts.build(kind, value, name)


def _plain(value: Any) -> Any:
    """Paths in these tools are relative to the working folder, not to the file."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if type(value) is dict:
        return {str(key): _plain(item) for key, item in value.items()}
    return str(getattr(value, "value", value)) if isinstance(value, str | Path) else value
