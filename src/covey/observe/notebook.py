"""One output of a notebook's cell, redrawn in place."""

import html
import math
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

Row = tuple[str, str | float]  # a label, with text or the filled share of a bar

_SECONDS_BETWEEN = 1.0
_CELL = 'style="text-align: left; vertical-align: top"'


def is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Display:
    def __init__(self, rows: Callable[[], Iterable[Row]]) -> None:
        self._rows, self._drawn_at = rows, -math.inf
        self._handle: Any = None

    def refresh(self) -> None:
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN:
            self.draw()

    def draw(self) -> None:
        rows, self._drawn_at = list(self._rows()), time.monotonic()
        forms = {
            "text/html": f"<table>{''.join(map(_html, rows))}</table>",
            "text/plain": "\n".join(f"{label}  {x if isinstance(x, str) else format(x, '.0%')}" for label, x in rows),
        }
        if self._handle is None:
            self._handle = import_module("IPython.display").display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)


def _html(row: Row) -> str:
    label, value = row
    if isinstance(value, str):  # in `pre`, a notebook leaves dollar signs alone too
        shown = f'<pre style="margin: 0; white-space: pre-wrap; background: none">{html.escape(value)}</pre>'
    else:
        shown = f'<progress value="{value:.3f}" style="width: 24em"></progress>'
    return f"<tr><th {_CELL} nowrap>{html.escape(label)}</th><td {_CELL}>{shown}</td></tr>"
