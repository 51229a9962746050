"""Bash's built-in commands: its tests, those that change variables, options or the folder, and what some print."""

import operator
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from covey.compat.shell import module_paths
from covey.compat.shell.arithmetic import evaluate, is_true
from covey.compat.shell.parser import NAME
from covey.compat.shell.state import ARGUMENTS, FOLDER, UNKNOWN, State, Variable, require_known, to_marker, why_unknown
from covey.compat.shell.syntax import Word
from covey.compat.shell.words import Expander
from covey.errors import short_repr

_FOLDER_STACK = "the folder stack"  # a pseudo-variable, like `FOLDER`
_FILE_TESTS: dict[str, Callable[[Path], bool]] = {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}
_NUMBER_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OPTIONS = {"e": "errexit", "u": "nounset", "a": "allexport", "f": "noglob", "x": "xtrace", "v": "verbose"}
_OPTIONS |= {"E": "errtrace", "m": "monitor", "h": "hashall", "H": "histexpand", "b": "notify"}
_READERS = {"read": "REPLY", "mapfile": "MAPFILE", "readarray": "MAPFILE", "getopts": "OPTARG OPTIND"}


@dataclass
class ChangedFiles:
    """The paths that the script would have changed by now, for which the disk cannot be trusted."""

    made: set[Path] = field(default_factory=set)  # by `mkdir`
    written: set[Path] = field(default_factory=set)  # with everything below them

    def path(self, name: str, state: State) -> Path | None:
        """Returns the absolute path, if it is known."""
        path = os.path.join(state.text(FOLDER), name)
        return None if UNKNOWN in path else Path(os.path.normpath(path))

    def record(self, program: str, names: Sequence[str], state: State) -> None:
        """Records the arguments of a program that is known to change files."""
        paths = {path for name in names if name and not name.startswith("-") and (path := self.path(name, state))}
        if program == "mkdir":
            self.made |= {each for path in paths for each in (path, *path.parents) if not os.path.exists(each)}
        elif program in ("touch", "tee", "rm", "rmdir", "mv", "cp", "ln"):
            self.written |= paths

    def is_changed(self, path: Path) -> bool:
        """Whether the script has made or written this path."""
        return path in self.made or not self.written.isdisjoint((path, *path.parents))


def to_status(result: bool | None) -> int | None:
    """Converts a test's result to an exit status. Both are None if only running the script would tell."""
    return None if result is None else int(not result)


def test(words: Sequence[str], state: State, files: ChangedFiles) -> bool | None:
    """Evaluates `test` or `[ ]`."""
    match words:
        case _ if UNKNOWN in "".join(words):
            return None
        case []:
            return False
        case [word]:
            return bool(word)
        case ["-n" | "-z" as kind, word]:
            return bool(word) == (kind == "-n")
        case [kind, name] if kind in _FILE_TESTS:
            path = files.path(name, state)
            if path is None or files.is_changed(path):
                return None
            return bool(name) and _FILE_TESTS[kind](Path(state.text(FOLDER), name))
        case [left, "=" | "==" | "!=" as kind, right]:
            return (left == right) != (kind == "!=")
        case [left, kind, right] if kind in _NUMBER_TESTS:
            are_numbers = re.fullmatch(r"-?[0-9]{1,18} -?[0-9]{1,18}", f"{left} {right}")
            return bool(_NUMBER_TESTS[kind](int(left), int(right))) if are_numbers else None
        case ["!", *rest] if len(rest) < 4 and rest[0] not in ("-a", "-o"):
            result = test(rest, state, files)
            return None if result is None else not result
    return None


def extended_test(words: Sequence[Word], state: State, files: ChangedFiles, expander: Expander) -> bool | None:
    """Evaluates one test in `[[ ]]`, where words are not split, `==` takes a pattern and `-eq` arithmetic."""
    kind = words[1].source if len(words) == 3 else ""
    if kind in ("=", "==", "!="):
        result = matches(expander.text(words[0], state), [expander.pattern(words[2], state)])
        return None if result is None else result != (kind == "!=")
    texts = [expander.text(word, state) for word in words]
    if kind in _NUMBER_TESTS:
        texts = [evaluate(texts[0], state), kind, evaluate(texts[2], state)]
    return test(texts, state, files)


def matches(subject: str, patterns: Sequence[str]) -> bool | None:
    """Whether any of the patterns matches."""
    if "*" not in patterns and UNKNOWN in subject + "".join(patterns):
        return None
    return any(fnmatchcase(subject, each) for each in patterns)


class Declared(NamedTuple):
    """An argument of `export` or its like. `value` is None if it only names the variable."""

    name: str
    value: str | tuple[str, ...] | None = None
    appends: bool = False


def run(name: str, arguments: list[str], state: State, files: ChangedFiles) -> bool:
    """Runs a built-in command and sets the status. Returns false if there is none of this name."""
    match name:
        case ":" | "true" | "false":
            state.status = int(name == "false")
        case "test" | "[":
            is_closed = name == "test" or arguments[-1:] == ["]"]
            result = test(arguments if name == "test" else arguments[:-1], state, files)
            state.status = to_status(result) if is_closed else None
        case "let":
            results = [evaluate(each, state) for each in arguments]
            state.status = to_status(is_true(results[-1])) if results else 1
        case "set":
            _set(arguments, state)
        case "shift":
            _shift(arguments, state)
        case "unset":
            _unset(arguments, state)
        case "cd" | "pushd" | "popd":
            _change_folder(name, arguments, state, files)
        case "read" | "mapfile" | "readarray" | "getopts":
            _forget(name, [*arguments, *_READERS[name].split()], state)
        case "printf" | "wait" if arguments and arguments[0].startswith(("-v", "-p")):
            _forget(name, [arguments[0][2:], *arguments[1:2]], state)
        case "shopt" | "enable" if {"-s", "-u", "-n", "-f"} & set(arguments) or UNKNOWN in "".join(arguments):
            raise state.error(f"`{name}` is not supported, since it changes how bash reads the script")
        case _:
            return False
    return True


def printed(name: str, arguments: list[str], state: State) -> str | None:
    """Returns the output of the few commands that scripts use to build names and paths. None for any other."""
    operands = arguments[1:] if arguments[:1] == ["--"] else arguments
    path = operands[-1] if operands else ""
    match [name, *operands]:
        case ["echo", *_] if not re.fullmatch("-[neE]+", "".join(arguments[:1])):
            return " ".join(arguments)
        case ["pwd"]:
            return state.text(FOLDER)
        case [_, "-c", code] if re.fullmatch(r"python[\d.]*", name.rpartition("/")[2]) and UNKNOWN not in code:
            return module_paths.printed_path(code, packages=state.unknown(f"the output of `{os.path.basename(name)}`"))
        case _ if not path or path.startswith("-") or UNKNOWN in path:
            return None
        case ["dirname", _]:
            return os.path.dirname(path.rstrip("/") or "/") or "."
        case ["basename", _]:
            return os.path.basename(path.rstrip("/")) or "/"
        case ["realpath", _] | ["readlink", "-f", _]:
            path = os.path.join(state.text(FOLDER), path)
            return os.path.realpath(path) if os.path.isdir(os.path.dirname(path)) else None
    return None


def declare(command: str, arguments: Sequence[str | Declared], state: State) -> None:
    """Runs `export`, `declare`, `typeset`, `local` or `readonly`."""
    flags = "".join(each for each in arguments if isinstance(each, str) and each.startswith(("-", "+")))
    if "f" in flags or "p" in flags:  # these are about functions, or only print
        state.status = None
        return
    state.status = 0
    if unsupported := set(flags) - set("-n" if command == "export" else "-xraAg"):
        raise state.error(f"`{command}` with `{min(unsupported)}` among its options is not supported")
    if command == "local" and not state.shadowed:
        raise state.error("`local` is used outside a function")
    for each in arguments:
        if isinstance(each, str) and each.startswith("-"):
            continue
        name, value, appends = _declared(command, each, state) if isinstance(each, str) else each
        if any(name in scope and ARGUMENTS not in scope for scope in state.shadowed):
            raise state.error(f"`{command}` of `{name}`, which is set in front of the call, is not supported")
        if "g" in flags and any(name in scope for scope in state.shadowed):
            raise state.error(f"`{command} -g` of a variable that is also local is not supported")
        if state.shadowed and command not in ("export", "readonly") and "g" not in flags:
            state.make_local(name)
        if "A" in flags:
            value = (state.unknown("an associative array"),)
        elif "a" in flags:
            state.put(name, state.elements(name))
        if value is not None:
            state.assign(name, value, appends)
        old = state.variable(name)
        state.variables[name] = old._replace(
            is_exported="n" not in flags and (command == "export" or "x" in flags or old.is_exported),
            is_readonly=old.is_readonly or command == "readonly" or "r" in flags,
        )


def _declared(command: str, argument: str, state: State) -> Declared:
    found = re.fullmatch(rf"({NAME})(?:(\+?)=(?!\()(.*))?", argument, re.DOTALL)
    if found is None:
        require_known(f"what `{command}` is given", argument)
        raise state.error(f"`{command}` is given something that is no variable's name")
    return Declared(found[1], found[3], appends=bool(found[2]))


def _set(arguments: list[str], state: State) -> None:
    rest = list(arguments)
    while rest and re.match("[-+][^-]", rest[0]):
        flag = rest.pop(0)
        require_known("what `set` is given", flag)
        for letter in flag[1:]:
            option = rest.pop(0) if letter == "o" and rest else _OPTIONS.get(letter, letter)
            if option not in (*_OPTIONS.values(), "pipefail"):
                raise state.error(f"the option {short_repr(option)} of `set` is not supported")
            state.put(f"set -o {option}", "on" if flag[0] == "-" else None)
    if rest[:1] == ["--"]:
        state.put(ARGUMENTS, tuple(rest[1:]))
    elif rest:
        require_known("what `set` is given", rest[0])
        if rest[0].startswith("-"):
            raise state.error("`set -` is not supported")
        state.put(ARGUMENTS, tuple(rest))
    state.status = 0


def _shift(arguments: list[str], state: State) -> None:
    count, given = "".join(arguments) or "1", state.elements(ARGUMENTS)
    if not re.fullmatch("[0-9]{1,9}", count) or why_unknown(*given[: int(count)]):
        state.put(ARGUMENTS, ("--" + state.unknown("what `shift` leaves"),))
        state.status = None
    elif int(count) > len(given):
        state.status = 1
    else:
        state.put(ARGUMENTS, given[int(count) :])
        state.status = 0


def _unset(arguments: list[str], state: State) -> None:
    require_known("what `unset` is given", *arguments)
    for argument in arguments:
        name, bracket, _ = argument.partition("[")
        if "-f" in arguments or ("-v" not in arguments and state.variable(name) == Variable()):
            state.functions.pop(name, None)
        elif state.variable(name).is_readonly or any(name in scope for scope in state.shadowed[:-1]):
            raise state.error(f"`unset` of `{name}`, which is read-only or local to a caller, is not supported")
        elif bracket:
            state.put(name, (state.unknown("an array with an element unset"),))
        else:
            state.variables.pop(name, None)
    state.status = 0


def _forget(command: str, arguments: list[str], state: State) -> None:
    """Makes every variable that the arguments may name unknown."""
    require_known(f"what `{command}` is given", *(each for each in arguments if each.startswith(UNKNOWN)))
    for argument in arguments:
        if found := re.fullmatch(rf"(?:-r?a)?({NAME})(\[.*)?", argument):
            marker = state.unknown(f"what `{command}` stores")
            is_array = command in ("mapfile", "readarray") or found[2] or re.search(r"-\w*a", " ".join(arguments))
            state.assign(found[1], (marker,) if is_array else marker)
    state.status = None


def _change_folder(command: str, arguments: list[str], state: State, files: ChangedFiles) -> None:
    here, stack = state.text(FOLDER), state.elements(_FOLDER_STACK)
    names = [each for each in arguments if each not in ("--", "-L", "-P")]
    if command == "popd":
        name, stack = "".join(stack[-1:]), stack[:-1]
    else:
        name = state.text("OLDPWD") if names == ["-"] else names[0] if names else state.text("HOME")
        stack = (*stack, here) if command == "pushd" else stack
    is_plain = len(names) == (command == "pushd") or (command == "cd" and len(names) == 1)
    if not is_plain or name.startswith(("-", "+")) or (state.text("CDPATH") and not name.startswith(("/", "."))):
        raise state.error(f"this form of `{command}`, or CDPATH, is not supported")
    path = files.path(name, state)
    if path is None:
        target = to_marker(str(why_unknown(name, here)))
    elif (os.path.isdir(os.path.join(here, name)) or path in files.made) and (name or names == [""]):
        target = os.path.realpath(os.path.join(here, name)) if "-P" in arguments else str(path)
    elif files.is_changed(path):
        target = state.unknown("a folder that the script makes")
    else:
        state.status = 1
        return
    for variable, value in ((FOLDER, target), (_FOLDER_STACK, stack), ("PWD", target), ("OLDPWD", here)):
        state.put(variable, value)
    state.status = None if UNKNOWN in target else 0
