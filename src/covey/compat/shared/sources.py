"""Datasets that are described as `datasets.load_dataset` takes them."""

import glob
import os
from typing import Any

from covey.compat.reader import OptionReader, present

_BUILDERS = ("json", "jsonl", "csv", "parquet", "text", "arrow")


def entries(sheet: OptionReader, role: str, given: Any) -> list[dict[str, Any]]:
    if isinstance(given or [], list) and all(isinstance(each, dict) for each in given or ()):
        return [dict(each) for each in given or ()]
    sheet.refuse(role, "its datasets must be a list of mappings.")
    return []


def sources(sheet: OptionReader, role: str, entry: Any, others: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """For one `{path, name, split, data_files, data_dir}`. The caller reads the `others`."""
    entry = {key: value for key, value in entry.items() if value is not None} if isinstance(entry, dict) else {}
    if "path" not in entry:
        sheet.refuse(role, "each dataset needs a path.")
        return []
    for key in entry.keys() - {"path", "name", "split", "data_files", "data_dir", *others}:
        sheet.refuse(role, f"covey does not know a dataset's `{key}`.")
    path, files, split = str(entry["path"]), entry.get("data_files"), entry.get("split")
    if not files:
        return [present(path=path, subset=entry.get("name") or entry.get("data_dir"), split=split)]
    if isinstance(files, dict):
        name, bracket, rest = (split or "train").partition("[")
        files, split = files.get(name, []), f"train[{rest}" if bracket else None
    if not isinstance(files, str) and not (isinstance(files, list) and all(isinstance(each, str) for each in files)):
        sheet.refuse(role, "data_files must name a file, or list several.")
        return []
    folder = "" if path in _BUILDERS else path
    if folder and sheet.is_live and not os.path.isdir(folder) and "data" not in sheet.overrides:
        sheet.refuse(role, f"data_files must be on this machine. Download those of {path}, and name their folder.")
    patterns = [
        os.path.join(folder, entry.get("data_dir", ""), each) for each in ([files] if isinstance(files, str) else files)
    ]
    return [present(path=file, split=split) for each in patterns for file in sorted(glob.glob(each)) or [each]]


def holdout(amount: float | None) -> float | None:
    return (amount if amount < 1 else int(amount)) if amount else None


def used_columns(sheet: OptionReader) -> dict[str, Any]:
    return {"transform": "covey.compat.transforms.only_the_prompt"} if sheet["remove_unused_columns"] else {}
