"""Comparing a reply's final answer with a solution. It runs in `math_process`, which limits its time."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

from covey.rewards.math_answer import FUNCTIONS, SCALES, final_answer

# math-verify's removal of units would also take the `t` from `2t`, and all from `5 \text{ or } \frac{1}{2}` but the 5.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=-1,
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
    ),
)
_SYMBOLS = {
    **dict.fromkeys("\u2212\u2013\u2010\u2011", "-"),
    **dict.fromkeys("€£¥₹", "\\$"),
    **{"\u00d7": "\\times ", "·": "\\cdot ", "÷": "\\div ", "±": "\\pm ", "≤": "\\le ", "≥": "\\ge "},
    **{"π": "\\pi{}", "∞": "\\infty{}", "\u222a": "\\cup ", "≈": "\\approx ", "°": "", "\u2044": "/"},
}
_TEXT = r"\\(?:text\w*|mathrm|mbox)\s*"
_UNIT = r"(?:[ckm]m|[km]g|m[lL]|ft|in|lbs?|oz|hrs?|min|mph|sq|st|nd|rd|th)"  # other short words may be variables
_UNIT_WORD = rf"(?:{_UNIT}|a|(?!(?:{FUNCTIONS}|and|not|pct)\b)[A-Za-z]{{3,}})"
# In order, each a pattern and its replacement.
_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"\\?\$|\\[()\[\]](?<!\\\\.)|\\displaystyle|(?<=\\pi)\{\}|(?<=\\infty)\{\}|\^\s*\{?\\circ\}?", ""),
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+", " "),
    (r"^[\s*]+|[\s.*]+$", ""),
    (r"\\(?:mathbf|boldsymbol|textbf)\{([^{}]*\d[^{}]*)\}", r"\1"),
    (rf"^{_TEXT}\{{([^{{}}]*\d[^{{}}]*)\}}$", r"\1"),
    (r"^\\begin\{align[^}]*\}.*=([^=]*?)[\s\\.]*\\end\{align[^}]*\}$", r"\1"),
    (rf"^{_TEXT}\{{[^{{}}\d]*(?:\bis|:)\s*\}}", ""),
    (r"\\mathrm\{([ei])\}", r"\1"),
    (rf"{_TEXT}\{{\s*(percent|{'|'.join(SCALES)})\b[^{{}}\d]*\}}", r" \1"),
    *((rf"\s*\b{word}\b", rf" \\times 10^{{{power}}}") for word, power in SCALES.items()),
    (r"\s*(?:\\?%|\bpercent\b)", r"\\%"),
    (rf"(?<=[^\s=,])(?:\s*(?:/|\\cdot\s*)?{_TEXT}\{{(?![^{{}}]*\b(?:or|not)\b)[^{{}}\d]*\}}(?:\^\{{?\d\}}?)?)+$", ""),
    (rf"(?<=[\d}}])(?:(?! a$)(?: +{_UNIT_WORD})+| +[mgL]|{_UNIT})(?:/[a-z]+)?(?:\^\d)?$", ""),
    (r"^[A-Za-z]?\s*\\approx|\\approx\s*-?[\d.]+$", ""),
    (r"^(-?\d{1,3}(?:[ ,]\d{3})+)(?=(?:\.\d+)?$)", lambda found: re.sub("[ ,]", "", found[1])),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\times 10^{\2}"),
    (r"(?<=\d) +(?=\d)", ", "),  # or they would be added or multiplied
    (r"\*\*", "^"),
    (rf"(?<![\\A-Za-z])({FUNCTIONS})\b", r"\\\1"),
    (r"\\sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
)
_CHOICE = re.compile(rf"(?:{_TEXT}\{{)?\s*\(?([A-J])\)?\s*\}}?")
_CLOCK = re.compile(r"\d\d?:\d\d")
_RELATIVE_ERROR = 1e-3


def same(solution: str, reply: str) -> bool | None:
    """Whether the reply's final answer is the solution's. None if the solution holds no mathematics."""
    solution, reply = _with_latex_symbols(solution), _with_latex_symbols(reply)
    wanted = ", ".join(map(_normalised, final_answer(solution)))
    if choice := _CHOICE.fullmatch(wanted or _last_word(solution)):
        return set(final_answer(reply, is_choice=True)) == {choice[1]}
    if not _parsed(wanted):
        return None
    given = list(dict.fromkeys(map(_normalised, final_answer(reply))))
    if len(given) > 1 and _are_equal(wanted, ", ".join(given)):
        return True
    return bool(given) and all(_are_equal(wanted, each) for each in given)


def _last_word(solution: str) -> str:
    """Of a solution such as "The answer is B.", which has no formula."""
    return solution.strip(" \n.*").rpartition(" ")[2].strip("*")


def _with_latex_symbols(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda found: f"^{{{found[0]}}}", text)
    text = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = re.sub(r"√(?:\(([^()]*)\)|([\d.]*\d|\w))", lambda found: f"\\sqrt{{{found[1] or found[2]}}}", text)
    return unicodedata.normalize("NFKC", text).translate(str.maketrans(_SYMBOLS))


def _normalised(formula: str) -> str:
    """Without units, currency, spacing and thousands separators, and with plain-text notation as LaTeX."""
    for pattern, replacement in _REWRITES:
        formula = re.sub(pattern, replacement, formula).strip()
    return formula


def _parsed(formula: str) -> list[Any]:
    found: list[Any] = parse(
        f"${formula}$", [_LATEX], fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
    )
    return found


def _are_equal(wanted: str, given: str) -> bool:
    if _CLOCK.fullmatch(wanted) and _CLOCK.fullmatch(given):  # as ratios, 4:30 would be 2:15
        return wanted.lstrip("0") == given.lstrip("0")
    if re.fullmatch(r"-?\d+\.\d+", wanted) and re.fullmatch(r"-?\d+,\d\d?", given):
        given = given.replace(",", ".")
    # 25% is both 0.25 and the answer 25 to "what percentage?"
    is_one_a_percentage = wanted.endswith("%") != given.endswith("%")
    if is_one_a_percentage and _verified(wanted.removesuffix("\\%"), given.removesuffix("\\%")):
        return True
    return _verified(wanted, given)


def _verified(wanted: str, given: str) -> bool:
    first, second = _parsed(wanted), _parsed(given)
    if not verify(first, second, timeout_seconds=None):
        return False
    # math-verify rounds to six decimals, which makes all tiny numbers equal.
    with suppress(AttributeError, TypeError):  # they are not both numbers
        a, b = (each[0].doit().evalf() for each in (first, second))
        if a.is_Number and b.is_Number and a.is_finite and b.is_finite:
            return bool(abs(a - b) <= _RELATIVE_ERROR * abs(a))
    return True
