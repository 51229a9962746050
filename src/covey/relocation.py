"""Corrects a run's stored paths after its project has been moved or copied."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

MARKER = "covey.json"  # marks a folder as a run's
_CODE = re.compile(r"(.+\.py)(:[\w.]+)")


def read_marker(folder: Path) -> dict[str, Any]:
    """Reads a run folder's `covey.json`. The result is empty if that is absent or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / MARKER).read_bytes()))
    return {}


def run_origin(folder: Path) -> str | None:
    """Returns where a run's folder was when its settings were stored."""
    origin: str | None = read_marker(folder).get("identity", {}).get("settings", {}).get("out")
    return origin


def relocated(value: Any, before: str | None, now: Path) -> Any:
    """Rewrites the absolute paths in plain settings, for a run folder that has moved from `before` to `now`.

    A path with nothing at its new place is outside the project, or was left behind, and stays as it is.
    """
    if isinstance(value, dict):
        return {key: relocated(item, before, now) for key, item in value.items()}
    if isinstance(value, list):
        return [relocated(item, before, now) for item in value]
    if not (before and isinstance(value, str) and os.path.isabs(value)):
        return value
    path, name = code.groups() if (code := _CODE.fullmatch(value)) else (value, "")
    with suppress(OSError, ValueError):  # text that is no path, or a path on another drive
        here = os.path.abspath(now)
        moved = os.path.normpath(os.path.join(here, os.path.relpath(path, before)))
        # A folder above the run always exists, so it has moved only if the way down from it is the same.
        is_above = Path(before).is_relative_to(path)
        has_moved = not is_above or path == before or os.path.relpath(before, path) == os.path.relpath(here, moved)
        is_linked = os.path.realpath(before) == os.path.realpath(here)
        if has_moved and not is_linked and Path(path).name and os.path.exists(moved):
            return moved + name
    return value
