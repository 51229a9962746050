"""Telling whether two rows pose the same task, so that no copy of a held-out row is trained on."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from covey.records import Row

_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")


def prompt_key(row: Row) -> str:
    """A hash of what the model is shown, apart from white space and system messages, which settings can change."""
    prompt = row.get("prompt")
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    own = [message for message in messages if message["role"] != "system"]
    words = [{**message, "content": _spaced(message.get("content"))} for message in own]
    return _hashed([words, row.get("input_ids")], row)


def row_key(row: Row) -> str:
    """A hash of every column but those that say where the row came from."""
    return _hashed({key: value for key, value in row.items() if key not in ("dataset", "images", "image")}, row)


def _spaced(content: Any) -> Any:
    return " ".join(content.split()) if isinstance(content, str) else content


def _hashed(value: Any, row: Row) -> str:
    text = json.dumps(value, default=lambda thing: _ADDRESS.sub("", repr(thing)), skipkeys=True)
    digest = hashlib.blake2b(text.encode(), digest_size=8)
    for image in row.get("images") or ():  # by content, since files move and get copied
        if isinstance(image, str | os.PathLike):
            digest.update(Path(image).read_bytes())
        else:
            digest.update(image if isinstance(image, bytes) else image.tobytes())
    return digest.hexdigest()
