"""Reads rows from Python objects: lists, iterators, pandas frames, and what `datasets` loads."""

import re
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any

from covey.data.readers.arrow import ArrowRow, column_types
from covey.errors import InputError, first_line, short_repr, user_code

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def load_from_hub(name: str, subset: str | None, stream: bool) -> Any:
    """Loads a dataset from the Hugging Face hub."""
    if name.startswith("<Python"):
        raise InputError(f"The rows were given in Python, as {name}, and are not saved. Pass them again as `data`.")
    if not _HUB_ID.fullmatch(name):
        raise InputError(f'{short_repr(name)} is no file, folder or hub id. A row is written as {{"prompt": "..."}}.')
    import datasets

    try:
        return datasets.load_dataset(name, subset, streaming=stream)
    except Exception as error:  # the hub, the network and each format have errors of their own
        raise InputError(
            f"'{name}' is no file or folder, and cannot be loaded from the hub: {first_line(error)} "
            "(check its name, `subset` and your access)."
        ) from None


def is_saved_dataset(folder: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def load_from_disk(folder: Path) -> Any:
    """Loads a folder that `datasets` wrote with `save_to_disk`."""
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"Cannot load the dataset saved in {folder}: {first_line(error)}") from None


def read(rows: Any, name: str | None) -> Iterator[tuple[str, Any]]:
    """Reads the rows of an iterable or indexable object, which messages call `name`."""
    prefix = f"{name}, " if name else ""
    if not (isinstance(rows, Iterable) or (isinstance(rows, Sized) and hasattr(rows, "__getitem__"))):
        raise InputError(f"Data must be a file, a folder, a hub id or rows, not {short_repr(rows)}.")
    with user_code(f"Reading {name or 'the rows given'}"):
        for number, row in enumerate(_iterate(rows), 1):
            yield f"{prefix}row {number}", row


def _iterate(rows: Any) -> Iterable[Any]:
    libraries = {kind.__module__.partition(".")[0] for kind in type(rows).__mro__}
    if "pandas" in libraries and hasattr(rows, "columns"):
        cells = rows.astype(object).where(rows.notna(), None).itertuples(index=False, name=None)
        lists = ([cell.tolist() if hasattr(cell, "tolist") else cell for cell in row] for row in cells)
        return (dict(zip(rows.columns, row, strict=True)) for row in lists)
    if "datasets" in libraries and isinstance(rows, Sized):
        return _iterate_dataset(rows)
    if "datasets" in libraries and (features := getattr(rows, "features", None)):
        types = column_types(features.arrow_schema, decoded=features)
        return (ArrowRow(row, types) for row in rows)
    return rows if isinstance(rows, Iterable) else (rows[index] for index in range(len(rows)))


def _iterate_dataset(dataset: Any) -> Iterable[Any]:
    """Yields a `Dataset`'s rows with images left as bytes, unless it has a transform, which expects them decoded."""
    if dataset.format["type"] == "custom":
        yield from dataset
        return
    dataset, decoded = dataset.with_format(None), set()
    for name, feature in dataset.info.features.items():
        while hasattr(feature, "feature"):
            feature = feature.feature
        if hasattr(feature, "decode"):
            feature.decode = False
        else:
            decoded.add(name)
    types = column_types(dataset.features.arrow_schema, decoded)
    yield from (ArrowRow(row, types) for row in dataset)
