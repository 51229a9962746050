"""A completion in progress, and when it ends."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from covey.engines.base import Completion, LarkSampling, Sampling
from covey.engines.grammar import Grammars, Guide
from covey.engines.orders import Order
from covey.model.loading import Blueprint
from covey.records import Finish

_UNIFORMS_AHEAD = 32


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    end_tokens: frozenset[int]
    size: int  # output rows from here on are padding: they have no text, and are never drawn
    banned: tuple[int, ...] = ()  # nor are these, which stand for pieces of an image

    @classmethod
    def of(cls, blueprint: Blueprint) -> "Vocabulary":
        size = len(blueprint.tokenizer)
        return cls(
            blueprint.tokenizer, blueprint.end_tokens, size, tuple(t for t in blueprint.placeholders if t < size)
        )

    def guide(self, sampling: Sampling) -> Guide | None:
        lark = sampling.lark if isinstance(sampling, LarkSampling) else None
        return self._grammars.start(sampling.regex, sampling.json_schema, lark) if sampling.is_guided else None

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.end_tokens)

    def ends(self, sampling: Sampling) -> frozenset[int]:
        return frozenset() if sampling.ignore_eos else self.end_tokens

    def completion(self, tokens: list[int], sampling: Sampling, special: bool = False) -> str:
        """Without its end token or stop string."""
        text = self.text(tokens[:-1] if tokens[-1] in self.ends(sampling) else tokens, special)
        return text[: min((text.index(stop) for stop in sampling.stop if stop in text), default=None)]

    def end_of_stop(self, tokens: list[int], stops: Sequence[str]) -> int | None:
        """The fewest of the tokens that hold one of the stop strings, if any do."""

        def has_stop(count: int) -> bool:
            text = self.text(tokens[:count], special=True)
            return any(stop in text for stop in stops)

        if not stops or not has_stop(len(tokens)):
            return None
        return bisect_left(range(len(tokens)), True, key=has_stop)

    def text(self, tokens: list[int], special: bool = False) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))


class Draft:
    """A completion in progress. Only `add` changes it, so it can leave a batch and go on in another."""

    def __init__(self, order: Order, vocabulary: Vocabulary, version: int) -> None:
        self.order, self._vocabulary, self._version = order, vocabulary, version
        self.request = request = order.request
        self.sampling, self.manner = request.sampling, request.sampling.manner
        self.alternatives: list[dict[int, float]] = []
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.guide = vocabulary.guide(self.sampling)
        self._logprobs: list[float] = []
        self._entropy = 0.0
        self._random = np.random.default_rng(request.key)
        self._uniforms: list[float] = []  # one for each token
        # A token holds at least one byte, so this many cover any stop string.
        self._tail = max((len(stop.encode()) + 1 for stop in self.sampling.stop), default=0)

    @property
    def is_over(self) -> bool:
        return self.finish is not None or self.order.is_withdrawn

    @property
    def progress(self) -> float:
        return len(self.tokens) / self.sampling.max_tokens

    def uniforms(self, count: int) -> list[float]:
        """The random numbers that decide the next `count` tokens."""
        start = len(self.tokens)
        if len(self._uniforms) < start + count:
            self._uniforms += self._random.random(count + _UNIFORMS_AHEAD).tolist()
        return self._uniforms[start : start + count]

    @property
    def context(self) -> tuple[int, ...]:
        """The prompt and the tokens drawn so far."""
        return (*self.request.prompt, *self.tokens) if self.tokens else self.request.prompt

    @property
    def last_token(self) -> int:
        return (self.tokens or self.request.prompt)[-1]

    def add(self, token: int, logprob: float, entropy: float, alternatives: dict[int, float] | None = None) -> None:
        """Appends a token, and hands the completion over if that ends it. An error in this fails only its order."""
        if alternatives:
            self.alternatives.append(alternatives)
        try:
            self._add(token, logprob, entropy)
        except Exception as error:
            self.order.fail(error)

    def _add(self, token: int, logprob: float, entropy: float) -> None:
        if math.isnan(logprob):
            raise FloatingPointError(
                "The model's logits are not finite. If this follows an update, lower optimizer.lr."
            )
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._entropy += entropy
        if self.guide:
            self.guide.take(token)
        if token in self._vocabulary.ends(self.sampling) or self._reached_stop_string():
            self.finish = "stop"
        elif len(self.tokens) == self.sampling.max_tokens:
            self.finish = "length"
        if self.order.drew:
            self.order.drew(token)
        if self.finish:
            text, mean = self._vocabulary.completion(self.tokens, self.sampling), self._entropy / len(self.tokens)
            self.order.done(
                Completion(self.tokens, self._logprobs, text, self.finish, mean, self._version, self.alternatives)
            )

    def _reached_stop_string(self) -> bool:
        if not self._tail:
            return False
        tail = self._vocabulary.text(self.tokens[-self._tail :], special=True)
        return any(stop in tail for stop in self.sampling.stop)
