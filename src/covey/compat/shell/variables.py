"""A script's variables, and the words that they expand to."""

import operator
import os
import re
from dataclasses import dataclass

from covey.compat.shell.conditions import Truth
from covey.compat.shell.words import APART, EXPANSION, PIECE, UNRESOLVED, lines
from covey.errors import InputError

MOST_CHARACTERS = 1 << 22  # that a script may expand to
_VARIABLE = re.compile(
    r"\$(?:(\w+|[@*#])|\{(\w+|[@*#])(?:\[[@*]\]|(?<=BASH_SOURCE)\[0\])?(?:(:?)([-=+?])(.*)|(##\*/))?\})", re.DOTALL
)
_OF_A_PATH = re.compile(r"\$\(\s*(dirname|basename|realpath|readlink -f|cd) +(?:-- +)?(.*?)(\s*(?:&&|;)\s*pwd)?\s*\)")
_INNERMOST = (r"\((-?\d+)\)", r"(?<![\d*/%])(\d+)([*/%])(\d+)", r"(?:^|(?<=\())(-?\d+)([-+])(\d+)(?![\d*/%])")
_OPERATORS = {"*": operator.mul, "/": operator.floordiv, "%": operator.mod, "+": operator.add, "-": operator.sub}


@dataclass
class Variables:
    known: dict[str, str]
    runs: Truth = True  # the present command, and so any assignment in it
    has_gaps: bool = False  # a sourced file was not read, and may have set any of them
    _size: int = 0

    def assign(self, name: str, value: str) -> None:
        if self.runs is not False:
            self.known[name] = value if self.runs or self.known.get(name) == value else UNRESOLVED

    def unset(self, name: str) -> None:
        if self.runs:
            self.known.pop(name, None)
        elif name in self.known:
            self.assign(name, UNRESOLVED)

    def is_unset(self, raw: str) -> bool:
        """As a list of further flags often is. A flag's own value, if unset, is told of instead."""
        match = re.fullmatch(r'\$(\w+)|\$\{(\w+)\}|"?\$\{(\w+)\[@\]\}"?', raw)
        return bool(match and not self.has_gaps and match[match.lastindex or 0] not in self.known)

    def plain(self, raw: str) -> str:
        """In a condition, a variable that is unset is empty."""
        match = re.fullmatch(r'"?\$\{?(\w+)\}?"?', raw)
        return self.known.get(match[1], "") if match else self.expanded(raw, splits=False)

    def words(self, raw: str) -> list[str]:
        words = self.expanded(raw, splits=True).split(APART)
        return words if raw in ("''", '""') else list(filter(None, words))

    def expanded(self, raw: str, splits: bool) -> str:
        def piece(match: re.Match[str]) -> str:
            text = match[0]
            if text.startswith("$'"):
                return text[2:-1].replace("\\n", "\n").replace("\\t", "\t").replace("\\'", "'")
            if text[0] == "'":
                return text[1:-1]
            if text[0] == '"':
                return re.sub(rf"\\[\\\"$`\n]|{EXPANSION}", self._quoted, text[1:-1])
            if text[0] == "\\":
                return APART * splits * (len(text) > 2) if text.endswith("\n") else text[1]
            is_expansion = text[0] in "$`" and len(text) > 1
            value = self._value(text) if is_expansion else text
            return re.sub(r"\s+", APART, value) if splits and is_expansion else value

        return re.sub(PIECE, piece, raw, flags=re.DOTALL)

    def _quoted(self, match: re.Match[str]) -> str:
        return match[0][1].strip("\n") if match[0][0] == "\\" else self._value(match[0])

    def _value(self, expansion: str) -> str:
        if expansion.startswith("$(("):
            inner = self.expanded(expansion[3:-2], splits=False)
            inner = re.sub(r"[A-Za-z_]\w*", lambda name: self.known.get(name[0], UNRESOLVED)[:20], inner)
            return _worked_out("".join(inner.split()))
        if (match := _OF_A_PATH.fullmatch(expansion)) and (match[1] == "cd") == bool(match[3]):
            paths = [word for raw, _ in lines(match[2]) for each in raw for word in self.words(each)]
            of_it = {"dirname": os.path.dirname, "basename": os.path.basename}.get(match[1], os.path.abspath)
            is_known = len(paths) == 1 and UNRESOLVED not in paths[0]
            return (of_it(paths[0].rstrip("/") or "/") or ".") if is_known else UNRESOLVED
        if (match := _VARIABLE.fullmatch(expansion)) is None:
            return UNRESOLVED
        name, (colon, sign, other, last_part) = match[1] or match[2], match.groups()[2:]
        value = {"@": "", "*": "", "#": "0"}.get(name, self.known.get(name, UNRESOLVED))
        is_unset = (name not in self.known and value == UNRESOLVED) or bool(colon and not value)
        if sign == "+" and (is_unset or value != UNRESOLVED):
            value = "" if is_unset else self.expanded(other, splits=False)
        elif sign and is_unset:
            value = UNRESOLVED if sign == "?" else self.expanded(other, splits=False)
            if sign == "=":
                self.assign(name, value)
        elif last_part:
            value = value.rpartition("/")[2]
        self._size += len(value)
        if self._size > MOST_CHARACTERS:
            raise InputError(f"its variables expand to more than {MOST_CHARACTERS:,} characters.")
        return value


def _worked_out(text: str) -> str:
    """Of whole numbers, brackets and the five operators."""
    while len(text) < 200 and (found := next(filter(None, (re.search(each, text) for each in _INNERMOST)), None)):
        if found.lastindex == 1:
            text = text.replace(found[0], found[1], 1)
        elif re.search(r"[*/%]-?$", text[: found.start()]) or (found[2] in "/%" and not int(found[3])):
            break
        else:
            text = f"{text[: found.start()]}{_OPERATORS[found[2]](int(found[1]), int(found[3]))}{text[found.end() :]}"
    return text if re.fullmatch(r"-?\d+", text) else UNRESOLVED
