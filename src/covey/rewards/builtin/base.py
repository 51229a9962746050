"""The base class of the built-in rewards, and the table of their names."""

import importlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from covey import parts
from covey.errors import InputError, suggest
from covey.records import OnError, Row
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer, build_scorer

# Module and class, by name, so that a run imports only the libraries of the rewards that it uses.
_REGISTRY = {
    "math": ("rules", "Math"),
    "accuracy": ("rules", "Math"),
    "format": ("rules", "Format"),
    "exact": ("rules", "Exact"),
    "regex": ("rules", "Regex"),
    "repetition": ("rules", "Repetition"),
    "json_schema": ("json_schema", "JsonSchema"),
    "cosine": ("rules", "Cosine"),
    "soft_overlong": ("rules", "SoftOverlong"),
    "reward_model": ("reward_model", "RewardModel"),
    "reasoning_gym": ("reasoning_gym", "ReasoningGym"),
    "judge": ("judge", "Judge"),
}


@dataclass(frozen=True)
class Builtin(ABC):
    """A built-in reward. Its fields are its keys in a run file."""

    @property
    def default_on_error(self) -> OnError:
        return "stop"

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], where: str) -> Self:
        """Builds the reward from its run-file keys. `where` names it in errors."""
        return parts.build(cls, settings, where)

    @abstractmethod
    def scorer(self, context: RewardContext) -> Scorer:
        """Builds the scorer, and checks all that can be checked without loading a model's weights."""

    def _wrap(self, function: Callable[..., Any], **options: Any) -> Scorer:
        """Builds the scorer for a function. `options` are fields of `Scorer`."""
        return replace(build_scorer(function, type(self).__name__, {}), **options)


def is_builtin_name(use: Any) -> bool:
    """Returns whether `use` is a bare word, and so names a built-in and not the user's code."""
    return isinstance(use, str) and re.fullmatch(r"[\w-]+", use) is not None


def build_builtin(name: str, settings: Mapping[str, Any]) -> Builtin:
    """Builds the built-in reward called `name` from its run-file keys."""
    if name not in _REGISTRY:
        raise InputError(
            f"there is no built-in reward '{name}'. {suggest(name, _REGISTRY)} For your own, write FILE.py:{name}."
        )
    module, class_name = _REGISTRY[name]
    cls: type[Builtin] = getattr(importlib.import_module(f"{__package__}.{module}"), class_name)
    keys = ["weight", "name", "in_process", "on_error", *(field.name for field in fields(cls))]
    for key in settings:
        if key not in keys:
            raise InputError(f"'{name}' has no setting '{key}'. {suggest(str(key), keys)}")
    return cls.from_settings(settings, name)


def find_answer(row: Row, columns: Sequence[str]) -> Any:
    """Returns the row's first cell in `columns` that is not blank, or None."""
    return next((row[name] for name in columns if not is_blank(row.get(name))), None)


def is_blank(cell: object) -> bool:
    """Returns whether a cell holds no answer. pandas stores an empty cell as NaN."""
    return not cell.strip() if isinstance(cell, str) else cell is None or (isinstance(cell, float) and math.isnan(cell))
