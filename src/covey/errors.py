"""The ways in which a run ends early through no fault of covey's, and the wording of messages."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from covey.redaction import scrubbed

# Control characters can move the cursor or retitle the window; direction marks can reorder what is shown.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """A mistake in the settings, files or data. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(scrubbed(message))


class SamplerError(InputError):
    """The engine failed, or does not hold the trainer's weights. Those are still the last whole step's."""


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
    """A signal ended the run, in good order."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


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
    known = sorted(set(choices))
    if near := difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There is nothing to choose from."


def short_repr(value: object, limit: int = 80) -> str:
    text: str = scrubbed(repr(value))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """The text without control characters or the run's secrets, and so safe to show in a terminal."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), scrubbed(text))


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
