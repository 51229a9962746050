"""Rows in files and folders."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from covey.data import json_rows, splits, table_rows
from covey.data.text import open_text
from covey.errors import InputError, first_line, suggest

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_ENDINGS = {"train": "ing", "test": "ing", "eval": "uation"}
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json")


def read(path: Path, encoding: str | None, prompts: Collection[str]) -> Iterator[tuple[str, Any]]:
    """`prompts` are the column names that could hold a prompt, by which a header is told from a title."""
    if _suffix(path) == ".parquet":
        if encoding:
            raise InputError(f"encoding: {path} is Parquet, which has none to choose. Leave it out.")
        yield from _parquet(path)
        return
    with open_text(path, encoding) as text:
        start = text.read(1000)
        text.seek(0)
        is_json = _suffix(path) in _JSON or (_suffix(path) not in _TABLES and start.lstrip().startswith(("{", "[")))
        yield from (json_rows if is_json else table_rows).read(text, str(path), prompts)


def in_folder(folder: Path, subset: str | None, split: str, usual: Sequence[str]) -> list[Path]:
    """The files of one split, known by a word in their path. If none has such a word, all the files."""
    if subset is not None:
        if not (folder / subset).is_dir():
            offered = [path.name for path in folder.iterdir() if path.is_dir()]
            raise InputError(f"subset: {folder} has no folder '{subset}'. {suggest(subset, offered)}")
        folder /= subset
    found = [path.relative_to(folder) for path in folder.rglob("*") if _holds_rows(path)]
    found = sorted((path for path in found if not any(p.startswith((".", "~$")) for p in path.parts)), key=_natural)
    if not found:
        raise InputError(f"There is no JSON Lines, JSON, CSV, TSV or Parquet file in {folder}.")
    by_split: dict[str, list[Path]] = {}
    for path in found:
        by_split.setdefault(_split_of(path, split), []).append(path)
    unmarked = by_split.pop("", [])
    if by_split:
        if unmarked and not split and not by_split.keys() & set(usual):
            raise InputError(
                f"{folder} has no split '{usual[0]}', but {unmarked[0]} and {next(iter(by_split.values()))[0]}. "
                "Name the files to read, or choose with `split`."
            )
        found = by_split[splits.choose(split, by_split, usual, str(folder))]
        if len(subsets := sorted({path.parts[0] for path in found if path.parent.name})) > 1:
            raise InputError(f"{folder} has this split in {', '.join(subsets)}. Choose one with `subset`.")
    else:
        splits.choose(split, ["train"], usual, str(folder))
    stems: dict[Path, Path] = {}
    for path in found:
        if (other := stems.setdefault(path.with_name(path.name.removesuffix(".gz")).with_suffix(""), path)) != path:
            raise InputError(f"{folder} has {other} and {path}, which may hold the same rows. Name the files to read.")
    return [folder / path for path in found]


def _split_of(path: Path, asked: str) -> str:
    """A folder that is named just as a split settles it. Otherwise the file's name does, or the nearest folder's."""
    names = list(filter(None, (asked, *_SPLITS)))
    parts = [part.lower() for part in reversed(path.parts)]
    for part, name in product([*(part for part in parts if part in names), *parts], names):
        if re.search(rf"(?<![a-z]){re.escape(name.lower())}({_ENDINGS.get(name, '')})?(data)?(set)?(?![a-z])", part):
            return name
    return ""


def _holds_rows(path: Path) -> bool:
    return _suffix(path) in (*_JSON, *_TABLES, ".parquet") and path.name not in _NOT_ROWS and path.is_file()


def _natural(path: Path) -> list[str]:
    """Puts part-2 before part-10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None
