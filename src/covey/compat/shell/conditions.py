"""Conditions, of which some cannot be decided without running the script."""

import operator
import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from covey.compat.shell.words import UNRESOLVED

Truth = bool | None  # None where only running the script would tell

_OF_ONE: dict[str, Callable[[str], bool]] = {"-n": bool, "-z": operator.not_}
_OF_ONE |= {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}
_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def both(one: Truth, other: Truth) -> Truth:
    return False if False in (one, other) else one and other


def opposite(truth: Truth) -> Truth:
    return None if truth is None else not truth


def either(one: Truth, other: Truth) -> Truth:
    return opposite(both(opposite(one), opposite(other)))


def tested(words: list[str]) -> Truth:
    """What `test` would say."""
    match words:
        case _ if UNRESOLVED in "".join(words):
            return None
        case ["!", *rest] if len(rest) < 4:
            return opposite(tested(rest))
        case [word]:
            return bool(word)
        case [test, word] if test in _OF_ONE:
            return _OF_ONE[test](word)
        case [word, "=" | "==" | "!=" as test, pattern]:
            return (word == pattern or fnmatchcase(word, pattern)) != (test == "!=")
        case [one, test, other] if test in _OF_NUMBERS and re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{one} {other}"):
            return bool(_OF_NUMBERS[test](int(one), int(other)))
    return None


def matches(subject: str, patterns: list[str]) -> Truth:
    """Whether a branch of a `case` is taken."""
    if "*" not in patterns and UNRESOLVED in subject + "".join(patterns):
        return None
    return any(fnmatchcase(subject, each) for each in patterns)
