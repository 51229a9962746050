"""The two kinds of failure that are not covey's own."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A mistake in the settings, files or data. The message names the cause and the remedy."""


class UserCodeError(RuntimeError):
    """The user's own code raised. The message says where; `__cause__` is the original exception."""


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    try:
        yield
    except (InputError, UserCodeError):
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"{doing} raised {type(error).__name__}: {error}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or with all of them if none is near."""
    known = sorted(choices)
    if near := difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There is nothing to choose from."


def brief(value: object, limit: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
