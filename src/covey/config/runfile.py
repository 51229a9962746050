"""Reading and writing run files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from covey import parts
from covey.config import secret_store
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
    """YAML 1.2's scalars: `1e-6` is a number, while `no`, `007`, `1:30` and dates stay as typed."""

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
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.0-9]+[eE][-+]?[0-9]+$"), None)


def read(path: Path, repeats: bool = False) -> dict[str, Any]:
    """The keys of a run file. A run folder's own gets its secrets back, and follows the folder if that has moved."""
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a run file. If it is data, pass it with --data.")
    try:
        settings = parse(_as_meant(read_text(path)), path.absolute().parent, repeats)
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
    """As `read`, for `eval` and `serve`. A run folder may be someone else's, so only a flag lets it run model code."""
    if path is None:
        return {}
    is_stored = path.name == "run.yaml" and (path.parent / MARKER).exists()
    return _without_trust(read(path)) if is_stored and flags.get("trust_remote_code") is not True else read(path)


def _without_trust(value: Any) -> Any:
    """Engines and reward models have the key too."""
    if isinstance(value, dict):
        kept = (key for key in value if "trust_remote_code" not in str(key).replace("-", "_"))
        return {key: _without_trust(value[key]) for key in kept}
    return list(map(_without_trust, value)) if isinstance(value, list) else value


def check_secrets(settings: dict[str, Any]) -> None:
    """Has later messages hide the secrets of these settings, and refuses one that is only a placeholder."""
    register_secrets(settings)
    for path, value in leaves(settings):
        if isinstance(value, str) and value == HIDDEN:
            key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
            raise InputError(
                f"{key} is a secret, which a run folder does not hold, and this account has no copy of it. Use the "
                "run file that has it, or give it as a flag."
            )


def parse(text: str, folder: Path, repeats: bool = False) -> Any:
    loader = _Loader(text)
    loader.folder, loader.repeats = folder, repeats
    try:
        value = loader.get_single_data()
        _count(value, [0])
    except RecursionError:
        raise yaml.YAMLError("it is nested too deeply, or contains itself") from None
    return value


def _as_meant(text: str) -> str:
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
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _count(value: Any, seen: list[int]) -> None:
    """Aliases let a small file stand for an enormous value."""
    seen[0] += 1
    if seen[0] > _MOST_VALUES:
        raise yaml.YAMLError(f"it expands to more than {_MOST_VALUES:,} values")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _count(item, seen)


def _with_references(given: dict[str, Any]) -> dict[str, Any]:
    """Among the keys for the user's own code, a value such as `${model}` stands for that key of the run."""

    def filled(value: Any) -> Any:
        if type(value) is dict:
            return {key: filled(item) for key, item in value.items()}
        if type(value) is list:
            return list(map(filled, value))
        if not (isinstance(value, str) and (match := _REFERENCE.fullmatch(value))):
            return value
        found: Any = given
        for key in match[1].split("."):
            if not parts.is_mapping(found) or found.get(key) is None:
                raise InputError(f"{value} stands for a key of the run, but that is not set.")
            found = found[key]
        return parts.PathField().resolve(found)

    def of_data(data: Any) -> Any:
        if type(data) is not dict:
            return data
        members: Any = data.get("path") if type(data.get("path")) is list else ()
        is_mix = bool(members) and all(type(each) is dict and "path" in each for each in members)
        changes = {"path": list(map(of_data, members))} if is_mix else {}
        return data | changes | ({"transform": filled(data["transform"])} if "transform" in data else {})

    fills = {"rewards": filled, "episode": filled, "data": of_data, "eval_data": of_data}
    return given | {key: fill(given[key]) for key, fill in fills.items() if key in given}


def with_shown_data(given: dict[str, Any]) -> dict[str, Any]:
    """Without `data`, the demonstrations' prompts are the run's."""
    if given.get("data") is not None or given.get("demonstrations") is None:
        return given
    return given | {"data": parts.as_mapping(given["demonstrations"], "data").get("data")}


def with_implied_data(given: dict[str, Any]) -> dict[str, Any]:
    """An episode or an environment can write its own prompt."""
    given = _with_references(with_shown_data(given))
    if given.get("data") is None or not (given.get("episode") or given.get("environment")):
        return given
    return given | {"data": {"needs_prompt": False, **parts.as_mapping(given["data"], "path")}}
