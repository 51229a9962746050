"""The reward classes that plugins subclass, call or look up."""

import math
import re
from typing import Any

from covey.errors import InputError
from covey.records import FailedZero
from covey.rewards.builtin import is_blank
from covey.rewards.maths import is_equal
from covey.rewards.replies import parse_text
from covey.rewards.text import Repetition


class ORM:
    """A subclass defines `__call__(completions, **columns)`."""

    def __init__(self, args: Any = None, **settings: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    """A subclass defines an async `__call__`."""


class MathAccuracy(ORM):
    def __call__(self, completions: list[str], solution: list[Any], **_: Any) -> list[float]:
        return [_accuracy(want, text) for want, text in zip(solution, completions, strict=True)]


class _Shape(ORM):
    shape: re.Pattern[str]

    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return [float(bool(self.shape.fullmatch(parse_text(text).raw))) for text in completions]


class Format(_Shape):
    shape = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)


class ReActFormat(_Shape):
    shape = re.compile(r"<think>.*</think>\s*Action:.*Action Input:.*", re.DOTALL)


class CosineReward(ORM):
    def __init__(self, args: Any = None, accuracy_orm: Any = None, **settings: Any) -> None:
        super().__init__(args)
        self.min_len_value_wrong = _setting(args, settings, "cosine_min_len_value_wrong", -0.5)
        self.max_len_value_wrong = _setting(args, settings, "cosine_max_len_value_wrong", 0.0)
        self.min_len_value_correct = _setting(args, settings, "cosine_min_len_value_correct", 1.0)
        self.max_len_value_correct = _setting(args, settings, "cosine_max_len_value_correct", 0.5)
        self.max_len = _setting(args, settings, "cosine_max_len", getattr(args, "max_completion_length", None))
        self.accuracy_orm = accuracy_orm or MathAccuracy()

    def __call__(self, completions: list[str], solution: list[Any], **columns: Any) -> list[float]:
        right = self.min_len_value_correct, self.max_len_value_correct
        wrong = self.min_len_value_wrong, self.max_len_value_wrong
        values = []
        accuracies = self.accuracy_orm(completions, solution, **columns)
        for accuracy, ids in zip(accuracies, columns["response_token_ids"], strict=True):
            short, long = right if accuracy >= 1 else wrong
            value = long + (short - long) * (1 + math.cos(math.pi * _length(ids) / self.max_len)) / 2
            values.append(FailedZero.or_else(accuracy, value))
        return values


class RepetitionPenalty(ORM):
    def __init__(self, args: Any = None, **settings: Any) -> None:
        super().__init__(args)
        self.ngram_size = _setting(args, settings, "repetition_n_grams", 3)
        self.max_penalty = _setting(args, settings, "repetition_max_penalty", -1.0)

    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return list(map(Repetition(self.ngram_size, self.max_penalty).score, completions))


class SoftOverlong(ORM):
    def __init__(self, args: Any = None, **settings: Any) -> None:
        super().__init__(args)
        self.soft_max_length = _setting(args, settings, "soft_max_length", getattr(args, "max_completion_length", None))
        self.soft_cache_length = _setting(args, settings, "soft_cache_length", None)
        if not 0 < self.soft_cache_length < self.soft_max_length:
            raise InputError(f"soft_cache_length must be above 0 and below soft_max_length, {self.soft_max_length}.")

    def __call__(self, completions: list[str], response_token_ids: list[Any], **_: Any) -> list[float]:
        free = self.soft_max_length - self.soft_cache_length
        return [min(0.0, (free - _length(ids)) / self.soft_cache_length) for ids in response_token_ids]


def _setting(args: Any, settings: dict[str, Any], name: str, default: Any) -> Any:
    """3.x passes an option by name, 4.x inside `args`."""
    for value in (settings.get(name), getattr(args, name, None), default):
        if value is not None:
            return value
    raise InputError(f"this reward needs the option {name}.")


def _length(ids: list[Any]) -> int:
    return sum(len(each) if isinstance(each, list) else 1 for each in ids)


def _accuracy(solution: Any, completion: str) -> float:
    try:
        return float(not is_blank(solution) and bool(is_equal(solution, completion)))
    except TimeoutError as error:
        return FailedZero.because(str(error))


orms: dict[str, Any] = {
    "accuracy": MathAccuracy,
    "format": Format,
    "react_format": ReActFormat,
    "cosine": CosineReward,
    "repetition": RepetitionPenalty,
    "soft_overlong": SoftOverlong,
}
