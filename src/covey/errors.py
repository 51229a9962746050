"""The exceptions that end a run through no fault of covey's, and helpers for wording their messages."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from covey.redaction import scrubbed

# Control characters can move the cursor or retitle the window; direction marks can reorder what is shown.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """A mistake in the settings, files or data. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(scrubbed(message))


class SamplerError(InputError):
    """The engine failed, or does not hold the trainer's weights. The trainer's are those of the last whole step."""


class UserCodeError(RuntimeError):
    """The user's own code raised. The message says where; `__cause__` is the original exception."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(scrubbed(message))
        self.trace = scrubbed(trace)  # the traceback, if the code ran in another process
        if trace:
            self.add_note(self.trace)


class LimitReached(Exception):
    """The policy will answer no more in this episode: it has used its turns, tokens or time."""


class Aborted(Exception):
    """Sampling or scoring was cut short on request. The weights are those of the last whole step."""


class Interrupted(BaseException):
    """A signal ended the run, which stopped at a safe point."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Turns an exception from the block into a `UserCodeError` that says what the user's code was `doing`."""
    try:
        yield
    except (InputError, UserCodeError):
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"{doing} raised {type(error).__name__}: {error}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence with the nearest choice, or with all of them if none is near."""
    known = sorted(set(choices))
    if near := difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There is nothing to choose from."


def short_repr(value: object, limit: int = 80) -> str:
    """Returns `repr(value)` without the run's secrets, cut to `limit` characters."""
    text: str = scrubbed(repr(value))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Escapes control characters and hides the run's secrets, so that text is safe to show in a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), scrubbed(text))


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, or its class's name if it has none."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
