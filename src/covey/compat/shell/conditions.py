"""The tests of `[ ]`, `[[ ]]` and `case`. Each gives None where only running the script would tell."""

import operator
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from covey.compat.shell.arithmetic import evaluate
from covey.compat.shell.state import FOLDER, State
from covey.compat.shell.syntax import Word
from covey.compat.shell.unresolved import UNRESOLVED
from covey.compat.shell.words import Expander

_OF_FILES: dict[str, Callable[[Path], bool]] = {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}
_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@dataclass
class Files:
    """The paths that the script would have changed by now, so that the disk cannot answer for them."""

    made: set[Path] = field(default_factory=set)  # by `mkdir`
    written: set[Path] = field(default_factory=set)  # with everything below them

    def path(self, name: str, state: State) -> Path | None:
        """The absolute path, if it is known."""
        path = os.path.join(state.text(FOLDER), name)
        return None if UNRESOLVED in path else Path(os.path.normpath(path))

    def note(self, program: str, names: Sequence[str], state: State) -> None:
        """Records what a program that is known to change files was given."""
        paths = {path for name in names if name and not name.startswith("-") and (path := self.path(name, state))}
        if program == "mkdir":
            self.made |= {each for path in paths for each in (path, *path.parents) if not os.path.exists(each)}
        elif program in ("touch", "tee", "rm", "rmdir", "mv", "cp", "ln"):
            self.written |= paths

    def is_changed(self, path: Path) -> bool:
        return path in self.made or not self.written.isdisjoint((path, *path.parents))


def test(words: Sequence[str], state: State, files: Files) -> bool | None:
    """What `test` gives for these arguments."""
    match words:
        case _ if UNRESOLVED in "".join(words):
            return None
        case []:
            return False
        case [word]:
            return bool(word)
        case ["-n" | "-z" as kind, word]:
            return bool(word) == (kind == "-n")
        case [kind, name] if kind in _OF_FILES:
            path = files.path(name, state)
            if path is None or files.is_changed(path):
                return None
            return bool(name) and _OF_FILES[kind](Path(state.text(FOLDER), name))
        case [left, "=" | "==" | "!=" as kind, right]:
            return (left == right) != (kind == "!=")
        case [left, kind, right] if kind in _OF_NUMBERS:
            are_numbers = re.fullmatch(r"-?[0-9]{1,18} -?[0-9]{1,18}", f"{left} {right}")
            return bool(_OF_NUMBERS[kind](int(left), int(right))) if are_numbers else None
        case ["!", *rest] if len(rest) < 4 and rest[0] not in ("-a", "-o"):
            result = test(rest, state, files)
            return None if result is None else not result
    return None


def extended_test(words: Sequence[Word], state: State, files: Files, expander: Expander) -> bool | None:
    """One comparison in `[[ ]]`, where words are not split, `==` takes a pattern and `-eq` takes arithmetic."""
    kind = words[1].source if len(words) == 3 else ""
    if kind in ("=", "==", "!="):
        result = matches(expander.text(words[0], state), [expander.pattern(words[2], state)])
        return None if result is None else result != (kind == "!=")
    texts = [expander.text(word, state) for word in words]
    if kind in _OF_NUMBERS:
        texts = [evaluate(texts[0], state), kind, evaluate(texts[2], state)]
    return test(texts, state, files)


def matches(subject: str, patterns: Sequence[str]) -> bool | None:
    """Whether any of the patterns matches."""
    if "*" not in patterns and UNRESOLVED in subject + "".join(patterns):
        return None
    return any(fnmatchcase(subject, each) for each in patterns)
