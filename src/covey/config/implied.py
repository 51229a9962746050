"""The reward or the environment that a library's source brings with it, so that naming the source is enough."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey import parts
from covey.config.sources import as_list
from covey.data.source import generated_kind, is_source

# By the kind of source: the run's key, and the entry that the source needs there.
_IMPLIED = {"reasoning-gym": ("rewards", "reasoning_gym"), "verifiers": ("environment", "verifiers")}


def with_implied_entries(given: dict[str, Any]) -> dict[str, Any]:
    """Adds the entry to the run if `data` is one such source, and otherwise to each source, which also gets a name."""
    given = dict(given)
    for section in ("data", "eval_data"):
        data = parts.as_mapping(given.get(section), "path")
        path = data.get("path")
        if isinstance(path, list | tuple) and path and is_source(path[0]) and any(map(_implied_by, path)):
            given[section] = data | {"path": [_with_own_entry(each, given) for each in path]}
        elif (implied := _implied_by(data)) and not _is_listed(given, *implied, name=None):
            if section == "data":
                given[implied[0]] = [implied[1], *as_list(given.get(implied[0]))]
            else:
                own = {key: data.pop(key) for key in ("path", "arguments", "rows") if key in data}
                given[section] = data | {"path": [_with_own_entry(own, given)]}
    return given


def _implied_by(source: Any) -> tuple[str, str] | None:
    return _IMPLIED.get(generated_kind(source.get("path") if isinstance(source, Mapping) else source) or "")


def _with_own_entry(source: Any, given: dict[str, Any]) -> Any:
    if (implied := _implied_by(source)) is None:
        return source
    (key, entry), source = implied, parts.as_mapping(source, "path")
    task = Path(source["path"].partition(":")[2]).name.removesuffix(".py")
    name = source["name"] = source.get("name") or re.sub(r"[^\w.-]", "_", task)
    if not (_is_listed(given, key, entry, name) or _is_listed(source, key, entry, name)):
        source[key] = [entry, *as_list(source.get(key))]
    return {"needs_prompt": False} | source if key == "environment" else source


def _is_listed(keys: Mapping[str, Any], key: str, entry: str, name: str | None) -> bool:
    """Whether the user has listed the entry for the source of that name, as to give it a weight."""
    listed = (parts.as_mapping(each, "use") for each in as_list(keys.get(key)))
    return any(each.get("use") == entry and name in as_list(each.get("for_sources") or [name]) for each in listed)
