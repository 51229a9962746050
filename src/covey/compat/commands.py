"""Every option of the other tools, and what becomes of it."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.compat import art_options, dialects
from covey.compat.dialects import DIALECTS
from covey.compat.options import find
from covey.compat.swift.command import value_of
from covey.compat.translation import Translation
from covey.config import flags
from covey.errors import InputError

if TYPE_CHECKING:
    from covey.config.settings import Run


def translate_args(
    words: Sequence[str], schema: type, verb: str = "rlhf", is_swift: bool = False, is_live: bool = True
) -> Translation | None:
    """None for a run file of covey's own. A flag may be the other tool's option, or a key of `schema`."""
    file, given = flags.split(words)
    for flag in [flag for flag in given if flag[0] == "config" and file is None and len(flag[1]) == 1]:
        file = Path(flag[1][0])
        given.remove(flag)
    if is_swift:
        config: dialects.Config | None = dialects.Config(dialects.DIALECTS["swift"], dialects.swift_options(file, verb))
    else:
        config = dialects.read(file, verb) if file and not file.is_dir() else None
    if config is None:
        return None
    ours, options, keys = list[flags.Flag](), dict(config.options), {each.name for each in fields(schema)}
    for name, texts in given:
        spelt = name.replace("-", "_").removeprefix("trainer.")
        if not texts and not find(config.dialect.options, spelt) and spelt.startswith("no_"):
            spelt, texts = spelt.removeprefix("no_"), ["false"]  # as transformers turns a switch off
        option = find(config.dialect.options, spelt)
        if spelt.partition(".")[0] in keys and not (option and option.status == "honoured"):
            ours.append((name, texts))
        else:
            options[spelt] = value_of(texts)
    return config.dialect.translate(options, flags.to_settings(ours, schema), is_live, serves=verb == "rollout")


def load_run(found: Translation) -> "Run":
    from covey.observe.console import Console

    found.accept()
    found.print_summary(Console(quiet=os.environ.get("RANK", "0") != "0"))
    return found.to_run()


def relaunch_with_torchrun(found: Translation) -> None:
    """As ms-swift does, this process becomes torchrun if NPROC_PER_NODE asks for several, given that many GPUs."""
    found.accept()
    wanted, machines = (os.environ.get(name, "1") for name in ("NPROC_PER_NODE", "NNODES"))
    if "LOCAL_RANK" in os.environ or (wanted, machines) == ("1", "1") or not wanted.isdigit():
        return
    import torch

    if torch.cuda.device_count() < int(wanted):
        found.remarks.append(f"This machine has fewer than {wanted} GPUs, so one process takes the whole batch.")
        return
    options: dict[str, Any] = {"nproc-per-node": wanted, "nnodes": machines}
    options |= {
        name.lower().replace("_", "-"): os.environ.get(name) for name in ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
    }
    launcher = ["-m", "torch.distributed.run", *(f"--{name}={value}" for name, value in options.items() if value)]
    os.execv(sys.executable, [sys.executable, *launcher, "-m", "covey", *sys.argv[1:]])


def require_run_file(file: Path | None, command: str) -> None:
    """For the commands that read only covey's own files."""
    if file and file.is_file() and (config := dialects.read(file)):
        raise InputError(
            f"{file} is {config.dialect.title}'s. Run `covey {command}` on what `covey convert` makes of it."
        )


def convert(words: Sequence[str], schema: type) -> str:
    found = translate_args(words, schema, is_live=False)
    if found is None:
        raise InputError(
            "Name a config of ms-swift (YAML or a script), TRL, open-r1, Axolotl, EasyDeL or Fast-LLM. They are told "
            "by the keys rlhf_type, model_name_or_path, base_model, trainer.trainer_type and grpo."
        )
    return found.run_file()


_TABLES = {name: dialect.options for name, dialect in DIALECTS.items()} | {"art": art_options.OPTIONS}
_TITLES = {name: dialect.title for name, dialect in DIALECTS.items()} | {"art": "ART"}


def option_records() -> list[dict[str, str]]:
    return [
        {"dialect": dialect, "option": each.name, "status": each.status, "maps_to": each.maps_to, "note": each.note}
        for dialect, options in _TABLES.items()
        for each in sorted(options.values(), key=lambda option: option.name.lower())
    ]


def options_markdown() -> str:
    """In Markdown."""
    opening = [
        "# Other tools' options",
        "",
        "Written by `covey options --markdown`. [Migrating](migrating.md) says how to run a config, and where covey's",
        "result differs on purpose. A refused option is accepted while it is off. `*` stands for any ending.",
    ]
    return "\n".join([*opening, *(line for dialect in _TABLES for line in _section(dialect))]) + "\n"


def _section(dialect: str) -> Iterator[str]:
    """Options that come to the same thing share a line."""

    def outcome(row: dict[str, str]) -> tuple[str, ...]:
        return row["status"], row["maps_to"], row["note"]

    yield from ("", f"## {_TITLES[dialect]}", "", "| Options | Status | Maps to | Note |", "|---|---|---|---|")
    own = sorted((row for row in option_records() if row["dialect"] == dialect), key=outcome)
    for (status, key, note), alike in groupby(own, outcome):
        names = ", ".join(f"`{row['option']}`" for row in alike)
        yield f"| {names} | {status.replace('_', ' ')} | {key} | {note} |"
