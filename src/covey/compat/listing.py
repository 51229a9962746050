"""Every option of the other tools, and what becomes of it."""

from collections.abc import Iterator
from itertools import groupby

from covey.compat import art_options
from covey.compat.dialects import DIALECTS

_TABLES = {name: dialect.options for name, dialect in DIALECTS.items()} | {"art": art_options.OPTIONS}
_TITLES = {name: dialect.title for name, dialect in DIALECTS.items()} | {"art": "ART"}


def rows() -> list[dict[str, str]]:
    return [
        {"dialect": dialect, "option": each.name, "status": each.status, "maps_to": each.maps_to, "note": each.note}
        for dialect, options in _TABLES.items()
        for each in sorted(options.values(), key=lambda option: option.name.lower())
    ]


def page() -> str:
    """In Markdown."""
    opening = [
        "# Other tools' options",
        "",
        "Written by `covey options --markdown`. [Migrating](migrating.md) says how to run a config, and where covey's",
        "result differs on purpose. A refused option is accepted while it is off. `*` stands for any ending.",
    ]
    return "\n".join([*opening, *(line for dialect in _TABLES for line in _section(dialect))]) + "\n"


def _section(dialect: str) -> Iterator[str]:
    """Options that come to the same thing share a line."""

    def outcome(row: dict[str, str]) -> tuple[str, ...]:
        return row["status"], row["maps_to"], row["note"]

    yield from ("", f"## {_TITLES[dialect]}", "", "| Options | Status | Maps to | Note |", "|---|---|---|---|")
    own = sorted((row for row in rows() if row["dialect"] == dialect), key=outcome)
    for (status, key, note), alike in groupby(own, outcome):
        names = ", ".join(f"`{row['option']}`" for row in alike)
        yield f"| {names} | {status.replace('_', ' ')} | {key} | {note} |"
