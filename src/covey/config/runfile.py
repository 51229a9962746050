"""Reads and writes run files, and fills in the keys that others imply."""

import re
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from covey import parts
from covey.config import secret_store
from covey.config.implied import with_implied_entries
from covey.config.sources import lift_own_parts
from covey.errors import InputError, short_repr
from covey.parts import FileText
from covey.redaction import HIDDEN, leaves, register_secrets
from covey.relocation import MARKER, read_marker, relocated, run_origin
from covey.text_files import read_text

MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000
_REFERENCE = re.compile(r"\$\{(\w+(?:\.\w+)*)\}")
_NO_BREAK = re.compile("[\u00a0\u2007\u202f]")


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: `1e-6` is a number, while `no`, `007`, `1:30` and dates stay as typed."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    folder = Path()
    repeats = False  # whether a key may be given twice, when the last counts

    def construct_text(self, node: yaml.ScalarNode) -> FileText:
        text = FileText(self.construct_scalar(node))
        text.folder = self.folder
        return text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if key.value == "out" and value.tag.endswith((":int", ":float")):
                value.tag = "tag:yaml.org,2002:str"  # a folder named by its date
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen and not self.repeats:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_text)
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,30})",
    "float": r"[-+]?(\.[0-9]+|[0-9]+\.[0-9]*|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


class _Dumper(yaml.SafeDumper):
    """Writes YAML without aliases, and quotes text that `_Loader` would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.0-9]+[eE][-+]?[0-9]+$"), None)


def read(path: Path, repeats: bool = False) -> dict[str, Any]:
    """Reads a run file's keys. A run folder's `run.yaml` gets its secrets back, and its paths if it has moved."""
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a run file. If it is data, pass it with --data.")
    try:
        settings = parse(_undo_pasting(read_text(path)), path.absolute().parent, repeats)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise InputError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}.{hint}") from None
    if not isinstance(settings, dict):
        found = "nothing" if settings is None else short_repr(settings)
        raise InputError(f"{path} should hold keys such as `model:` and `data:`, but holds {found}.")
    if path.name == "run.yaml" and (marker := read_marker(path.parent)):
        secret_store.restore(settings, marker.get("secrets"))
        folder = path.absolute().parent
        settings |= relocated(settings, run_origin(folder), folder) | {"out": str(folder)}
    register_secrets(settings)
    return settings


def read_untrusted(path: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a run file for `eval` or `serve`. A run folder may be a stranger's, so only a flag lets model code run."""
    if path is None:
        return {}
    is_stored = path.name == "run.yaml" and (path.parent / MARKER).exists()
    return _without_trust(read(path)) if is_stored and flags.get("trust_remote_code") is not True else read(path)


def _without_trust(value: Any) -> Any:
    """Drops `trust_remote_code` at every depth, since engines and reward models have the key too."""
    if isinstance(value, dict):
        kept = (key for key in value if "trust_remote_code" not in str(key).replace("-", "_"))
        return {key: _without_trust(value[key]) for key in kept}
    return list(map(_without_trust, value)) if isinstance(value, list) else value


def check_secrets(settings: dict[str, Any]) -> None:
    """Registers the secrets of these settings for redaction, and refuses one that is only a placeholder."""
    register_secrets(settings)
    for path, value in leaves(settings):
        if isinstance(value, str) and value == HIDDEN:
            key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
            raise InputError(
                f"{key} is a secret, which a run folder does not hold, and this account has no copy of it. Use the "
                "run file that has it, or give it as a flag."
            )


def parse(text: str, folder: Path, repeats: bool = False) -> Any:
    """Parses YAML whose paths are relative to `folder`. With `repeats`, a key may be given twice."""
    loader = _Loader(text)
    loader.folder, loader.repeats = folder, repeats
    try:
        value = loader.get_single_data()
        _check_size(value, count(1))
    except RecursionError:
        raise yaml.YAMLError("it is nested too deeply, or contains itself") from None
    return value


def _undo_pasting(text: str) -> str:
    """Undoes copying from a web page: a code fence around it all, and no-break spaces anywhere but inside a value."""
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1] + fenced[2]
    spaced = _NO_BREAK.sub(" ", text)
    if spaced == text:
        return text
    characters = list(spaced)
    for token in yaml.scan(spaced, _Loader):
        if isinstance(token, yaml.ScalarToken):
            for word in re.finditer(r"\S(?:.*\S)?", spaced[token.start_mark.index : token.end_mark.index]):
                start, end = (token.start_mark.index + at for at in word.span())
                characters[start:end] = text[start:end]
    return "".join(characters)


def render(settings: dict[str, Any]) -> str:
    """Writes plain settings as the YAML of a run file."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _check_size(value: Any, seen: Iterator[int]) -> None:
    """Refuses too many values, since YAML's aliases let a small file stand for an enormous one."""
    if next(seen) > _MOST_VALUES:
        raise yaml.YAMLError(f"it expands to more than {_MOST_VALUES:,} values")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_size(item, seen)


def _resolve_references(given: dict[str, Any]) -> dict[str, Any]:
    """Replaces a value such as `${model}` by that key of the run, among the keys for the user's own code."""

    def resolve(value: Any) -> Any:
        if type(value) is dict:
            return {key: resolve(item) for key, item in value.items()}
        if type(value) is list:
            return list(map(resolve, value))
        if not (isinstance(value, str) and (match := _REFERENCE.fullmatch(value))):
            return value
        found: Any = given
        for key in match[1].split("."):
            if not parts.is_mapping(found) or found.get(key) is None:
                raise InputError(f"{value} stands for a key of the run, but that is not set.")
            found = found[key]
        return parts.PathField().resolve(found)

    def resolve_in_data(data: Any) -> Any:
        if type(data) is not dict:
            return data
        members: Any = data.get("path") if type(data.get("path")) is list else ()
        is_mix = bool(members) and all(type(each) is dict and "path" in each for each in members)
        changes = {"path": list(map(resolve_in_data, members))} if is_mix else {}
        return data | changes | ({"transform": resolve(data["transform"])} if "transform" in data else {})

    resolvers = {"rewards": resolve, "episode": resolve, "data": resolve_in_data, "eval_data": resolve_in_data}
    return given | {key: resolver(given[key]) for key, resolver in resolvers.items() if key in given}


def with_demonstrations_as_data(given: dict[str, Any]) -> dict[str, Any]:
    """Fills in a missing `data` with that of the demonstrations."""
    if given.get("data") is not None or given.get("demonstrations") is None:
        return given
    return given | {"data": parts.as_mapping(given["demonstrations"], "data").get("data")}


def with_implied_data(given: dict[str, Any]) -> dict[str, Any]:
    """Resolves references and fills in `data`, which needs no prompt if an episode or environment can write one."""
    given = with_implied_entries(given)
    has_episodes = given.get("episode") or _has_environment_for_all(given.get("environment"))
    given = _resolve_references(lift_own_parts(with_demonstrations_as_data(given)))
    if given.get("data") is None or not has_episodes:
        return given
    return given | {"data": {"needs_prompt": False, **parts.as_mapping(given["data"], "path")}}


def _has_environment_for_all(environment: Any) -> bool:
    entries = environment if isinstance(environment, list | tuple) else [environment]
    return any(each and not parts.as_mapping(each, "use").get("for_sources") for each in entries)
