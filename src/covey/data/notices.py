"""Telling the user what was left out of their files, or assumed about them."""

import logging
import os
from collections.abc import Sequence
from functools import cache

from covey.errors import inert

_MOST_LISTED = 20


@cache  # a source may be read many times: to count its rows, or for each pass of a stream
def notify(message: str) -> None:
    """Logs a warning, once and on the first rank only. It goes to standard error unless logging has been set up."""
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger("covey.data").warning("warning: %s", inert(message))


def notify_unread(source: object, names: Sequence[object], reason: str) -> None:
    """Names the files of a folder, or the sheets of a workbook, that are not read."""
    if names:
        listed = ", ".join(map(str, names[:_MOST_LISTED]))
        more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
        notify(f"{source}: not reading {listed}{more}: {reason}")
