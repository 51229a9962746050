"""Interprets a script's control flow, and records the programs that it would start.

Where a condition is unknown, both branches are followed and their states are merged. In this module a state of None
means that no branch continues from there.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from covey.compat.shell import builtins, syntax
from covey.compat.shell.arithmetic import evaluate, is_true
from covey.compat.shell.builtins import to_status
from covey.compat.shell.parser import DECLARATIONS, NAME, parse
from covey.compat.shell.state import ARGUMENTS, FOLDER, OUTPUT, UNKNOWN, State, Variable, merge, why_unknown
from covey.compat.shell.syntax import Assignment, Node, Word
from covey.compat.shell.words import MAX_CHARACTERS, Expander
from covey.errors import InputError
from covey.text_files import read_text

_MAX_STEPS = 20_000
_EXACT_ITERATIONS = 300  # after these, a loop's variables are merged, and no longer followed exactly
# These prepare the shell or Python, and covey runs in an environment that is prepared already.
_SETUP_FILE = re.compile(r"(^|/)(activate|conda\.sh|mamba\.sh|\.bashrc|\.bash_profile|\.profile)$|^/etc/")
_SETUP_HOOK = re.compile(r"(conda|mamba)['\" ]+shell|__(conda|mamba)_setup|(pyenv|rbenv) (virtualenv-)?init")
_NOT_EXPORTED = ("PWD", "OLDPWD", "IFS", "OPTIND")  # bash sets these itself


@dataclass(frozen=True)
class Command:
    """A program that the script would start."""

    words: list[str]
    environment: dict[str, str | None]  # the variables that the script exports, and as None those that it unsets
    folder: str
    where: str


class Outcome(NamedTuple):
    """The programs that a script may start, in order, and the line at which it certainly stops, if any."""

    commands: list[Command]
    stop: str | None


def interpret(text: str, outside: Mapping[str, str], file: Path | None = None) -> Outcome:
    """Works out what `bash file` would do, without arguments, in the environment `outside`. It reads sourced files."""
    inherited = {name: value for name, value in outside.items() if re.fullmatch(NAME, name) and name != "IFS"}
    state = State({name: Variable(value, is_exported=True) for name, value in inherited.items()})
    folder = outside.get("PWD", "")
    folder = folder if os.path.isabs(folder) and os.path.realpath(folder) == os.getcwd() else os.getcwd()
    name = str(file) if file else state.unknown("the script's name")
    for key, value in {FOLDER: folder, "PWD": folder, "0": name, "IFS": " \t\n", "OPTIND": "1"}.items():
        state.put(key, value)
    interpreter = _Interpreter(inherited, _Context(file=name))
    text = text if text.endswith("\n") else f"{text}\n"  # as bash ends a script, so a last `\` is no word
    try:
        end = interpreter.run_all(parse(text, "line {}".format), state)
    except RecursionError:
        raise InputError("it is nested too deeply, or calls or sources itself.") from None
    exits = interpreter.context.exits
    return Outcome(interpreter.commands, exits[-1].where if exits and end is None else None)


@dataclass
class _Loop:
    """The branches that left a loop's body early."""

    breaks: list[State] = field(default_factory=list)
    continues: list[State] = field(default_factory=list)


@dataclass(frozen=True)
class _Context:
    """What suriterations the current command. `exit`, `return` and `break` leave their branches in these lists."""

    file: str
    exits: list[State] = field(default_factory=list)
    returns: list[State] | None = None
    loops: tuple[_Loop, ...] = ()
    is_condition: bool = False  # `set -e` does not apply
    is_captured: bool = False  # the output goes to a command substitution


class _Interpreter:
    """Runs the nodes of one script, and collects its `commands`."""

    def __init__(self, inherited: Mapping[str, str], context: _Context) -> None:
        self.commands: list[Command] = []
        self.context = context
        self._inherited, self._files = inherited, builtins.ChangedFiles()
        self._expander = Expander(self._substitute)
        self._defined_in: dict[int, str] = {}  # the file of each function's body, by its id
        self._steps = 0
        self._substitution_status: int | None = 0  # of the last `$(...)` in the current command

    @contextmanager
    def _within(self, **changes: Any) -> Iterator[_Context]:
        outer, self.context = self.context, replace(self.context, **changes)
        try:
            yield self.context
        finally:
            self.context = outer

    # Control flow

    def run_all(self, nodes: Iterable[Node], state: State) -> State | None:
        after = None
        for node in nodes:
            if (after := self._run(node, after or state)) is None:
                return None
        return after or replace(state, status=0)

    def _run(self, node: Node, state: State | None) -> State | None:
        if state is None:
            return None
        self._steps += 1 + (len(state.variables) + len(state.functions) + len(state.guesses)) // 100
        if self._steps > _MAX_STEPS:
            raise state.error(f"following the script takes more than {_MAX_STEPS:,} steps")
        state.put("BASH_SOURCE", self.context.file)
        match node:
            case syntax.Block(commands):
                return self.run_all(commands, state)
            case syntax.Simple():
                return self._exit_on_error(self._simple(node, state))
            case syntax.Redirected():
                return self._redirected(node, state)
            case syntax.Pipeline():
                return self._exit_on_error(self._pipeline(node, state))
            case syntax.AndOr() | syntax.Not():
                return merge(*self._outcomes(node, state))
            case syntax.Conditional(body):
                return self._exit_on_error(merge(*self._condition(body, state)))
            case syntax.Test(words):
                result = builtins.extended_test(words, state, self._files, self._expander)
                return replace(state, status=to_status(result))
            case syntax.Arithmetic(expression):
                state.status = to_status(is_true(evaluate(self._expander.text(expression, state), state)))
                return self._exit_on_error(state)
            case syntax.If(condition, then, otherwise):
                succeeded, failed = self._condition(condition, state)
                return merge(self._run(then, succeeded), self._run(otherwise, failed))
            case syntax.While():
                return self._while(node, state)
            case syntax.For():
                return self._for(node, state)
            case syntax.Case():
                return self._case(node, state)
            case syntax.Function(name, body):
                state.functions[name], self._defined_in[id(body)] = body, self.context.file
                return replace(state, status=0)

    def _outcomes(self, node: Node, state: State | None) -> tuple[State | None, State | None]:
        """Runs a command, and gives the branches on which it succeeded and failed."""
        match node:
            case syntax.Block((only,)):
                return self._outcomes(only, state)
            case syntax.Not(body):
                succeeded, failed = self._condition(body, state)
                return failed and replace(failed, status=0), succeeded and replace(succeeded, status=1)
            case syntax.AndOr(commands, operators):
                succeeded, failed = self._condition(commands[0], state)
                for at, operator in enumerate(operators, start=1):
                    run = self._outcomes if at == len(operators) else self._condition
                    if operator == "&&":
                        succeeded, also_failed = run(commands[at], succeeded)
                        failed = merge(failed, also_failed)
                    else:
                        also_succeeded, failed = run(commands[at], failed)
                        succeeded = merge(succeeded, also_succeeded)
                return succeeded, failed
        state = self._run(node, state)
        return state.split() if state else (None, None)

    def _condition(self, node: Node, state: State | None) -> tuple[State | None, State | None]:
        with self._within(is_condition=True):
            return self._outcomes(node, state)

    def _exit_on_error(self, state: State | None) -> State | None:
        if state is None or self.context.is_condition or not state.is_on("errexit"):
            return state
        succeeded, failed = state.split()
        if failed:
            self.context.exits.append(failed)
        return succeeded and replace(succeeded, guesses=state.guesses)

    def _while(self, node: syntax.While, state: State) -> State | None:
        """Repeats the body until the condition fails for certain, or until another iteration would tell nothing new."""
        loop, ends, iterations = _Loop(), list[State](), 0
        status: int | None = 0
        while True:
            with self._within(loops=(*self.context.loops, loop)):
                succeeded, failed = self._condition(node.condition, state.copy())
            if failed:
                ends.append(failed)
            after = self._iteration(node.body, succeeded and replace(succeeded, status=None), loop)
            if after is None:
                break
            iterations += 1
            status = status if after.status == 0 else None
            if node.step:
                after = merge(*self._condition(node.step, after)) or after
            if ends or loop.breaks or iterations > _EXACT_ITERATIONS:
                after = merge(state, after) or after
            if after == state:
                break
            state = after
        return merge(*(replace(each, status=status) for each in ends), *loop.breaks)

    def _for(self, node: syntax.For, state: State) -> State | None:
        values = [value for word in node.words for value in self._expander.fields(word, state)]
        loop, current = _Loop(), state if values else replace(state, status=0)
        if unknown := [value for value in values if UNKNOWN in value]:  # so the number of iterations is unknown too
            current = replace(state, status=None, guesses=(*state.guesses, (state.where, False)))
            while True:
                entered = current.copy()
                entered.assign(node.name, state.unknown(f"the words of `for` ({why_unknown(*unknown)})"))
                after = merge(current, self._iteration(node.body, entered, loop)) or current
                if after == current:
                    return merge(current, *loop.breaks)
                current = after
        for value in values:
            current.assign(node.name, value)
            if (ended := self._iteration(node.body, current, loop)) is None:
                return merge(*loop.breaks)
            current = ended
        return merge(current, *loop.breaks)

    def _iteration(self, body: Node, state: State | None, loop: _Loop) -> State | None:
        with self._within(loops=(*self.context.loops, loop)):
            state = merge(self._run(body, state), *loop.continues)
        loop.continues.clear()
        return state

    def _case(self, node: syntax.Case, state: State) -> State | None:
        subject, ends = self._expander.text(node.subject, state), []
        if len(node.subject.parts) > 1 and re.search("[@#%]", node.subject.source):  # bash has quirks with these
            subject = state.unknown("a word of `case` that joins a list or a trimmed value to more")
        for patterns, body in node.branches:
            result = builtins.matches(subject, [self._expander.pattern(each, state) for each in patterns])
            taken, _ = replace(state, status=to_status(result)).split()
            ends.append(self._run(body, taken and replace(taken, status=state.status)))
            if result:
                return merge(*ends)
        return merge(*ends, replace(state, status=0))

    # Subshells

    def _subshell(self, node: Node, state: State, is_captured: bool) -> tuple[int | None, str]:
        """Runs a command on a copy of the state. Gives its status and its output."""
        inner = state.copy()
        inner.put(OUTPUT, "")
        returns: list[State] | None = None if self.context.returns is None else []
        with self._within(exits=[], returns=returns, loops=(), is_captured=is_captured) as here:
            ends = [self._run(node, inner), *here.exits, *(here.returns or ())]
        results = (replace(each, variables={OUTPUT: each.variable(OUTPUT)}, shadowed=[]) for each in ends if each)
        result = merge(*results)
        return (result.status, result.text(OUTPUT)) if result else (None, "")

    def _substitute(self, node: Node, state: State) -> str:
        inner = state.copy()
        inner.put("set -o errexit", None)
        state.status, output = self._subshell(node, inner, is_captured=True)
        self._substitution_status = state.status
        return output

    def _pipeline(self, node: syntax.Pipeline, state: State) -> State:
        statuses = [self._subshell(stage, state, is_captured=False)[0] for stage in node.stages[:-1]]
        status, output = self._subshell(node.stages[-1], state, self.context.is_captured)
        self._print(output, state)
        if statuses and status == 0 and state.is_on("pipefail"):
            status = None  # an earlier stage may fail, if only because the next one stopped reading
        return replace(state, status=0 if node.in_background else status)

    def _redirected(self, node: syntax.Redirected, state: State) -> State | None:
        is_captured, may_fail = self.context.is_captured, False
        for operator, word in node.redirections:
            if "<<" in operator:
                continue
            target = self._expander.text(word, state.copy())
            if target != "/dev/null" and not (operator.endswith("&") and re.fullmatch("[0-9-]", target)):
                may_fail = True
                self._files.record("tee" if ">" in operator else "cat", [target], state)
            is_captured = is_captured and not re.match("1?>|&>", operator)
        with self._within(is_captured=is_captured):
            after = self._run(node.body, state)
        return replace(after, status=None) if after and may_fail else after

    def _print(self, text: str, state: State) -> None:
        if self.context.is_captured:
            state.put(OUTPUT, state.text(OUTPUT) + text)

    # Simple commands

    def _simple(self, node: syntax.Simple, state: State) -> State | None:
        state.where, self._substitution_status = node.where, 0
        expanded = [(word, self._arguments(word, state)) for word in node.words]
        arguments = [each for _, several in expanded for each in several]
        state.where = node.where
        if not arguments:
            for assignment in node.assignments:
                state.assign(*self._assigned(assignment, state))
            return replace(state, status=self._substitution_status)
        name, words = str(arguments[0]), [each for each in arguments if isinstance(each, str)]
        if name in state.functions:
            return self._call(node, words, state)
        while name in ("command", "builtin") and words[1:] and not words[1].startswith("-"):
            name, words, arguments = words[1], words[1:], arguments[1:]
        if node.assignments and name in (*DECLARATIONS, "let", "unset", "eval", "source", "."):
            raise state.error(f"an assignment in front of `{name}` is not supported")
        match name:
            case _ if name in DECLARATIONS:
                builtins.declare(name, arguments[1:], state)
            case "exit" | "return" | "break" | "continue":
                self._jump(name, words[1:], state)
                return None
            case "source" | ".":
                return self._source(words[1:], state)
            case "eval":
                return self._eval(node, " ".join(words[1:]), state)
            case "trap":
                self._trap(words[1:], state)
            case _:
                marked = _with_unset_values_marked(expanded, state)
                self._enter_scope(node, state)
                state.where = node.where
                if not builtins.run(name, words[1:], state, self._files):
                    self._program(words, marked, state)
                elif name in ("pushd", "popd") or (name == "cd" and (state.status != 0 or "-" in words)):
                    self._print(state.unknown(f"the output of `{name}`"), state)
                state.leave_scope()
                if name == "exec" and words[1:]:
                    self.context.exits.append(state)
                    return None
        return state

    def _arguments(self, word: Word | Assignment, state: State) -> list[str | builtins.Declared]:
        if isinstance(word, Word):
            return list(self._expander.fields(word, state))
        return [builtins.Declared(*self._assigned(word, state))]

    def _assigned(self, assignment: Assignment, state: State) -> tuple[str, str | tuple[str, ...], bool]:
        value: str | tuple[str, ...]
        if isinstance(assignment.value, Word):
            value, is_indexed = self._expander.text(assignment.value, state, is_assigned=True), assignment.is_indexed
        else:
            value = tuple(each for word in assignment.value for each in self._expander.fields(word, state))
            is_indexed = any(re.match(r"\[.*\]\+?=", word.source) for word in assignment.value)
        if is_indexed:
            return assignment.name, ("--" + state.unknown("an array that is set by index"),), False
        return assignment.name, value, assignment.appends

    def _enter_scope(self, node: syntax.Simple, state: State) -> None:
        """Starts a scope that holds the assignments in front of a command."""
        state.shadowed.append({})
        for assignment in node.assignments:
            name, value, appends = self._assigned(assignment, state)
            if isinstance(value, tuple):
                raise state.error("an array in front of a command is not supported")
            value = state.text(name) + value if appends else value
            state.make_local(name)
            state.assign(name, value)
            state.variables[name] = Variable(value, is_exported=True)

    def _program(self, words: list[str], marked: list[str], state: State) -> None:
        """Records a command that changes nothing in the shell, and works out what can be known of its output."""
        name, output = os.path.basename(words[0]), builtins.printed(words[0], words[1:], state)
        if "/" not in words[0] and (why := why_unknown(name)):
            raise state.error(f"only a shell could work out which command this is ({why})")
        if output is not None:
            self._print(output + "\n", state)
            state.status = 0
            return
        self.commands.append(Command(marked, self._environment(state), state.text(FOLDER), state.where))
        self._files.record(name, words[1:], state)
        state.status = 0 if name in ("echo", "mkdir") or words == ["exec"] else None
        is_lookup = words[:-1] in (["which"], ["command", "-v"])  # a program, though its folder is unknown
        self._print(state.unknown(f"the output of `{name}`") + (f"/{words[-1]}" if is_lookup else ""), state)

    def _environment(self, state: State) -> dict[str, str | None]:
        exported: dict[str, str | None] = dict.fromkeys(self._inherited)
        for scope in (*state.shadowed, state.variables):  # a local that is not exported lets an outer export through
            for name, (value, is_exported, _) in scope.items():
                if isinstance(value, str) and is_exported is not False:
                    exported[name] = value if is_exported else state.unknown(f"whether {name} is exported")
        return {
            name: value
            for name, value in exported.items()
            if value != self._inherited.get(name) and name not in _NOT_EXPORTED
        }

    def _call(self, node: syntax.Simple, words: list[str], state: State) -> State | None:
        if (body := state.functions[words[0]]) is None:
            raise state.error(f"only a shell could work out how `{words[0]}` is defined")
        self._enter_scope(node, state)
        state.shadowed.append({})
        state.make_local(ARGUMENTS)
        state.put(ARGUMENTS, tuple(words[1:]))
        with self._within(file=self._defined_in[id(body)], returns=[], loops=()) as here:
            ends = [each for each in (self._run(body, state), *(here.returns or ())) if each]
        for each in ends:
            each.leave_scope()  # the function's own
            each.leave_scope()  # that of the assignments in front of the call
        return merge(*ends)

    def _jump(self, name: str, arguments: list[str], state: State) -> None:
        given = "".join(arguments)
        number = int(given) if re.fullmatch("[0-9]{1,9}", given) else None
        if name in ("exit", "return"):
            branches = self.context.exits if name == "exit" else self.context.returns
            if branches is None:
                raise state.error("`return` is used outside a function or a sourced file")
            branches.append(replace(state, status=number and number % 256) if arguments else state)
            return
        depth = number if arguments else 1
        if not depth or not self.context.loops:
            raise state.error(f"`{name}` is supported only in a loop of the same shell and function")
        loop = self.context.loops[-depth:][0]
        (loop.breaks if name == "break" else loop.continues).append(replace(state, status=0))

    def _source(self, arguments: list[str], state: State) -> State | None:
        name = "".join(arguments[:1])
        if _SETUP_FILE.search(name):
            return replace(state, status=0)
        folders = [] if "/" in name else state.text("PATH").split(":")
        name = next(filter(os.path.isfile, (os.path.join(each, name) for each in folders if each)), name)
        path = self._files.path(name, state)
        if path is None or self._files.is_changed(path):
            why = why_unknown(name, state.text(FOLDER)) or "the script writes it"
            raise state.error(f"only a shell could work out the file that `source` reads ({why})")
        if not os.path.exists(path):
            return replace(state, status=1)
        if arguments[1:] or not path.is_file() or path.stat().st_size > MAX_CHARACTERS:
            raise state.error("`source` is supported only for a plain file of up to 4 MiB, without arguments")
        self._steps += path.stat().st_size // 100
        nodes = parse(read_text(path), lambda line: f"line {line} of {name}")
        with self._within(file=name, returns=[]) as here:
            return merge(self.run_all(nodes, state), *(here.returns or ()))

    def _eval(self, node: syntax.Simple, text: str, state: State) -> State | None:
        if why := why_unknown(text):
            if any(isinstance(word, Word) and _SETUP_HOOK.search(word.source) for word in node.words):
                return replace(state, status=0)
            raise state.error(f"only a shell could work out what `eval` runs ({why})")
        return self.run_all(parse(text, lambda _: node.where), state)

    def _trap(self, arguments: list[str], state: State) -> None:
        """Accepts a `trap`, unless it runs between commands and changes variables."""
        state.status = 0
        if not {"DEBUG", "ERR", "RETURN"} & {each.upper() for each in arguments[1:]}:
            return
        handler = syntax.Block(tuple(parse(arguments[0], lambda _: state.where)))
        with self._within(exits=[], is_condition=True):
            after = self._run(handler, state.copy())
        if after and any(after.variable(name) != state.variable(name) for name in after.variables | state.variables):
            raise state.error("a `trap` that changes variables between commands is not supported")


def _with_unset_values_marked(
    expanded: list[tuple[Word | Assignment, list[str | builtins.Declared]]], state: State
) -> list[str]:
    """Returns a program's words. A flag's value that names an unset variable, which bash drops, becomes unknown."""
    words: list[str] = []
    for word, fields in expanded:
        parts = word.parts if isinstance(word, Word) and words and re.fullmatch(r"--[\w.-]+", words[-1]) else ()
        parameters = [part for part in parts if isinstance(part, syntax.Parameter)]
        names = [each.name for each in parameters if not (each.operator or each.subscript)]
        unset = [name for name in names if re.fullmatch(NAME, name) and state.value(name) is None]
        unset += [name for name in names if name.isdigit() and int(name) > len(state.elements(ARGUMENTS))]
        words += [state.unknown(f"`${unset[0]}`, which is not set")] if unset else map(str, fields)
    return words
