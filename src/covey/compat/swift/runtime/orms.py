"""ms-swift's reward classes, which plugins subclass, call or look up in `orms`."""

import re
from typing import Any

from covey.errors import InputError
from covey.records import FailedZero, Reply
from covey.rewards.builtin.base import is_blank
from covey.rewards.builtin.rules import cosine_curve, is_same_answer, overlong_penalty, repetition_penalty
from covey.rewards.replies import attach_reply, parse_text


class ORM:
    """The base of rewards. A subclass defines `__call__(completions, **columns)`."""

    def __init__(self, args: Any = None, **settings: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    """The base of rewards whose `__call__` is async."""


def math_accuracy(completion: str, solution: Any, _reply: Reply | None = None) -> float:
    """ms-swift's `accuracy`, which translated runs name: covey's `math`, but 0 if the solution cannot be parsed."""
    text = attach_reply(completion, _reply) if _reply else completion
    try:
        return float(not is_blank(solution) and bool(is_same_answer(solution, text)))
    except TimeoutError as error:
        return FailedZero.because(str(error))


class MathAccuracy(ORM):
    """Gives `math_accuracy` for each completion."""

    def __call__(self, completions: list[str], solution: list[Any], **_: Any) -> list[float]:
        return [math_accuracy(*pair) for pair in zip(completions, solution, strict=True)]


class Format(ORM):
    """Gives 1 if the whole text is a think block and then an answer block."""

    PATTERN = r"(?s)<think>.*?</think>\s*<answer>.*?</answer>"

    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return [float(bool(re.fullmatch(self.PATTERN, parse_text(text).raw))) for text in completions]


class ReActFormat(Format):
    """Gives 1 for a think block, then `Action:`, then `Action Input:`."""

    PATTERN = r"(?s)<think>.*?</think>\s*Action:.*?Action Input:.*"


class CosineReward(ORM):
    """The built-in `cosine`, except that, as in ms-swift, the curve turns back past `max_len`."""

    def __init__(self, args: Any = None, accuracy_orm: Any = None, **settings: Any) -> None:
        super().__init__(args)
        self.min_len_value_wrong = _option(args, settings, "cosine_min_len_value_wrong", -0.5)
        self.max_len_value_wrong = _option(args, settings, "cosine_max_len_value_wrong", 0.0)
        self.min_len_value_correct = _option(args, settings, "cosine_min_len_value_correct", 1.0)
        self.max_len_value_correct = _option(args, settings, "cosine_max_len_value_correct", 0.5)
        self.max_len = _option(args, settings, "cosine_max_len", getattr(args, "max_completion_length", None))
        self.accuracy_orm = accuracy_orm or MathAccuracy()

    def __call__(self, completions: list[str], solution: list[Any], **columns: Any) -> list[float]:
        right = self.min_len_value_correct, self.max_len_value_correct
        wrong = self.min_len_value_wrong, self.max_len_value_wrong
        values = []
        accuracies = self.accuracy_orm(completions, solution, **columns)
        for accuracy, ids in zip(accuracies, columns["response_token_ids"], strict=True):
            short, long = right if accuracy >= 1 else wrong
            value = cosine_curve(short, long, _count_tokens(ids) / self.max_len)
            values.append(FailedZero.or_else(accuracy, value))
        return values


class RepetitionPenalty(ORM):
    """The built-in `repetition`."""

    def __init__(self, args: Any = None, **settings: Any) -> None:
        super().__init__(args)
        self.ngram_size = _option(args, settings, "repetition_n_grams", 3)
        self.max_penalty = _option(args, settings, "repetition_max_penalty", -1.0)

    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return [repetition_penalty(text.lower().split(), self.ngram_size, self.max_penalty) for text in completions]


class SoftOverlong(ORM):
    """The built-in `soft_overlong`, except that, as in ms-swift, it keeps falling below -1."""

    def __init__(self, args: Any = None, **settings: Any) -> None:
        super().__init__(args)
        self.soft_max_length = _option(args, settings, "soft_max_length", getattr(args, "max_completion_length", None))
        self.soft_cache_length = _option(args, settings, "soft_cache_length", None)
        if not 0 < self.soft_cache_length < self.soft_max_length:
            raise InputError(f"soft_cache_length must be above 0 and below soft_max_length, {self.soft_max_length}.")

    def __call__(self, completions: list[str], response_token_ids: list[Any], **_: Any) -> list[float]:
        lengths = map(_count_tokens, response_token_ids)
        return [overlong_penalty(length, self.soft_max_length, self.soft_cache_length) for length in lengths]


def _option(args: Any, settings: dict[str, Any], name: str, default: Any) -> Any:
    """Returns an option of the run, which ms-swift 3.x passes by name and 4.x inside `args`."""
    for value in (settings.get(name), getattr(args, name, None), default):
        if value is not None:
            return value
    raise InputError(f"this reward needs the option {name}.")


def _count_tokens(ids: list[Any]) -> int:
    return sum(len(each) if isinstance(each, list) else 1 for each in ids)


orms: dict[str, Any] = {
    "accuracy": MathAccuracy,
    "format": Format,
    "react_format": ReActFormat,
    "cosine": CosineReward,
    "repetition": RepetitionPenalty,
    "soft_overlong": SoftOverlong,
}
