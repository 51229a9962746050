"""The names of the built-in rewards, and what they have in common."""

import importlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from covey import parts
from covey.errors import InputError, suggest
from covey.records import OnError, Row
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer, scorer_of

# Module and class, by name, so that a run imports only the libraries of the rewards that it uses.
_BUILTIN = {
    "math": ("maths", "Math"),
    "accuracy": ("maths", "Math"),
    "format": ("text", "Format"),
    "exact": ("text", "Exact"),
    "regex": ("text", "Regex"),
    "repetition": ("text", "Repetition"),
    "json_schema": ("schema", "JsonSchema"),
    "cosine": ("length", "Cosine"),
    "soft_overlong": ("length", "SoftOverlong"),
    "reward_model": ("reward_model", "RewardModel"),
    "judge": ("judge", "Judge"),
}


@dataclass(frozen=True)
class Builtin(ABC):
    """A built-in reward. Its fields are its keys in a run file."""

    holds_state: ClassVar[bool] = False  # a model or a connection, which stays in the trainer's process

    @property
    def default_on_error(self) -> OnError:
        return "stop"

    @classmethod
    def of(cls, settings: Mapping[str, Any], where: str) -> Self:
        return parts.build(cls, settings, where)

    @abstractmethod
    def scorer(self, context: RewardContext) -> Scorer:
        """Checks what can be checked without loading weights."""

    def ready(self, context: RewardContext) -> Scorer:
        made = self.scorer(context)
        return replace(made, in_process=made.in_process or self.holds_state)

    def _calling(self, function: Callable[..., Any], answer_columns: tuple[str, ...] = ()) -> Scorer:
        return replace(scorer_of(function, type(self).__name__, {}), answer_columns=answer_columns)


def is_name(use: Any) -> bool:
    return isinstance(use, str) and re.fullmatch(r"[\w-]+", use) is not None


def build(name: str, settings: Mapping[str, Any]) -> Builtin:
    if name not in _BUILTIN:
        raise InputError(
            f"there is no built-in reward '{name}'. {suggest(name, _BUILTIN)} For your own, write FILE.py:{name}."
        )
    module, class_name = _BUILTIN[name]
    kind: type[Builtin] = getattr(importlib.import_module(f"covey.rewards.{module}"), class_name)
    keys = ["weight", "name", "in_process", "on_error", *(field.name for field in fields(kind))]
    for key in settings:
        if key not in keys:
            raise InputError(f"'{name}' has no setting '{key}'. {suggest(str(key), keys)}")
    return kind.of(settings, name)


def answer_in(row: Row, columns: Sequence[str]) -> Any:
    """The first of these cells that is not blank, or None."""
    return next((row[name] for name in columns if not is_blank(row.get(name))), None)


def is_blank(cell: object) -> bool:
    """Whether a cell holds no answer. pandas stores an empty cell as NaN."""
    return (
        cell is None or (isinstance(cell, float) and math.isnan(cell)) or (isinstance(cell, str) and not cell.strip())
    )
