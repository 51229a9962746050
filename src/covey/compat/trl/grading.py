"""Marking an answer as TRL and open-r1 do. Unlike covey's `math`, they accept only delimited LaTeX in a completion."""

import atexit
import json
import subprocess
import sys
import threading
from functools import cache
from typing import Any, NamedTuple

_SECONDS = 25.0  # for one answer; math-verify's own limits come to 15
_TURN = threading.Lock()


class Grade(NamedTuple):
    score: float | None  # None: the solution cannot be parsed
    solution: str  # as parsed
    answer: str


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else str(completion[0]["content"])


def grade(solution: Any, answer: str, latex_solution: bool = False) -> Grade:
    """In a child process, as math-verify's time limits work only on a main thread and cannot stop arithmetic in C."""
    with _TURN:
        child = _child()
        assert child.stdin is not None
        assert child.stdout is not None
        deadline = threading.Timer(_SECONDS, child.kill)
        deadline.start()
        reply = ""
        try:
            print(json.dumps([str(solution), answer, latex_solution]), file=child.stdin, flush=True)
            reply = child.stdout.readline()
        finally:
            deadline.cancel()
            if not reply:  # or its late answer would be taken for the next one's
                _stop(child)
                _child.cache_clear()
    if not reply and child.returncode > 0:
        raise RuntimeError(f"the math-verify process ended with status {child.returncode}")
    return Grade(*json.loads(reply)) if reply else Grade(0.0, "[timeout]", "[timeout]")


@cache
def _child() -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", __file__]  # -P: its neighbours must not shadow libraries
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(_stop, child)
    return child


def _stop(child: "subprocess.Popen[str]") -> None:
    if child.returncode is None:
        child.kill()
        child.communicate()


def _graded(solution: str, answer: str, latex_solution: bool) -> Grade:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    if latex_solution:
        wanted = parse(solution, [LatexExtractionConfig()], extraction_mode="first_match")
    else:
        wanted = parse(solution)
    if not wanted:
        return Grade(None, "[unparseable]", "[skipped]")
    tidying = LatexNormalizationConfig(units=True)
    anchored = LatexExtractionConfig(False, boxed_match_priority=0, normalization_config=tidying)
    given = parse(answer, [anchored], extraction_mode="first_match")
    return Grade(float(verify(wanted, given)), str(wanted), str(given or "[unparseable]"))


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(_graded(*json.loads(line))), file=replies, flush=True)
