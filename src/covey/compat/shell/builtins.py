"""Bash's built-in commands that change variables, options or the working folder, and what simple commands print."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from covey.compat.shell import conditions
from covey.compat.shell.arithmetic import evaluate, status_of
from covey.compat.shell.conditions import Files
from covey.compat.shell.parser import NAME
from covey.compat.shell.state import ARGUMENTS, FOLDER, FOLDER_STACK, State, Variable
from covey.compat.shell.unresolved import UNRESOLVED, unresolved, why_unresolved
from covey.errors import InputError, short_repr

_OPTIONS = {"e": "errexit", "u": "nounset", "a": "allexport", "f": "noglob", "x": "xtrace", "v": "verbose"}
_OPTIONS |= {"E": "errtrace", "m": "monitor", "h": "hashall", "H": "histexpand", "b": "notify"}
_READERS = {"read": "REPLY", "mapfile": "MAPFILE", "readarray": "MAPFILE", "getopts": "OPTARG OPTIND"}


class Declared(NamedTuple):
    """An argument of `export` or its like. `value` is None if it only names the variable."""

    name: str
    value: str | tuple[str, ...] | None = None
    appends: bool = False


def run(name: str, arguments: list[str], state: State, files: Files) -> bool:
    """Runs a built-in command and sets the status. Returns false if there is none of this name."""
    match name:
        case ":" | "true" | "false":
            state.status = int(name == "false")
        case "test" | "[":
            is_closed = name == "test" or arguments[-1:] == ["]"]
            result = conditions.test(arguments if name == "test" else arguments[:-1], state, files)
            state.status = None if result is None or not is_closed else int(not result)
        case "let":
            results = [evaluate(each, state) for each in arguments]
            state.status = status_of(results[-1]) if results else 1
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
        case "shopt" | "enable" if {"-s", "-u", "-n", "-f"} & set(arguments) or UNRESOLVED in "".join(arguments):
            raise state.refusal(f"`{name}` is not supported, since it changes how bash reads the script")
        case _:
            return False
    return True


def printed(name: str, arguments: list[str], state: State) -> str | None:
    """The output of the few commands that scripts use to build names and paths. None for any other."""
    operands = arguments[1:] if arguments[:1] == ["--"] else arguments
    path = operands[-1] if operands else ""
    match [name, *operands]:
        case ["echo", *_] if not re.fullmatch("-[neE]+", "".join(arguments[:1])):
            return " ".join(arguments)
        case ["pwd"]:
            return state.text(FOLDER)
        case _ if not path or path.startswith("-") or UNRESOLVED in path:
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
    """`export`, `declare`, `typeset`, `local` and `readonly`."""
    flags = "".join(each for each in arguments if isinstance(each, str) and each.startswith(("-", "+")))
    state.status = 0
    if "f" in flags or "p" in flags:  # these are about functions, or only print
        state.status = None
        return
    if unsupported := set(flags) - set("-n" if command == "export" else "-xraAg"):
        raise state.refusal(f"`{command}` with `{min(unsupported)}` among its options is not supported")
    if command == "local" and not state.shadowed:
        raise state.refusal("`local` is used outside a function")
    for each in arguments:
        if isinstance(each, str) and each.startswith("-"):
            continue
        name, value, appends = _declared(command, each, state) if isinstance(each, str) else each
        if any(name in scope and ARGUMENTS not in scope for scope in state.shadowed):
            raise state.refusal(f"`{command}` of `{name}`, which is set in front of the call, is not supported")
        if "g" in flags and any(name in scope for scope in state.shadowed):
            raise state.refusal(f"`{command} -g` of a variable that is also local is not supported")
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
        _require_known(command, [argument])
        raise state.refusal(f"`{command}` is given something that is no variable's name")
    return Declared(found[1], found[3], appends=bool(found[2]))


def _require_known(command: str, arguments: Sequence[str]) -> None:
    if why := why_unresolved(*arguments):
        raise InputError(f"only a shell could work out what `{command}` is given ({why}).")


def _set(arguments: list[str], state: State) -> None:
    rest = list(arguments)
    while rest and re.match("[-+][^-]", rest[0]):
        flag = rest.pop(0)
        _require_known("set", [flag])
        for letter in flag[1:]:
            option = rest.pop(0) if letter == "o" and rest else _OPTIONS.get(letter, letter)
            if option not in (*_OPTIONS.values(), "pipefail"):
                raise state.refusal(f"the option {short_repr(option)} of `set` is not supported")
            state.put(f"set -o {option}", "on" if flag[0] == "-" else None)
    if rest[:1] == ["--"]:
        state.put(ARGUMENTS, tuple(rest[1:]))
    elif rest:
        _require_known("set", rest[:1])
        if rest[0].startswith("-"):
            raise state.refusal("`set -` is not supported")
        state.put(ARGUMENTS, tuple(rest))
    state.status = 0


def _shift(arguments: list[str], state: State) -> None:
    count, given = "".join(arguments) or "1", state.elements(ARGUMENTS)
    if not re.fullmatch("[0-9]{1,9}", count) or why_unresolved(*given[: int(count)]):
        state.put(ARGUMENTS, ("--" + state.unknown("what `shift` leaves"),))
        state.status = None
    elif int(count) > len(given):
        state.status = 1
    else:
        state.put(ARGUMENTS, given[int(count) :])
        state.status = 0


def _unset(arguments: list[str], state: State) -> None:
    _require_known("unset", arguments)
    for argument in arguments:
        name, bracket, _ = argument.partition("[")
        if "-f" in arguments or ("-v" not in arguments and state.variable(name) == Variable()):
            state.functions.pop(name, None)
        elif state.variable(name).is_readonly or any(name in scope for scope in state.shadowed[:-1]):
            raise state.refusal(f"`unset` of `{name}`, which is read-only or local to a caller, is not supported")
        elif bracket:
            state.put(name, (state.unknown("an array with an element unset"),))
        else:
            state.variables.pop(name, None)
    state.status = 0


def _forget(command: str, arguments: list[str], state: State) -> None:
    """Makes every variable that the arguments may name unknown."""
    _require_known(command, [each for each in arguments if each.startswith(UNRESOLVED)])
    for argument in arguments:
        if found := re.fullmatch(rf"(?:-r?a)?({NAME})(\[.*)?", argument):
            marker = state.unknown(f"what `{command}` stores")
            is_array = command in ("mapfile", "readarray") or found[2] or re.search(r"-\w*a", " ".join(arguments))
            state.assign(found[1], (marker,) if is_array else marker)
    state.status = None


def _change_folder(command: str, arguments: list[str], state: State, files: Files) -> None:
    here, stack = state.text(FOLDER), state.elements(FOLDER_STACK)
    names = [each for each in arguments if each not in ("--", "-L", "-P")]
    if command == "popd":
        name, stack = "".join(stack[-1:]), stack[:-1]
    else:
        name = state.text("OLDPWD") if names == ["-"] else names[0] if names else state.text("HOME")
        stack = (*stack, here) if command == "pushd" else stack
    is_plain = len(names) == (command == "pushd") or (command == "cd" and len(names) == 1)
    if not is_plain or name.startswith(("-", "+")) or (state.text("CDPATH") and not name.startswith(("/", "."))):
        raise state.refusal(f"this form of `{command}`, or CDPATH, is not supported")
    path = files.path(name, state)
    if path is None:
        target = unresolved(str(why_unresolved(name, here)))
    elif (os.path.isdir(os.path.join(here, name)) or path in files.made) and (name or names == [""]):
        target = os.path.realpath(os.path.join(here, name)) if "-P" in arguments else str(path)
    elif files.is_changed(path):
        target = state.unknown("a folder that the script makes")
    else:
        state.status = 1
        return
    state.put(FOLDER, target)
    state.put(FOLDER_STACK, stack)
    state.put("PWD", target)
    state.put("OLDPWD", here)
    state.status = None if UNRESOLVED in target else 0
