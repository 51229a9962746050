"""The state of the shell along one path through a script, and the merging of paths."""

import re
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from covey.compat.shell.syntax import Node
from covey.compat.shell.unresolved import UNRESOLVED, unresolved, why_unresolved
from covey.errors import InputError

Value = str | tuple[str, ...] | None  # a string, an array, or unset

# State that is no variable in bash is held under names that no script can use, so that it is merged the same way.
ARGUMENTS, FOLDER, FOLDER_STACK, OUTPUT = "@", "the working folder", "the folder stack", "the output"
_SET_BY_BASH = re.compile(
    r"[-$!_]|BASH(?!_SOURCE$|_ENV$)(?:_\w+|PID|OPTS)?|S?RANDOM|SECONDS|EPOCH(?:SECONDS|REALTIME)|LINENO|FUNCNAME|GROUPS|"
    r"PIPESTATUS|HOSTNAME|(?:HOST|OS|MACH)TYPE|E?UID|PPID|SHLVL|SHELLOPTS|DIRSTACK"
)


class Variable(NamedTuple):
    """A variable's value and attributes."""

    value: Value = None
    is_exported: bool | None = False  # None where paths disagree
    is_readonly: bool = False


@dataclass
class State:
    """What one shell holds. Subshells, and both sides of an unknown condition, work on copies."""

    variables: dict[str, Variable]
    functions: dict[str, Node | None] = field(default_factory=dict)  # None where paths disagree
    shadowed: list[dict[str, Variable]] = field(default_factory=list)  # for each scope, what its variables hide
    status: int | None = 0  # of the last command, or None if it is unknown
    where: str = field(default="line 1", compare=False)
    guesses: tuple[tuple[str, bool], ...] = field(default=(), compare=False)  # unknown conditions, and the side taken

    def copy(self) -> "State":
        shadowed = [dict(each) for each in self.shadowed]
        return replace(self, variables=dict(self.variables), functions=dict(self.functions), shadowed=shadowed)

    def refusal(self, why: str) -> InputError:
        """An error that names the present line."""
        return InputError(f"{self.where}: {why}.")

    def unknown(self, what: str) -> str:
        """A marker for an unknown value that names the present line."""
        return unresolved(f"{self.where}: {what}")

    def variable(self, name: str) -> Variable:
        return self.variables.get(name, Variable())

    def value(self, name: str) -> Value:
        return self.unknown(f"`${name}`") if _SET_BY_BASH.fullmatch(name) else self.variable(name).value

    def elements(self, name: str) -> tuple[str, ...]:
        """The variable as an array."""
        return _as_array(self.value(name))

    def text(self, name: str) -> str:
        """What `$name` gives."""
        return "".join(self.elements(name)[:1])

    def is_on(self, option: str) -> bool:
        """Whether an option of `set -o` is on."""
        value = self.text(f"set -o {option}")
        if why := why_unresolved(value):
            raise InputError(f"only a shell could work out {why}.")
        return bool(value)

    def put(self, name: str, value: Value) -> None:
        """Stores a value without the rules of an assignment."""
        self.variables[name] = self.variable(name)._replace(value=value)

    def assign(self, name: str, value: str | tuple[str, ...], appends: bool = False) -> None:
        """`name=value` or `name+=value`."""
        old = self.variable(name)
        if old.is_readonly:
            raise self.refusal(f"`{name}` is read-only")
        if isinstance(value, tuple):
            value = (*self.elements(name), *value) if appends else value
        else:
            value = self.text(name) + value if appends else value
            if isinstance(old.value, tuple):  # only the first element changes
                value = old.value if why_unresolved(*old.value[:1]) else (value, *old.value[1:])
        self.variables[name] = Variable(value, self.is_on("allexport") or old.is_exported)

    def make_local(self, name: str) -> None:
        if name not in self.shadowed[-1]:
            old = self.shadowed[-1][name] = self.variable(name)
            self.variables[name] = old._replace(value=None)

    def leave_scope(self) -> None:
        self.variables |= self.shadowed.pop()

    def split(self) -> tuple["State | None", "State | None"]:
        """The paths on which the last command succeeded and failed. Both exist if its status is unknown."""
        if self.status is not None:
            return (None, self) if self.status else (self, None)
        succeeded = replace(self.copy(), status=0, guesses=(*self.guesses, (self.where, True)))
        return succeeded, replace(self, guesses=(*self.guesses, (self.where, False)))


def merged(*states: State | None) -> State | None:
    """One state for several paths. Whatever differs between them becomes unknown."""
    alive = [state for state in states if state is not None]
    return reduce(_merge, alive) if alive else None


def _merge(one: State, other: State) -> State:
    pairs = list(zip(one.guesses, other.guesses, strict=False))
    shared = next((at for at, (mine, theirs) in enumerate(pairs) if mine != theirs), len(pairs))
    where = next(iter(one.guesses[shared:] or other.guesses[shared:]), (one.where,))[0]
    functions = {
        name: body if (body := one.functions.get(name)) is other.functions.get(name) else None
        for name in one.functions | other.functions
    }
    shadowed = []
    for mine, theirs in zip(one.shadowed, other.shadowed, strict=True):
        lost = Variable(unresolved(f"{where}: the condition that makes a variable local"), is_exported=None)
        shadowed.append(
            {name: _merge_variable(name, mine.get(name, lost), theirs.get(name, lost), where) for name in mine | theirs}
        )
    variables = {
        name: _merge_variable(name, one.variable(name), other.variable(name), where)
        for name in one.variables | other.variables
    }
    status = one.status if one.status == other.status else None
    return State(variables, functions, shadowed, status, one.where, one.guesses[:shared])


def _merge_variable(name: str, one: Variable, other: Variable, where: str) -> Variable:
    return Variable(
        value=one.value if one.value == other.value else _either(name, one.value, other.value, where),
        is_exported=one.is_exported if one.is_exported == other.is_exported else None,
        is_readonly=one.is_readonly or other.is_readonly,
    )


def _either(name: str, one: Value, other: Value, where: str) -> Value:
    """An unknown value that stands for one of two."""
    texts = [*_as_array(one), *_as_array(other)]
    # An earlier marker is kept, so that a loop's state stops changing.
    markers = [text for text in texts if re.fullmatch(f"(--)?{UNRESOLVED}\\w*{UNRESOLVED}", text)]
    marker = markers[0].removeprefix("--") if markers else unresolved(f"{where}: the condition that decides {name}")
    if any(re.search(r"(^|\s)--", text) for text in texts):
        marker = f"--{marker}"  # it may hold flags, and so must not pass for the value of the flag before it
    return (marker,) if isinstance(one, tuple) or isinstance(other, tuple) else marker


def _as_array(value: Value) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()
