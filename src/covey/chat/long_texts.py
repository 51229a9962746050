"""Checks the lengths of prompts without tokenising them whole, which takes 200 bytes of memory for each character."""

import unicodedata

from covey.chat.started import started_turn
from covey.chat.template import Template
from covey.errors import InputError
from covey.records import Row

_MAX_CHARACTERS = 2_000_000  # characters in one text: about half a million tokens
_PIECE = 50_000  # characters that are tokenised at a time, when only their count matters
_RENDERED_COLUMNS = ("prompt", "tools", "chat_template_kwargs")
_MAX_SHAPES = 1000
_PROBE = 64  # characters by which each message is lengthened, to see how often the template repeats it
_SLACK = 8  # for start tokens, and the space that some tokenizers put before a text


def check(text: str, what: str) -> None:
    """Refuses a text that is too long to tokenise. `what` names it in the message."""
    if len(text) > _MAX_CHARACTERS:
        raise InputError(
            f"{what} has {len(text):,} characters, and at most {_MAX_CHARACTERS:,} are tokenised. Remove the row, or "
            "shorten it in a `transform`."
        )


def encode(template: Template, row: Row, limit: int | None) -> tuple[int, ...] | None:
    """Encodes the prompt, or returns None if a part of it alone has far more than `limit` tokens."""
    if row["prompt"] == "":  # ready ids, which are decoded if the row is used
        if limit is not None and len(row["input_ids"]) > max(limit, _MAX_CHARACTERS):
            return None
        if len(row["input_ids"]) > _MAX_CHARACTERS:
            raise InputError(f"the prompt has over {_MAX_CHARACTERS:,} ids. Remove the row, or shorten it.")
    elif sum(len(str(row[name])) for name in _RENDERED_COLUMNS if name in row) > _PIECE:
        text = template.render(row)
        if limit is not None and _is_far_over(template, text, limit):
            return None
        check(text, "the prompt")
    return template.encode(row)


def _is_far_over(template: Template, text: str, limit: int) -> bool:
    count = 0
    for start in range(0, min(len(text), _MAX_CHARACTERS), _PIECE):
        count += len(template.tokenize(text[start : start + _PIECE]))
        if count > 2 * limit + 100:  # a piece that splits a word has a few tokens more than its share of the whole
            return True
    return False


class LengthBounds:
    """Bounds the lengths of prompts without rendering or tokenising them, since a token is at least one byte.

    What the template adds is measured once for each shape of conversation: its roles, tools and template arguments.
    """

    def __init__(self, template: Template) -> None:
        self._template = template
        self._overheads: dict[str, tuple[int, int] | None] = {}

    def upper_bound(self, row: Row) -> int | None:
        """Returns the most tokens that the prompt can have, or None if it must be encoded, as each new shape must."""
        prompt = row["prompt"]
        if row.get("images") or not prompt or started_turn(row):
            return None
        if isinstance(prompt, str):
            size = _count_bytes(prompt)
            return None if size is None else size + _SLACK
        if any(len(message) > 2 or not isinstance(message["content"], str) for message in prompt):
            return None
        shape = repr([[message["role"] for message in prompt], row.get("tools"), row.get("chat_template_kwargs")])
        if shape not in self._overheads:
            if len(self._overheads) < _MAX_SHAPES:
                self._overheads[shape] = self._measure(row)
            return None
        overhead, size = self._overheads[shape], _count_bytes("".join(message["content"] for message in prompt))
        return None if overhead is None or size is None else overhead[0] + overhead[1] * size

    def _measure(self, row: Row) -> tuple[int, int] | None:
        """Returns the bytes that the template adds, and the most times that it can repeat a message."""
        turns = len(row["prompt"])
        prompts = ([message | {"content": "x" * size} for message in row["prompt"]] for size in (1, 1 + _PROBE))
        try:
            short, long = (_count_bytes(self._template.render(row | {"prompt": prompt})) for prompt in prompts)
        except InputError:
            return None
        if short is None or long is None:
            return None
        return short + _SLACK * turns, max(1, (long - short) // _PROBE - turns + 1)


def _count_bytes(text: str) -> int | None:
    if text.isascii():
        return len(text)
    try:  # tokenizers may normalise first, which can lengthen a text
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError:
        return None
