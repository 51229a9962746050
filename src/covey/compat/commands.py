"""What the command line does with other tools' configs: runs them, converts them, and lists their options."""

import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

from covey.compat import art_options
from covey.compat.dialects import DIALECTS, read, read_swift
from covey.compat.options import find
from covey.compat.swift.command import RENDEZVOUS_VARIABLES, parse_value
from covey.compat.translation import Translation
from covey.config import flags
from covey.errors import InputError

if TYPE_CHECKING:
    from covey.config.settings import Run

_TABLES = {name: (each.title, each.options) for name, each in DIALECTS.items()} | {"art": ("ART", art_options.OPTIONS)}


def translate_args(
    words: Sequence[str], schema: type, verb: str = "rlhf", is_swift: bool = False, is_live: bool = True
) -> Translation | None:
    """Translates a command's config and flags, or returns None for a run file. Flags may be keys of `schema` too."""
    file, given = flags.split(words)
    for flag in [flag for flag in given if flag[0] == "config" and file is None and len(flag[1]) == 1]:
        file = Path(flag[1][0])
        given.remove(flag)
    naming = [flag for flag in given if flag[0].replace("_", "-") == "leave-out"]
    if not all(texts for _, texts in naming):
        raise InputError("--leave-out needs the names of the options to leave out.")
    leave_out = list(dict.fromkeys(name for _, texts in naming for text in texts for name in text.split(",") if name))
    if is_swift:
        dialect, options = DIALECTS["swift"], read_swift(file, verb)
    elif file and not file.is_dir() and (config := read(file, verb)):
        dialect, options = config
    elif naming:
        raise InputError("--leave-out is for other tools' configs. To unset a key of a run file, give it as null.")
    else:
        return None
    overrides, keys = list[flags.Flag](), {each.name for each in fields(schema)}
    for name, texts in (flag for flag in given if flag not in naming):
        spelt = name.replace("-", "_").removeprefix("trainer.")
        if not texts and not find(dialect.options, spelt) and spelt.startswith("no_"):
            spelt, texts = spelt.removeprefix("no_"), ["false"]  # as transformers turns a switch off
        option = find(dialect.options, spelt)
        if spelt.partition(".")[0] in keys and not (option and option.status == "honoured"):
            overrides.append((name, texts))
        else:
            options[spelt] = parse_value(texts)
    settings = flags.to_settings(overrides, schema)
    return dialect.translate(options, settings, is_live, serves=verb == "rollout", leave_out=leave_out)


def load_run(translation: Translation) -> "Run":
    """Accepts a translation, prints its summary on rank 0, and builds the run's settings."""
    from covey.observe.console import Console

    translation.accept()
    translation.print_summary(Console(quiet=os.environ.get("RANK", "0") != "0"))
    return translation.to_run()


def relaunch_with_torchrun(translation: Translation) -> None:
    """Replaces this process by torchrun, as ms-swift does, if NPROC_PER_NODE asks for several and the GPUs exist."""
    translation.accept()
    wanted, machines = (os.environ.get(name, "1") for name in ("NPROC_PER_NODE", "NNODES"))
    if "LOCAL_RANK" in os.environ or (wanted, machines) == ("1", "1") or not wanted.isdigit():
        return
    import torch

    if torch.cuda.device_count() < int(wanted):
        translation.remarks.append(f"This machine has fewer than {wanted} GPUs, so one process takes the whole batch.")
        return
    options = {"nproc-per-node": wanted, "nnodes": machines}
    options |= {name.lower().replace("_", "-"): os.environ.get(name, "") for name in RENDEZVOUS_VARIABLES}
    launcher = ["-m", "torch.distributed.run", *(f"--{name}={value}" for name, value in options.items() if value)]
    os.execv(sys.executable, [sys.executable, *launcher, "-m", "covey", *sys.argv[1:]])


def require_run_file(file: Path | None, command: str) -> None:
    """Raises if the file is another tool's config, which `covey <command>` does not read."""
    if file and file.is_file() and (config := read(file)):
        title = config.dialect.title
        raise InputError(f"{file} is {title}'s. Run `covey {command}` on what `covey convert` makes of it.")


def convert(words: Sequence[str], schema: type) -> str:
    """Returns the text of a run file for the config and flags that `words` give."""
    translation = translate_args(words, schema, is_live=False)
    if translation is None:
        raise InputError(
            "Name a config of ms-swift (YAML or a script), TRL, open-r1, Axolotl, EasyDeL or Fast-LLM. Each is known "
            "by the keys rlhf_type, model_name_or_path, base_model, trainer.trainer_type and grpo."
        )
    return translation.to_run_file()


def option_records() -> list[dict[str, str]]:
    """Lists every option of every other tool, with its status and the keys that it maps to."""
    return [
        {"dialect": dialect, "option": each.name, "status": each.status, "maps_to": each.maps_to, "note": each.note}
        for dialect, (_, options) in _TABLES.items()
        for each in sorted(options.values(), key=lambda option: option.name.lower())
    ]


def options_markdown() -> str:
    """Writes the manual's page of options. Those with the same outcome share a line."""
    lines = [
        "# Other tools' options",
        "",
        "Written by `covey options --markdown`. [Migrating](migrating.md) says how to run a config, and where covey's",
        "result differs on purpose. A refused option is accepted while it is off, or at the value that changes",
        "nothing. `*` stands for any ending.",
    ]
    outcome = itemgetter("status", "maps_to", "note")
    records = sorted(option_records(), key=outcome)
    for dialect, (title, _) in _TABLES.items():
        lines += ["", f"## {title}", "", "| Options | Status | Maps to | Note |", "|---|---|---|---|"]
        for (status, key, note), alike in groupby((each for each in records if each["dialect"] == dialect), outcome):
            names = ", ".join(f"`{each['option']}`" for each in alike)
            lines.append(f"| {names} | {status.replace('_', ' ')} | {key} | {note} |")
    return "\n".join(lines) + "\n"
