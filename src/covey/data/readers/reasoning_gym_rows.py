"""Reads the rows of a reasoning-gym task."""

import json
import os
import pickle
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from functools import cache
from itertools import count, islice
from typing import Any

from covey import parts, plugins
from covey.data.source import Data
from covey.errors import InputError, first_line, suggest
from covey.records import Row

COLUMN = "reasoning_gym"  # the task's name and settings, as JSON, from which the reward makes its scorer
ENTRY_KEYS = ("question", "answer", "metadata")
# A row is drawn from the task's seed plus its index, so the seeds of splits and of runs must be far apart.
TEST_SEED, _SEED_STRIDE = 10**9, 1_000_003
_DEFAULT_ROWS = 500  # also the library's size of a dataset, past which some tasks have no rows


def read(data: Data, is_test: bool) -> Iterator[Row]:
    """Yields the task's rows: `data.rows` of them, or as a stream, without end."""
    settings = parts.dump(data.arguments or {})
    if "size" in settings:
        raise InputError(f"{data.label}: give the number of rows as `rows`, beside `path`, and not as `size`.")
    if type(seed := settings.get("seed", 0)) is not int:
        raise InputError(f"{data.label}: arguments.seed must be a whole number.")
    if renamed := [name for name in ENTRY_KEYS if name in data.columns]:
        raise InputError(f"columns: the scorer of {data.label} reads `{renamed[0]}`. Copy it with a `transform`.")
    first = seed * _SEED_STRIDE % TEST_SEED + (TEST_SEED if is_test else 0)
    key = json.dumps([data.task, settings | {"seed": first}], sort_keys=True)
    load_task(key)  # checks the name and the arguments
    system = {"system": import_library().utils.SYSTEM_PROMPTS["default"]} if data.system is None else {}
    size = data.rows or (0 if data.stream else _DEFAULT_ROWS)
    # Some tasks iterate over sets, so their rows repeat, on other ranks and on resuming, only under one hash seed.
    command, environment = [sys.executable, "-P", "-m", __name__, key, str(size)], os.environ | {"PYTHONHASHSEED": "0"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as child:
        assert child.stdout
        try:
            for _ in islice(count(), size or None):
                yield pickle.load(child.stdout) | system | {COLUMN: key}
        except EOFError:
            raise InputError(f"{data.label} failed to make a row, with the error above. Check its arguments.") from None
        finally:
            child.kill()


@cache
def load_task(key: str) -> Any:
    """Makes the library's dataset, which generates and scores rows, from a cell of `COLUMN`."""
    (name, settings), library = json.loads(key), import_library()
    if name not in library.factory.DATASETS:
        raise InputError(f"reasoning-gym has no task '{name}'. {suggest(name, library.factory.DATASETS)}")
    known = [field.name for field in fields(library.factory.DATASETS[name][1])]
    if unknown := [each for each in settings if each not in known]:
        raise InputError(f"reasoning-gym:{name} has no argument '{unknown[0]}'. {suggest(unknown[0], known)}")
    try:
        return library.create_dataset(name, **settings)
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"reasoning-gym:{name} refuses its arguments: {first_line(error)}") from None


def import_library() -> Any:
    """Imports reasoning-gym, or says how to install it."""
    return plugins.import_extra("reasoning_gym", "reasoning-gym")


def _write_rows(key: str, size: int) -> None:
    """Writes that many pickled rows to the standard output, or with 0, rows until nobody reads them."""
    with open(os.dup(1), "wb", buffering=0) as out, suppress(BrokenPipeError):
        os.dup2(2, 1)  # for whatever a task prints
        name, settings = json.loads(key)
        for index in islice(count(), size or None):
            random.seed(seed := settings["seed"] + index)  # some tasks draw from the global generator
            if index % _DEFAULT_ROWS == 0:
                task = import_library().create_dataset(name, **settings | {"seed": seed})
            out.write(pickle.dumps(task[index % _DEFAULT_ROWS]))


if __name__ == "__main__":
    _write_rows(sys.argv[1], int(sys.argv[2]))
