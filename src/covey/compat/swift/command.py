"""ms-swift's options, from a command line, a script or a YAML file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.compat.shell import script
from covey.compat.shell.words import UNRESOLVED
from covey.compat.swift.options import OF_THE_SCHEDULER, OPTIONS
from covey.errors import InputError

_VARIABLES = [name for name in OPTIONS if name.isupper() and name != "ENV"]
_OF_TORCHRUN = ("WORLD_SIZE", "RANK", "LOCAL_RANK")  # a process that saw these would wait for others
_LAUNCHERS = ("swift", "megatron", "swift.cli.main")
_SETTING = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_FLAG = re.compile(r"--([A-Za-z_][\w.-]*)(?:=(.*))?", re.DOTALL)


def from_script(text: str, verb: str, file: Path | None = None) -> tuple[list[str], dict[str, Any]]:
    """The words before the command's first flag, and its options. A file of flags alone is such a command too."""
    commands = script.commands(text, os.environ, file)
    chosen = [(each, words) for each in commands if (words := _after(verb, each.words)) is not None]
    chosen = [pair for pair in chosen if not pair[0].is_skipped] or chosen
    if chosen and all(words == chosen[0][1] for _, words in chosen):  # once for each machine
        rank = os.environ.get("NODE_RANK", "0")
        chosen = sorted(chosen, key=lambda pair: pair[0].environment.get("NODE_RANK") != rank)[:1]
    if len(chosen) != 1:
        count = f"{len(chosen)} `swift {verb}` commands. Keep one" if chosen else f"no `swift {verb}` command"
        raise InputError(f"it holds {count}.")
    ((command, words),) = chosen
    leading, options = from_words(words)
    before = command.words[: len(command.words) - len(words)]
    launcher = from_words(before)[1]
    passed = {found[1]: found[2] for found in map(_SETTING.fullmatch, before) if found}  # as in `srun env A=1 swift`
    sizes = {name.upper(): launcher[name] for name in ("nproc_per_node", "nnodes") if name in launcher}
    variables = (
        command.environment
        | passed
        | {name: size[0] if isinstance(size, list) else size for name, size in sizes.items()}
    )
    beside = [each.words for each in commands if verb == "rlhf" and not each.is_skipped]
    for served in filter(None, (_after("rollout", each, bare=False) for each in beside)):
        options = {name: value for name, value in from_words(served)[1].items() if name in OF_THE_SCHEDULER} | options
    options |= {name: variables[name] for name in _VARIABLES if name in variables}
    known = {
        name: value for name, value in variables.items() if UNRESOLVED not in str(value) and name not in _OF_TORCHRUN
    }
    return leading, options | ({"ENV": known} if known else {})


def from_words(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """A later flag overrides an earlier one."""
    leading: list[str] = []
    texts, last = dict[str, list[str]](), leading
    for word in words:
        if flag := _FLAG.fullmatch(word):
            last = texts[flag[1].replace("-", "_")] = [] if flag[2] is None else [flag[2]]
        else:
            last.append(word)
    return leading, {name: value_of(each) for name, each in texts.items()}


def value_of(texts: Sequence[str]) -> Any:
    if len(texts) != 1:
        return list(texts) or True
    return None if texts[0] in ("null", "None") else texts[0]


def flattened(options: Mapping[str, Any]) -> dict[str, Any]:
    """With the Ray launcher's sections taken in, and the variables that are options."""
    flat = {name: value for name, value in options.items() if name not in ("train", "rollout")}
    for section in ("rollout", "train"):
        if isinstance(inner := options.get(section), Mapping):
            flat |= {f"{section}.gpus" if name == "gpus" else name: value for name, value in inner.items()}
    if isinstance(flat.get("teacher"), Mapping):
        flat |= {f"teacher.{name}": value for name, value in flat.pop("teacher").items()}
    variables = (flat["ENV"] if isinstance(flat.get("ENV"), dict) else {}) | dict(os.environ)
    return flat | {name: variables[name] for name in _VARIABLES if name in variables}


def _after(verb: str, words: list[str], bare: bool = True) -> list[str] | None:
    for at, word in enumerate(words):
        if word.endswith((f"cli/{verb}.py", f"cli.{verb}")):
            return words[at + 1 :]
        if (os.path.basename(word) in _LAUNCHERS or word.endswith("cli/main.py")) and words[at + 1 : at + 2] == [verb]:
            return words[at + 2 :]
    return words if bare and words[0].startswith("--") else None
