"""A completion in progress, and when it ends."""

import math

import numpy as np

from covey.engines.base import Completion
from covey.engines.request_queue import PendingRequest
from covey.engines.vocabulary import Vocabulary
from covey.records import Finish

_UNIFORMS_AHEAD = 32


class SequenceState:
    """A completion in progress. Only `add` changes it, so it can leave a batch and go on in another."""

    def __init__(self, order: PendingRequest, vocabulary: Vocabulary, version: int) -> None:
        self.order, self._vocabulary, self._version = order, vocabulary, version
        self.request = request = order.request
        self.sampling, self.manner = request.sampling, request.sampling.manner
        self.alternatives: list[dict[int, float]] = []
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.guide = vocabulary.build_matcher(self.sampling)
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
        if token in self._vocabulary.stop_tokens(self.sampling) or self._reached_stop_string():
            self.finish = "stop"
        elif len(self.tokens) == self.sampling.max_tokens:
            self.finish = "length"
        if self.order.drew:
            self.order.drew(token)
        if self.finish:
            text, mean = (
                self._vocabulary.decode_completion(self.tokens, self.sampling),
                self._entropy / len(self.tokens),
            )
            self.order.done(
                Completion(self.tokens, self._logprobs, text, self.finish, mean, self._version, self.alternatives)
            )

    def _reached_stop_string(self) -> bool:
        if not self._tail:
            return False
        tail = self._vocabulary.decode(self.tokens[-self._tail :], special=True)
        return any(stop in tail for stop in self.sampling.stop)
