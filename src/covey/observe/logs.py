"""Reading logs that may be huge, damaged or still being written. Their lines are in order of step."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

Line = dict[str, Any]

_STEP = re.compile(rb'\{"step": ?(\d+)')
_TOKENS = b', "sequences": [{"tokens": '
_BLOCK = 1 << 16


def lines(path: Path) -> Iterator[Line]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from filter(None, map(_parsed, file))


def lines_from(file: BinaryIO, step: int) -> Iterator[Line]:
    """The lines of this step and the later ones. Bisection finds them, so little else is read."""
    low, high = 0, file.seek(0, os.SEEK_END)
    while high - low > _BLOCK:
        middle = file.seek((low + high) // 2)
        start = middle + len(file.readline())
        if _is_before(file.read(32), step):
            low = start
        else:
            high = middle
    file.seek(low)
    for text in file:
        if not _is_before(text, step) and (line := _without_tokens(text)):
            yield line


def start_of(file: BinaryIO, step: int) -> int:
    """The offset at which this step and the later ones begin, or else a last line that was cut short."""
    offset = file.seek(0)
    for text in file:
        found = _STEP.match(text)
        if (found and int(found[1]) >= step) or not text.endswith(b"\n"):
            break
        offset += len(text)
    return offset


def last_step(file: BinaryIO) -> int | None:
    size, reach = file.seek(0, os.SEEK_END), _BLOCK
    while True:
        file.seek(max(0, size - reach))
        for text in reversed(file.read(reach).split(b"\n")):
            if _STEP.match(text) and (line := _without_tokens(text)):
                return int(line["step"])
        if reach >= size:
            return None
        reach *= 4


def _is_before(text: bytes, step: int) -> bool:
    found = _STEP.match(text)
    return found is not None and int(found[1]) < step


def _without_tokens(text: bytes) -> Line | None:
    """Token ids and log-probs come last, are most of a line, and are not shown."""
    head, found, _ = text.rpartition(_TOKENS)
    return (_parsed(head + b"}") if found else None) or _parsed(text)


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None
