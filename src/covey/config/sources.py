"""Several tasks in one run: a source's own rewards and environments become the run's, for its rows."""

from collections.abc import Mapping
from typing import Any

from covey import parts
from covey.data.source import is_source
from covey.errors import InputError

_OWN_KEYS = ("rewards", "environment")


def lift_own_parts(given: dict[str, Any]) -> dict[str, Any]:
    """Moves each source's entries to the front of the run's, with `for_sources` naming it. Equal ones become one."""
    given, lifted = dict(given), {key: list[tuple[dict[str, Any], list[str]]]() for key in _OWN_KEYS}
    for section in ("data", "eval_data"):
        data = parts.as_mapping(given.get(section), "path")
        sources = data.get("path") if isinstance(data.get("path"), list | tuple) else ()
        if sources and any(map(_has_own_parts, sources)):
            given[section] = data | {"path": [_lift(each, section, lifted) for each in sources]}
    for key, entries in lifted.items():
        if entries:
            given[key] = [*(entry | {"for_sources": names} for entry, names in entries), *as_list(given.get(key))]
    return given


def _has_own_parts(source: Any) -> bool:
    """Whether it is a source, and not a row, that has any. A row may have a column `environment`."""
    return isinstance(source, Mapping) and is_source(source) and any(source.get(key) for key in _OWN_KEYS)


def _lift(source: Any, section: str, lifted: dict[str, list[tuple[dict[str, Any], list[str]]]]) -> Any:
    if not _has_own_parts(source):
        return source
    if source.get("name") is None:
        raise InputError(f"{section}: a source with its own `rewards` or `environment` needs a `name`.")
    for key, entries in lifted.items():
        for entry in (parts.as_mapping(each, "use") for each in as_list(source.get(key))):
            names = next((names for earlier, names in entries if earlier == entry), None)
            if names is None:
                entries.append((entry, names := []))
            names.append(str(source["name"]))
    implied = {"needs_prompt": False} if source.get("environment") else {}
    return implied | {key: value for key, value in source.items() if key not in _OWN_KEYS}


def as_list(value: Any) -> list[Any]:
    """Reads a key that takes one entry or a list of them."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
