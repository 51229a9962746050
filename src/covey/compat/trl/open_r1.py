"""Those of open-r1's rewards that differ from covey's built-in ones. Lengths are in characters."""

import re
from collections.abc import Sequence
from typing import Any

from covey.compat.trl.rewards import completion_text, grade
from covey.records import FailedZero, Reply
from covey.rewards.builtin.rules import cosine_curve

__all__ = ["code_format", "cosine", "format", "length", "reasoning_steps", "tag_count"]

_TAGS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
_STEP = re.compile(r"\A\d+\.|Step \d+:|\n[-*]|(?:First|Second|Next|Finally),")


def format(completion: str) -> float:
    """Gives 1 for a think block and then an answer block, with each tag on a line of its own."""
    return _has_layout(completion)


def code_format(completion: str, row: dict[str, Any], language: str = "python") -> float:
    """Is `format` with a fenced block of code in the answer. A row's own `language` wins."""
    return _has_layout(completion, f"```{row.get('language') or language}", "```")


def tag_count(completion: str) -> float:
    """Gives a quarter for each tag that comes exactly once."""
    return sum(completion.count(tag) == 1 for tag in _TAGS) / 4


def reasoning_steps(completion: str) -> float:
    """Gives a third for each mark of a step, up to 1."""
    return min(len(_STEP.findall(completion)) / 3, 1.0)


def length(completions: Sequence[Any], solution: Sequence[str]) -> list[float | None]:
    """Gives from 0.5 for the batch's shortest text to -0.5 for its longest. A wrong answer gets at most 0."""
    texts = list(map(completion_text, completions))
    shortest, longest = min(map(len, texts)), max(map(len, texts))
    if shortest == longest:
        return [0.0] * len(texts)
    values = [0.5 - (len(text) - shortest) / (longest - shortest) for text in texts]
    return [
        right if value > 0 and (right := grade(wanted, text, latex_solution=True).reward) == 0 else value
        for value, text, wanted in zip(values, texts, solution, strict=True)
    ]


def cosine(
    completion: str,
    solution: str,
    min_value_wrong: float = 0.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
    max_len: int = 1000,
    _reply: Reply | None = None,
) -> float:
    """Scales accuracy along a cosine that turns back past `max_len`. A solution that cannot be parsed gives 1."""
    if (right := grade(solution, _reply.text if _reply else completion, latex_solution=True).reward) is None:
        return 1.0
    ends = (max_value_correct, min_value_correct) if right else (min_value_wrong, max_value_wrong)
    return FailedZero.or_else(right, cosine_curve(*ends, len(completion) / max_len))


def _has_layout(text: str, *in_answer: str) -> float:
    """Searches from left to right, since a pattern with this many gaps can backtrack for minutes."""
    if not text.startswith(_TAGS[0]):
        return 0.0
    rest = f"{text}\n".removeprefix(_TAGS[0])
    for mark in ("\n</think>\n<answer>\n", *in_answer, "\n</answer>\n"):
        _, found, rest = rest.partition(mark)
        if not found:
            return 0.0
    return 1.0
