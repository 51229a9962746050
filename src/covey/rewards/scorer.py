"""A reward function that is ready to call, and one call of it: the arguments that it names, and its checked result."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from covey import plugins
from covey.data.arguments import annotated_type, matching_columns, read_argument
from covey.data.rows import Rows
from covey.errors import InputError, short_repr, suggest
from covey.records import FailedZero, OnError, Prompt, RewardResult, Row, Trajectory, dataset_of
from covey.rewards.replies import attach_reply, final_messages, last_reply, messages_carrying_replies
from covey.rewards.worker import LOGGER

Sample = tuple[Prompt, Trajectory]

# The parameters that covey fills, besides the columns of the data.
SINGLE_NAMES = ("completion", "prompt", "messages", "tokens", "truncated", "step", "row")
REPLY_NAMES = ("reasoning", "final_text")  # a column of the same name wins
BUILTIN_NAMES = ("_reply", "_final_messages")  # by which covey's own rewards get the reply, whatever the columns are
BATCH_NAMES = ("completions", "prompts", "completion_ids", "trainer_state", "log_metric", "log_extra")


def _unadjusted(value: float, _: Trajectory) -> float:
    return value


@dataclass(frozen=True)
class Scorer:
    """A reward function, with what its signature asks for and the settings for running it."""

    name: str
    function: Callable[..., Any]
    parameters: tuple[str, ...]  # those to fill
    optional: frozenset[str]  # those of them that have a default
    has_kwargs: bool
    converted: Mapping[str, inspect.Parameter] = field(default_factory=dict)  # those filled by `read_argument`
    answer_columns: tuple[str, ...] = ()  # it reads one of these from `row`
    adjust: Callable[[float, Trajectory], float] = _unadjusted  # applied to each reward
    shadowed: frozenset[str] = frozenset()  # those of `REPLY_NAMES` that are columns of the data
    needs_answer: bool = False  # a reply that never leaves its reasoning gets the batch's worst value
    weight: float = 1.0
    sources: tuple[str, ...] = ()  # the only ones whose rows it scores, if any are named
    in_process: bool = False
    on_error: OnError = "stop"
    # For a calling convention of its own: takes the samples, the step and the number of steps.
    build_arguments: Callable[[Sequence[Sample], int, int], dict[str, Any]] | None = None

    @property
    def is_async(self) -> bool:
        return plugins.is_async(self.function)

    @property
    def batched(self) -> bool:
        return "completions" in self.parameters

    @property
    def reads_tokens(self) -> bool:
        """Whether it is known to read a completion's ids, or their number."""
        return bool({"tokens", "completion_ids"} & set(self.parameters)) or self.adjust is not _unadjusted

    @property
    def may_read_tokens(self) -> bool:
        return self.reads_tokens or self.has_kwargs or self.build_arguments is not None

    def applies_to(self, source: str | None) -> bool:
        """Whether it scores rows whose column `dataset` is that."""
        return not self.sources or source in self.sources

    def for_data(self, sources: Sequence[Rows]) -> "Scorer":
        """Checks that every row of its own can fill the parameters. Keeps as `converted` only those that need it."""
        own = {rows: names for rows in sources if (names := rows.columns_of(self.applies_to))}
        columns = set[str]().union(*own.values())
        inexact = {name for name in self.converted if name not in columns and matching_columns(name, columns)}
        converted = {n: p for n, p in self.converted.items() if n in inexact or annotated_type(p)}
        scorer = replace(self, converted=converted, shadowed=frozenset(REPLY_NAMES) & (columns | inexact))
        for rows, names in own.items():
            scorer._check_columns(names, " or ".join(self.sources) or rows.label)
            for where, row in map(rows.__getitem__, range(len(rows) if scorer.converted else 0)):
                for name in scorer.converted if self.applies_to(dataset_of(row)) else ():
                    scorer.read_cell(name, row, where)
        return scorer

    def read_cell(self, name: str, row: Row, where: str) -> Any:
        """Returns the row's value for the parameter `name`, converted to its annotated type if it has one."""
        try:
            return read_argument(self.converted[name], row) if name in self.converted else row.get(name)
        except InputError as error:
            raise InputError(f"Reward '{self.name}', on {where}: {error}") from None

    def _check_columns(self, columns: set[str], source: str) -> None:
        available = [*SINGLE_NAMES, *(BATCH_NAMES if self.batched else ()), *columns]
        available += [name for name in REPLY_NAMES if name not in self.shadowed]
        available += [name for name in self.converted if matching_columns(name, columns)]
        for name in self.parameters:
            if name not in (*available, *self.optional, *BUILTIN_NAMES):
                raise InputError(
                    f"Reward '{self.name}' takes '{name}', which is no column of {source}. {suggest(name, available)}"
                )
        if self.answer_columns and not any(name in columns for name in self.answer_columns):
            names = " or ".join(map(repr, self.answer_columns))
            raise InputError(
                f"Reward '{self.name}' reads the column {names}, which {source} lacks. Name another with its "
                f"`column` setting. {suggest(self.answer_columns[0], columns)}"
            )


def keyword_parameters(function: Callable[..., Any], skip: int = 0) -> tuple[dict[str, inspect.Parameter], bool]:
    """Returns the parameters after the first `skip` that can be passed by name, and whether there is a `**kwargs`."""
    parameters = list(inspect.signature(function).parameters.values())
    named = {p.name: p for p in parameters[skip:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def to_columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Turns rows into a list for each column, with None where a row lacks it."""
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def build_scorer(function: Callable[..., Any], name: str, arguments: Mapping[str, Any]) -> Scorer:
    """Reads the function's signature, and binds the fixed `arguments` from the run file to it."""
    try:
        named, has_kwargs = keyword_parameters(function)
    except ValueError:
        raise InputError(f"Reward '{name}' has no signature to read. Wrap it in a function of your own.") from None
    kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    if inspect.Parameter.POSITIONAL_ONLY in kinds or (kinds and not named and not has_kwargs):
        raise InputError(f"Reward '{name}' is called by keyword, so its parameters need names such as `completion`.")
    for key in arguments:
        if key not in named and (not has_kwargs or suggest(key, ["weight"]).startswith("Did")):
            raise InputError(f"Reward '{name}' has no setting '{key}'. {suggest(key, ['weight', 'name', *named])}")
    if arguments:
        function = partial(function, **arguments)
    fixed = function.keywords if isinstance(function, partial) else {}
    free = tuple(key for key in named if key not in fixed)
    optional = frozenset(key for key in free if named[key].default is not inspect.Parameter.empty)
    # A batch reward is called as TRL calls it, with the columns as they are.
    columns = [] if "completions" in free else [key for key in free if key not in (*SINGLE_NAMES, *BUILTIN_NAMES)]
    return Scorer(name, function, free, optional, has_kwargs, converted={key: named[key] for key in columns})


@dataclass(frozen=True)
class Call:
    """One call of a reward function: on one sample, or for a batch reward on all. Its `str` opens error messages."""

    scorer: Scorer
    samples: Sequence[Sample]

    def __str__(self) -> str:
        locations = list(dict.fromkeys(prompt.where for prompt, _ in self.samples))
        if len(locations) > 1:
            return f"Reward '{self.scorer.name}', on a batch of {len(locations)} rows that starts with {locations[0]},"
        return f"Reward '{self.scorer.name}', on {locations[0]} {short_repr(self.samples[0][0].row, 300)},"

    def arguments(self, step: int, steps: int) -> dict[str, Any]:
        """Builds the keywords for the function, at `step` of `steps`. They are copies, so it cannot alter the data."""
        scorer, samples = self.scorer, self.samples
        if scorer.build_arguments:
            return scorer.build_arguments(samples, step, steps)
        columns = dict.fromkeys(name for prompt, _ in samples for name in prompt.row)
        from_rows = [*columns, *(name for name in scorer.converted if matching_columns(name, columns))]
        getters = {name: partial(self._cell, name) for name in from_rows} | _GETTERS
        # These go only to a function that names them, since one with **kwargs may take every keyword for a column.
        for name in scorer.parameters:
            if name in BUILTIN_NAMES or (name in REPLY_NAMES and name not in (*from_rows, *scorer.shadowed)):
                getters[name] = _OPT_IN_GETTERS[name]
        scalars: dict[str, Any] = {"step": step}
        if scorer.batched:
            getters |= _BATCH_GETTERS
            state = SimpleNamespace(global_step=step - 1, max_steps=steps)
            scalars |= {"trainer_state": state, "log_metric": LOGGER, "log_extra": LOGGER}
        # A column that only other rows have is None here, unless the function has a default for it.
        names = [n for n in scorer.parameters if n in getters or n in scalars or n not in scorer.optional]
        if scorer.has_kwargs:
            fixed = getattr(scorer.function, "keywords", {})
            names += [name for name in (*getters, *scalars) if name not in fixed]
        arguments = {}
        for name in names:
            values = [getters.get(name, partial(self._cell, name))(*sample) for sample in samples]
            arguments[name] = scalars[name] if name in scalars else values if scorer.batched else values[0]
        return arguments

    def results(self, result: Any) -> list[RewardResult]:
        """Checks what the function returned, and gives one result for each sample."""
        if not self.scorer.batched:
            return [self._parse_result(result)]
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            raise InputError(f"{self} returned {short_repr(values)}. It takes `completions`, so it must return a list.")
        if len(values) != len(self.samples):
            raise InputError(f"{self} returned {len(values)} values for {len(self.samples)} completions.")
        return list(map(self._parse_result, values))

    def _parse_result(self, value: Any) -> RewardResult:
        if isinstance(value, RewardResult):
            return value
        if isinstance(value, FailedZero):
            return RewardResult(failure=value.failure)
        try:
            return RewardResult.parse(value)
        except InputError:
            shown = f"the text {short_repr(value)}" if isinstance(value, str) else short_repr(value)
        raise InputError(
            f"{self} returned {shown}. A reward is a finite number, or None if it does not apply, or a mapping with "
            "one of those under the key 'reward'."
        )

    def _cell(self, name: str, prompt: Prompt, _: Trajectory) -> Any:
        return copy.deepcopy(self.scorer.read_cell(name, prompt.row, prompt.where))


def _as_trl_completion(prompt: Prompt, trajectory: Trajectory) -> Any:
    opening = prompt.row["prompt"]
    if trajectory.opening is not None:
        return messages_carrying_replies(trajectory)[trajectory.opening :]
    if isinstance(opening, str):
        return attach_reply(trajectory.completion, last_reply(trajectory))
    return messages_carrying_replies(trajectory)[len(opening) :]


_GETTERS: dict[str, Callable[[Prompt, Trajectory], Any]] = {
    "completion": lambda _, trajectory: trajectory.completion,
    "prompt": lambda prompt, _: copy.deepcopy(prompt.row["prompt"]),
    "messages": lambda _, trajectory: copy.deepcopy(trajectory.messages),
    "tokens": lambda _, trajectory: trajectory.tokens,
    "truncated": lambda _, trajectory: trajectory.truncated,
    "row": lambda prompt, _: copy.deepcopy(prompt.row),
}
_OPT_IN_GETTERS: dict[str, Callable[[Prompt, Trajectory], Any]] = {
    "reasoning": lambda _, trajectory: last_reply(trajectory).reasoning or "",
    "final_text": lambda _, trajectory: last_reply(trajectory).text,
    "_reply": lambda _, trajectory: last_reply(trajectory),
    "_final_messages": lambda _, trajectory: final_messages(trajectory),
}
_BATCH_GETTERS = {
    "completions": _as_trl_completion,
    "prompts": _GETTERS["prompt"],
    "completion_ids": _GETTERS["tokens"],
}
