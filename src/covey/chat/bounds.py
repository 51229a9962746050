"""The most tokens that a prompt can have, known without rendering or tokenising it."""

import unicodedata
from collections.abc import Hashable

from covey.chat.started import started_turn
from covey.chat.template import Template
from covey.errors import InputError
from covey.records import Row

_MOST_SHAPES = 1000
_PROBE = 64
_SLACK = 8  # for start tokens, and the space that some tokenizers put before a text


class Bounds:
    """A token stands for at least one byte. What the template adds is measured once for each shape of conversation."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._frames: dict[Hashable, tuple[int, int] | None] = {}

    def of(self, row: Row) -> int | None:
        """None if only encoding can tell. So it is for the first row of each shape, which tries out the template."""
        prompt = row["prompt"]
        if row.get("images") or not prompt or started_turn(row):
            return None
        if isinstance(prompt, str):
            size = _bytes(prompt)
            return None if size is None else size + _SLACK
        if any(len(message) > 2 or not isinstance(message["content"], str) for message in prompt):
            return None
        shape = (
            *(message["role"] for message in prompt),
            repr(row.get("tools")),
            repr(row.get("chat_template_kwargs")),
        )
        if shape not in self._frames:
            if len(self._frames) < _MOST_SHAPES:
                self._frames[shape] = self._measure(row)
            return None
        frame, size = self._frames[shape], _bytes("".join(message["content"] for message in prompt))
        return None if frame is None or size is None else frame[0] + frame[1] * size

    def _measure(self, row: Row) -> tuple[int, int] | None:
        """The bytes that the template adds, and the most times that it can repeat a message."""
        turns = len(row["prompt"])
        try:
            short, long = (
                _bytes(self._template.render(row | {"prompt": [m | {"content": "x" * n} for m in row["prompt"]]}))
                for n in (1, 1 + _PROBE)
            )
        except InputError:
            return None
        if short is None or long is None:
            return None
        return short + _SLACK * turns, max(1, (long - short) // _PROBE - turns + 1)


def _bytes(text: str) -> int | None:
    if text.isascii():
        return len(text)
    try:  # tokenizers may normalise first, which can lengthen a text
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError:
        return None
