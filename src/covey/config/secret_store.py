"""Stores a run's secret settings in the user's own folder, so that it can resume and its folder can be shared."""

import json
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey.redaction import HIDDEN, redacted, secret_settings


def store(settings: dict[str, Any], earlier: Any) -> tuple[dict[str, Any] | None, OSError | None]:
    """Writes the secrets of these settings. Returns the record for `covey.json`, and the error if that failed.

    The record has the name of the file, and each secret's place and redacted form. `earlier` is the last start's.
    """
    entries = [(list(path), redacted(value, path), value) for path, value in secret_settings(settings)]
    if not entries:
        return None, None
    record = {"id": secrets.token_hex(16), "hidden": [[path, shown] for path, shown, _ in entries]}
    values = [value for *_, value in entries]
    if earlier and earlier["hidden"] == record["hidden"] and _read(earlier) == values:
        return earlier, None
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(_file(record), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            json.dump(values, file)
    except OSError as error:
        return record, error
    return record, None


def restore(settings: dict[str, Any], record: Any) -> None:
    """Puts the secrets back into a run's stored settings. One that this machine lacks becomes `HIDDEN`."""
    if not record:
        return
    values = _read(record)
    for index, ((*parents, key), shown) in enumerate(record["hidden"]):
        with suppress(LookupError, TypeError):  # the file may have been edited
            holder: Any = settings
            for parent in parents:
                holder = holder[parent]
            if holder[key] == shown:
                holder[key] = values[index] if values else HIDDEN


def folder() -> Path:
    """Returns the folder that holds a file of secrets for each run."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "covey", "secrets")


def _file(record: dict[str, Any]) -> Path:
    if not re.fullmatch(r"[0-9a-f]{32}", str(record["id"])):
        raise ValueError("not an id that covey wrote")
    return folder() / f"{record['id']}.json"


def _read(record: dict[str, Any]) -> list[Any]:
    with suppress(OSError, ValueError):
        return list(json.loads(_file(record).read_bytes()))
    return []
