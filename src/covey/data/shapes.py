"""Finding the prompt in a row."""

from typing import Any

from covey.data.source import Data
from covey.errors import InputError, brief
from covey.records import Message, Row


def normalise(row: Row, data: Data) -> Row:
    """The row with its columns renamed, and `prompt` as either raw text or a list of messages."""
    renamed = {new: row[old] for old, new in data.columns.items() if old in row}
    row = {name: value for name, value in row.items() if name not in data.columns} | renamed
    chat = data.system is not None if data.chat is None else data.chat
    if "prompt" not in row and "question" in row:
        row["prompt"], chat = row["question"], data.chat is not False
    if "prompt" not in row:
        raise InputError(f"there is no prompt among {', '.join(row)}. Name it with `columns: {{NAME: prompt}}`.")
    prompt = row["prompt"]
    if not isinstance(prompt, str | list) or not prompt:
        raise InputError(f"the prompt must be text or a list of messages, not {brief(prompt)}.")
    if isinstance(prompt, str) and not chat:
        return row
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(_message, prompt))
    if data.system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": data.system})
    return {**row, "prompt": messages}


def _message(turn: Any) -> Message:
    if not (isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)):
        raise InputError(f"a message needs a `role` and a text `content`, unlike {brief(turn)}.")
    return turn
