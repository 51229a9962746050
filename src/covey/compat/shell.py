"""Reading the commands of a shell script without running any."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from covey.compat.sheet import UNRESOLVED
from covey.errors import InputError

_MOST_CHARACTERS = 1 << 22  # that a script may expand to
_EXPANSION = r"""\$\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}|\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*+\)|`[^`]*`|\$\w+|\$[@*#?]"""
_QUOTED = rf"""'[^']*'|\$'(?:[^'\\]|\\.)*+'|"(?:{_EXPANSION}|[^"\\]|\\.)*+\""""
_PIECE = rf"""{_QUOTED}|\\[ \t]*\n|\\.|{_EXPANSION}|[^\s'"\\;&|()<>$`]+|\$"""
_TOKEN = re.compile(
    rf"""(?P<gap>[^\S\n]+|\\[ \t]*\n|\#[^\n]*)|(?P<redirection>\d*(?:[<>]+&[\d-]+|&?[<>]+))|(?P<end>[\n;&|()])"""
    rf"""|(?P<word>(?:{_PIECE})++)""",
    re.DOTALL,
)
_DOCUMENT = re.compile(r"""<<-?[ \t]*(['"]?)(\w+)\1([^\n]*)\n.*?^[ \t]*\2$""", re.DOTALL | re.MULTILINE)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+|[@*])|\{(\w+|[@*])(?:\[[@*]\])?(?::?[-=](.*))?\})", re.DOTALL)
_KEYWORDS = ("then", "do", "else", "{", "export", "env", "local", "readonly", "nohup", "exec", "time")
_APART = "\1"  # between the words that an expansion gives


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # what the script gives it


def commands(text: str, outside: Mapping[str, str]) -> list[Command]:
    """A line that starts with a flag goes on with the command before it, as its author meant."""
    script, found = _Script(dict(outside)), list[Command]()
    for raw in _lines(_DOCUMENT.sub(r"\3", text.replace("\r\n", "\n"))):
        command = script.command(raw)
        if command.words and command.words[0].startswith("--") and found:
            found[-1].words += command.words
        elif command.words:
            found.append(command)
    return found


def _lines(text: str) -> Iterator[list[str]]:
    """The words of each command, still quoted. An array's become one word."""
    words, at, is_target, in_array = list[str](), 0, False, False
    while at < len(text):
        if (token := _TOKEN.match(text, at)) is None:
            raise InputError(f"line {text.count(chr(10), 0, at) + 1} opens a quotation that is never closed.")
        at = token.end()
        if token["word"] and in_array:
            words[-1] += token["word"] + _APART
        elif token["word"]:
            words, is_target = words + [token["word"]] * (not is_target), False
        elif token["redirection"]:
            is_target = "&" not in token["redirection"][1:]
        elif token["end"] == "(" and words and words[-1].endswith("="):
            in_array = True
        elif token["end"] and in_array:
            in_array = token["end"] != ")"
        elif token["end"]:
            yield words
            words = []
    yield words


@dataclass
class _Script:
    variables: dict[str, str]
    exported: dict[str, str] = field(default_factory=dict)
    size: int = 0

    def command(self, raw: list[str]) -> Command:
        exports, assigned = "export" in raw[:2], dict[str, str]()
        while raw and (raw[0] in _KEYWORDS or _ASSIGNMENT.fullmatch(raw[0])):
            if match := _ASSIGNMENT.fullmatch(raw[0]):
                before = self.variables.get(match[1], "") if match[2] else ""
                assigned[match[1]] = before + self._expanded(match[3], splits=False)
            raw = raw[1:]
        if raw and not exports:
            words = [word for each in raw for word in self._words(each)]
            return Command(words, self.exported | assigned)
        self.variables |= assigned
        if exports:
            self.exported |= assigned | {name: self.variables[name] for name in raw if name in self.variables}
        return Command()

    def _words(self, raw: str) -> list[str]:
        words = self._expanded(raw, splits=True).split(_APART)
        return words if raw in ("''", '""') else list(filter(None, words))

    def _expanded(self, raw: str, splits: bool) -> str:
        def piece(match: re.Match[str]) -> str:
            text = match[0]
            if text.startswith("$'"):
                return text[2:-1].replace("\\n", "\n").replace("\\t", "\t").replace("\\'", "'")
            if text[0] == "'":
                return text[1:-1]
            if text[0] == '"':
                return re.sub(rf"\\[\\\"$`\n]|{_EXPANSION}", self._quoted, text[1:-1])
            if text[0] == "\\":
                return _APART * splits * (len(text) > 2) if text.endswith("\n") else text[1]
            is_expansion = text[0] in "$`" and len(text) > 1
            value = self._value(text) if is_expansion else text
            return re.sub(r"\s+", _APART, value) if splits and is_expansion else value

        return re.sub(_PIECE, piece, raw, flags=re.DOTALL)

    def _quoted(self, match: re.Match[str]) -> str:
        return match[0][1].strip("\n") if match[0][0] == "\\" else self._value(match[0])

    def _value(self, expansion: str) -> str:
        if (match := _VARIABLE.fullmatch(expansion)) is None:
            return UNRESOLVED
        name = match[1] or match[2]
        value = "" if name in "@*" else self.variables.get(name, UNRESOLVED)
        if match[3] is not None and value in ("", UNRESOLVED):
            value = self._expanded(match[3], splits=False)
        self.size += len(value)
        if self.size > _MOST_CHARACTERS:
            raise InputError(f"its variables expand to more than {_MOST_CHARACTERS:,} characters.")
        return value
