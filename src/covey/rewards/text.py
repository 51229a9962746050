"""Rewards that read only the completion's text."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

import regex
from annotated_types import Le

from covey.errors import InputError, short_repr
from covey.parts import Count
from covey.records import Reply, RewardResult, Row
from covey.rewards.builtin import Builtin, answer_in
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer

_MATCH_SECONDS = 5.0
_REASONING_TAG = re.compile(r"(?:think|thought|channel)\|?>|thinking\|>|think\]", re.IGNORECASE)
_PRINTED_FLOAT = re.compile(r"-?(?:(?:0|[1-9]\d*)\.0|\d(?:\.\d+)?e[-+]\d\d)")  # as pandas writes 2 or 0.00001


@dataclass(frozen=True)
class Format(Builtin):
    """1 for one block of reasoning and then one answer block."""

    think_tag: str = "think"
    answer_tag: str = "answer"

    def __post_init__(self) -> None:
        for tag in (self.think_tag, self.answer_tag):
            if not re.fullmatch(r"[^<>/\s]+", tag):
                raise InputError(
                    f"{short_repr(tag)} is no tag name. Write it without brackets, as in `think_tag: think`."
                )
        if self.think_tag == self.answer_tag:
            raise InputError("think_tag and answer_tag must differ.")

    def scorer(self, context: RewardContext) -> Scorer:
        return self._calling(self.score)

    def score(self, _reply: Reply) -> bool:
        reply, closing = _reply, f"</{self.think_tag}>"
        if reply.reasoning is None or reply.raw.count(closing) > (reply.reasoning + reply.text).count(closing):
            return _is_made_of(reply.raw, self.think_tag, self.answer_tag)
        # The model reasons in tags or a channel of its own. One such block can stand for `<think>`.
        if self.think_tag == "think" and closing not in reply.text:
            is_first = reply.reasoning in reply.raw and reply.raw.rstrip().endswith(reply.text)
            return is_first and "<think>" not in reply.text and _is_made_of(reply.text, self.answer_tag)
        return _is_made_of(reply.text, self.think_tag, self.answer_tag)


def _is_made_of(text: str, *names: str) -> bool:
    """Whether the text is one block of each name, in order, with only white space around them."""
    if any(text.count(f"<{slash}{name}>") != 1 for name in names for slash in ("", "/")):
        return False
    blocks = (f"<{name}>.*</{name}>" for name in map(re.escape, names))
    return re.fullmatch(r"\s*".join(blocks), text.strip(), re.DOTALL) is not None


@dataclass(frozen=True)
class Exact(Builtin):
    column: str | None = None
    ignore_case: bool = False

    def scorer(self, context: RewardContext) -> Scorer:
        columns = ("want", "answer", "solution") if self.column is None else (self.column,)

        def score(_reply: Reply, row: Row) -> bool | None:
            want = answer_in(row, columns)
            if isinstance(want, list | dict):
                raise InputError(f"exact compares with text or a number, not {short_repr(want)}. Set another `column`.")
            return None if want is None else self._normal(_reply.text) in map(self._normal, _spellings(want))

        return self._calling(score, columns)

    def _normal(self, text: str) -> str:
        return text.strip().casefold() if self.ignore_case else text.strip()


def _spellings(answer: object) -> list[str]:
    """A column of whole numbers turns into floats if one cell is empty or a fraction, so `2.0` also stands for `2`."""
    text = str(answer).strip()
    if not _PRINTED_FLOAT.fullmatch(text):
        return [text]
    return [text, format(Decimal(text), "f").removesuffix(".0")]


@dataclass(frozen=True)
class Regex(Builtin):
    """1 if the final text matches, or with `include_reasoning` the whole completion."""

    pattern: str
    match: Literal["search", "full"] = "search"
    include_reasoning: bool | None = None  # None: if the pattern spells a tag of the reasoning

    def __post_init__(self) -> None:
        try:
            regex.compile(self.pattern)
        except regex.error as error:
            raise InputError(f"pattern {short_repr(self.pattern)} is not a regular expression: {error}.") from None

    def scorer(self, context: RewardContext) -> Scorer:
        compiled = regex.compile(self.pattern)
        find = compiled.search if self.match == "search" else compiled.fullmatch
        is_whole = self.include_reasoning
        if is_whole is None:
            is_whole = bool(_REASONING_TAG.search(self.pattern.replace("\\", "")))

        def score(completion: str, _reply: Reply) -> bool | RewardResult:
            if not (is_whole or _reply.is_closed):
                return False
            # A pattern may or may not expect the tags that are special tokens, or that the prompt wrote.
            texts = dict.fromkeys([completion, _reply.raw] if is_whole else [_reply.text])
            try:
                return any(find(text, timeout=_MATCH_SECONDS) for text in texts)
            except TimeoutError:
                slow = f"{short_repr(self.pattern)} took over {_MATCH_SECONDS:g} s"
                return RewardResult(failure=f"{slow}. Rewrite it without nested or overlapping repeats")

        return self._calling(score)


@dataclass(frozen=True)
class Repetition(Builtin):
    n: Count = 3
    max_penalty: Annotated[float, Le(0)] = -1.0

    def scorer(self, context: RewardContext) -> Scorer:
        return self._calling(self.score)

    def score(self, completion: str) -> float:
        words = completion.lower().split()
        runs = [tuple(words[start : start + self.n]) for start in range(len(words) - self.n + 1)]
        repeats = len(runs) - len(set(runs))
        return self.max_penalty * repeats / len(runs) if repeats else 0.0
