"""Marks the part of a value that only running the script could tell."""

UNRESOLVED = "\0"  # no shell value can hold this character


def unresolved(reason: str) -> str:
    """A marker that stands for unknown text. The reason is encoded, so that word splitting leaves it whole."""
    return f"{UNRESOLVED}{reason.encode(errors='replace').hex()}{UNRESOLVED}"


def why_unresolved(*values: str) -> str | None:
    """The reason of the first marker in these values, such as "line 3: the output of `date`"."""
    for value in values:
        if value.count(UNRESOLVED) >= 2:
            return bytes.fromhex(value.split(UNRESOLVED)[1]).decode()
    return None
