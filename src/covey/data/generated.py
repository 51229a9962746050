"""Sources whose rows a library makes, such as `reasoning-gym:leg_counting`. Their `path` is `KIND:NAME`."""

from collections.abc import Iterator, Sequence

from covey.data import splits
from covey.data.readers import reasoning_gym_rows, verifiers_rows
from covey.data.source import Data
from covey.errors import InputError, user_code
from covey.records import Row


def read_generated(data: Data, split: str, defaults: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Yields `(where, row)` for the split `train` or `test`."""
    for key in ("subset", "encoding", *(("arguments",) if data.kind == "seeds" else ())):
        if getattr(data, key) is not None:
            raise InputError(f"{key} has no effect on {data.label}. Leave it out.")
    is_test = splits.choose(split, ["train", "test"], defaults, data.label) == "test"
    readers = {"reasoning-gym": reasoning_gym_rows.read, "verifiers": verifiers_rows.read, "seeds": _read_seeds}
    with user_code(f"Reading {data.label}"):
        for number, row in enumerate(readers[data.kind or ""](data, is_test), 1):
            yield f"{data.label}{' test' if is_test else ''}, row {number}", row


def _read_seeds(data: Data, is_test: bool) -> Iterator[Row]:
    """Yields rows that have only a `seed`, for an environment that makes its own tasks."""
    if not (data.task.isdecimal() and 0 < int(data.task[:20]) <= 10**6):
        raise InputError(f"{data.label}: give the number of rows, up to a million, as in seeds:500.")
    first = reasoning_gym_rows.TEST_SEED if is_test else 0
    return ({"seed": first + at} for at in range(int(data.task)))
