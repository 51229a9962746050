"""Reading the commands of a shell script without running any."""

import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from covey.compat.sheet import UNRESOLVED
from covey.data.text import read_text
from covey.errors import InputError

_MOST_CHARACTERS = 1 << 22  # that a script may expand to
_MOST_SOURCED = 16
_EXPANSION = r"""\$\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}|\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*+\)|`[^`]*`|\$\w+|\$[@*#?]"""
_QUOTED = rf"""'[^']*'|\$'(?:[^'\\]|\\.)*+'|"(?:{_EXPANSION}|[^"\\]|\\.)*+\""""
_PIECE = rf"""{_QUOTED}|\\[ \t]*\n|\\.|{_EXPANSION}|[^\s'"\\;&|()<>$`]+|\$"""
_TOKEN = re.compile(
    rf"""(?P<gap>[^\S\n]+|\\(?:[ \t]+\#[^\n]*|[ \t]*)\n|\#[^\n]*)|(?P<redirection>\d*(?:[<>]+&[\d-]+|&?[<>]+))"""
    rf"""|(?P<end>&&|\|\||;;|[\n;&|()])|(?P<word>(?:{_PIECE})++)""",
    re.DOTALL,
)
_DOCUMENT = re.compile(r"""<<-?[ \t]*(['"]?)(\w+)\1([^\n]*)\n.*?^[ \t]*\2$""", re.DOTALL | re.MULTILINE)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"\$(?:(\w+|[@*#])|\{(\w+|[@*#])(?:\[[@*]\]|(?<=BASH_SOURCE)\[0\])?(?:(:?)([-=+?])(.*)|(##\*/))?\})", re.DOTALL
)
_OF_A_PATH = re.compile(r"\$\(\s*(dirname|basename|realpath|readlink -f|cd) +(?:-- +)?(.*?)(\s*(?:&&|;)\s*pwd)?\s*\)")
_KEYWORDS = ("{", "export", "env", "local", "declare", "readonly", "nohup", "exec", "time")
_APART = "\1"  # between the words that an expansion gives
_OF_ONE: dict[str, Callable[[str], bool]] = {"-n": bool, "-z": operator.not_}
_OF_ONE |= {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}
_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_INNERMOST = (r"\((-?\d+)\)", r"(?<![\d*/%])(\d+)([*/%])(\d+)", r"(?:^|(?<=\())(-?\d+)([-+])(\d+)(?![\d*/%])")
_OPERATORS = {"*": operator.mul, "/": operator.floordiv, "%": operator.mod, "+": operator.add, "-": operator.sub}

Truth = bool | None  # None where only running the script would tell


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # what the script gives it
    is_skipped: bool = False  # it stands in a branch that is not taken


def commands(text: str, outside: Mapping[str, str], file: Path | None = None) -> list[Command]:
    """The files that it sources are read too, where they can be found."""
    try:
        return _Script(dict(outside) | {"0": str(file or UNRESOLVED)}).read(text, str(file or UNRESOLVED))
    except RecursionError:
        raise InputError("it is nested too deeply.") from None


def _lines(text: str) -> Iterator[tuple[list[str], str]]:
    """The words of each command, still quoted, and what ends it. An array's become one word."""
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
            yield words, token["end"]
            words = []
    yield words, "\n"


def _both(one: Truth, other: Truth) -> Truth:
    return False if False in (one, other) else one and other


def _opposite(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _either(one: Truth, other: Truth) -> Truth:
    return _opposite(_both(_opposite(one), _opposite(other)))


def _tested(words: list[str]) -> Truth:
    """What `test` would say."""
    match words:
        case _ if UNRESOLVED in "".join(words):
            return None
        case ["!", *rest] if len(rest) < 4:
            return _opposite(_tested(rest))
        case [word]:
            return bool(word)
        case [test, word] if test in _OF_ONE:
            return _OF_ONE[test](word)
        case [word, "=" | "==" | "!=" as test, pattern]:
            return (word == pattern or fnmatchcase(word, pattern)) != (test == "!=")
        case [one, test, other] if test in _OF_NUMBERS and re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{one} {other}"):
            return bool(_OF_NUMBERS[test](int(one), int(other)))
    return None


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


@dataclass
class _Block:
    """An `if`, a `case` or a loop."""

    outer: Truth  # whether it is reached
    runs: Truth = True  # its present branch
    has_run: Truth = False  # an earlier branch
    subject: str | None = None  # of a `case`
    patterns: list[str] | None = None  # those of a `case`'s branch, while they are being read

    def branch(self, condition: Truth) -> None:
        self.runs, self.has_run = _both(_opposite(self.has_run), condition), _either(self.has_run, condition)


@dataclass
class _Script:
    variables: dict[str, str]
    exported: set[str] = field(default_factory=set)
    size: int = 0
    blocks: list[_Block] = field(default_factory=lambda: [_Block(True)])
    status: Truth = True  # whether the last command succeeded
    joint: str = ""  # the && or || after it
    runs: Truth = True  # the present command
    in_test: bool = False  # between [[ and ]]
    sourced: int = 0
    has_gaps: bool = False  # it sources a file that was not read

    def read(self, text: str, file: str) -> list[Command]:
        """A line that starts with a flag goes on with the command before it, as its author meant."""
        found = list[Command]()
        for raw, end in _lines(_DOCUMENT.sub(r"\3", text.replace("\r\n", "\n"))):
            self.variables["BASH_SOURCE"] = file
            command = self._line(raw, end)
            if command.words[:1] in (["source"], ["."]) and not command.is_skipped:
                found += self._source("".join(command.words[1:2]))
            elif command.words and command.words[0].startswith("--") and found:
                found[-1].words += command.words
            elif command.words:
                found.append(command)
        return found

    def _source(self, file: str) -> list[Command]:
        """Those that set up Python or the shell are passed over."""
        if file.endswith(("activate", "conda.sh", "bashrc", "profile")):
            return []
        self.sourced += 1
        if self.sourced > _MOST_SOURCED or not os.path.isfile(file) or os.path.getsize(file) > _MOST_CHARACTERS:
            self.has_gaps = True
            return []
        around = self.blocks, self.status, self.joint
        self.blocks, self.joint = [_Block(self.runs)], ""
        try:
            return self.read(read_text(Path(file)), file)
        except InputError as error:
            raise InputError(f"in {file}, which it sources, {error}") from None
        finally:
            self.blocks, self.status, self.joint = around

    def _line(self, raw: list[str], end: str) -> Command:
        block, command = self.blocks[-1], Command()
        if block.patterns is not None and raw[:1] != ["esac"]:
            block.patterns += [self._expanded(each, splits=False) for each in raw]
            if end == ")":
                block.branch(_matches(str(block.subject), block.patterns))
                block.patterns = None
            return command
        if raw := self._past_keywords(raw, end):
            block = self.blocks[-1]
            follows = {"&&": self.status, "||": _opposite(self.status)}.get(self.joint, True)
            self.runs = _both(_both(block.outer, block.runs), follows)
            status, command = self._status(raw), self._command(raw)
            self.status = {"&&": _both, "||": _either}[self.joint](self.status, status) if self.joint else status
            self.joint = end if end in ("&&", "||") else ""
        if end == ";;" and self.blocks[-1].subject is not None:
            self.blocks[-1].patterns = []
        return command

    def _past_keywords(self, raw: list[str], end: str) -> list[str]:
        for at, word in enumerate(raw):
            block = self.blocks[-1]
            self.runs = _both(block.outer, block.runs)
            if word in ("if", "while", "until", "for", "case"):
                self.blocks.append(block := _Block(self.runs))
                self.joint = ""
            if word == "for":
                values = [each for item in raw[at + 3 :] for each in self._words(item)]
                self._assign("".join(raw[at + 1 : at + 2]), values[0] if len(values) == 1 else UNRESOLVED)
                self.status = bool(values) if raw[at + 1 :] else None
                return []
            if word == "case":
                block.subject, block.patterns = self._plain("".join(raw[at + 1 : at + 2])), []
                self._line(raw[at + 3 :], end)
                return []
            if word in ("then", "do", "else"):
                block.branch(True if word == "else" else self.status)
            elif word == "elif":
                block.runs = _opposite(block.has_run)
            elif word in ("fi", "done", "esac"):
                self.blocks[1:] = self.blocks[1:-1]
            elif word not in ("if", "while"):
                return raw[at:]
        return []

    def _status(self, raw: list[str]) -> Truth:
        if not (self.in_test or raw[0] in ("[", "[[", "test")):
            name = self._plain(raw[0]) if len(raw) == 1 and "=" not in raw[0] else raw[0]
            return {"true": True, "false": False}.get(name, True if name in ("cd", "mkdir", "source") else None)
        self.in_test = (self.in_test or raw[0] == "[[") and raw[-1] != "]]"
        operands = raw[raw[0] in ("[", "[[", "test") : -1 if raw[-1] in ("]", "]]") else None]
        return _tested(list(map(self._plain, operands)))

    def _command(self, raw: list[str]) -> Command:
        exports, assigned = "export" in raw[:2], dict[str, str]()
        while raw and (raw[0] in _KEYWORDS or _ASSIGNMENT.fullmatch(raw[0])):
            if match := _ASSIGNMENT.fullmatch(raw[0]):
                before = self.variables.get(match[1], "") if match[2] else ""
                assigned[match[1]] = before + self._expanded(match[3], splits=False)
            raw = raw[1:]
        if raw and not exports:
            words = list[str]()
            for each in raw:
                words += [] if words and not words[-1].startswith("--") and self._is_unset(each) else self._words(each)
            given = {name: value for name, value in self.variables.items() if name in self.exported}
            return Command(words, given | assigned, self.runs is False)
        for name, value in assigned.items():
            self._assign(name, value)
        if exports and self.runs is not False:
            self.exported |= {*assigned, *raw}
        return Command()

    def _assign(self, name: str, value: str) -> None:
        if self.runs is not False:
            self.variables[name] = value if self.runs or self.variables.get(name) == value else UNRESOLVED

    def _is_unset(self, raw: str) -> bool:
        """As a list of further flags often is. A flag's own value, if unset, is told of instead."""
        match = re.fullmatch(r'\$(\w+)|\$\{(\w+)\}|"?\$\{(\w+)\[@\]\}"?', raw)
        return bool(match and not self.has_gaps and match[match.lastindex or 0] not in self.variables)

    def _plain(self, raw: str) -> str:
        """In a condition, a variable that is unset is empty."""
        match = re.fullmatch(r'"?\$\{?(\w+)\}?"?', raw)
        return self.variables.get(match[1], "") if match else self._expanded(raw, splits=False)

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
        if expansion.startswith("$(("):
            inner = self._expanded(expansion[3:-2], splits=False)
            inner = re.sub(r"[A-Za-z_]\w*", lambda name: self.variables.get(name[0], UNRESOLVED)[:20], inner)
            return _worked_out("".join(inner.split()))
        if (match := _OF_A_PATH.fullmatch(expansion)) and (match[1] == "cd") == bool(match[3]):
            paths = [word for raw, _ in _lines(match[2]) for each in raw for word in self._words(each)]
            of_it = {"dirname": os.path.dirname, "basename": os.path.basename}.get(match[1], os.path.abspath)
            is_known = len(paths) == 1 and UNRESOLVED not in paths[0]
            return (of_it(paths[0].rstrip("/") or "/") or ".") if is_known else UNRESOLVED
        if (match := _VARIABLE.fullmatch(expansion)) is None:
            return UNRESOLVED
        name, (colon, sign, other, last_part) = match[1] or match[2], match.groups()[2:]
        value = {"@": "", "*": "", "#": "0"}.get(name, self.variables.get(name, UNRESOLVED))
        is_unset = (name not in self.variables and value == UNRESOLVED) or bool(colon and not value)
        if sign == "+" and (is_unset or value != UNRESOLVED):
            value = "" if is_unset else self._expanded(other, splits=False)
        elif sign and is_unset:
            value = UNRESOLVED if sign == "?" else self._expanded(other, splits=False)
            if sign == "=":
                self._assign(name, value)
        elif last_part:
            value = value.rpartition("/")[2]
        self.size += len(value)
        if self.size > _MOST_CHARACTERS:
            raise InputError(f"its variables expand to more than {_MOST_CHARACTERS:,} characters.")
        return value


def _matches(subject: str, patterns: list[str]) -> Truth:
    if "*" not in patterns and UNRESOLVED in subject + "".join(patterns):
        return None
    return any(fnmatchcase(subject, each) for each in patterns)
