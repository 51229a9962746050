"""Reads a source's rows as they are stored: finds its files or objects, and picks the reader for each."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any

from covey.data import splits
from covey.data.columns import PROMPTS, fold_name
from covey.data.generated import read_generated
from covey.data.readers import csv_rows, json_rows, objects, workbook_rows
from covey.data.readers.arrow import ArrowRow, read_parquet
from covey.data.source import Data
from covey.errors import InputError, short_repr, suggest
from covey.notices import warn_unread
from covey.records import Row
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
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")
_HIDDEN = (".", "~$")  # the second is Excel's lock on an open workbook


def read_source(data: Data, defaults: Sequence[str]) -> Iterator[tuple[str, Row, Path]]:
    """Yields `(where, row, folder)`: the row's location for messages, the row, and the base of its relative paths.

    Without `data.split`, it reads the first of the splits `defaults` that the source has.
    """
    for piece in splits.parse_slices(data.split):
        if piece.needs_size and data.lacks_length:
            raise InputError("split: a stream has no length, so slice it by counts from its start: train[:1000].")
        size = sum(1 for _ in _read_split(data, piece.split, defaults)) if piece.needs_size else 0
        for where, row, folder in islice(_read_split(data, piece.split, defaults), *piece.bounds(size)):
            if not isinstance(row, Mapping):
                raise InputError(
                    f'{where}: a row must be an object such as {{"prompt": "..."}}, not {short_repr(row)}.'
                )
            yield where, row if isinstance(row, ArrowRow) else dict(row), folder


def _read_split(data: Data, split: str, defaults: Sequence[str]) -> Iterator[tuple[str, Any, Path]]:
    rows, name, folder, subset = data.path, None, Path.cwd(), data.subset
    if data.kind:
        yield from ((where, row, folder) for where, row in read_generated(data, split, defaults))
        return
    if isinstance(rows, str):
        name, path = rows, Path(rows)
        if not (path.is_absolute() or path.exists()):
            rows, subset = objects.load_from_hub(name, subset, data.stream), None
        elif objects.is_saved_dataset(path):
            unread = [file for file in _list_files(path) if _holds_rows(file) and file.name not in _SAVED_DATASET_FILES]
            warn_unread(path, unread, "the folder is a saved dataset, and only that is read.")
            rows, folder = objects.load_from_disk(path), path
        else:
            yield from _read_files(data, path.absolute(), split, defaults)
            return
    for key, value in {"subset": subset, "encoding": data.encoding}.items():
        if value is not None:
            raise InputError(f"{key} has no effect on {data.label}. Leave it out.")
    if isinstance(rows, Mapping):
        if not all(isinstance(each, Sized) or hasattr(each, "__iter__") for each in rows.values()):
            raise InputError(f"Data must be rows, or splits of rows by name, not {short_repr(rows)}.")
        split = splits.choose(split, rows, defaults, data.label)
        rows, name = rows[split], f"{name} {split}" if name else split
    else:
        splits.choose(split, ["train"], defaults, data.label)
    yield from ((where, row, folder) for where, row in objects.read(rows, name))


def _read_files(data: Data, path: Path, split: str, defaults: Sequence[str]) -> Iterator[tuple[str, Any, Path]]:
    paths, sheet = [path], data.subset
    if path.is_dir():
        paths, sheet = _find_files(path, data.subset, split, defaults), None
        split, defaults = "", [split] if split else defaults  # a workbook in it need not name the split again
    elif not _is_workbook(path):
        if data.subset is not None:
            raise InputError(f"subset has no effect on the single file {path}. Leave it out.")
        splits.choose(split, ["train"], defaults, str(path))
    if data.encoding and all(_is_workbook(file) or _suffix(file) == ".parquet" for file in paths):
        raise InputError(
            f"encoding has no effect on {path}: Parquet and Excel files have none to choose. Leave it out."
        )
    for file in paths:
        # A transform may make the prompt from any column, and a cell that reads "input" must not pass for the header.
        is_free = data.transform is not None and ".json" not in file.name.lower()
        prompts = {*map(fold_name, data.columns), *(() if is_free else PROMPTS)}
        if _is_workbook(file):
            rows = workbook_rows.read(file, prompts, sheet=sheet, split=split, defaults=defaults)
        elif _suffix(file) == ".parquet":
            rows = read_parquet(file)
        else:
            rows = _read_text_file(file, data.encoding, prompts)
        folder = file.parent
        yield from ((where, row, folder) for where, row in rows)


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in _WORKBOOKS


def _read_text_file(path: Path, encoding: str | None, prompts: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Reads a file as JSON or as a table. `prompts` are the column names that could hold a prompt."""
    with open_text(path, encoding) as text:
        start = text.read(1000)
        text.seek(0)
        is_json = _suffix(path) in _JSON or (_suffix(path) not in _TABLES and start.lstrip().startswith(("{", "[")))
        yield from (json_rows if is_json else csv_rows).read(text, str(path), prompts)


def _find_files(folder: Path, subset: str | None, split: str, defaults: Sequence[str]) -> list[Path]:
    """Finds the data files of one split, at any depth, and warns of every other file that could hold rows."""
    if subset is not None:
        if not (folder / subset).is_dir():
            offered = [path.name for path in folder.iterdir() if path.is_dir()]
            raise InputError(f"subset: {folder} has no folder '{subset}'. {suggest(subset, offered)}")
        folder /= subset
    listed = _list_files(folder)
    warn_unread(folder, [path for path in listed if not _holds_rows(path)], f"a folder is read for {_FORMATS} files.")
    if not (every := list(filter(_holds_rows, listed))):
        raise InputError(f"There is no {_FORMATS} file in {folder}.")
    found = splits.select(every, split, defaults, str(folder))
    subsets = sorted({path.parts[0] for path in found if path.parent.name})
    if len(subsets) > 1 and splits.are_divided(every, split):
        raise InputError(f"{folder} has this split in {', '.join(subsets)}. Choose one with `subset`.")
    stems: dict[Path, Path] = {}
    for path in sorted(found, key=_is_workbook):
        other = stems.setdefault(path.with_name(path.name.removesuffix(".gz")).with_suffix(""), path)
        if _is_workbook(path) and not _is_workbook(other):
            warn_unread(folder, [path], f"{other} has the same name, and is taken to be its export.")
            found.remove(path)
        elif other != path:
            raise InputError(f"{folder} has {other} and {path}, which may hold the same rows. Name the files to read.")
    return [folder / path for path in found]


def _list_files(folder: Path) -> list[Path]:
    """Lists the files that could be data, relative to the folder. A folder with several links is listed once."""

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
    return sorted(found, key=_natural_key)


def _holds_rows(path: Path) -> bool:
    return _suffix(path) in (*_JSON, *_TABLES, ".parquet") or _is_workbook(path)


def _natural_key(path: Path) -> list[str]:
    """Sorts part-2 before part-10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
