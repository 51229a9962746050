"""Marking an answer as TRL and open-r1 do. Unlike covey's `math`, they accept only delimited LaTeX in a completion."""

from typing import Any, NamedTuple

from covey.records import FailedZero
from covey.rewards import math_process
from covey.rewards.replies import CompletionText


class Grade(NamedTuple):
    score: float | None  # None: the solution cannot be parsed
    solution: str  # as parsed
    answer: str


def text_of(completion: Any) -> str:
    text = completion if isinstance(completion, str) else completion[0]["content"]
    return text if isinstance(text, str) else str(text)  # `str` would drop the reply that a text carries


def grade(solution: Any, completion: str, latex_solution: bool = False) -> Grade:
    """Marks the final text of a sampled completion, and any other text whole, as TRL does.

    A check that times out is a failure, which a script sees as 0.
    """
    answer = completion.reply.text if isinstance(completion, CompletionText) else completion
    try:
        return Grade(*math_process.call(f"{__name__}:_graded", str(solution), answer, latex_solution))
    except TimeoutError as error:
        return Grade(FailedZero.because(str(error)), "[timeout]", "[timeout]")


def _graded(solution: str, answer: str, latex_solution: bool) -> Grade:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    if latex_solution:
        wanted = parse(solution, [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=None)
    else:
        wanted = parse(solution, parsing_timeout=None)
    if not wanted:
        return Grade(None, "[unparseable]", "[skipped]")
    tidying = LatexNormalizationConfig(units=True)
    anchored = LatexExtractionConfig(False, boxed_match_priority=0, normalization_config=tidying)
    given = parse(answer, [anchored], extraction_mode="first_match", parsing_timeout=None)
    return Grade(float(verify(wanted, given, timeout_seconds=None)), str(wanted), str(given or "[unparseable]"))
