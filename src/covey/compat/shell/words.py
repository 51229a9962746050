"""Expands words as bash does: tildes, parameters, commands and arithmetic, then word splitting and file patterns."""

import glob
import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from covey.compat.shell.arithmetic import evaluate
from covey.compat.shell.parser import NAME
from covey.compat.shell.state import ARGUMENTS, FOLDER, UNKNOWN, State, to_marker, why_unknown
from covey.compat.shell.syntax import Arithmetic, Node, Parameter, Substitution, Text, Word

MAX_CHARACTERS = 1 << 22  # that a script may expand to
_LONGEST_TRIMMED = 4096  # trimming by a pattern takes quadratic time


class _Piece(NamedTuple):
    """Part of a word after expansion, and before splitting."""

    text: str
    is_quoted: bool
    is_split: bool = False  # it came from an expansion outside quotes


_BETWEEN_ELEMENTS = _Piece(" ", is_quoted=False)  # compared by identity


class Expander:
    """Expands the words of one script. `substitute` gives the output of a command, such as the body of `$(...)`."""

    def __init__(self, substitute: Callable[[Node, State], str]) -> None:
        self._substitute, self._size = substitute, 0

    def text(self, word: Word, state: State, is_assigned: bool = False) -> str:
        """Expands the word to one string, as in an assignment or in `[[ ]]`."""
        return "".join(piece.text for piece in self._pieces(word, state, is_assigned))

    def pattern(self, word: Word, state: State) -> str:
        """Expands the word to a pattern for `fnmatch`, in which what was quoted matches only itself."""
        return _pattern(self._pieces(word, state), state)

    def fields(self, word: Word, state: State) -> list[str]:
        """Expands the word to the arguments that it becomes."""
        bare = "".join(part.text if isinstance(part, Text) and not part.quoted else "_" for part in word.parts)
        pieces = self._pieces(word, state, is_assigned=bool(re.match(f"{NAME}=", word.source)))
        if re.search(r",|\.\.", bare.partition("{")[2].rpartition("}")[0]):
            prefix = "--" if bare.startswith("--") or "{--" in bare else ""
            return [prefix + state.unknown("a brace expansion such as `{a,b}`")]
        return [name for field in _split(pieces, state) for name in _matching_files(field, state)]

    def _pieces(self, word: Word, state: State, is_assigned: bool = False, is_operand: bool = False) -> list[_Piece]:
        pieces = []
        for at, part in enumerate(word.parts):
            state.where = word.where
            match part:
                case Text(text, quoted=False):
                    is_first, is_last = at == 0, at == len(word.parts) - 1
                    pieces += _expand_tilde(text, state, is_first, is_last, is_assigned, is_split=is_operand)
                case Text(text):
                    pieces.append(_Piece(text, is_quoted=True))
                case Parameter():
                    pieces += self._parameter(part, state)
                case Arithmetic(expression, quoted):
                    pieces.append(_Piece(evaluate(self.text(expression, state), state), quoted, not quoted))
                case Substitution(body, quoted, is_file):
                    output = self._substitute(body, state).rstrip("\n")
                    pieces.append(_Piece(state.unknown("`<(...)`") if is_file else output, quoted, not quoted))
        self._count(sum(len(piece.text) + 1 for piece in pieces), state)
        return pieces

    def _count(self, characters: int, state: State) -> None:
        self._size += characters
        if self._size > MAX_CHARACTERS:
            raise state.error(f"its variables expand to more than {MAX_CHARACTERS:,} characters")

    def _parameter(self, part: Parameter, state: State) -> list[_Piece]:
        name, operator, quoted = part.name, part.operator, part.quoted
        selector = name if name in ("@", "*") else part.subscript.source if part.subscript else ""
        is_list = selector in ("@", "*")
        values = self._values(part, state, is_list)
        why = why_unknown(*values)
        is_missing = not values or (operator.startswith(":") and " ".join(values) == "")
        action = operator.removeprefix(":")
        if action in ("-", "=", "+", "?") and part.operand:
            if why and action != "?" and not _is_certainly_set(values):
                may_be_flags = "--" in part.operand.source or values[0].startswith("--")
                values = (("--" if may_be_flags else "") + to_marker(why),)
            elif action == "+" and is_missing:
                values = ("",) if values else ()
            elif action == "+" or (action == "-" and is_missing):
                pieces = self._pieces(part.operand, state, is_operand=True)
                return pieces or [_Piece("", quoted, not quoted)]
            elif is_missing and action == "=" and re.fullmatch(NAME, name) and not part.subscript:
                state.assign(name, self.text(part.operand, state))
                values = (state.text(name),)
            elif is_missing:
                raise state.error(f"the script stops, since `{name}` is not set")
        elif not values and not is_list and state.is_on("nounset"):
            raise state.error(f"the script stops under `set -u`, since `{name}` is not set")
        elif why and operator:
            values = (to_marker(why),)
        elif operator == "length":
            values = (str(len(values if is_list else "".join(values))),)
        elif operator in ("#", "##", "%", "%%") and part.operand:
            pattern = self.pattern(part.operand, state)
            values = tuple(_trimmed(value, operator, pattern, state) for value in values)
        elif operator:
            values = (state.unknown(f"`${{{name}{operator}...}}`"),)
        if selector == "*" and state.value("IFS") not in (None, " \t\n"):
            values = (state.unknown("`*` with a changed IFS"),)
        if not is_list or (selector == "*" and quoted):
            values = (" ".join(values),)
        self._count(sum(map(len, values)), state)
        return [piece for value in values for piece in (_BETWEEN_ELEMENTS, _Piece(value, quoted, not quoted))][1:]

    def _values(self, part: Parameter, state: State, is_list: bool) -> tuple[str, ...]:
        """Returns all the elements of a list. Otherwise the one value, or nothing if it is unset."""
        name = part.name
        if name == "?":
            return (state.unknown("`$?`") if state.status is None else str(state.status),)
        is_argument = name in ("@", "*", "#") or (name.isdigit() and name != "0")
        elements = state.elements(ARGUMENTS if is_argument else name)
        if is_list or not (is_argument or part.subscript):
            return elements if is_list else elements[:1]
        index = evaluate(self.text(part.subscript, state), state) if part.subscript else ""
        if why := why_unknown(index):
            return (to_marker(why),)
        at = len(elements) if name == "#" else int(name) - 1 if is_argument else int(index)
        # An unknown element may stand for several, which leaves the places of those after it unknown too.
        if why := why_unknown(*(elements[:at] if at >= 0 else elements)):
            return (to_marker(why),)
        if at < -len(elements):
            raise state.error(f"`{name}` has no element {at}")
        return (str(at),) if name == "#" else elements[at:][:1]


def _is_certainly_set(values: tuple[str, ...]) -> bool:
    """Whether there is known text beside the unknown. A leading `--` may have been put there by a merge."""
    return any("".join(value.removeprefix("--").split(UNKNOWN)[::2]).strip() for value in values)


def _expand_tilde(
    text: str, state: State, is_first: bool, is_last: bool, is_assigned: bool, is_split: bool
) -> list[_Piece]:
    """Expands `~` in unquoted text: at the start of a word, and in an assignment after `=` or `:`."""
    starts = ["(?<=:)"] if is_assigned else []
    if is_first:
        starts += ["^", "(?<==)"] if is_assigned else ["^"]
    if "~" not in text or not starts:
        return [_Piece(text, is_quoted=False, is_split=is_split)]
    pieces = []
    ends = "/:" if is_assigned else "/"
    for at, piece in enumerate(re.split(f"(?:{'|'.join(starts)})(~[^{ends}]*+{'' if is_last else '(?=.)'})", text)):
        if at % 2 == 0:
            pieces.append(_Piece(piece, is_quoted=False, is_split=is_split))
        elif piece == "~" and state.value("HOME") and "=~" not in text.partition("=")[2] + text[:2]:
            pieces.append(_Piece(state.text("HOME"), is_quoted=True))
        else:
            pieces.append(_Piece(state.unknown("this use of `~`"), is_quoted=True))
    return pieces


def _split(pieces: list[_Piece], state: State) -> list[list[_Piece]]:
    separators = " \t\n" if state.value("IFS") is None else state.text("IFS")
    blanks = "".join(each for each in separators if each in " \t\n")
    fields: list[list[_Piece]] = [[]]
    for piece in pieces:
        if piece is _BETWEEN_ELEMENTS:
            fields.append([])
        elif not piece.is_split:
            fields[-1].append(piece)
        elif UNKNOWN in separators or set(piece.text) & set(separators) - set(blanks):
            fields[-1].append(_Piece(state.unknown("splitting at a changed IFS"), is_quoted=True))
        else:
            first, *others = re.split(f"[{blanks}]+", piece.text) if blanks else [piece.text]
            fields[-1].append(piece._replace(text=first))
            fields += [[piece._replace(text=text)] for text in others]
    return [field for field in fields if any(piece.text or piece.is_quoted for piece in field)]


def _pattern(pieces: list[_Piece], state: State) -> str:
    pattern = "".join(glob.escape(piece.text) if piece.is_quoted else piece.text for piece in pieces)
    bare = "".join("'" if piece.is_quoted else piece.text for piece in pieces)
    if re.search(r"\\|\[[:=.^]|\[[^]]*'|[?*+@!]\(", bare):  # where fnmatch differs from bash
        return state.unknown("a pattern with more than `*`, `?` and `[a-z]`")
    return pattern


def _matching_files(field: list[_Piece], state: State) -> list[str]:
    text = "".join(piece.text for piece in field)
    bare = "".join(piece.text for piece in field if not piece.is_quoted)
    if UNKNOWN in text or not re.search(r"[*?]|\[[^[]*\]", bare) or state.is_on("noglob"):
        return [text]
    pattern, folder = _pattern(field, state), state.text(FOLDER)
    if why := why_unknown(pattern, "" if os.path.isabs(text) else folder):
        return [to_marker(why)]
    names = sorted(islice(glob.iglob(pattern, root_dir=None if os.path.isabs(text) else folder), 100_001))
    if len(names) > 100_000:
        raise state.error("a pattern matches more than 100,000 files")
    return names or [text]


def _trimmed(value: str, operator: str, pattern: str, state: State) -> str:
    """Removes the shortest or longest start (`#`, `##`) or end (`%`, `%%`) that matches."""
    if UNKNOWN in pattern or len(value) > _LONGEST_TRIMMED:
        return state.unknown(f"`${{...{operator}...}}`")
    cuts = range(len(value) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        removed, kept = (value[:cut], value[cut:]) if "#" in operator else (value[cut:], value[:cut])
        if fnmatchcase(removed, pattern):
            return kept
    return value
