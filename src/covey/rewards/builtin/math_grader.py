"""Finds the final answer in a reply and in a solution, and compares the two. `math_process` runs it under a time limit.

The search never looks at the expected value, so a reply gains nothing by mentioning many. math-verify's own search
falls back on any fragment that it can parse, such as the 2 of `2 2/3`, so it is only given the formulas found here.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import regex
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # as powers of ten
_FUNCTIONS = "sqrt|pi|sin|cos|tan|log|ln|exp"  # which models also write without a backslash

_TAGGED = regex.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", regex.DOTALL)
_BOX = regex.compile(r"\\(?:boxed|fbox)(?:\s*(?P<braces>\{(?P<body>(?:[^{}]++|(?&braces))*+)\})| +(?P<body>[^\s${]+))")
_BOX_OPENING = regex.compile(r"\\(?:boxed|fbox)\s*\{")
_DELIMITED = regex.compile(
    r"\$\$(?P<body>[^$]+)\$\$|\\\[(?P<body>(?s:.)+?)\\\]|\\\((?P<body>.+?)\\\)"
    r"|(?<![\\\d])\$(?P<body>(?:\\\$|[^$\n])+)\$(?!\d)"  # in `$5 and $6` they are dollars
)
_UNDELIMITED = regex.compile(
    rf"""(?(DEFINE)
      (?P<number> \d{{1,3}}(?:\ \d{{3}})+(?!\d) | \d+\ \d+/\d+ | \d+(?:[.,:]\d+)*(?:[eE][-+]?\d+)? | \.\d+ )
      (?P<atom> (?&number) (?:\ ?(?:%|percent\b)|\ (?:{"|".join(_SCALES)})\b)? | \\text\w*\{{[^{{}}]*\}} | \\[A-Za-z]+
        | \\[%$,!] | \$(?=-?[\d.]) | (?<![A-Za-z'])(?:{_FUNCTIONS}|[A-Za-z])(?![A-Za-z']) )
      (?P<operator> [-+/^_=<>] | (?<!\*)\*(?!\*) | \\(?:times|cdot|div|pm|cup|[lg]eq?|approx)\b )
      (?P<group> (?:[(\[{{]|\\\{{) (?=.{{0,200}}?[)\]}}])  # or a run of open brackets would take very long
        (?:(?&atom)|(?&operator)|(?&group)|[ ,])*+ (?:[)\]}}]|\\\}}) )
      (?P<term> (?:\\pm\ ?)? -? (?:(?!(?&operator))(?&atom)|(?&group))++ )
    )
    (?<![A-Za-z\d]_?) (?P<body> (?&term) (?:\ ?(?&operator)\ ?(?&term))*+ )""",
    regex.VERBOSE,
)
# "A" and "I" also begin sentences.
_LETTER = regex.compile(r"(?<![\w\\'])(?![AI] (?!(?:or|and|is|because)\b)[a-z])(?P<body>[A-J])(?![\w'])")
_COMMAND = regex.compile(
    rf"\\(?:text\w*|mathrm|mbox|begin|end)\{{[^{{}}]*\}}|\\[A-Za-z]+|\b(?:{_FUNCTIONS})\b|(?<=\d)[a-z]{{3}}\b"
)
_PROSE = regex.compile(r"\p{L}{3}|\p{L}{2} [^\W_]|\p{L}: |[^\P{L}\p{Latin}\p{Greek}]")
_BOLD = regex.compile(r"(?<![\w*])\*\*(?=\S)[^\n]+?\*\*")

_HASHES = regex.compile(r"(?<!#)####(?!#)\s*")
_HEADING = regex.compile(r"\W*(?:\d+[.):]\W+\p{L}|\d+ \p{Lu}\p{Ll}|\p{L}{2}).*\n")  # `#### 2. Add`, `#### Step 2`
_LEAD_IN = r"(?:[\s*:]|(?<=\n)- |(?:about|approximately|therefore|thus|option|choice)\b)*"
_FINAL_HEADING = regex.compile(rf"(?i)\bfinal answer[ *]*(?:[:=]|(?=\n)){_LEAD_IN}")
_FINAL_LABEL = regex.compile(rf"(?im)(?:\bfinal answer[ *]*is\b|^[^\w\n]*answer[ *]*(?:[:=]|(?=\n))){_LEAD_IN}")
_LABEL = regex.compile(
    rf"(?i)(?:\b(?:answer|correct (?:option|choice))\b[^.\n]{{0,40}}?(?:\bis\b|:)|答案[是为:]){_LEAD_IN}"
)
_ASIDE = regex.compile(r"\([^()\n]*\p{L}{2}[^()\n]*\)")
_SENTENCE_END = regex.compile(r"\n|[.!?]\**\s|。")
_DECORATION = regex.compile(r"\\(?:text|q?quad)|\\.|\b[a-z](?:_\w)? *=|[\s$*(){}\[\]]+")
_DOUBT = r"(?:(?:maybe|perhaps|possibly|else|even|also|it|is|could|might|may|be) ?)*"
_ALTERNATIVE = regex.compile(
    rf"(?i)(?P<unit>\p{{L}}+ ?)??[,.;?]? ?(?:\b(?:or|alternatively|maybe|perhaps|possibly)\b|/),? ?{_DOUBT}"
)
_ENUMERATION = regex.compile(r"[,;]? ?(?:and)?")


@dataclass(frozen=True)
class _Value:
    """A formula or a choice's letter, and where it stands in the text."""

    formula: str
    start: int
    end: int
    kind: Literal["boxed", "delimited", "plain"]


def final_answer(text: str, is_choice: bool = False) -> list[str]:
    """Returns the formulas that the text gives as its answer: none, one, or several if it lists them or hedges.

    With `is_choice`, the answer is a letter from A to J.
    """
    text = regex.sub(r"</?(?:b|strong)>", "**", text)
    tagged = [block for block in _TAGGED.findall(text) if block.strip()]
    text = (tagged[-1] if tagged else text.rpartition("<answer>")[2]).strip()
    if _BOX_OPENING.search(_BOX.sub("", text[_last_box_start(text) :])):
        return []  # it was cut off inside its last box
    if not is_choice and _is_formula(text):
        return [text]
    values = _find_letters(text) if is_choice else _find_formulas(text)
    values = [each for each in values if not regex.search(r"(?:\bnot|n't)(?: be)?[ *($]+$", text, endpos=each.start)]
    chosen = _marked_answer(text, values) or _unmarked_answer(text, values, is_choice)
    return [] if chosen is None else [each.formula for each in _with_neighbours(text, values, chosen)]


def _last_box_start(text: str) -> int:
    return max((box.start() for box in _BOX.finditer(text)), default=0)


def _is_formula(text: str) -> bool:
    """Whether the whole text is one formula without delimiters, such as `2\\sqrt{3}`."""
    has_markup = regex.search(r"(?<!\\)\$|\\boxed|\\fbox|\\\(|\\\[|[\n#`。]|^[*_]|\*\*$|\. ", text)
    has_markup = has_markup or text.count("{") != text.count("}")
    compact = regex.sub(r" ?([-+*/^=]) ?", r"\1", text)
    is_algebra = " " not in compact and regex.search(r"\w[+^=]|[+^]\w", compact)  # `xyz` in it is a product, no word
    return bool(text) and not has_markup and bool(is_algebra or not _PROSE.search(_COMMAND.sub("+", text)))


def _find_formulas(text: str) -> list[_Value]:
    """Returns the text's formulas in order. Each kind (boxed, delimited, plain) is sought outside the earlier ones."""
    values = []
    for box in _BOX.finditer(text):
        body = _unbox(box[0])
        if body.strip(" .{}"):  # an empty one only quotes the instructions
            values.append(_Value(body, box.start(), box.end(), "boxed"))
    rest = _BOX.sub(lambda box: "\0" * len(box[0]), text)

    def take_delimited(found: regex.Match[str]) -> str:
        if "\0" not in found[0]:
            if _PROSE.search(_COMMAND.sub("+", found["body"])) and "\\" not in found["body"]:
                return str(found[0])
            values.append(_Value(found["body"], found.start(), found.end(), "delimited"))
        return "\0" * len(found[0])

    for found in _UNDELIMITED.finditer(_DELIMITED.sub(take_delimited, rest)):
        if regex.search(r"\d|\\[A-Za-z]", found["body"]):
            values.append(_Value(found["body"], found.start(), found.end(), "plain"))
    return sorted(values, key=lambda value: value.start)


def _unbox(text: str) -> str:
    return str(_BOX.sub(lambda box: _unbox(box.captures("body")[-1]), text))


def _find_letters(text: str) -> list[_Value]:
    """Returns the text's choice letters in order. A box counts only for the letters that it lists at its start."""
    values = []
    for box in _BOX.finditer(text):
        body = regex.sub(r"\\[A-Za-z]+|\\ |[{}(*]|(?i:answer:|option)", " ", _unbox(box[0])).strip()
        listed = regex.match(r"(?:([A-Ja-j])\b\)?(?:\s*(?:,|/|or\b|and\b)\s*)*)+(?=$|[\s:.)])", body)
        if listed:
            values += [_Value(letter.upper(), box.start(), box.end(), "boxed") for letter in listed.captures(1)]
    rest = _BOX.sub(lambda box: "\0" * len(box[0]), text)
    rest = rest.upper() if len(rest.strip("(). ")) == 1 else rest
    values += [_Value(found["body"], found.start(), found.end(), "plain") for found in _LETTER.finditer(rest)]
    return sorted(values, key=lambda value: value.start)


def _marked_answer(text: str, values: list[_Value]) -> _Value | None:
    """The last value in a box, after `####` or after "Final answer"; failing those, after "the answer is"."""
    hashes = [found.end() for found in _HASHES.finditer(text) if not _HEADING.match(text, found.end())]
    marked = [value for value in values if value.kind == "boxed"]
    marked += _stated_answers(text, values, hashes + _match_ends(_FINAL_HEADING, text), in_prose=True)
    marked += _stated_answers(text, values, _match_ends(_FINAL_LABEL, text), in_prose=False)
    marked = marked or list(_stated_answers(text, values, _match_ends(_LABEL, text), in_prose=False))
    return max(marked, key=lambda value: value.start, default=None)


def _match_ends(pattern: regex.Pattern[str], text: str) -> list[int]:
    return [found.end() for found in pattern.finditer(text)]


def _stated_answers(text: str, values: list[_Value], starts: list[int], in_prose: bool) -> Iterator[_Value]:
    """The answer in each of the sentences that begin at `starts`. Without `in_prose`, it must open its sentence."""
    for start in starts:
        ending = _SENTENCE_END.search(text, start)
        end = ending.start() if ending else len(text)
        inside = [value for value in values if start <= value.start < end]
        if not inside or any(value.kind == "boxed" for value in inside):
            continue
        sentence = text[start:end].strip("* ").rstrip("!")
        if not inside[0].formula.isalpha() and _is_formula(sentence):
            yield replace(inside[0], formula=sentence, end=end)
        elif not regex.search(r"\p{L}{2}", _COMMAND.sub("", text[start : inside[0].start])):
            yield inside[0]
        elif in_prose:
            yield _most_prominent(text, inside)


def _unmarked_answer(text: str, values: list[_Value], is_choice: bool) -> _Value | None:
    """The answer in the last line that has a value. A text that goes through several choices has picked none."""
    if not values or (is_choice and len({value.formula for value in values}) > 1):
        return None
    line_start = text.rfind("\n", 0, values[-1].start)
    return _most_prominent(text, [value for value in values if value.start > line_start])


def _most_prominent(text: str, values: list[_Value]) -> _Value:
    """The last one in bold, or else the last outside brackets. A bold label, such as `**Step 2:**`, is no answer."""
    bold = [found.span() for found in _BOLD.finditer(text) if not regex.match(r".*:\*\*|\*\*Step", found[0])]
    asides = [found.span() for found in _ASIDE.finditer(text)]

    def is_within(value: _Value, spans: list[tuple[int, int]]) -> bool:
        return any(start < value.start < end for start, end in spans)

    return max(values, key=lambda value: (is_within(value, bold), not is_within(value, asides), value.start))


def _with_neighbours(text: str, values: list[_Value], chosen: _Value) -> list[_Value]:
    """The chosen value, with those that are listed with it or offered in its place."""
    before = [value for value in values if value.start <= chosen.start and value.end <= chosen.start]
    after = [value for value in values if value.start >= chosen.end]
    same_box = [value for value in values if value.kind == "boxed" and value.start == chosen.start]
    listed = same_box or [chosen]
    while before and _are_listed(text, before[-1], listed[0]):
        listed.insert(0, before.pop())
    while after and _are_listed(text, listed[-1], after[0]):
        listed.append(after.pop(0))
    return listed


def _are_listed(text: str, first: _Value, second: _Value) -> bool:
    """Returns whether the text between two values makes them a list or alternatives."""
    between = text[first.end : second.start]
    gap = " ".join(_DECORATION.sub(" ", between).split())
    alternative = _ALTERNATIVE.fullmatch(gap)
    if first.kind == second.kind == "boxed":
        return bool(_ENUMERATION.fullmatch(gap) or regex.match(r"(?i).{0,20}\b(?:or|alternatively)\b.{0,40}$", gap))
    if second.kind == "boxed":
        return False  # as in "72 inches, or \boxed{6} feet"
    following = regex.match(r"[ *]*(\p{L}*)", text, pos=second.end)
    next_word = following[1] if following else ""
    if alternative:  # with another unit it is the same answer again
        return (alternative["unit"] or next_word).strip() == next_word or not next_word
    if first.kind == "boxed" or "\n" in between or not _ENUMERATION.fullmatch(gap):
        return False
    if not gap:
        return between.isspace()
    return gap != "," or next_word in ("", "and", "or")  # unlike "On day 3, 12 remain"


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
_UNIT_WORD = rf"(?:{_UNIT}|a|(?!(?:{_FUNCTIONS}|and|not|pct)\b)[A-Za-z]{{3,}})"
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
    (rf"{_TEXT}\{{\s*(percent|{'|'.join(_SCALES)})\b[^{{}}\d]*\}}", r" \1"),
    *((rf"\s*\b{word}\b", rf" \\times 10^{{{power}}}") for word, power in _SCALES.items()),
    (r"\s*(?:\\?%|\bpercent\b)", r"\\%"),
    (rf"(?<=[^\s=,])(?:\s*(?:/|\\cdot\s*)?{_TEXT}\{{(?![^{{}}]*\b(?:or|not)\b)[^{{}}\d]*\}}(?:\^\{{?\d\}}?)?)+$", ""),
    (rf"(?<=[\d}}])(?:(?! a$)(?: +{_UNIT_WORD})+| +[mgL]|{_UNIT})(?:/[a-z]+)?(?:\^\d)?$", ""),
    (r"^[A-Za-z]?\s*\\approx|\\approx\s*-?[\d.]+$", ""),
    (r"^(-?\d{1,3}(?:[ ,]\d{3})+)(?=(?:\.\d+)?$)", lambda found: re.sub("[ ,]", "", found[1])),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\times 10^{\2}"),
    (r"(?<=\d) +(?=\d)", ", "),  # or they would be added or multiplied
    (r"\*\*", "^"),
    (rf"(?<![\\A-Za-z])({_FUNCTIONS})\b", r"\\\1"),
    (r"\\sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
)
_CHOICE = re.compile(rf"(?:{_TEXT}\{{)?\s*\(?([A-J])\)?\s*\}}?")
_CLOCK = re.compile(r"\d\d?:\d\d")
_RELATIVE_ERROR = 1e-3


def grade(solution: str, reply: str) -> bool | None:
    """Returns whether the reply's final answer is the solution's, or None if the solution holds no mathematics."""
    solution, reply = _with_latex_symbols(solution), _with_latex_symbols(reply)
    expected = ", ".join(map(_normalise, final_answer(solution)))
    if choice := _CHOICE.fullmatch(expected or _last_word(solution)):
        return set(final_answer(reply, is_choice=True)) == {choice[1]}
    if not _parse(expected):
        return None
    given = list(dict.fromkeys(map(_normalise, final_answer(reply))))
    if len(given) > 1 and _are_equal(expected, ", ".join(given)):
        return True
    return bool(given) and all(_are_equal(expected, each) for each in given)


def _last_word(solution: str) -> str:
    """Returns the last word of a solution that has no formula, such as "The answer is B"."""
    return solution.strip(" \n.*").rpartition(" ")[2].strip("*")


def _with_latex_symbols(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda found: f"^{{{found[0]}}}", text)
    text = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = re.sub(r"√(?:\(([^()]*)\)|([\d.]*\d|\w))", lambda found: f"\\sqrt{{{found[1] or found[2]}}}", text)
    return unicodedata.normalize("NFKC", text).translate(str.maketrans(_SYMBOLS))


def _normalise(formula: str) -> str:
    """Drops units, currency, spacing and thousands separators, and turns plain-text notation into LaTeX."""
    for pattern, replacement in _REWRITES:
        formula = re.sub(pattern, replacement, formula).strip()
    return formula


def _parse(formula: str) -> list[Any]:
    found: list[Any] = parse(
        f"${formula}$", [_LATEX], fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
    )
    return found


def _are_equal(expected: str, given: str) -> bool:
    if _CLOCK.fullmatch(expected) and _CLOCK.fullmatch(given):  # as ratios, 4:30 would be 2:15
        return expected.lstrip("0") == given.lstrip("0")
    if re.fullmatch(r"-?\d+\.\d+", expected) and re.fullmatch(r"-?\d+,\d\d?", given):
        given = given.replace(",", ".")
    # 25% is both 0.25 and the answer 25 to "what percentage?"
    is_one_a_percentage = expected.endswith("%") != given.endswith("%")
    if is_one_a_percentage and _verify(expected.removesuffix("\\%"), given.removesuffix("\\%")):
        return True
    return _verify(expected, given)


def _verify(expected: str, given: str) -> bool:
    first, second = _parse(expected), _parse(given)
    if not verify(first, second, timeout_seconds=None):
        return False
    # math-verify rounds to six decimals, which makes all tiny numbers equal.
    with suppress(AttributeError, TypeError):  # they are not both numbers
        a, b = (each[0].doit().evalf() for each in (first, second))
        if a.is_Number and b.is_Number and a.is_finite and b.is_finite:
            return bool(abs(a - b) <= _RELATIVE_ERROR * abs(a))
    return True
