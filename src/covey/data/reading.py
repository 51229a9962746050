"""One source's rows, as they are stored."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any

from covey.data import files, objects, splits, workbook_rows
from covey.data.arrow import ArrowRow
from covey.data.columns import PROMPTS, folded
from covey.data.source import Data
from covey.errors import InputError, short_repr
from covey.records import Row


def read(data: Data, usual: Sequence[str]) -> Iterator[tuple[str, Row, Path]]:
    """Each row, between the words that tell a person where to find it and the folder that its paths start from.

    Without `data.split`, it reads the first of the `usual` splits that the source has.
    """
    for piece in splits.parse(data.split):
        if piece.needs_size and data.lacks_length:
            raise InputError("split: a stream has no length, so slice it by counts from its start: train[:1000].")
        size = sum(1 for _ in _split(data, piece.split, usual)) if piece.needs_size else 0
        for where, row, folder in islice(_split(data, piece.split, usual), *piece.bounds(size)):
            if not isinstance(row, Mapping):
                raise InputError(
                    f'{where}: a row must be an object such as {{"prompt": "..."}}, not {short_repr(row)}.'
                )
            yield where, row if isinstance(row, ArrowRow) else dict(row), folder


def _split(data: Data, split: str, usual: Sequence[str]) -> Iterator[tuple[str, Any, Path]]:
    rows, name, folder, subset = data.path, None, Path.cwd(), data.subset
    if isinstance(rows, str):
        name, path = rows, Path(rows)
        if not (path.is_absolute() or path.exists()):
            rows, subset = objects.from_hub(name, subset, data.stream), None
        elif objects.is_saved_dataset(path):
            files.notify_beside_saved_dataset(path)
            rows, folder = objects.from_disk(path), path
        else:
            yield from _files(data, path.absolute(), split, usual)
            return
    for key, value in {"subset": subset, "encoding": data.encoding}.items():
        if value is not None:
            raise InputError(f"{key} has no effect on {data.name}. Leave it out.")
    if isinstance(rows, Mapping):
        if not all(isinstance(each, Sized) or hasattr(each, "__iter__") for each in rows.values()):
            raise InputError(f"Data must be rows, or splits of rows by name, not {short_repr(rows)}.")
        split = splits.choose(split, rows, usual, data.name)
        rows, name = rows[split], f"{name} {split}" if name else split
    else:
        splits.choose(split, ["train"], usual, data.name)
    yield from ((where, row, folder) for where, row in objects.read(rows, name))


def _files(data: Data, path: Path, split: str, usual: Sequence[str]) -> Iterator[tuple[str, Any, Path]]:
    paths, sheet = [path], data.subset
    if path.is_dir():
        paths, sheet = files.in_folder(path, data.subset, split, usual), None
        split, usual = "", [split] if split else usual  # a workbook in it need not name the split again
    elif not files.is_workbook(path):
        if data.subset is not None:
            raise InputError(f"subset has no effect on the single file {path}. Leave it out.")
        splits.choose(split, ["train"], usual, str(path))
    if data.encoding and not any(map(files.is_text, paths)):
        raise InputError(
            f"encoding has no effect on {path}: Parquet and Excel files have none to choose. Leave it out."
        )
    for file in paths:
        # A transform may make the prompt from any column, and a cell that reads "input" must not pass for the header.
        is_free = data.transform is not None and ".json" not in file.name.lower()
        prompts = {*map(folded, data.columns), *(() if is_free else PROMPTS)}
        if files.is_workbook(file):
            rows = workbook_rows.read(file, prompts, sheet=sheet, split=split, usual=usual)
        else:
            rows = files.read(file, data.encoding, prompts)
        folder = file.parent
        yield from ((where, row, folder) for where, row in rows)
