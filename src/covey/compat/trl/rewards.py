"""The rewards of `trl.rewards`. What a `get_...` factory returns is also a function here, for run files to name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from covey.errors import InputError
from covey.records import FailedZero
from covey.rewards.builtin import math_process
from covey.rewards.builtin.rules import cosine_curve, overlong_penalty, repetition_penalty
from covey.rewards.replies import CompletionText, parse_text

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


class Grade(NamedTuple):
    """The reward for one answer, with both sides as math-verify parsed them."""

    reward: float | None  # None: the solution cannot be parsed
    solution: str
    answer: str


def accuracy_reward(
    completions: Sequence[Any], solution: Sequence[str], log_extra: _Log = None, **kwargs: Any
) -> list[float | None]:
    """Gives 1 if math-verify finds the answer equal to the solution, else 0; None if the solution cannot be parsed."""
    grades = [grade(expected, completion_text(each)) for each, expected in zip(completions, solution, strict=True)]
    return _log_grades(grades, solution, log_extra)


def reasoning_accuracy_reward(
    completions: Sequence[Any],
    solution: Sequence[str],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: _Log = None,
    **kwargs: Any,
) -> list[float | None]:
    """Gives `accuracy_reward` for what follows the reasoning, and 0 if the reasoning never ends."""
    unfinished, grades = Grade(0.0, "[incomplete reasoning]", "[incomplete reasoning]"), []
    for text, expected in zip(map(completion_text, completions), solution, strict=True):
        answer = _after_reasoning(text, reasoning_delimiters)
        grades.append(unfinished if answer is None else grade(expected, answer))
    return _log_grades(grades, solution, log_extra)


def think_format_reward(completions: Sequence[Any], **kwargs: Any) -> list[float]:
    """Gives 1 if the text opens with its only `<think>`, and closes it."""
    texts = [parse_text(completion_text(each)).raw for each in completions]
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
        None if right is None else FailedZero.or_else(right, cosine_curve(*ends[right], min(len(ids) / max_len, 1)))
        for right, ids in zip(accuracy_reward(completions, solution), completion_ids, strict=True)
    ]


# These two do not read `completions`, but covey passes whole batches only to a function that takes it.
def repetition_penalty_reward(
    completion_ids: _Ids, completions: Any = None, *, ngram_size: int = 3, max_penalty: float = -1.0, **kwargs: Any
) -> list[float]:
    """Gives `max_penalty` times the share of token n-grams that are repeats."""
    return [repetition_penalty(ids, ngram_size, max_penalty) for ids in completion_ids]


def soft_overlong_punishment_reward(
    completion_ids: _Ids, completions: Any = None, *, max_completion_len: int, soft_punish_cache: int, **kwargs: Any
) -> list[float]:
    """Falls from 0 to -1 over the last `soft_punish_cache` tokens of `max_completion_len`."""
    return [max(-1.0, overlong_penalty(len(ids), max_completion_len, soft_punish_cache)) for ids in completion_ids]


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> _Reward:
    """Returns `cosine_scaled_reward` with these settings."""
    wrong = {"min_value_wrong": min_value_wrong, "max_value_wrong": max_value_wrong}
    right = {"min_value_correct": min_value_correct, "max_value_correct": max_value_correct}
    return _bind(cosine_scaled_reward, max_len=max_len, **wrong, **right)


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> _Reward:
    """Returns `repetition_penalty_reward` with these settings."""
    if max_penalty > 0:
        raise InputError(f"max_penalty is {max_penalty}, which would reward repetition. Make it 0 or less.")
    return _bind(repetition_penalty_reward, ngram_size=ngram_size, max_penalty=max_penalty)


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> _Reward:
    """Returns `soft_overlong_punishment_reward` with these settings."""
    settings = {"max_completion_len": max_completion_len, "soft_punish_cache": soft_punish_cache}
    return _bind(soft_overlong_punishment_reward, **settings)


def _after_reasoning(text: str, delimiters: Sequence[str] | None) -> str | None:
    """Returns what follows the first of the delimiters that occurs, or by default the model's own reasoning."""
    reply = parse_text(text)
    if delimiters is None:
        return reply.text if reply.is_closed and reply.reasoning is not None else None
    return next((whole.rpartition(end)[2] for end in delimiters for whole in (text, reply.raw) if end in whole), None)


def _bind(function: _Reward, **settings: Any) -> _Reward:
    bound = partial(function, **settings)
    vars(bound)["__name__"] = function.__name__
    return bound


def _log_grades(grades: Sequence[Grade], solution: Sequence[str], log_extra: _Log) -> list[float | None]:
    if log_extra:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", [each.solution for each in grades])
        log_extra("answer_parsed", [each.answer for each in grades])
    return [each.reward for each in grades]


def completion_text(completion: Any) -> str:
    """Returns the text of a completion, which is a string or a list of messages."""
    text = completion if isinstance(completion, str) else completion[0]["content"]
    return text if isinstance(text, str) else str(text)  # `str` would drop the reply that a text carries


def grade(solution: Any, completion: str, latex_solution: bool = False) -> Grade:
    """Grades an answer as TRL and open-r1 do. Unlike covey's `math`, they accept only delimited LaTeX in it.

    Of a sampled completion it reads the final text. A check that times out is a failure, which a script sees as 0.
    """
    answer = completion.reply.text if isinstance(completion, CompletionText) else completion
    try:
        return Grade(*math_process.call(f"{__name__}:_grade_in_child", str(solution), answer, latex_solution))
    except TimeoutError as error:
        return Grade(FailedZero.because(str(error)), "[timeout]", "[timeout]")


def _grade_in_child(solution: str, answer: str, latex_solution: bool) -> Grade:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    if latex_solution:
        expected = parse(solution, [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=None)
    else:
        expected = parse(solution, parsing_timeout=None)
    if not expected:
        return Grade(None, "[unparseable]", "[skipped]")
    normalization = LatexNormalizationConfig(units=True)
    anchored = LatexExtractionConfig(False, boxed_match_priority=0, normalization_config=normalization)
    given = parse(answer, [anchored], extraction_mode="first_match", parsing_timeout=None)
    return Grade(float(verify(expected, given, timeout_seconds=None)), str(expected), str(given or "[unparseable]"))
