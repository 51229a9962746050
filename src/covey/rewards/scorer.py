"""A reward that is ready to call, and what its signature asks for."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from covey import plugins
from covey.data.arguments import annotated_type, matching_columns, read_argument
from covey.data.rows import Rows
from covey.errors import InputError, suggest
from covey.records import OnError, Prompt, Row, Trajectory

SINGLE_NAMES = ("completion", "prompt", "messages", "tokens", "truncated", "step", "row")
REPLY_NAMES = ("reasoning", "final_text")  # a column of the same name wins
BUILTIN_NAMES = ("_reply", "_final_messages")  # by which covey's own rewards get the reply, whatever the columns are
BATCH_NAMES = ("completions", "prompts", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Scorer:
    name: str
    weight: float
    function: Callable[..., Any]
    wanted: tuple[str, ...]  # the parameters to fill
    optional: frozenset[str]  # those of them that have a default
    takes_all: bool  # it has **kwargs
    adapted: Mapping[str, inspect.Parameter] = field(default_factory=dict)  # those whose cells go through `cell_for`
    answer_columns: tuple[str, ...] = ()  # it reads one of these from `row`
    adjust: Callable[[float, Trajectory], float] = lambda value, _: value  # applied to each number that it gives
    shadowed: frozenset[str] = frozenset()  # those of `REPLY_NAMES` that are columns of the data
    needs_answer: bool = False  # a reply that never leaves its reasoning gets the batch's worst value
    in_process: bool = False
    on_error: OnError = "stop"
    # For a calling convention of its own: makes the arguments from the attempts, the step and the number of steps.
    gather: Callable[[Sequence[tuple[Prompt, Trajectory]], int, int], dict[str, Any]] | None = None

    @property
    def is_async(self) -> bool:
        return plugins.is_async(self.function)

    @property
    def batched(self) -> bool:
        return "completions" in self.wanted

    def for_data(self, sources: Sequence[Rows]) -> "Scorer":
        """Refuses rows that it could not be called on. Keeps as `adapted` only the parameters that need it."""
        columns = set[str]().union(*(rows.columns for rows in sources))
        respelt = {name for name in self.adapted if name not in columns and matching_columns(name, columns)}
        adapted = {n: p for n, p in self.adapted.items() if n in respelt or annotated_type(p)}
        fitted = replace(self, adapted=adapted, shadowed=frozenset(REPLY_NAMES) & (columns | respelt))
        for rows in sources:
            fitted._check_columns(rows.columns, rows.name)
            for where, row in map(rows.__getitem__, range(len(rows) if fitted.adapted else 0)):
                for name in fitted.adapted:
                    fitted.cell(name, row, where)
        return fitted

    def cell(self, name: str, row: Row, where: str) -> Any:
        try:
            return read_argument(self.adapted[name], row) if name in self.adapted else row.get(name)
        except InputError as error:
            raise InputError(f"Reward '{self.name}', on {where}: {error}") from None

    def _check_columns(self, columns: set[str], source: str) -> None:
        offered = [*SINGLE_NAMES, *(BATCH_NAMES if self.batched else ()), *columns]
        offered += [name for name in REPLY_NAMES if name not in self.shadowed]
        offered += [name for name in self.adapted if matching_columns(name, columns)]
        for name in self.wanted:
            if name not in (*offered, *self.optional, *BUILTIN_NAMES):
                raise InputError(
                    f"Reward '{self.name}' takes '{name}', which is no column of {source}. {suggest(name, offered)}"
                )
        if self.answer_columns and not any(name in columns for name in self.answer_columns):
            wanted = " or ".join(map(repr, self.answer_columns))
            raise InputError(
                f"Reward '{self.name}' reads the column {wanted}, which {source} lacks. Name another with its "
                f"`column` setting. {suggest(self.answer_columns[0], columns)}"
            )


def scorer_of(function: Callable[..., Any], name: str, arguments: Mapping[str, Any]) -> Scorer:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        raise InputError(f"Reward '{name}' has no signature to read. Wrap it in a function of your own.") from None
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if any(p.kind is p.POSITIONAL_ONLY for p in parameters) or (parameters and not named and not takes_all):
        raise InputError(f"Reward '{name}' is called by keyword, so its parameters need names such as `completion`.")
    for key in arguments:
        if key not in named and (not takes_all or suggest(key, ["weight"]).startswith("Did")):
            raise InputError(f"Reward '{name}' has no setting '{key}'. {suggest(key, ['weight', 'name', *named])}")
    if arguments:
        function = functools.partial(function, **arguments)
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    wanted = tuple(key for key in named if key not in fixed)
    optional = frozenset(key for key in wanted if named[key].default is not inspect.Parameter.empty)
    # A batch reward is called as TRL calls it, with the columns as they are.
    columns = [] if "completions" in wanted else [key for key in wanted if key not in (*SINGLE_NAMES, *BUILTIN_NAMES)]
    adapted = {key: named[key] for key in columns}
    return Scorer(name, 1.0, function, wanted, optional, takes_all, adapted)
