"""Transforms of rows that a translated run names. Run files keep this path, so it cannot change."""

from covey.records import Row

__all__ = ["only_the_prompt"]

_KEPT = ("prompt", "environment", "image", "images")


def only_the_prompt(row: Row) -> Row:
    """Drops the columns that do not make up the prompt, as `remove_unused_columns` asks. `...` removes a column."""
    return {name: ... for name in row if name not in _KEPT} if "prompt" in row else {}
