"""Another tool's option, and the tables that list many."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from covey.compat.roles import ROLES

Status = Literal["honoured", "no_effect", "refused"]


@dataclass(frozen=True)
class Option:
    name: str
    status: Status
    default: Any = None  # of a refused option, the value that is accepted all the same
    role: str = ""  # the name under which the translation reads it
    maps_to: str = ""
    note: str = ""
    # Of an option without effect: given a value that would change the result after all, the reason to refuse it.
    objection: Callable[[Any], str | None] | None = None


def honoured(prefix: str = "", /, **defaults: Any) -> Iterator[Option]:
    """Options that are called after their roles."""
    for role, default in defaults.items():
        yield spelt(prefix + role, role, default)


def spelt(name: str, role: str, default: Any = None, note: str = "") -> Option:
    """Of several names for a role, the first that is given counts, and the first of all has the default."""
    return Option(name, "honoured", default, role, ROLES[role].maps_to, note or ROLES[role].note)


def idle(note: str, names: str, objection: Callable[[Any], str | None] | None = None) -> Iterator[Option]:
    """A name that ends in `*` stands for all that start so."""
    return (Option(name, "no_effect", note=note, objection=objection) for name in names.split())


def refused(note: str, names: str, accepted: Any = None) -> Iterator[Option]:
    """Unless they are off, or have the `accepted` value."""
    return (Option(name, "refused", accepted, note=note) for name in names.split())


def table(*options: Option) -> dict[str, Option]:
    """Of two with one name, the first counts."""
    found: dict[str, Option] = {}
    for option in options:
        found.setdefault(option.name, option)
    return found


def find(options: Mapping[str, Option], name: str) -> Option | None:
    if name in options:
        return options[name]
    return next((each for key, each in options.items() if key.endswith("*") and name.startswith(key[:-1])), None)
