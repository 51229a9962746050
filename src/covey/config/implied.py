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
_KEYS_OF_THE_LIST = ("holdout", "chat_template", "template_args", "max_prompt_tokens", "overlong", "max_images")


def with_implied_entries(given: dict[str, Any]) -> dict[str, Any]:
    """Adds the entry to the run if `data` is one such source, and otherwise to each source, which also gets a name."""
    given = dict(given)
    data, held_out = (parts.as_mapping(given.get(section), "path") for section in ("data", "eval_data"))
    if implied := _implied_by(data):
        key, entry = implied
        listed = as_list(given.get(key))
        given[key] = listed if _is_listed(given, key, entry, name=None) else [entry, *listed]
        if all(_implied_by(each) == implied for each in _sources(held_out)):
            return given
        name = _name(data)  # other rows are evaluated on, to which the entry does not apply
        entries = (parts.as_mapping(each, "use") for each in given[key])
        given[key] = [each | {"for_sources": [name]} if each.get("use") == entry else each for each in entries]
    elif not any(map(_implied_by, (*_sources(data), *_sources(held_out)))):
        return given
    for section, keys in (("data", data), ("eval_data", held_out)):
        if _implied_by(keys) or (implied and keys and not _is_list(keys)):
            own = {key: value for key, value in keys.items() if key not in _KEYS_OF_THE_LIST} | {"name": _name(keys)}
            keys = {key: value for key, value in keys.items() if key in _KEYS_OF_THE_LIST} | {"path": [own]}
        if _is_list(keys):
            given[section] = keys | {"path": [_with_own_entry(each, given) for each in keys["path"]]}
    return given


def _is_list(data: Mapping[str, Any]) -> bool:
    return isinstance(path := data.get("path"), list | tuple) and bool(path) and is_source(path[0])


def _sources(data: Mapping[str, Any]) -> list[Any]:
    return list(data["path"]) if _is_list(data) else [data] if data else []


def _implied_by(source: Any) -> tuple[str, str] | None:
    return _IMPLIED.get(generated_kind(source.get("path") if isinstance(source, Mapping) else source) or "")


def _name(source: Mapping[str, Any]) -> str:
    """A source's own name, or else its task's. The only other sources that need one are held out."""
    task = Path(source["path"].partition(":")[2]).name.removesuffix(".py") if _implied_by(source) else "held_out"
    return str(source.get("name") or re.sub(r"[^\w.-]", "_", task))


def _with_own_entry(source: Any, given: dict[str, Any]) -> Any:
    if (implied := _implied_by(source)) is None:
        return source
    (key, entry), source = implied, parts.as_mapping(source, "path")
    name = source["name"] = _name(source)
    if not (_is_listed(given, key, entry, name) or _is_listed(source, key, entry, name)):
        source[key] = [entry, *as_list(source.get(key))]
    return {"needs_prompt": False} | source if key == "environment" else source


def _is_listed(keys: Mapping[str, Any], key: str, entry: str, name: str | None) -> bool:
    """Whether the user has listed the entry for the source of that name, as to give it a weight."""
    listed = (parts.as_mapping(each, "use") for each in as_list(keys.get(key)))
    return any(each.get("use") == entry and name in as_list(each.get("for_sources") or [name]) for each in listed)
