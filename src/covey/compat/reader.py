"""Reads a config's options during translation, and tracks which were read, so that none is ignored in silence."""

import json
import os
import re
from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import Any

from covey import parts
from covey.compat.options import NULLABLE, ROLES, Option, find
from covey.compat.shell.state import require_known, why_unknown
from covey.errors import InputError, short_repr, suggest
from covey.text_files import read_text

Keys = dict[str, Any]  # part of a run file

_NO, _YES = ("false", "no", "f", "n", "0"), ("true", "yes", "t", "y", "1")  # as transformers reads a switch
_OFF: tuple[Any, ...] = (None, False, 0, "", "0.0", "none", [], {}, *_NO)
# Without one of these a config describes another run, or none, so leaving it out is no remedy.
_ESSENTIAL = ("rlhf_type", "model", "dataset", "datasets", "dataset_name", "mixture", "reward_funcs", "num_generations")
_SECRET = re.compile("(token|key|secret|password)$")


class Exports(dict[str, str | None]):
    """The variables that a shell script sets for its command, and as None those that it unsets."""


def changed_variables(variables: Mapping[str, Any]) -> dict[str, str | None]:
    """Returns the values that these variables get. A script replaces those that are set already; a config does not."""
    if isinstance(variables, Exports):
        return dict(variables)
    return {name: os.environ.get(name, str(value)) for name, value in variables.items()}


class OptionReader:
    """A config's typed options, looked up by role. `reader[role]` marks an option as translated; `peek` does not."""

    def __init__(
        self,
        options: Mapping[str, Option],
        given: Mapping[str, Any],
        overrides: Mapping[str, Any],
        is_live: bool,
        leave_out: Collection[str] = (),
    ) -> None:
        self.overrides = overrides  # run-file keys, which will be laid over the translation
        self.is_live = is_live  # whether models, data and servers may be looked at
        self.no_effect: dict[str, str] = {}  # option: why it has no effect
        self.problems: dict[str, str] = {}  # option: why it cannot be translated
        self.remarks: list[str] = []
        self._options, self._leave_out, self._unmatched = options, leave_out, set(leave_out)
        self._given = {name: value for name, value in given.items() if not self._is_left_out(name)}
        self._values, self._defaults, self._read = dict[str, Any](), dict[str, Any](), set[str]()
        self._by_role: dict[str, list[Option]] = {}
        for option in options.values():
            self._by_role.setdefault(option.role, []).append(option)
        for name, value in self._given.items():
            self.give(name, value)
        for name in sorted(self._unmatched):
            near = suggest(name, given)
            self.problems[f"--leave-out {name}"] = "the config has no such option." + _if_close(near)

    def give(self, name: str, value: Any) -> None:
        """Sets an option, as if the config had given it."""
        option = find(self._options, name)
        if option is None:
            if value is not None:
                self.problems[name] = "covey does not know it." + _if_close(suggest(name, self._options))
        elif value is None and option.role not in NULLABLE:
            self._values.pop(name, None)
        elif option.status == "honoured":
            try:
                self._store(option, value)
            except InputError as error:
                self.problems[name] = str(error).removeprefix(name).lstrip(": ")
        elif option.check and (why := option.check(value)):
            self.problems[name] = why
        elif option.status == "no_effect":
            self.no_effect[name] = option.note
        elif not _is_accepted(value, option):
            self.problems[name] = f"{option.note}."

    def set_defaults(self, **defaults: Any) -> None:
        """Replaces the defaults of these roles, where they depend on other options."""
        self._defaults |= defaults

    def __contains__(self, role: str) -> bool:
        return bool(self._given_names(role))

    def __getitem__(self, role: str) -> Any:
        self.mark_translated(role)
        return self.peek(role)

    def peek(self, role: str) -> Any:
        """Returns the value, or else the default. None if the dialect has no such option."""
        assert role in ROLES, role
        if role not in self._by_role:
            return None
        return self._values.get(self.name(role), self._defaults.get(role, self._by_role[role][0].default))

    def given(self, role: str) -> Any:
        """Returns the value if the config gives one, and never the default."""
        self.mark_translated(role)
        return self._values.get(self.name(role))

    def every(self, role: str) -> list[Any]:
        """Returns the values that are given under any of the role's names."""
        names = self._given_names(role)
        self._read.update(names)
        return [self._values[name] for name in names]

    def choice(self, role: str, choices: Mapping[str, Any], otherwise: Any = None) -> Any:
        """Returns the entry of `choices` for the option's value, and refuses a value that has none."""
        if (value := self[role]) is None:
            return otherwise
        if str(value).lower() not in choices:
            self.refuse(role, f"covey has no {short_repr(str(value))}. Choose from: {', '.join(choices)}.")
        return choices.get(str(value).lower(), otherwise)

    def name(self, role: str) -> str:
        """Returns the option's name, as the config spells it."""
        if names := self._given_names(role):
            return names[0]
        return self._by_role[role][0].name if role in self._by_role else role

    def refuse(self, role: str, why: str) -> None:
        """Records why an option cannot be translated. Translation continues, so that all problems are reported."""
        self.problems.setdefault(self.name(role), why)

    def refuse_key(self, role: str, key: str, why: str) -> None:
        """Refuses one key within an option, under the name `option.key`, by which it can be left out."""
        self.problems.setdefault(f"{self.name(role)}.{key}", why)

    def mark_translated(self, role: str) -> None:
        """Reports an option as translated, if it is given."""
        self._read.update(self._given_names(role)[:1])

    def mark_no_effect(self, why: str, *roles: str) -> None:
        """Records why these options have no effect, in case they are given and stay unread."""
        self.no_effect |= {self.name(role): why for role in roles if role in self}

    def check_keys(self, role: str, keys: Mapping[str, Any], known: Container[str], **no_effect: str) -> None:
        """Refuses the keys of a mapping option that are neither `known` nor given a reason in `no_effect`."""
        for key in (key for key, value in keys.items() if value is not None and key not in known):
            if key in no_effect:
                self.no_effect[f"{self.name(role)}.{key}"] = no_effect[key]
            else:
                self.refuse_key(role, key, "covey does not know it.")

    @property
    def model(self) -> Any:
        """The model that will be trained."""
        return self.overrides.get("model") or self.peek("model")

    @property
    def values_by_name(self) -> dict[str, Any]:
        """The value of each role that is given, under all of the role's names."""
        return {name: self.peek(each.role) for name, each in self._options.items() if each.role and each.role in self}

    @property
    def given_values(self) -> dict[str, Any]:
        """The config as it was written, with typed values, and without what may be a secret."""
        values = {}
        for name, written in self._given.items():
            value = self._values.get(name, written)
            values[name] = value[0] if isinstance(value, tuple) and not isinstance(written, list) else value
        return {name: value for name, value in values.items() if value is not None and not _SECRET.search(name)}

    @property
    def removable(self) -> list[str]:
        """The refused options, and keys within options, without which the rest of the config can run."""
        essential = {each.name for role in _ESSENTIAL for each in self._by_role.get(role, ())}
        written = (name for name in self.problems if any(_is_under(name, each) for each in self._given))
        return [name for name in written if name not in essential]

    def report(self) -> tuple[dict[str, str], dict[str, str]]:
        """Returns the translated options, each with its keys, and those without effect, each with the reason."""
        valid = [name for name in self._values if name not in self.problems]
        translated = {name: self._options[name].maps_to for name in valid if name in self._read}
        reasons = {name: self._why_unread(name) for name in valid} | self.no_effect
        return translated, {name: why for name, why in reasons.items() if name not in translated}

    def _is_left_out(self, name: str) -> bool:
        matches = {each for each in self._leave_out if _is_under(name, each)}
        self._unmatched -= matches
        return bool(matches)

    def _store(self, option: Option, value: Any) -> None:
        name = option.name
        value = None if value is None else _parse(ROLES[option.role].kind, value, name)
        for each in self._leave_out:
            if each.startswith(f"{name}.") and (rest := _without(value, each.removeprefix(f"{name}."))) != value:
                value = rest
                self._unmatched.discard(each)
        self._values[name] = value
        for variable, text in value.items() if isinstance(value, Exports) else ():
            if why := why_unknown(text or ""):
                self.refuse_key(option.role, variable, f"only a shell could work out {variable} ({why}). Write it out.")

    def _why_unread(self, name: str) -> str:
        winner = self.name(self._options[name].role)
        return "nothing in this run uses that" if winner == name else f"{winner} is given too"

    def _given_names(self, role: str) -> list[str]:
        return [option.name for option in self._by_role.get(role, ()) if option.name in self._values]


def present(**keys: Any) -> Keys:
    """Returns the keys that have a value: not None, and not an empty tuple or mapping. Tuples become lists."""
    kept = {key: value for key, value in keys.items() if value is not None and value not in ((), {})}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in kept.items()}


def _if_close(suggestion: str) -> str:
    return f" {suggestion}" if suggestion.startswith("Did") else ""


def _is_under(name: str, section: str) -> bool:
    return name == section or name.startswith(f"{section}.")


def _without(value: Any, key: str) -> Any:
    """Returns a mapping, or a list of them, without `key`. Its dots lead into inner mappings and lists."""
    if isinstance(value, list):
        return [_without(each, key) for each in value]
    if not isinstance(value, dict):
        return value
    outer, _, inner = key.partition(".")
    kept = {name: _without(item, inner) if name == outer else item for name, item in value.items() if name != key}
    return type(value)(kept)


def _is_accepted(value: Any, option: Option) -> bool:
    """Whether a refused option has the value at which it does nothing: its default, or if it has none, any "off"."""
    value, default = value.lower() if isinstance(value, str) else value, option.default
    if default is None:
        return value in _OFF
    if default is True:
        return value in (True, *_YES)
    return value in ("", "none", default) or str(value) in (str(default).lower(), str(default).removesuffix(".0"))


def _parse(kind: Any, value: Any, name: str) -> Any:
    if isinstance(value, Exports):
        return value
    value = _plain(value)
    texts = map(str, value if isinstance(value, list) else [value])
    require_known("its value", *texts, remedy=" Write it out, or give it as a flag.")
    if kind in (dict, list) and isinstance(value, str):
        try:
            value = json.loads(value if value.lstrip().startswith(("{", "[")) else read_text(Path(value)))
        except json.JSONDecodeError as error:
            raise InputError(f"it must be JSON, or a file of it: {error}.") from None
    if kind == bool | str and isinstance(value, str):
        return value.lower() in _YES if value.lower() in (*_NO, *_YES) else value
    return parts.build(kind, value, name)


def _plain(value: Any) -> Any:
    """Makes plain strings of enums and paths, which in these tools start at the working folder, not at the file."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if type(value) is dict:
        return {str(key): _plain(item) for key, item in value.items()}
    return str(getattr(value, "value", value)) if isinstance(value, str | Path) else value
