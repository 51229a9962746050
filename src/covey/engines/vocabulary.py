"""What an engine needs of a tokenizer: decoding, end tokens and grammars."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from covey.engines.base import LarkSampling, Sampling
from covey.engines.grammar import Grammars, Guide
from covey.model.loading import ModelSpec


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    end_tokens: frozenset[int]
    size: int  # output rows from here on are padding: they have no text, and are never drawn
    banned: tuple[int, ...] = ()  # nor are these, which stand for pieces of an image

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "Vocabulary":
        size = len(spec.tokenizer)
        return cls(spec.tokenizer, spec.end_tokens, size, tuple(t for t in spec.placeholders if t < size))

    def build_matcher(self, sampling: Sampling) -> Guide | None:
        lark = sampling.lark if isinstance(sampling, LarkSampling) else None
        return self._grammars.start(sampling.regex, sampling.json_schema, lark) if sampling.is_guided else None

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.end_tokens)

    def stop_tokens(self, sampling: Sampling) -> frozenset[int]:
        return frozenset() if sampling.ignore_eos else self.end_tokens

    def decode_completion(self, tokens: list[int], sampling: Sampling, special: bool = False) -> str:
        """Without its end token or stop string."""
        text = self.decode(tokens[:-1] if tokens[-1] in self.stop_tokens(sampling) else tokens, special)
        return text[: min((text.index(stop) for stop in sampling.stop if stop in text), default=None)]

    def end_of_stop(self, tokens: list[int], stops: Sequence[str]) -> int | None:
        """The fewest of the tokens that hold one of the stop strings, if any do."""

        def has_stop(count: int) -> bool:
            text = self.decode(tokens[:count], special=True)
            return any(stop in text for stop in stops)

        if not stops or not has_stop(len(tokens)):
            return None
        return bisect_left(range(len(tokens)), True, key=has_stop)

    def decode(self, tokens: list[int], special: bool = False) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))
