"""Comparing a completion's final answer with a solution. It runs in `math_process`, which limits its time."""

import re
from functools import partial
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

_TARGETS = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
_parse = partial(parse, extraction_config=_TARGETS, fallback_mode="no_fallback", parsing_timeout=None)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASHES = re.compile(r"####\s*([^#\n]+)\Z")  # only at the end: elsewhere they begin a Markdown heading
_DELIMITED = re.compile(r"\$|\\boxed|\\\(|\\\[|\n")
_COMMAND = re.compile(r"\\(?:text\w*|mathrm|begin|end)\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[^\W\d_]{3}|[^\W\d_]{2} [^\W_]|[^\W\d_]: ")


def same(solution: str, completion: str) -> bool | None:
    """None if the solution holds no mathematics."""
    wanted = _parsed(solution)
    return bool(verify(wanted, _parsed(completion), timeout_seconds=None)) if wanted else None


def _parsed(text: str) -> Any:
    if tagged := _TAGGED.findall(text):
        text = tagged[-1]
    text = text.rpartition("</think>")[2].strip()
    if marked := _HASHES.search(text):
        text = marked[1]
    # Without delimiters math-verify would read the 2 of `2\sqrt{3}` and stop.
    is_formula = not _DELIMITED.search(text) and not _PROSE.search(_COMMAND.sub("+", text))
    as_formula = is_formula and _parse(f"${text.rstrip('.')}$")
    return as_formula or _parse(text)
