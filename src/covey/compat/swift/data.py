"""ms-swift's datasets, teachers and demonstrations."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey import parts
from covey.compat.reader import OptionReader, present
from covey.compat.shared.batches import Batches
from covey.compat.shared.model import adapter
from covey.data.normalize import load_rows
from covey.data.rows import TRAIN_SPLITS
from covey.data.source import Data
from covey.errors import InputError
from covey.text_files import read_text

_SOURCE = re.compile(r"(?:(?P<hub>hf|ms)::)?(?P<path>.+?)(?::(?P<subsets>[^:\\]+?))?(?:#(?P<rows>\d+))?", re.I)
# ModelScope's ids, where the same rows have another on the Hugging Face hub.
_MIRRORS = {
    "modelscope/gsm8k": {"path": "openai/gsm8k", "subset": "main"},
    "AI-ModelScope/clevr_cogen_a_train": {"path": "leonardPKU/clevr_cogen_a_train"},
}
_STRATEGIES = {"left": "cut", "delete": "skip", "raise": "refuse"}
_PRIVILEGED = "teacher_prompt"
_MU = {"warmup": "warmup_steps", "decay": "decay_steps", "weight": "peak", "final_weight": "valley"}


def data(sheet: OptionReader) -> dict[str, Any]:
    """Always a list of sources, whose rows so gain the column `dataset`."""
    listed, limit = sources(sheet, "dataset"), sheet["max_prompt_length"]
    sheet.mark_no_effect("only a single dataset is streamed", "streaming")
    is_stream = len(listed) == 1 and sheet["streaming"]
    thinking, prefix = sheet["enable_thinking"], sheet["response_prefix"]
    return present(
        **listed[0] | {"stream": True} if is_stream else {"path": listed or None},
        columns=sheet["columns"],
        chat=True,
        system=_system(sheet),
        template_args=None if thinking is None else {"enable_thinking": thinking},
        response_prefix=prefix.replace("\\n", "\n") if prefix else None,
        max_prompt_tokens=limit,
        overlong=sheet.choice("truncation_strategy", _STRATEGIES) if limit else None,
    )


def sources(sheet: OptionReader, role: str) -> list[dict[str, Any]]:
    """Each is written `[hf::|ms::]id-or-path[:subset/subset][#rows]`."""
    found: list[dict[str, Any]] = []
    for text in filter(None, sheet[role]):
        match = _SOURCE.fullmatch(text)
        if match is None or os.path.exists(text):
            found.append({"path": text})
            continue
        if (match["hub"] or "").lower() == "ms" and match["path"] not in _MIRRORS:
            sheet.refuse(role, f"covey cannot reach ModelScope. Download {match['path']}, and name its folder.")
        subsets = match["subsets"].split("/") if match["subsets"] else [None]
        rows = -(-int(match["rows"]) // len(subsets)) if match["rows"] else None
        source = _MIRRORS.get(match["path"], {"path": match["path"]})
        found += [source | present(subset=subset, rows=rows, repeat=rows and True) for subset in subsets]
    return found


def _system(sheet: OptionReader) -> str | None:
    if "system" in parts.as_mapping(sheet.overrides.get("data"), "path") or (text := sheet["system"]) is None:
        return None
    if not text.endswith(".txt"):
        return str(text.replace("\\n", "\n"))
    try:
        return read_text(Path(text))
    except InputError as error:
        sheet.refuse("system", str(error))
        return None


def teachers(sheet: OptionReader, rows: dict[str, Any], has_rewards: bool) -> list[dict[str, Any]]:
    local, servers = sheet["teacher_model"], sheet["teacher_model_server"]
    if local and servers:
        sheet.refuse("teacher_model_server", "give it or teacher_model, not both.")
    listed = [present(model=local, adapter=adapter(sheet, "teacher_adapters"))] if local else []
    listed = listed or (_servers(sheet, servers) if servers else [])
    if _has_privileged_prompts(sheet, rows) if sheet.is_live else not (listed or has_rewards):
        return [each | {"prompt": _PRIVILEGED} for each in listed or [{}]]
    return listed


def _servers(sheet: OptionReader, given: Any) -> list[dict[str, Any]]:
    try:
        entries = json.loads(given) if isinstance(given, str) and given.lstrip().startswith("[") else given
        if isinstance(entries, str) or len(entries) == 1:
            return [{"url": entries if isinstance(entries, str) else entries[0]["url"]}]
        tagged = {entry["url"]: list(map(str, entry["tags"])) for entry in entries}
    except (ValueError, LookupError, TypeError):
        sheet.refuse("teacher_model_server", 'it must be a URL, or a list of {"url": ..., "tags": [...]}.')
        return []
    tags, column = [tag for each in tagged.values() for tag in each], sheet["teacher_tag_key"]
    if len(set(tags)) < len(tags) or not all(tagged.values()):
        sheet.refuse("teacher_model_server", "each server needs tags of its own.")
    spelt = _as_in_rows if column == "dataset" else str
    return [{"url": url, "when": {column: list(map(spelt, own))}} for url, own in tagged.items()]


def _as_in_rows(source: str) -> str:
    return str(parts.PathField().resolve(_MIRRORS.get(source, {"path": source})["path"]))


def _has_privileged_prompts(sheet: OptionReader, rows: dict[str, Any]) -> bool:
    """What is wrong with the data is told later, by the plan."""
    with suppress(InputError, StopIteration):
        first = parts.build(Data, parts.overlay(rows, sheet.overrides.get("data") or {})).members[0]
        return bool(next(load_rows(first, TRAIN_SPLITS, set()))[1].get(_PRIVILEGED))
    return False


def demonstrations(sheet: OptionReader, batches: Batches) -> dict[str, Any]:
    if not (listed := sources(sheet, "chord_sft_dataset")):
        return {}
    roles = {key: f"chord_mu_{name}" for key, name in _MU.items()}
    for role in (*roles.values(), "chord_sft_per_device_train_batch_size"):
        if sheet[role] is None:
            sheet.refuse(role, "CHORD needs it.")
    return present(
        data={"path": listed},
        rows_per_update=(sheet["chord_sft_per_device_train_batch_size"] or 1) * batches.micro_batches,
        token_weights=sheet["chord_enable_phi_function"] or None,
        **{key: sheet[role] for key, role in roles.items()},
    )
