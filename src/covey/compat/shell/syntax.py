"""The syntax tree of a bash script. Each `where` names a line, for messages."""

from __future__ import annotations

from typing import NamedTuple


class Text(NamedTuple):
    """Literal characters of a word."""

    text: str
    quoted: bool


class Parameter(NamedTuple):
    """`$name`, or `${name[subscript]<operator><operand>}`. The operator "length" stands for `${#name}`."""

    name: str
    quoted: bool
    subscript: Word | None = None
    operator: str = ""
    operand: Word | None = None


class Substitution(NamedTuple):
    """`$(body)`, its form with backticks, or with `is_file` `<(body)` and `>(body)`."""

    body: Node
    quoted: bool
    is_file: bool = False


class Arithmetic(NamedTuple):
    """`$((expression))` in a word, or `((expression))` as a command."""

    expression: Word
    quoted: bool = False


Part = Text | Parameter | Substitution | Arithmetic


class Word(NamedTuple):
    """One word before expansion."""

    parts: tuple[Part, ...]
    source: str
    where: str


class Assignment(NamedTuple):
    """`name=value`, `name+=value` or `name=(words)`. With `is_indexed`, `name[index]=value`."""

    name: str
    value: Word | tuple[Word, ...]
    appends: bool
    is_indexed: bool


class Simple(NamedTuple):
    """A command with its arguments. Those of `export` and its like may be assignments."""

    assignments: tuple[Assignment, ...]
    words: tuple[Word | Assignment, ...]
    where: str


class Redirected(NamedTuple):
    """A command with redirections, each an operator such as `2>` and its target."""

    body: Node
    redirections: tuple[tuple[str, Word], ...]


class Block(NamedTuple):
    """Commands that run one after another in the same shell."""

    commands: tuple[Node, ...]


class Pipeline(NamedTuple):
    """Commands that each run in a subshell. `(body)` and `body &` have a single stage."""

    stages: tuple[Node, ...]
    in_background: bool = False


class AndOr(NamedTuple):
    """Commands joined by `&&` and `||`. `operators[i]` follows `commands[i]`."""

    commands: tuple[Node, ...]
    operators: tuple[str, ...]


class Not(NamedTuple):
    """A command whose status is inverted: `! body`."""

    body: Node


class Test(NamedTuple):
    """One comparison inside `[[ ]]`."""

    words: tuple[Word, ...]


class Conditional(NamedTuple):
    """`[[ body ]]`, whose body joins `Test`s with `AndOr` and `Not`."""

    body: Node


class If(NamedTuple):
    """An `if` command. An `elif` is another `If` in `otherwise`."""

    condition: Node
    then: Node
    otherwise: Node


class While(NamedTuple):
    """`while` and `until`, and the loop of `for ((start; condition; step))`."""

    condition: Node
    body: Node
    step: Node | None = None


class For(NamedTuple):
    """The loop `for name in words`."""

    name: str
    words: tuple[Word, ...]
    body: Node


class Case(NamedTuple):
    """`case subject in`, with the patterns and the body of each branch."""

    subject: Word
    branches: tuple[tuple[tuple[Word, ...], Node], ...]


class Function(NamedTuple):
    """The definition of a function."""

    name: str
    body: Node


Node = (
    Simple | Redirected | Block | Pipeline | AndOr | Not | Test | Conditional | Arithmetic | If | While | For | Case
) | Function
