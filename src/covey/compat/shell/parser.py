"""Parses bash. Syntax that it does not know is refused, never guessed at."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator

from covey.compat.shell import syntax
from covey.compat.shell.state import UNKNOWN
from covey.compat.shell.syntax import Assignment, Block, Node, Part, Text, Word
from covey.errors import InputError, short_repr

NAME = r"[A-Za-z_][A-Za-z_0-9]*"
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
# Text that is not interpreted is refused if it matches this, since expanding it could assign to a variable.
MAY_ASSIGN = re.compile(r"\$\{\w+:?=|\$\(\((?:[^)]|\)(?!\))){0,200}(?:[^=!<>]=[^=]|\+\+|--)")

_DELIMITERS = " \t\n;&|()<>"
_WORD_END = r"(?=[ \t\n;&|()<>]|\\\n|\Z)"
_CLOSING = rf"(?:then|elif|else|fi|do|done|esac|\}}){_WORD_END}|\)|;;|;&|\Z"
_REDIRECTION = r"[0-9]*(?:<<<|<<-?|<>|<&|>&|>>|>\||[<>](?!\())|&>>?"
_PARAMETER = rf"{NAME}|[0-9]+|[-@*#?$!]"
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "e": "\x1b", "033": "\x1b", "\\": "\\", "'": "'", '"': '"'}


def parse(text: str, place: Callable[[int], str]) -> Iterator[Node]:
    """Yields a script's commands one at a time, as bash never reads past an `exit`. `place` names a line by number."""
    if UNKNOWN in text:
        raise InputError(f"{place(text.count(chr(10), 0, text.index(UNKNOWN)) + 1)} is not plain text.")
    return _Parser(text, place).commands()


class _Parser:
    """A recursive-descent parser over the characters of one script."""

    def __init__(self, text: str, place: Callable[[int], str]) -> None:
        self._text, self._at, self._place = text.replace("\r\n", "\n"), 0, place
        self._line_ends = [found.start() for found in re.finditer("\n", self._text)]
        self._documents: list[tuple[str, Word]] = []  # here-documents whose bodies start on the next line

    def commands(self) -> Iterator[Node]:
        yield from self._list()
        if self._at < len(self._text):
            raise self._unexpected()

    # Commands

    def _list(self) -> Iterator[Node]:
        while True:
            self._skip_lines()
            if self._peek(_CLOSING):
                return
            command = self._and_or(self._pipeline)
            if self._token("&"):
                command = syntax.Pipeline((command,), in_background=True)
            elif not (self._token(";(?![;&])") or self._peek(rf"\n|{_CLOSING}")):
                raise self._unexpected()
            yield command

    def _block(self, end: str) -> Block:
        block = Block(tuple(self._list()))
        self._expect(end)
        return block

    def _and_or(self, operand: Callable[[], Node], operator: str = r"&&|\|\|") -> Node:
        commands, operators = [operand()], []
        while found := self._token(operator):
            self._skip_lines()
            operators.append(found)
            commands.append(operand())
        return syntax.AndOr(tuple(commands), tuple(operators)) if operators else commands[0]

    def _pipeline(self) -> Node:
        self._keyword("time(?: +-p)?")
        if self._keyword("!"):
            return syntax.Not(self._pipeline())
        stages = [self._command()]
        while self._token(r"\|(?!\|)&?"):
            self._skip_lines()
            stages.append(self._command())
        return stages[0] if len(stages) == 1 else syntax.Pipeline(tuple(stages))

    def _command(self) -> Node:
        if header := self._token(r"function[ \t]+[\w.:-]+(?:[ \t]*\([ \t]*\))?|[\w.:-]+[ \t]*\([ \t]*\)"):
            self._skip_lines()
            return syntax.Function(header.partition("(")[0].split()[-1], self._command())
        redirections: list[tuple[str, Word]] = []
        command = self._compound() or self._simple(redirections)
        while redirection := self._redirection():
            redirections.append(redirection)
        return syntax.Redirected(command, tuple(redirections)) if redirections else command

    def _compound(self) -> Node | None:
        if self._token(r"\(\("):
            return syntax.Arithmetic(self._arithmetic("))"))
        if self._token(r"\("):
            return syntax.Pipeline((self._block(")"),))
        match self._keyword(r"\{|\[\[|if|while|until|for|case|select|coproc"):
            case "{":
                return self._block("}")
            case "[[":
                test = self._tests()
                self._expect("]]")
                return syntax.Conditional(test)
            case "if":
                return self._if()
            case "while":
                return syntax.While(self._block("do"), self._block("done"))
            case "until":
                return syntax.While(syntax.Not(self._block("do")), self._block("done"))
            case "for":
                return self._for()
            case "case":
                return self._case()
            case "select" | "coproc" as keyword:
                raise self._error(f"`{keyword}` is not supported")
        return None

    def _if(self) -> Node:
        condition, then = self._block("then"), Block(tuple(self._list()))
        if self._keyword("elif"):
            return syntax.If(condition, then, self._if())
        self._keyword("else")
        return syntax.If(condition, then, self._block("fi"))

    def _for(self) -> Node:
        if self._token(r"\(\("):
            start, condition, step = (syntax.Arithmetic(self._arithmetic(end)) for end in (";", ";", "))"))
            loop = syntax.While(condition if condition.expression.source.strip() else Block(()), self._do(), step)
            return syntax.If(start, loop, loop)  # as a condition, a start of 0 is no failure under `set -e`
        if not (name := self._keyword(NAME)):
            raise self._unexpected()
        self._skip_lines()
        arguments = Word((syntax.Parameter("@", quoted=True),), '"$@"', self._where())
        words = tuple(iter(self._word, None)) if self._keyword("in") else (arguments,)
        return syntax.For(name, words, self._do())

    def _do(self) -> Node:
        self._token(";")
        self._expect("do")
        return self._block("done")

    def _case(self) -> Node:
        subject, branches = self._needed_word(), []
        self._expect("in")
        self._skip_lines()
        while not self._keyword("esac"):
            self._token(r"\(")
            patterns = [self._needed_word()]
            while self._token(r"\|"):
                patterns.append(self._needed_word())
            self._expect(")")
            branches.append((tuple(patterns), Block(tuple(self._list()))))
            if not (self._token(";;(?!&)") or self._peek("esac")):
                raise self._unexpected()
            self._skip_lines()
        return syntax.Case(subject, tuple(branches))

    def _tests(self) -> Node:
        """Inside `[[ ]]`, `&&` binds more tightly than `||`."""
        return self._and_or(lambda: self._and_or(self._test, "&&"), r"\|\|")

    def _test(self) -> Node:
        self._skip_lines()
        if self._keyword("!"):
            return syntax.Not(self._test())
        if self._token(r"\("):
            inner = self._tests()
            self._expect(")")
            return inner
        words = [self._needed_word()]
        while not self._comes_next(r"\]\]|&&|\|\||\)|\n"):
            if operator := self._token("[<>]"):
                words.append(Word((Text(operator, quoted=False),), operator, self._where()))
            elif words[-1].source == "=~":
                words.append(self._word_until(" \t\n"))
            else:
                words.append(self._needed_word())
        self._skip_lines()
        return syntax.Test(tuple(words))

    def _simple(self, redirections: list[tuple[str, Word]]) -> Node:
        where, assignments, words = self._where(), list[Assignment](), list[Word | Assignment]()
        while True:
            declares = bool(words) and isinstance(words[0], Word) and words[0].source in DECLARATIONS
            if redirection := self._redirection():
                redirections.append(redirection)
            elif not words and (assignment := self._assignment()):
                assignments.append(assignment)
            elif word := (self._assignment() if declares else None) or self._word():
                words.append(word)
            elif assignments or words or redirections:
                return syntax.Simple(tuple(assignments), tuple(words), where)
            else:
                raise self._unexpected()

    def _assignment(self) -> Assignment | None:
        target = self._token(rf"{NAME}(?:\[[^][\n]*\])?\+?=")
        if not target:
            return None
        name, _, index = target.rstrip("+=").partition("[")
        if re.search(r"=|\+\+|--", index):
            raise self._error("an assignment inside an array's index is not supported")
        value: Word | tuple[Word, ...]
        if self._take(r"\("):
            value = tuple(iter(self._element, None))
            self._expect(")")
        else:
            value = self._word_until(_DELIMITERS)
        return Assignment(name, value, appends=target.endswith("+="), is_indexed=bool(index))

    def _element(self) -> Word | None:
        self._skip_lines()
        return self._word()

    def _redirection(self) -> tuple[str, Word] | None:
        if not (operator := self._token(_REDIRECTION)):
            return None
        target = self._needed_word()
        if MAY_ASSIGN.search(target.source):
            raise self._error("an assignment inside a redirection is not supported")
        if operator.lstrip("0123456789") in ("<<", "<<-"):
            self._documents.append((operator, target))
        return operator, target

    def _skip_document(self, operator: str, delimiter: Word) -> None:
        name = re.sub(r"""['"\\]""", "", delimiter.source)
        indent = r"\t*" if operator.endswith("-") else ""
        end = re.compile(rf"^{indent}{re.escape(name)}$", re.MULTILINE).search(self._text, self._at)
        if end is None:
            raise InputError(f"{delimiter.where}: the here-document has no line that holds only {short_repr(name)}.")
        body, self._at = self._text[self._at : end.start()], min(end.end() + 1, len(self._text))
        if name == delimiter.source and (MAY_ASSIGN.search(body) or body.endswith("\\\n")):
            raise InputError(f"{delimiter.where}: a here-document that assigns, or ends in `\\`, is not supported.")

    # Words

    def _word(self) -> Word | None:
        if self._token(r"[<>]\("):
            return Word((syntax.Substitution(self._block(")"), quoted=True, is_file=True),), "<(...)", self._where())
        word = self._word_until(_DELIMITERS)
        return word if word.source else None

    def _needed_word(self) -> Word:
        if word := self._word():
            return word
        raise self._unexpected()

    def _word_until(self, ends: str, quoted: bool = False) -> Word:
        """Reads up to one of the characters in `ends`. `quoted` says that it stands between double quotes."""
        start, where, parts = self._at, self._where(), list[Part]()
        while self._at < len(self._text) and self._text[self._at] not in ends:
            if plain := self._take(rf"""[^{re.escape(ends)}\\'"$`]+"""):
                parts.append(Text(plain, quoted))
            elif self._take(r"\\\n"):
                continue
            elif escaped := self._take(rf"""\\[$`"\\{re.escape(ends)}]""" if quoted else r"\\."):
                parts.append(Text(escaped[1], quoted=True))
            elif self._take('"' if quoted else r'\$?"'):
                parts += self._word_until('"', quoted=True).parts or [Text("", quoted=True)]
                self._close('"', where)
            elif not quoted and self._peek(r"\$?'"):
                parts.append(Text(self._single_quoted(), quoted=True))
            else:
                parts.append(self._expansion(quoted) or Text(self._take("."), quoted))
        return Word(tuple(parts), self._text[start : self._at], where)

    def _single_quoted(self) -> str:
        where = self._where()
        if self._take("'"):
            text = self._take("[^']*")
        else:
            pieces = re.split(r"\\(033|.)", self._take(r"\$'(?:[^'\\]|\\.)*+")[2:], flags=re.DOTALL)
            if unknown := set(pieces[1::2]) - _ESCAPES.keys():
                raise self._error(f"the escape `\\{min(unknown)}` in `$'...'` is not supported")
            pieces[1::2] = [_ESCAPES[each] for each in pieces[1::2]]
            text = "".join(pieces)
        self._close("'", where)
        return text

    def _expansion(self, quoted: bool) -> Part | None:
        where = self._where()
        if self._take(r"\$\(\("):
            return syntax.Arithmetic(self._arithmetic("))"), quoted)
        if self._take(r"\$\["):
            return syntax.Arithmetic(self._arithmetic("]"), quoted)
        if self._take(r"\$\("):
            waiting, self._documents = self._documents, []
            body = self._block(")")
            self._documents = waiting
            return syntax.Substitution(body, quoted)
        if self._take("`"):
            text = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", self._take(r"(?:[^`\\]|\\.)*+"))
            self._close("`", where)
            return syntax.Substitution(Block(tuple(parse(text, lambda _: where))), quoted)
        if self._take(r"\$\{"):
            return self._braced(quoted)
        if name := self._take(r"\$(?:[A-Za-z_](?:(?:\\\n)?[A-Za-z_0-9])*+|[-0-9@*#?$!])"):
            return syntax.Parameter(name[1:].replace("\\\n", ""), quoted)
        return None

    def _braced(self, quoted: bool) -> Part:
        """Parses what follows `${`. An operator that is not supported is kept, and gives an unknown value."""
        where, prefix, name = self._where(), self._take(r"[#!](?=[\w@*])"), self._take(_PARAMETER)
        if not name:
            raise self._unexpected()
        index = self._arithmetic("]") if self._take(r"\[") else None
        operator = self._take(r":?[-=+?]|##?|%%?|[^}]")
        is_default = bool(re.fullmatch(":?[-=+?]", operator))
        operand = self._word_until("}", quoted=quoted and is_default)
        self._close("}", where)
        source = operand.source
        # bash removes quotes nested in quotes before it expands, which joins names and changes what `\` escapes.
        has_quirks = ("\\" in source and '"' in re.sub(r"\\.", "", source)) or re.search(r'\$\w*"+[\w{(]', source)
        if quoted and is_default and (has_quirks or "$'" in source or source.count("'") % 2):
            raise self._error(f'the quotes or backslashes inside `"${{{name}{operator}...}}"` are not supported')
        in_arithmetic = (operand.source if operator == ":" else "") + (index.source if index else "")
        if re.search(r"=|\+\+|--", in_arithmetic) or MAY_ASSIGN.search(operand.source):
            raise self._error(f"an assignment inside `${{{name}...}}` is not supported")
        return syntax.Parameter(name, quoted, index, {"#": "length"}.get(prefix, prefix) + operator, operand)

    def _arithmetic(self, end: str) -> Word:
        """Reads an expression up to `end`, passing over nested brackets."""
        start, where, parts, depth = self._at, self._where(), list[Part](), 0
        while depth > 0 or not self._text.startswith(end, self._at):
            parts += self._word_until("()[];", quoted=True).parts
            if depth > 0 or not self._text.startswith(end, self._at):
                bracket = self._take(r"[][()]")
                depth += 1 if bracket in "([" else -1
                if not bracket or depth < 0:
                    raise InputError(f"{where}: the arithmetic is not closed by `{end}`.")
                parts.append(Text(bracket, quoted=True))
        source = self._text[start : self._at]
        self._at += len(end)
        return Word(tuple(parts), source, where)

    # Characters

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self._text, self._at)

    def _take(self, pattern: str) -> str:
        if (found := self._peek(pattern)) is None:
            return ""
        self._at = found.end()
        return found[0]

    def _comes_next(self, pattern: str) -> bool:
        """Moves past any blanks and a comment, and says whether `pattern` matches there."""
        self._take(r"(?:[ \t]|\\\n)*+(?:#[^\n]*)?")
        return self._peek(pattern) is not None

    def _token(self, pattern: str) -> str:
        return self._take(pattern) if self._comes_next(pattern) else ""

    def _keyword(self, pattern: str) -> str:
        return self._token(f"(?:{pattern}){_WORD_END}")

    def _skip_lines(self) -> None:
        while self._token(r"\n"):
            while self._documents:
                self._skip_document(*self._documents.pop(0))

    def _expect(self, text: str) -> None:
        self._skip_lines()
        if not (self._token(r"\)") if text == ")" else self._keyword(re.escape(text))):
            raise self._error(f"`{text}` is missing")

    def _close(self, character: str, where: str) -> None:
        if not self._take(re.escape(character)):
            raise InputError(f"{where} opens a quotation or a brace that is never closed.")

    def _where(self) -> str:
        return self._place(bisect_left(self._line_ends, self._at) + 1)

    def _error(self, why: str) -> InputError:
        return InputError(f"{self._where()}: {why}.")

    def _unexpected(self) -> InputError:
        found = self._take(r"[;&|]+|\w+|[^\n]")
        return self._error(f"{short_repr(found)} is not supported here" if found else "the command is incomplete")
