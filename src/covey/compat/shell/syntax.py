"""The syntax tree of a bash script. Each `where` names a line, for messages."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    """Literal characters of a word."""

    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`$name`, or `${name[subscript]<operator><operand>}`. The operator "length" stands for `${#name}`."""

    name: str
    quoted: bool
    subscript: Word | None = None
    operator: str = ""
    operand: Word | None = None


@dataclass(frozen=True)
class Substitution:
    """`$(body)`, its form with backticks, or with `is_file` `<(body)` and `>(body)`."""

    body: Node
    quoted: bool
    is_file: bool = False


@dataclass(frozen=True)
class Arithmetic:
    """`$((expression))` in a word, or `((expression))` as a command."""

    expression: Word
    quoted: bool = False


Part = Text | Parameter | Substitution | Arithmetic


@dataclass(frozen=True)
class Word:
    """One word before expansion."""

    parts: tuple[Part, ...]
    source: str
    where: str


@dataclass(frozen=True)
class Assignment:
    """`name=value`, `name+=value` or `name=(words)`. With `is_indexed`, `name[index]=value`."""

    name: str
    value: Word | tuple[Word, ...]
    appends: bool
    is_indexed: bool


@dataclass(frozen=True)
class Simple:
    """A command with its arguments. Those of `export` and its like may be assignments."""

    assignments: tuple[Assignment, ...]
    words: tuple[Word | Assignment, ...]
    where: str


@dataclass(frozen=True)
class Redirected:
    """A command with redirections, each an operator such as `2>` and its target."""

    body: Node
    redirections: tuple[tuple[str, Word], ...]


@dataclass(frozen=True)
class Block:
    """Commands that run one after another in the same shell."""

    commands: tuple[Node, ...]


@dataclass(frozen=True)
class Pipeline:
    """Commands that each run in a subshell. `(body)` and `body &` have a single stage."""

    stages: tuple[Node, ...]
    in_background: bool = False


@dataclass(frozen=True)
class AndOr:
    """Commands joined by `&&` and `||`. `operators[i]` follows `commands[i]`."""

    commands: tuple[Node, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Not:
    """A command whose status is inverted: `! body`."""

    body: Node


@dataclass(frozen=True)
class Test:
    """One comparison inside `[[ ]]`."""

    words: tuple[Word, ...]


@dataclass(frozen=True)
class Conditional:
    """`[[ body ]]`, whose body joins `Test`s with `AndOr` and `Not`."""

    body: Node


@dataclass(frozen=True)
class If:
    """An `if` command. An `elif` is another `If` in `otherwise`."""

    condition: Node
    then: Node
    otherwise: Node


@dataclass(frozen=True)
class While:
    """`while` and `until`, and the loop of `for ((start; condition; step))`."""

    condition: Node
    body: Node
    step: Node | None = None


@dataclass(frozen=True)
class For:
    """The loop `for name in words`."""

    name: str
    words: tuple[Word, ...]
    body: Node


@dataclass(frozen=True)
class Case:
    """`case subject in`, with the patterns and the body of each branch."""

    subject: Word
    branches: tuple[tuple[tuple[Word, ...], Node], ...]


@dataclass(frozen=True)
class Function:
    """The definition of a function."""

    name: str
    body: Node


Node = (
    Simple | Redirected | Block | Pipeline | AndOr | Not | Test | Conditional | Arithmetic | If | While | For | Case
) | Function
