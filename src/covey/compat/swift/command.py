"""Reads ms-swift's options from a command line, a script or a YAML file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from covey.compat.reader import Exports, changed_variables
from covey.compat.shell.interpreter import Command, Outcome, interpret
from covey.compat.shell.state import UNKNOWN, require_known
from covey.compat.swift.options import OPTIONS, SCHEDULER_OPTIONS
from covey.errors import InputError, short_repr

_VARIABLES = [name for name in OPTIONS if name.isupper() and name != "ENV"]
_RANK_VARIABLES = ("WORLD_SIZE", "RANK", "LOCAL_RANK")  # a process that saw these would wait for others
RENDEZVOUS_VARIABLES = ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
_LAUNCHERS = ("swift", "megatron", "swift.cli.main")
# Programs that start the rest of their command line as it is.
_WRAPPER = re.compile(
    r"exec|env|nohup|time|timeout|nice|ionice|stdbuf|setsid|taskset|numactl|sudo|srun|mpirun|torchrun|accelerate|"
    r"deepspeed|python[\d.]*|uv|poetry|pixi|conda|mamba|micromamba|docker|singularity|apptainer"
)
_PATH_OPTIONS = (
    "config model ckpt_dir local_repo_path ref_model adapters ref_adapters teacher_model teacher_adapters reward_model "
    "dataset val_dataset chord_sft_dataset system external_plugins custom_register_path deepspeed "
    "accelerate_config resume_from_checkpoint output_dir save"
).split()
_SETTING = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_FLAG = re.compile(r"--([A-Za-z_][\w.-]*)(?:=(.*))?", re.DOTALL)


def parse_script(text: str, verb: str, file: Path | None = None) -> dict[str, Any]:
    """Returns the options of the script's `swift <verb>` command. A file of flags alone counts as such a command."""
    outcome = interpret(text, os.environ, file)
    command, words = _only_command(outcome, verb)
    for before, word in pairwise(["", *words]):
        is_value = re.fullmatch("--[^=]+", before)
        if re.match(f"--[^=]*{UNKNOWN}", word) or (word.startswith(UNKNOWN) and not is_value):
            require_known("some of the command's flags", word)
    leading, options = parse_flags(words)
    options = _resolve_paths(command.folder, ({"config": leading[0]} if leading else {}) | options)
    require_known("the name of its config file", str(options.get("config")))
    for other in outcome.commands:
        if verb == "rlhf" and (served := _words_after("rollout", other.words)):
            flags = parse_flags(served)[1]
            options = {name: flags[name] for name in flags if name in SCHEDULER_OPTIONS} | options
    exports = _exports(command, wrappers=command.words[: len(command.words) - len(words)])
    return options | ({"ENV": exports} if exports else {})


def _only_command(outcome: Outcome, verb: str) -> tuple[Command, list[str]]:
    """Finds the script's one `swift <verb>` command, and its words after the verb."""
    commands = outcome.commands
    if commands and commands[0].words[0].startswith("--"):
        words = [word for each in commands for word in each.words]
        return replace(commands[0], words=words), words
    for before, each in pairwise(commands):
        if each.words[0].startswith("--") and _words_after(verb, before.words) is not None:
            raise InputError(
                f"{each.where} starts with a flag, but bash has ended the command of {before.where} by then. Look "
                "above it for a comment, a blank line, a missing `\\` or a space after a `\\`."
            )
    found = [(each, rest) for each in commands if (rest := _words_after(verb, each.words)) is not None]
    if not found:
        reason = f", since it stops at {outcome.stop}, as it would under bash on this machine" if outcome.stop else ""
        raise InputError(f"it runs no `swift {verb}` command{reason}.")
    if all(words == found[0][1] for _, words in found):  # the script may have one for each machine
        rank = os.environ.get("NODE_RANK", "0")
        found = [pair for pair in found if pair[0].environment.get("NODE_RANK", rank) == rank] or found[:1]
    first = found[0][0]
    for other, _ in found:
        if replace(other, where=first.where) != first:
            places = f"{first.where}, twice" if other.where == first.where else f"{first.where} and {other.where}"
            raise InputError(f"it may run different `swift {verb}` commands ({places}). Keep one.")
    return found[0]


def _exports(command: Command, wrappers: list[str]) -> Exports:
    """Returns the changes to the command's environment, with those of its wrappers, as in `srun env A=1 swift`."""
    program = os.path.basename(command.words[0])
    if len(wrappers) > 2 and not _WRAPPER.fullmatch(program):
        raise InputError(f"{command.where}: covey does not know how {short_repr(program)} starts the command.")
    exports = Exports(command.environment)
    for before, word in pairwise(wrappers):
        if os.path.basename(before) == "env" and word.startswith("-"):
            raise InputError(f"{command.where}: options of `env` are not supported.")
        if setting := _SETTING.fullmatch(word):
            exports[setting[1]] = setting[2]
    launcher = parse_flags(wrappers)[1]
    for name in ("nproc_per_node", "nnodes"):
        if name in launcher:
            exports[name.upper()] = str(launcher[name][0] if isinstance(launcher[name], list) else launcher[name])
    is_launched = "LOCAL_RANK" in os.environ
    for name in (*_RANK_VARIABLES, *(RENDEZVOUS_VARIABLES if is_launched else ())):
        exports.pop(name, None)
    is_alone = (os.environ | exports).get("NNODES") in (None, "1")
    for name in [name for name, value in exports.items() if value and UNKNOWN in value]:
        if name.endswith("_NUM_THREADS") or (is_alone and name in RENDEZVOUS_VARIABLES):  # no result depends on these
            del exports[name]
    return exports


def _resolve_paths(folder: str, options: dict[str, Any]) -> dict[str, Any]:
    """Makes the options' paths absolute, if the script has changed its folder."""
    require_known("the folder in which the command runs", folder)
    if os.path.realpath(folder) == os.getcwd():
        return options

    def absolute(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(name, each) for each in value]
        if not isinstance(value, str) or value[:1] in ("", "#", ":"):
            return value
        # A value that names no file there may be a hub id. A dataset may end in `#rows` or `:subset`.
        is_path = name in ("output_dir", "save") or os.path.exists(os.path.join(folder, re.split("[#:]", value)[0]))
        return os.path.join(folder, value) if is_path else value

    return {name: absolute(name, value) if name in _PATH_OPTIONS else value for name, value in options.items()}


def parse_flags(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the words before the first flag, and the flags' values. A later flag overrides an earlier one."""
    leading: list[str] = []
    texts, last = dict[str, list[str]](), leading
    for word in words:
        if flag := _FLAG.fullmatch(word):
            last = texts[flag[1].replace("-", "_")] = [] if flag[2] is None else [flag[2]]
        else:
            last.append(word)
    return leading, {name: parse_value(each) for name, each in texts.items()}


def parse_value(texts: Sequence[str]) -> Any:
    """Converts the words after a flag: none is True, one is a string or None, and several are a list."""
    if len(texts) != 1:
        return list(texts) or True
    return None if texts[0] in ("null", "None") else texts[0]


def flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    """Merges in the Ray launcher's sections, and the environment variables that are options."""
    flat = {name: value for name, value in options.items() if name not in ("train", "rollout")}
    for section in ("rollout", "train"):
        if isinstance(inner := options.get(section), Mapping):
            flat |= {f"{section}.gpus" if name == "gpus" else name: value for name, value in inner.items()}
    if isinstance(flat.get("teacher"), Mapping):
        flat |= {f"teacher.{name}": value for name, value in flat.pop("teacher").items()}
    variables = os.environ | changed_variables(flat["ENV"] if isinstance(flat.get("ENV"), dict) else {})
    return flat | {name: variables[name] for name in _VARIABLES if variables.get(name) is not None}


def _words_after(verb: str, words: list[str]) -> list[str] | None:
    for at, word in enumerate(words):
        if word.endswith((f"cli/{verb}.py", f"cli.{verb}")):
            return words[at + 1 :]
        if (os.path.basename(word) in _LAUNCHERS or word.endswith("cli/main.py")) and words[at + 1 : at + 2] == [verb]:
            return words[at + 2 :]
    return None
