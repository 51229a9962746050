"""The dialects that covey knows, and recognising and reading a config in any of them."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from covey.compat import fast_llm
from covey.compat.axolotl.translate import AXOLOTL
from covey.compat.easydel.translate import EASYDEL
from covey.compat.reader import Exports, changed_variables
from covey.compat.swift import command
from covey.compat.swift.translate import SWIFT
from covey.compat.translation import Dialect
from covey.compat.trl.translate import TRL
from covey.config import runfile
from covey.errors import InputError
from covey.text_files import read_text

DIALECTS = {"swift": SWIFT, "trl": TRL, "axolotl": AXOLOTL, "easydel": EASYDEL, "fastllm": fast_llm.FAST_LLM}
_SCRIPT = re.compile(r"\A\s*(#!|--\w)|^[^#\n]*\b(swift|megatron|swift\.cli\.main) +(rlhf|rollout)\b", re.MULTILINE)


class Config(NamedTuple):
    """A config file's dialect, and its options by name."""

    dialect: Dialect
    options: dict[str, Any]


def read(file: Path, verb: str = "rlhf") -> Config | None:
    """Reads another tool's config, or returns None for a run file. `verb` is the ms-swift command to look for."""
    if _is_script(file):
        return Config(SWIFT, read_swift(file, verb))
    keys = runfile.read(file, repeats=True)
    process_count = {name: os.environ[name] for name in ["NPROC_PER_NODE"] if name in os.environ}
    flat = dict(_dotted_items(keys, ""))
    if "rlhf_type" in keys:
        return Config(SWIFT, command.flatten(keys))
    if "base_model" in keys:
        return Config(AXOLOTL, _lift_sections(_lift_sections(keys, "trl", "vllm"), "trl.vllm") | process_count)
    if "model_name_or_path" in keys or ("model" not in keys and keys.keys() & {"dataset_name", "num_generations"}):
        return Config(TRL, keys | process_count)
    if "trainer.trainer_type" in flat or "model.name_or_path" in flat:
        lifted = _lift_sections(keys, "trainer", "model")
        return Config(EASYDEL, {name.removeprefix("trainer."): value for name, value in lifted.items()})
    if (options := fast_llm.find_options(flat)) is not None:
        return Config(fast_llm.FAST_LLM, options)
    return None


def read_swift(file: Path | None, verb: str) -> dict[str, Any]:
    """Reads ms-swift's options from a YAML file, or from the `swift <verb>` command of a script."""
    if file is None or not _is_script(file):
        return command.flatten(runfile.read(file, repeats=True) if file else {})
    try:
        options = command.parse_script(read_text(file), verb, file)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    config = runfile.read(Path(str(options.pop("config"))), repeats=True) if "config" in options else {}
    if "ENV" in options and isinstance(config.get("ENV"), dict):
        options["ENV"] = Exports(changed_variables(config["ENV"]) | options["ENV"])
    return command.flatten(config | options)


def _is_script(file: Path) -> bool:
    suffix = file.suffix.lower()
    if not file.is_file() or suffix in (".yaml", ".yml", ".json") or file.stat().st_size > runfile.MOST_BYTES:
        return False
    return suffix in (".sh", ".bash") or bool(_SCRIPT.search(read_text(file)))


def _lift_sections(keys: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    """Moves the keys of the named sections to the top level, as `section.key`."""
    lifted = {name: value for name, value in keys.items() if not (name in sections and isinstance(value, dict | None))}
    for section in sections:
        if isinstance(keys.get(section), dict):
            lifted |= {f"{section}.{name}": value for name, value in keys[section].items()}
    return lifted


def _dotted_items(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _dotted_items(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
