"""Keeping very long texts from the tokenizer, which takes about 200 bytes of memory for each character."""

from covey.chat.template import Template
from covey.errors import InputError
from covey.records import Row

MOST_TOKENISED = 2_000_000  # characters in one text: about half a million tokens
_PIECE = 50_000  # characters that are tokenised at a time, when only their count matters
_RENDERED = ("prompt", "tools", "chat_template_kwargs")


def check(text: str, what: str) -> None:
    """Refuses a text that is too long to tokenise. `what` names it in the message."""
    if len(text) > MOST_TOKENISED:
        raise InputError(
            f"{what} has {len(text):,} characters, and at most {MOST_TOKENISED:,} are tokenised. Remove the row, or "
            "shorten it in a `transform`."
        )


def encode(template: Template, row: Row, limit: int | None) -> tuple[int, ...] | None:
    """The prompt's ids, or None if a part of it alone has far more than `limit` tokens."""
    if row["prompt"] == "":  # ready ids, which are decoded if the row is used
        if limit is not None and len(row["input_ids"]) > max(limit, MOST_TOKENISED):
            return None
        if len(row["input_ids"]) > MOST_TOKENISED:
            raise InputError(f"the prompt has over {MOST_TOKENISED:,} ids. Remove the row, or shorten it.")
    elif sum(len(str(row[name])) for name in _RENDERED if name in row) > _PIECE:
        text = template.render(row)
        if limit is not None and _is_far_over(template, text, limit):
            return None
        check(text, "the prompt")
    return template.encode(row)


def _is_far_over(template: Template, text: str, limit: int) -> bool:
    count = 0
    for start in range(0, min(len(text), MOST_TOKENISED), _PIECE):
        count += len(template.tokenize(text[start : start + _PIECE]))
        if count > 2 * limit + 100:  # a piece that splits a word has a few tokens more than its share of the whole
            return True
    return False
