"""Shows covey's warnings, which are log records of the logger `covey` and those under it."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache

from covey.errors import printable

_MOST_LISTED = 20


class WarningHandler(logging.Handler):
    """Shows each warning on rank 0: through `show` if a console has set that, and otherwise on standard error."""

    show: Callable[[str], None] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        line = f"warning: {record.getMessage()}"
        if self.show:
            self.show(line)
        elif os.environ.get("RANK", "0") == "0":
            print(printable(line), file=sys.stderr)


HANDLER = WarningHandler(logging.WARNING)


def install_handler() -> None:
    """Sends covey's records to `HANDLER` alone, so that a program's own root handler does not print them again."""
    logger = logging.getLogger("covey")
    logger.addHandler(HANDLER)
    logger.setLevel(logging.WARNING)
    logger.propagate = False


@cache  # a source may be read many times: to count its rows, or for each pass of a stream
def warn_once(message: str) -> None:
    """Logs a warning about the data, unless the same one has been logged."""
    logging.getLogger("covey.data").warning(message)


def warn_unread(source: object, names: Sequence[object], reason: str) -> None:
    """Names the files of a folder, or the sheets of a workbook, that are not read."""
    if names:
        listed = ", ".join(map(str, names[:_MOST_LISTED]))
        more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
        warn_once(f"{source}: not reading {listed}{more}: {reason}")
