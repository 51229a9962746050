"""The shell's state on one branch of a script, the markers of unknown values, and the merging of branches."""

import re
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from covey.compat.shell.syntax import Node
from covey.errors import InputError

UNKNOWN = "\0"  # starts and ends the marker of an unknown value. No shell value can hold this character
Value = str | tuple[str, ...] | None  # a string, an array, or unset
Variables = dict[str, "Variable"]

# State that is no variable in bash is held under names that no script can use, so that it is merged the same way.
ARGUMENTS, FOLDER, OUTPUT = "@", "the working folder", "the output"
_SET_BY_BASH = re.compile(
    r"[-$!_]|BASH(?!_SOURCE$|_ENV$)(?:_\w+|PID|OPTS)?|S?RANDOM|SECONDS|EPOCH(?:SECONDS|REALTIME)|LINENO|FUNCNAME|GROUPS|"
    r"PIPESTATUS|HOSTNAME|(?:HOST|OS|MACH)TYPE|E?UID|PPID|SHLVL|SHELLOPTS|DIRSTACK"
)


def to_marker(reason: str) -> str:
    """Returns a marker that stands for unknown text. The reason is encoded, so that word splitting leaves it whole."""
    return f"{UNKNOWN}{reason.encode(errors='replace').hex()}{UNKNOWN}"


def why_unknown(*values: str) -> str | None:
    """Returns the reason of the first marker in these values, such as "line 3: the output of `date`"."""
    for value in values:
        if value.count(UNKNOWN) >= 2:
            return bytes.fromhex(value.split(UNKNOWN)[1]).decode()
    return None


def require_known(what: str, *values: str, remedy: str = "") -> None:
    """Raises if any of the values is unknown. `what` names them in the message."""
    if why := why_unknown(*values):
        raise InputError(f"only a shell could work out {what} ({why}).{remedy}")


class Variable(NamedTuple):
    """A variable's value and attributes."""

    value: Value = None
    is_exported: bool | None = False  # None where branches disagree
    is_readonly: bool = False


@dataclass
class State:
    """What one shell holds. Subshells, and both sides of an unknown condition, work on copies."""

    variables: Variables
    functions: dict[str, Node | None] = field(default_factory=dict)  # None where branches disagree
    shadowed: list[Variables] = field(default_factory=list)  # for each scope, what its variables hide
    status: int | None = 0  # of the last command, or None if it is unknown
    where: str = field(default="line 1", compare=False)
    guesses: tuple[tuple[str, bool], ...] = field(default=(), compare=False)  # unknown conditions, and the side taken

    def copy(self) -> "State":
        """Returns a copy that shares nothing mutable."""
        shadowed = [dict(each) for each in self.shadowed]
        return replace(self, variables=dict(self.variables), functions=dict(self.functions), shadowed=shadowed)

    def error(self, why: str) -> InputError:
        """Returns an error that names the current line."""
        return InputError(f"{self.where}: {why}.")

    def unknown(self, what: str) -> str:
        """Returns a marker for an unknown value, with the current line in its reason."""
        return to_marker(f"{self.where}: {what}")

    def variable(self, name: str) -> Variable:
        """Returns the variable, which may be unset."""
        return self.variables.get(name, Variable())

    def value(self, name: str) -> Value:
        """Returns the variable's value, which is unknown if bash itself sets it."""
        return self.unknown(f"`${name}`") if _SET_BY_BASH.fullmatch(name) else self.variable(name).value

    def elements(self, name: str) -> tuple[str, ...]:
        """Returns the variable as an array."""
        return _as_array(self.value(name))

    def text(self, name: str) -> str:
        """Returns what `$name` gives."""
        return "".join(self.elements(name)[:1])

    def is_on(self, option: str) -> bool:
        """Whether an option of `set -o` is on."""
        value = self.text(f"set -o {option}")
        if why := why_unknown(value):
            raise InputError(f"only a shell could work out {why}.")
        return bool(value)

    def put(self, name: str, value: Value) -> None:
        """Stores a value without the rules of an assignment."""
        self.variables[name] = self.variable(name)._replace(value=value)

    def assign(self, name: str, value: str | tuple[str, ...], appends: bool = False) -> None:
        """Performs `name=value` or `name+=value`."""
        old = self.variable(name)
        if old.is_readonly:
            raise self.error(f"`{name}` is read-only")
        if isinstance(value, tuple):
            value = (*self.elements(name), *value) if appends else value
        else:
            value = self.text(name) + value if appends else value
            if isinstance(old.value, tuple):  # only the first element changes
                value = old.value if why_unknown(*old.value[:1]) else (value, *old.value[1:])
        self.variables[name] = Variable(value, self.is_on("allexport") or old.is_exported)

    def make_local(self, name: str) -> None:
        """Hides the variable until the innermost scope ends."""
        if name not in self.shadowed[-1]:
            old = self.shadowed[-1][name] = self.variable(name)
            self.variables[name] = old._replace(value=None)

    def leave_scope(self) -> None:
        """Ends the innermost scope, and restores the variables that it hid."""
        self.variables |= self.shadowed.pop()

    def split(self) -> tuple["State | None", "State | None"]:
        """Returns the branches on which the last command succeeded and failed. Both exist if its status is unknown."""
        if self.status is not None:
            return (None, self) if self.status else (self, None)
        succeeded = replace(self.copy(), status=0, guesses=(*self.guesses, (self.where, True)))
        return succeeded, replace(self, guesses=(*self.guesses, (self.where, False)))


def merge(*states: State | None) -> State | None:
    """Merges branches into one state, in which whatever differs between them is unknown."""
    alive = [state for state in states if state is not None]
    return reduce(_merge, alive) if alive else None


def _merge(one: State, other: State) -> State:
    pairs = list(zip(one.guesses, other.guesses, strict=False))
    shared = next((at for at, (first, second) in enumerate(pairs) if first != second), len(pairs))
    where = next(iter(one.guesses[shared:] or other.guesses[shared:]), (one.where,))[0]
    functions = {
        name: body if (body := one.functions.get(name)) is other.functions.get(name) else None
        for name in one.functions | other.functions
    }
    lost = Variable(to_marker(f"{where}: the condition that makes a variable local"), is_exported=None)
    shadowed = [_merge_variables(*pair, lost, where) for pair in zip(one.shadowed, other.shadowed, strict=True)]
    variables = _merge_variables(one.variables, other.variables, Variable(), where)
    status = one.status if one.status == other.status else None
    return State(variables, functions, shadowed, status, one.where, one.guesses[:shared])


def _merge_variables(ones: Variables, others: Variables, missing: Variable, where: str) -> Variables:
    merged = {}
    for name in ones | others:
        one, other = ones.get(name, missing), others.get(name, missing)
        value = one.value if one.value == other.value else _either(name, one.value, other.value, where)
        is_exported = one.is_exported if one.is_exported == other.is_exported else None
        merged[name] = Variable(value, is_exported, one.is_readonly or other.is_readonly)
    return merged


def _either(name: str, one: Value, other: Value, where: str) -> Value:
    """Returns an unknown value that stands for one of two."""
    texts = [*_as_array(one), *_as_array(other)]
    # An earlier marker is kept, so that a loop's state stops changing.
    markers = [text for text in texts if re.fullmatch(f"(--)?{UNKNOWN}\\w*{UNKNOWN}", text)]
    marker = markers[0].removeprefix("--") if markers else to_marker(f"{where}: the condition that decides {name}")
    if any(re.search(r"(^|\s)--", text) for text in texts):
        marker = f"--{marker}"  # it may hold flags, and so must not pass for the value of the flag before it
    return (marker,) if isinstance(one, tuple) or isinstance(other, tuple) else marker


def _as_array(value: Value) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()
