"""Finding the final answer in a reply or a worked solution.

The search never looks at the expected value, so a reply gains nothing by mentioning many. math-verify's own search
falls back on any fragment that it can parse, such as the 2 of `2 2/3`, so it is only given the formulas found here.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import regex

SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # as powers of ten
FUNCTIONS = "sqrt|pi|sin|cos|tan|log|ln|exp"  # which models also write without a backslash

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
      (?P<atom> (?&number) (?:\ ?(?:%|percent\b)|\ (?:{"|".join(SCALES)})\b)? | \\text\w*\{{[^{{}}]*\}} | \\[A-Za-z]+
        | \\[%$,!] | \$(?=-?[\d.]) | (?<![A-Za-z'])(?:{FUNCTIONS}|[A-Za-z])(?![A-Za-z']) )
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
    rf"\\(?:text\w*|mathrm|mbox|begin|end)\{{[^{{}}]*\}}|\\[A-Za-z]+|\b(?:{FUNCTIONS})\b|(?<=\d)[a-z]{{3}}\b"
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
    """The formulas that the text gives as its answer: none, one, or several if it lists them or hedges.

    With `is_choice`, the answer is a letter from A to J.
    """
    text = regex.sub(r"</?(?:b|strong)>", "**", text)
    tagged = [block for block in _TAGGED.findall(text) if block.strip()]
    text = (tagged[-1] if tagged else text.rpartition("<answer>")[2]).strip()
    if _BOX_OPENING.search(_BOX.sub("", text[_last_box_start(text) :])):
        return []  # it was cut off inside its last box
    if not is_choice and _is_formula(text):
        return [text]
    values = _letters(text) if is_choice else _formulas(text)
    values = [each for each in values if not regex.search(r"(?:\bnot|n't)(?: be)?[ *($]+$", text, endpos=each.start)]
    chosen = _marked(text, values) or _unmarked(text, values, is_choice)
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


def _formulas(text: str) -> list[_Value]:
    """In order. Each kind is looked for outside the kinds before it."""
    values = []
    for box in _BOX.finditer(text):
        body = _unboxed(box[0])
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


def _unboxed(text: str) -> str:
    return str(_BOX.sub(lambda box: _unboxed(box.captures("body")[-1]), text))


def _letters(text: str) -> list[_Value]:
    """A box counts if it begins with a letter, and then stands for the letters that it lists there."""
    values = []
    for box in _BOX.finditer(text):
        body = regex.sub(r"\\[A-Za-z]+|\\ |[{}(*]|(?i:answer:|option)", " ", _unboxed(box[0])).strip()
        listed = regex.match(r"(?:([A-Ja-j])\b\)?(?:\s*(?:,|/|or\b|and\b)\s*)*)+(?=$|[\s:.)])", body)
        if listed:
            values += [_Value(letter.upper(), box.start(), box.end(), "boxed") for letter in listed.captures(1)]
    rest = _BOX.sub(lambda box: "\0" * len(box[0]), text)
    rest = rest.upper() if len(rest.strip("(). ")) == 1 else rest
    values += [_Value(found["body"], found.start(), found.end(), "plain") for found in _LETTER.finditer(rest)]
    return sorted(values, key=lambda value: value.start)


def _marked(text: str, values: list[_Value]) -> _Value | None:
    """The last value in a box, after `####` or after "Final answer"; failing those, after "the answer is"."""
    hashes = [found.end() for found in _HASHES.finditer(text) if not _HEADING.match(text, found.end())]
    marked = [value for value in values if value.kind == "boxed"]
    marked += _stated(text, values, hashes + _ends_of(_FINAL_HEADING, text), in_prose=True)
    marked += _stated(text, values, _ends_of(_FINAL_LABEL, text), in_prose=False)
    marked = marked or list(_stated(text, values, _ends_of(_LABEL, text), in_prose=False))
    return max(marked, key=lambda value: value.start, default=None)


def _ends_of(pattern: regex.Pattern[str], text: str) -> list[int]:
    return [found.end() for found in pattern.finditer(text)]


def _stated(text: str, values: list[_Value], starts: list[int], in_prose: bool) -> Iterator[_Value]:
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


def _unmarked(text: str, values: list[_Value], is_choice: bool) -> _Value | None:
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
