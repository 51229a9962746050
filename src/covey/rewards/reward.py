"""A reward as the user names it, and the function that it stands for."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from covey import plugins
from covey.errors import InputError, brief, suggest
from covey.parts import Source
from covey.rewards.context import Context

SINGLE_NAMES = ("completion", "prompt", "messages", "tokens", "truncated", "step", "row")
BATCH_NAMES = ("completions", "prompts", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Reward:
    use: Source
    weight: float = 1.0
    name: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # any other keys: fixed arguments of the function

    shorthand: ClassVar = "use"
    other_keys: ClassVar = "arguments"


@dataclass(frozen=True)
class Scorer:
    name: str
    weight: float
    function: Callable[..., Any]
    wanted: tuple[str, ...]  # the parameters to fill
    optional: frozenset[str]  # those of them that have a default
    takes_all: bool  # it has **kwargs

    @property
    def batched(self) -> bool:
        return "completions" in self.wanted

    def check_columns(self, columns: Collection[str], source: str) -> None:
        offered = [*SINGLE_NAMES, *(BATCH_NAMES if self.batched else ()), *columns]
        for name in self.wanted:
            if name not in offered and name not in self.optional:
                raise InputError(
                    f"Reward '{self.name}' takes '{name}', which is no column of {source}. {suggest(name, offered)}"
                )


def load(rewards: Sequence[Reward], context: Context) -> list[Scorer]:
    scorers: list[Scorer] = []
    seen = Counter[str]()
    for scorer in map(_scorer, rewards):
        name = scorer.name
        while name in (earlier.name for earlier in scorers):
            seen[scorer.name] += 1
            name = f"{scorer.name}_{seen[scorer.name] + 1}"
        scorers.append(replace(scorer, name=name))
    return scorers


def _scorer(reward: Reward) -> Scorer:
    function = plugins.load(reward.use) if isinstance(reward.use, str) else reward.use
    if not callable(function):
        raise InputError(f"rewards: {brief(reward.use)} is not a function.")
    name = reward.name or _name_of(function)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        raise InputError(f"Reward '{name}' has no signature to read. Wrap it in a function of your own.") from None
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if any(p.kind is p.POSITIONAL_ONLY for p in parameters) or (parameters and not named and not takes_all):
        raise InputError(f"Reward '{name}' is called by keyword, so its parameters need names such as `completion`.")
    for key in reward.arguments:
        if key not in named and (not takes_all or suggest(key, ["weight"]).startswith("Did")):
            raise InputError(f"Reward '{name}' has no setting '{key}'. {suggest(key, ['weight', 'name', *named])}")
    if reward.arguments:
        function = functools.partial(function, **reward.arguments)
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    wanted = tuple(key for key in named if key not in fixed)
    optional = frozenset(key for key in wanted if named[key].default is not inspect.Parameter.empty)
    return Scorer(name, reward.weight, function, wanted, optional, takes_all)


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return "lambda" if name == "<lambda>" else name
