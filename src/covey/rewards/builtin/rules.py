"""The rule-based rewards, and the formulas that TRL's and ms-swift's rewards share with them."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Annotated, Literal

import regex
from annotated_types import Le

from covey.errors import InputError, short_repr
from covey.parts import Count
from covey.records import OnError, Reply, RewardResult, Row, Trajectory
from covey.rewards.builtin import math_process
from covey.rewards.builtin.base import Builtin, find_answer
from covey.rewards.context import RewardContext
from covey.rewards.replies import parse_text
from covey.rewards.scorer import Scorer
from covey.rewards.settings import Reward

_MATCH_SECONDS = 5.0
_REASONING_TAG = re.compile(r"(?:think|thought|channel)\|?>|thinking\|>|think\]", re.IGNORECASE)
_PRINTED_FLOAT = re.compile(r"-?(?:(?:0|[1-9]\d*)\.0|\d(?:\.\d+)?e[-+]\d\d)")  # as pandas writes 2 or 0.00001


@dataclass(frozen=True)
class Math(Builtin):
    """Gives 1 if the reply's final answer is mathematically equal to the row's."""

    column: str | None = None

    def scorer(self, context: RewardContext) -> Scorer:
        columns = ("answer", "solution") if self.column is None else (self.column,)

        def score(_reply: Reply, row: Row) -> bool | RewardResult | None:
            cell = find_answer(row, columns)
            try:
                return None if cell is None else is_same_answer(cell, _reply.text)
            except TimeoutError as error:
                return RewardResult(failure=str(error))

        return self._wrap(score, answer_columns=columns)


def is_same_answer(cell: object, completion: str) -> bool | None:
    """Compares the final answers of a cell and a completion. None: the cell has none. May raise `TimeoutError`."""
    solution = format(Decimal(str(cell)), "f") if isinstance(cell, float) else str(cell)  # never 1e-05
    texts = parse_text(solution).text, parse_text(completion).text
    verdict: bool | None = math_process.call("covey.rewards.builtin.math_grader:grade", *texts)
    return verdict


@dataclass(frozen=True)
class Format(Builtin):
    """Gives 1 for one block of reasoning followed by one answer block."""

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
        return self._wrap(self._score)

    def _score(self, _reply: Reply) -> bool:
        reply, closing = _reply, f"</{self.think_tag}>"
        if reply.reasoning is None or reply.raw.count(closing) > (reply.reasoning + reply.text).count(closing):
            return _consists_of(reply.raw, self.think_tag, self.answer_tag)
        # The model reasons in tags or a channel of its own. One such block can stand for `<think>`.
        if self.think_tag == "think" and closing not in reply.text:
            is_first = reply.reasoning in reply.raw and reply.raw.rstrip().endswith(reply.text)
            return is_first and "<think>" not in reply.text and _consists_of(reply.text, self.answer_tag)
        return _consists_of(reply.text, self.think_tag, self.answer_tag)


def _consists_of(text: str, *names: str) -> bool:
    """Returns whether the text is one block of each tag, in order, with only white space around them."""
    if any(text.count(f"<{slash}{name}>") != 1 for name in names for slash in ("", "/")):
        return False
    blocks = (f"<{name}>.*</{name}>" for name in map(re.escape, names))
    return re.fullmatch(r"\s*".join(blocks), text.strip(), re.DOTALL) is not None


@dataclass(frozen=True)
class Exact(Builtin):
    """Gives 1 if the final text equals the row's answer, once both are stripped."""

    column: str | None = None
    ignore_case: bool = False

    def scorer(self, context: RewardContext) -> Scorer:
        columns = ("want", "answer", "solution") if self.column is None else (self.column,)

        def score(_reply: Reply, row: Row) -> bool | None:
            answer = find_answer(row, columns)
            if isinstance(answer, list | dict):
                shown = short_repr(answer)
                raise InputError(f"exact compares with text or a number, not {shown}. Set another `column`.")
            return None if answer is None else self._normalise(_reply.text) in map(self._normalise, _spellings(answer))

        return self._wrap(score, answer_columns=columns)

    def _normalise(self, text: str) -> str:
        return text.strip().casefold() if self.ignore_case else text.strip()


def _spellings(answer: object) -> list[str]:
    """Returns the texts that match an answer. pandas may store whole numbers as floats, so `2.0` also takes `2`."""
    text = str(answer).strip()
    return [text, format(Decimal(text), "f").removesuffix(".0")] if _PRINTED_FLOAT.fullmatch(text) else [text]


@dataclass(frozen=True)
class Regex(Builtin):
    """Gives 1 if the final text matches, or with `include_reasoning` the whole completion."""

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
        reads_all = self.include_reasoning
        if reads_all is None:
            reads_all = bool(_REASONING_TAG.search(self.pattern.replace("\\", "")))

        def score(completion: str, _reply: Reply) -> bool | RewardResult:
            if not (reads_all or _reply.is_closed):
                return False
            # A pattern may or may not expect the tags that are special tokens, or that the prompt wrote.
            texts = dict.fromkeys([completion, _reply.raw] if reads_all else [_reply.text])
            try:
                return any(find(text, timeout=_MATCH_SECONDS) for text in texts)
            except TimeoutError:
                slow = f"{short_repr(self.pattern)} took over {_MATCH_SECONDS:g} s"
                return RewardResult(failure=f"{slow}. Rewrite it without nested or overlapping repeats")

        return self._wrap(score)


@dataclass(frozen=True)
class Repetition(Builtin):
    """Penalises repeated runs of `n` words."""

    n: Count = 3
    max_penalty: Annotated[float, Le(0)] = -1.0

    def scorer(self, context: RewardContext) -> Scorer:
        return self._wrap(lambda completion: repetition_penalty(completion.lower().split(), self.n, self.max_penalty))


def repetition_penalty(items: Sequence[Hashable], n: int, max_penalty: float) -> float:
    """Returns `max_penalty` times the share of the n-grams of `items` (words or token ids) that are repeats."""
    ngrams = [tuple(items[start : start + n]) for start in range(len(items) - n + 1)]
    repeats = len(ngrams) - len(set(ngrams))
    return max_penalty * repeats / len(ngrams) if repeats else 0.0


@dataclass(frozen=True)
class Cosine(Builtin):
    """Scales the reward for a right or a wrong answer by the completion's length, along half a cosine."""

    max_len: Count | None = None  # None: sampling.max_tokens
    correct_short: float = 1.0
    correct_long: float = 0.5
    wrong_short: float = -0.5
    wrong_long: float = 0.0
    accuracy: Reward = field(default_factory=lambda: Reward("math"))

    def __post_init__(self) -> None:
        if self.accuracy.weight != 1 or self.accuracy.name is not None:
            raise InputError("`accuracy` only tells right from wrong, so it takes no weight or name. Remove them.")

    @property
    def default_on_error(self) -> OnError:
        return self.accuracy.on_error or "stop"

    def scorer(self, context: RewardContext) -> Scorer:
        accuracy, max_len = self.accuracy.scorer(context), self.max_len or context.max_tokens

        def scale(value: float, trajectory: Trajectory) -> float:
            correct = accuracy.adjust(value, trajectory) >= 1
            short, long = (self.correct_short, self.correct_long) if correct else (self.wrong_short, self.wrong_long)
            return cosine_curve(short, long, min(trajectory.length / max_len, 1))

        # `accuracy` is called like any other reward, so it can be a batch or an async function.
        return replace(accuracy, adjust=scale)


def cosine_curve(short: float, long: float, share: float) -> float:
    """Follows half a cosine from `short` at `share` 0 to `long` at 1, and turns back after that."""
    return long + (short - long) * (1 + math.cos(math.pi * share)) / 2


@dataclass(frozen=True)
class SoftOverlong(Builtin):
    """DAPO's length penalty, which falls from 0 to -1 over the last `cache_len` tokens of `max_len`."""

    cache_len: Count
    max_len: Count | None = None  # None: sampling.max_tokens

    def scorer(self, context: RewardContext) -> Scorer:
        max_len = self.max_len or context.max_tokens
        if self.cache_len >= max_len:
            limit = "max_len" if self.max_len else "sampling.max_tokens"
            raise InputError(f"soft_overlong: cache_len is {self.cache_len}, but must be below {limit}, {max_len}.")

        def penalty(_: float, trajectory: Trajectory) -> float:
            return max(-1.0, overlong_penalty(trajectory.length, max_len, self.cache_len))

        return self._wrap(lambda: 0, adjust=penalty, in_process=True)


def overlong_penalty(length: int, max_len: int, cache_len: int) -> float:
    """Returns 0 up to `max_len - cache_len` tokens, then falls linearly: to -1 at `max_len`, and on past it."""
    return min(0.0, (max_len - cache_len - length) / (cache_len or 1))
