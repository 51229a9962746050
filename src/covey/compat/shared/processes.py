"""DeepSpeed, FSDP and accelerate settings."""

import re
from pathlib import Path
from typing import Any

from covey.compat.reader import OptionReader
from covey.config import runfile
from covey.errors import InputError


def accelerate_settings(sheet: OptionReader) -> dict[str, Any]:
    try:
        return runfile.read(Path(file), repeats=True) if (file := sheet["accelerate_config"]) else {}
    except InputError as error:
        sheet.refuse("accelerate_config", str(error))
        return {}


def parallel(sheet: OptionReader) -> dict[str, Any]:
    launcher = accelerate_settings(sheet)
    nested = launcher.get("deepspeed_config") or {}
    if isinstance(named := sheet["deepspeed"], str) and _stage(named) is None:
        sheet.refuse("deepspeed", "it is no preset such as zero2, and no file with a ZeRO stage. Leave it out.")
    reasons = [
        _stage(sheet["deepspeed"] or nested.get("deepspeed_config_file")) == 3,
        str(nested.get("zero_stage")) == "3",
        launcher.get("distributed_type") == "FSDP",
        sheet["fsdp"] and str(sheet["fsdp"]).lower() != "false" and "no_shard" not in str(sheet["fsdp"]),
        max(sheet.every("model_parallel_size"), default=1) > 1,
    ]
    return {"parallel": "fsdp"} if any(reasons) else {}


def _stage(deepspeed: Any) -> int | None:
    """A preset, a file or its content. A file that is not here, as those of the peer's own, goes by its name."""
    text = str(deepspeed)
    if isinstance(deepspeed, str) and len(text) < 1000 and "{" not in text and Path(text).is_file():
        text = Path(text).read_text(errors="replace")
    found = re.search(r"""["']stage["']\s*:\s*(\d)""", text) or re.search(r"(?i)(?:zero|stage|\bz|_z)[-_]?(\d)", text)
    return int(found[1]) if found else None
