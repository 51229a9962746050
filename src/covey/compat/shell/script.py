"""Following a script's branches, to find its commands and what it gives them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from covey.compat.shell.conditions import Truth, both, either, matches, opposite, tested
from covey.compat.shell.variables import MOST_CHARACTERS, Variables
from covey.compat.shell.words import UNRESOLVED, lines, without_documents
from covey.data.text import read_text
from covey.errors import InputError

_MOST_SOURCED = 16
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_KEYWORDS = ("{", "export", "env", "local", "declare", "readonly", "nohup", "exec", "time")


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # what the script gives it
    is_skipped: bool = False  # it stands in a branch that is not taken


def commands(text: str, outside: Mapping[str, str], file: Path | None = None) -> list[Command]:
    """The files that it sources are read too, where they can be found."""
    try:
        return _Script(Variables(dict(outside) | {"0": str(file or UNRESOLVED)})).read(text, str(file or UNRESOLVED))
    except RecursionError:
        raise InputError("it is nested too deeply.") from None


@dataclass
class _Block:
    """An `if`, a `case` or a loop."""

    outer: Truth  # whether it is reached
    runs: Truth = True  # its present branch
    has_run: Truth = False  # an earlier branch
    subject: str | None = None  # of a `case`
    patterns: list[str] | None = None  # those of a `case`'s branch, while they are being read

    def branch(self, condition: Truth) -> None:
        self.runs, self.has_run = both(opposite(self.has_run), condition), either(self.has_run, condition)


@dataclass
class _Script:
    variables: Variables
    exported: set[str] = field(default_factory=set)
    blocks: list[_Block] = field(default_factory=lambda: [_Block(True)])
    status: Truth = True  # whether the last command succeeded
    joint: str = ""  # the && or || after it
    in_test: bool = False  # between [[ and ]]
    sourced: int = 0

    def read(self, text: str, file: str) -> list[Command]:
        """A line that starts with a flag goes on with the command before it, as its author meant."""
        found = list[Command]()
        for raw, end in lines(without_documents(text)):
            self.variables.known["BASH_SOURCE"] = file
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
        if self.sourced > _MOST_SOURCED or not os.path.isfile(file) or os.path.getsize(file) > MOST_CHARACTERS:
            self.variables.has_gaps = True
            return []
        around = self.blocks, self.status, self.joint
        self.blocks, self.joint = [_Block(self.variables.runs)], ""
        try:
            return self.read(read_text(Path(file)), file)
        except InputError as error:
            raise InputError(f"in {file}, which it sources, {error}") from None
        finally:
            self.blocks, self.status, self.joint = around

    def _line(self, raw: list[str], end: str) -> Command:
        block, command = self.blocks[-1], Command()
        if block.patterns is not None and raw[:1] != ["esac"]:
            block.patterns += [self.variables.expanded(each, splits=False) for each in raw]
            if end == ")":
                block.branch(matches(str(block.subject), block.patterns))
                block.patterns = None
            return command
        if raw := self._past_keywords(raw, end):
            block = self.blocks[-1]
            follows = {"&&": self.status, "||": opposite(self.status)}.get(self.joint, True)
            self.variables.runs = both(both(block.outer, block.runs), follows)
            status, command = self._status(raw), self._command(raw)
            self.status = {"&&": both, "||": either}[self.joint](self.status, status) if self.joint else status
            self.joint = end if end in ("&&", "||") else ""
        if end == ";;" and self.blocks[-1].subject is not None:
            self.blocks[-1].patterns = []
        return command

    def _past_keywords(self, raw: list[str], end: str) -> list[str]:
        for at, word in enumerate(raw):
            block = self.blocks[-1]
            self.variables.runs = both(block.outer, block.runs)
            if word in ("if", "while", "until", "for", "case"):
                self.blocks.append(block := _Block(self.variables.runs))
                self.joint = ""
            if word == "for":
                values = [each for item in raw[at + 3 :] for each in self.variables.words(item)]
                self.variables.assign("".join(raw[at + 1 : at + 2]), values[0] if len(values) == 1 else UNRESOLVED)
                self.status = bool(values) if raw[at + 1 :] else None
                return []
            if word == "case":
                block.subject, block.patterns = self.variables.plain("".join(raw[at + 1 : at + 2])), []
                self._line(raw[at + 3 :], end)
                return []
            if word in ("then", "do", "else"):
                block.branch(True if word == "else" else self.status)
            elif word == "elif":
                block.runs = opposite(block.has_run)
            elif word in ("fi", "done", "esac"):
                self.blocks[1:] = self.blocks[1:-1]
            elif word not in ("if", "while"):
                return raw[at:]
        return []

    def _status(self, raw: list[str]) -> Truth:
        if not (self.in_test or raw[0] in ("[", "[[", "test")):
            name = self.variables.plain(raw[0]) if len(raw) == 1 and "=" not in raw[0] else raw[0]
            return {"true": True, "false": False}.get(name, True if name in ("cd", "mkdir", "source") else None)
        self.in_test = (self.in_test or raw[0] == "[[") and raw[-1] != "]]"
        operands = raw[raw[0] in ("[", "[[", "test") : -1 if raw[-1] in ("]", "]]") else None]
        return tested(list(map(self.variables.plain, operands)))

    def _command(self, raw: list[str]) -> Command:
        exports, assigned = "export" in raw[:2], dict[str, str]()
        while raw and (raw[0] in _KEYWORDS or _ASSIGNMENT.fullmatch(raw[0])):
            if match := _ASSIGNMENT.fullmatch(raw[0]):
                before = self.variables.known.get(match[1], "") if match[2] else ""
                assigned[match[1]] = before + self.variables.expanded(match[3], splits=False)
            raw = raw[1:]
        if raw[:1] == ["unset"] and "-f" not in raw:
            for name in raw[1:]:
                self.variables.unset(name)
        if raw and not exports:
            words = list[str]()
            for each in raw:
                is_optional = words and not words[-1].startswith("--")
                words += [] if is_optional and self.variables.is_unset(each) else self.variables.words(each)
            given = {name: value for name, value in self.variables.known.items() if name in self.exported}
            return Command(words, given | assigned, self.variables.runs is False)
        for name, value in assigned.items():
            self.variables.assign(name, value)
        if exports and self.variables.runs is not False:
            self.exported |= {*assigned, *raw}
        return Command()
