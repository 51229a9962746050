"""The rewards of `trl.rewards`. What a `get_...` factory returns is also a function here, for run files to name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from covey.compat.trl.grading import Grade, grade, text_of
from covey.errors import InputError
from covey.records import FailedZero
from covey.rewards.replies import parse_text

__all__ = [
    "accuracy_reward",
    "cosine_scaled_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "repetition_penalty_reward",
    "soft_overlong_punishment_reward",
    "think_format_reward",
]

_Log = Callable[[str, list[Any]], None] | None
_Ids = Sequence[Sequence[int]]
_Reward = Callable[..., Sequence[float | None]]


def accuracy_reward(
    completions: Sequence[Any], solution: Sequence[str], log_extra: _Log = None, **kwargs: Any
) -> list[float | None]:
    """1 if math-verify finds the answer equal to the solution, else 0. None if the solution cannot be parsed."""
    grades = [grade(wanted, text_of(each)) for each, wanted in zip(completions, solution, strict=True)]
    return _scores(grades, solution, log_extra)


def reasoning_accuracy_reward(
    completions: Sequence[Any],
    solution: Sequence[str],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: _Log = None,
    **kwargs: Any,
) -> list[float | None]:
    """As `accuracy_reward`, on what follows the reasoning. 0 if that never ends."""
    unfinished, grades = Grade(0.0, "[incomplete reasoning]", "[incomplete reasoning]"), []
    for text, wanted in zip(map(text_of, completions), solution, strict=True):
        answer = _after_reasoning(text, reasoning_delimiters)
        grades.append(unfinished if answer is None else grade(wanted, answer))
    return _scores(grades, solution, log_extra)


def think_format_reward(completions: Sequence[Any], **kwargs: Any) -> list[float]:
    """1 if the text opens with its only `<think>`, and closes it."""
    texts = [parse_text(text_of(each)).raw for each in completions]
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in texts]


def cosine_scaled_reward(
    completions: Sequence[Any],
    solution: Sequence[str],
    completion_ids: _Ids,
    *,
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
    **kwargs: Any,
) -> list[float | None]:
    """Favours short right answers and long wrong ones, along half a cosine over `max_len` tokens."""
    ends = {1.0: (max_value_correct, min_value_correct), 0.0: (min_value_wrong, max_value_wrong)}
    return [
        None if right is None else FailedZero.or_else(right, on_cosine(*ends[right], min(len(ids) / max_len, 1)))
        for right, ids in zip(accuracy_reward(completions, solution), completion_ids, strict=True)
    ]


# These two do not read `completions`, but covey passes whole batches only to a function that takes it.
def repetition_penalty_reward(
    completion_ids: _Ids, completions: Any = None, *, ngram_size: int = 3, max_penalty: float = -1.0, **kwargs: Any
) -> list[float]:
    """`max_penalty` times the share of token n-grams that are repeats."""
    runs = [[tuple(ids[at : at + ngram_size]) for at in range(len(ids) - ngram_size + 1)] for ids in completion_ids]
    return [max_penalty * (1 - len(set(each)) / len(each)) if len(set(each)) < len(each) else 0.0 for each in runs]


def soft_overlong_punishment_reward(
    completion_ids: _Ids, completions: Any = None, *, max_completion_len: int, soft_punish_cache: int, **kwargs: Any
) -> list[float]:
    """Falls from 0 to -1 over the last `soft_punish_cache` tokens of `max_completion_len`."""
    spares = [max_completion_len - soft_punish_cache - len(ids) for ids in completion_ids]
    return [max(-1.0, min(0.0, spare / (soft_punish_cache or 1))) for spare in spares]


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> _Reward:
    wrong = {"min_value_wrong": min_value_wrong, "max_value_wrong": max_value_wrong}
    right = {"min_value_correct": min_value_correct, "max_value_correct": max_value_correct}
    return _fixed(cosine_scaled_reward, max_len=max_len, **wrong, **right)


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> _Reward:
    if max_penalty > 0:
        raise InputError(f"max_penalty is {max_penalty}, which would reward repetition. Make it 0 or less.")
    return _fixed(repetition_penalty_reward, ngram_size=ngram_size, max_penalty=max_penalty)


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> _Reward:
    return _fixed(
        soft_overlong_punishment_reward, max_completion_len=max_completion_len, soft_punish_cache=soft_punish_cache
    )


def on_cosine(short: float, long: float, share: float) -> float:
    return long + (short - long) * (1 + math.cos(math.pi * share)) / 2


def _after_reasoning(text: str, delimiters: Sequence[str] | None) -> str | None:
    """What follows the first of the delimiters that occurs, or by default the model's own reasoning."""
    reply = parse_text(text)
    if delimiters is None:
        return reply.text if reply.is_closed and reply.reasoning is not None else None
    return next((whole.rpartition(end)[2] for end in delimiters for whole in (text, reply.raw) if end in whole), None)


def _fixed(function: _Reward, **settings: Any) -> _Reward:
    made = partial(function, **settings)
    vars(made)["__name__"] = function.__name__
    return made


def _scores(grades: Sequence[Grade], solution: Sequence[str], log_extra: _Log) -> list[float | None]:
    if log_extra:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", [each.solution for each in grades])
        log_extra("answer_parsed", [each.answer for each in grades])
    return [each.score for each in grades]
