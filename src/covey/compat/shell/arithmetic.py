"""Bash's arithmetic on 64-bit integers, as in `$(( ))`, `(( ))` and `let`."""

import operator
import re
from collections.abc import Callable

from covey.compat.shell.parser import NAME
from covey.compat.shell.state import UNKNOWN, State, to_marker, why_unknown

_TOKEN = re.compile(rf"\w+|(?:<<|>>|[-+*/%&|^<>=!])=|\*\*|\+\+|--|<<|>>|&&|\|\||{UNKNOWN}\w*{UNKNOWN}|\S")
_ASSIGNMENT = r"(?:<<|>>|[-+*/%&|^])?="
_TARGET = re.compile(rf"\b({NAME})\s*(?:\[[^]]*\]\s*)?(?:{_ASSIGNMENT}(?!=)|\+\+|--)|(?:\+\+|--)\s*({NAME})")


def _quotient(left: int, right: int) -> int:
    """Rounds towards zero, as C does."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ArithmeticError
    return pow(base, exponent, 2**64)


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [  # from the loosest binding to the tightest
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda left, right: left - right * _quotient(left, right)},
    {"**": _power},
]
_BINARY = {sign: (level, apply) for level, signs in enumerate(_LEVELS) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


class _Unknown(Exception):
    """The expression needs a value that is unknown. Its argument is the reason."""


def evaluate(expression: str, state: State) -> str:
    """Returns the expression's value in decimal. If that is unknown, so are the variables that it assigns to."""
    try:
        if why := why_unknown(expression):
            raise _Unknown(why)
        if re.search(r"[\[#]", expression):
            raise _Unknown(f"{state.where}: an array or a number base in arithmetic")
        return str(_Evaluator(expression, state).whole())
    except _Unknown as unknown:
        marker = to_marker(str(unknown))
        for found in _TARGET.finditer(expression):
            state.assign(found[1] or found[2], (marker,) if "[" in found[0] else marker)
        return marker
    except (ArithmeticError, ValueError):
        raise state.error("the arithmetic is not valid: it takes whole numbers, and no division by 0") from None


def is_true(number: str) -> bool | None:
    """Whether an arithmetic command with this result succeeds. None if that is unknown."""
    return None if UNKNOWN in number else number != "0"


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class _Evaluator:
    """Evaluates as it parses. `live` is false in an operand that `&&`, `||` or `?:` passes over."""

    def __init__(self, expression: str, state: State) -> None:
        self._tokens = ["", "", *reversed(_TOKEN.findall(expression))]  # the next token is the last
        self._state = state

    def whole(self) -> int:
        value = self._sequence(live=True) if self._tokens[-1] else 0
        self._expect("")
        return value

    def _take(self, pattern: str) -> str:
        return self._tokens.pop() if re.fullmatch(pattern, self._tokens[-1]) else ""

    def _expect(self, token: str) -> None:
        if self._tokens.pop() != token:
            raise ValueError

    def _sequence(self, live: bool) -> int:
        value = self._assignment(live)
        while self._take(","):
            value = self._assignment(live)
        return value

    def _assignment(self, live: bool) -> int:
        if not (re.fullmatch(_ASSIGNMENT, self._tokens[-2]) and (name := self._take(NAME))):
            return self._choice(live)
        sign = self._tokens.pop()[:-1]
        old = self._read(name, live and bool(sign))
        value = self._assignment(live)
        return self._write(name, _BINARY[sign][1](old, value) if sign and live else value, live)

    def _choice(self, live: bool) -> int:
        condition = self._binary(0, live)
        if not self._take(r"\?"):
            return condition
        first = self._sequence(live and condition != 0)
        self._expect(":")
        second = self._choice(live and condition == 0)
        return first if condition else second

    def _binary(self, loosest: int, live: bool) -> int:
        left = self._unary(live)
        while (sign := self._tokens[-1]) in _BINARY and _BINARY[sign][0] >= loosest:
            level, apply = _BINARY[self._tokens.pop()]
            is_needed = {"&&": left != 0, "||": left == 0}.get(sign, True)
            right = self._binary(level if sign == "**" else level + 1, live and is_needed)
            left = _wrapped(apply(left, right)) if live else 0
        return left

    def _unary(self, live: bool) -> int:
        if sign := self._take(r"[-+!~]"):
            return _wrapped(_UNARY[sign](self._unary(live)))
        if self._take(r"\("):
            value = self._sequence(live)
            self._expect(")")
            return value
        if number := self._take(r"[0-9]\w*"):
            return _wrapped(int(number, 16 if number[:2].lower() == "0x" else 8 if number[0] == "0" else 10))
        before, name = self._take(r"\+\+|--"), self._take(NAME)
        if not name:
            raise ValueError
        value, step = self._read(name, live), before or self._take(r"\+\+|--")
        if not step:
            return value
        stepped = self._write(name, value + 1 if step == "++" else value - 1, live)
        return stepped if before else value

    def _read(self, name: str, live: bool) -> int:
        if not live:
            return 0
        if self._state.value(name) is None and self._state.is_on("nounset"):
            raise self._state.error(f"`{name}` is not set")
        text = self._state.text(name)
        if why := why_unknown(text):
            raise _Unknown(why)
        if re.search(NAME, text):
            raise self._state.error(f"`{name}` is used in arithmetic, but holds no number")
        return _Evaluator(text, self._state).whole()

    def _write(self, name: str, value: int, live: bool) -> int:
        if live:
            self._state.assign(name, str(_wrapped(value)))
        return _wrapped(value)
