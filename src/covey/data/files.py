"""Rows in files and folders."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from covey.data import json_rows, splits, table_rows
from covey.data.arrow import ArrowRow, types_of
from covey.errors import InputError, first_line, suggest
from covey.notices import warn_unread
from covey.text_files import open_text

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or Excel"
# What lies beside data and holds no rows: its description, the images that rows name, and the system's own files.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json|thumbs\.db|desktop\.ini"
    r"|.*\.(png|jpe?g|gif|webp|bmp|tiff?|pyc?|sh|ya?ml)",
    re.IGNORECASE,
)
_HIDDEN = (".", "~$")  # the second is Excel's lock on an open workbook


def is_workbook(path: Path) -> bool:
    """Whether the file is named as an Excel or OpenDocument workbook."""
    return path.suffix.lower() in _WORKBOOKS


def is_text(path: Path) -> bool:
    """Whether the file is read as text, and so has an encoding."""
    return not is_workbook(path) and _suffix(path) != ".parquet"


def read(path: Path, encoding: str | None, prompts: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The rows of a text or Parquet file. `prompts` are the column names that could hold a prompt."""
    if _suffix(path) == ".parquet":
        yield from _parquet(path)
        return
    with open_text(path, encoding) as text:
        start = text.read(1000)
        text.seek(0)
        is_json = _suffix(path) in _JSON or (_suffix(path) not in _TABLES and start.lstrip().startswith(("{", "[")))
        yield from (json_rows if is_json else table_rows).read(text, str(path), prompts)


def in_folder(folder: Path, subset: str | None, split: str, usual: Sequence[str]) -> list[Path]:
    """The data files of one split, at any depth. Every other file that could hold rows is reported."""
    if subset is not None:
        if not (folder / subset).is_dir():
            offered = [path.name for path in folder.iterdir() if path.is_dir()]
            raise InputError(f"subset: {folder} has no folder '{subset}'. {suggest(subset, offered)}")
        folder /= subset
    listed = _listed(folder)
    warn_unread(folder, [path for path in listed if not _holds_rows(path)], f"a folder is read for {_FORMATS} files.")
    if not (every := list(filter(_holds_rows, listed))):
        raise InputError(f"There is no {_FORMATS} file in {folder}.")
    found = splits.select(every, split, usual, str(folder))
    subsets = sorted({path.parts[0] for path in found if path.parent.name})
    if len(subsets) > 1 and splits.are_divided(every, split):
        raise InputError(f"{folder} has this split in {', '.join(subsets)}. Choose one with `subset`.")
    stems: dict[Path, Path] = {}
    for path in sorted(found, key=is_workbook):
        other = stems.setdefault(path.with_name(path.name.removesuffix(".gz")).with_suffix(""), path)
        if is_workbook(path) and not is_workbook(other):
            warn_unread(folder, [path], f"{other} has the same name, and is taken to be its export.")
            found.remove(path)
        elif other != path:
            raise InputError(f"{folder} has {other} and {path}, which may hold the same rows. Name the files to read.")
    return [folder / path for path in found]


def notify_beside_saved_dataset(folder: Path) -> None:
    """Reports the data files that were put in a folder of `save_to_disk`."""
    own = ("state.json", "dataset_dict.json")
    unread = [path for path in _listed(folder) if _holds_rows(path) and path.name not in own]
    warn_unread(folder, unread, "the folder is a saved dataset, and only that is read.")


def _listed(folder: Path) -> list[Path]:
    """The files that could be data, relative to the folder. A folder that several links lead to is listed once."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    found: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
        names = [name for name in names if not (name.startswith(_HIDDEN) or _NOT_DATA.fullmatch(name))]
        found += [Path(parent, name).relative_to(folder) for name in names]
    return sorted(found, key=_natural)


def _holds_rows(path: Path) -> bool:
    return _suffix(path) in (*_JSON, *_TABLES, ".parquet") or is_workbook(path)


def _natural(path: Path) -> list[str]:
    """Puts part-2 before part-10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            types = types_of(file.schema_arrow)
            rows = (ArrowRow(row, types) for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None
