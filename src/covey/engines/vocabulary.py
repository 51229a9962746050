"""What an engine needs of a tokenizer: decoding, end tokens and grammars."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from covey.engines.base import LarkSampling, Sampling
from covey.engines.grammar import GrammarCompiler, GrammarMatcher
from covey.model.loading import ModelSpec


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, with the tokens that end a completion and those that are never sampled."""

    tokenizer: Any
    end_tokens: frozenset[int]
    size: int  # logits from this index on are padding, and have no text
    banned: tuple[int, ...] = ()  # the placeholders of images

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "Vocabulary":
        """Builds the vocabulary of a model."""
        size = len(spec.tokenizer)
        return cls(spec.tokenizer, spec.end_tokens, size, tuple(t for t in spec.placeholders if t < size))

    def build_matcher(self, sampling: Sampling) -> GrammarMatcher | None:
        """Starts a matcher for the sampling's grammar, if it has one. Refuses a grammar that does not compile."""
        lark = sampling.lark if isinstance(sampling, LarkSampling) else None
        return self._grammars.start(sampling.regex, sampling.json_schema, lark) if sampling.is_guided else None

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self.end_tokens)

    def stop_tokens(self, sampling: Sampling) -> frozenset[int]:
        """Returns the tokens that end a completion under these settings."""
        return frozenset() if sampling.ignore_eos else self.end_tokens

    def decode_completion(self, tokens: list[int], sampling: Sampling, special: bool = False) -> str:
        """Returns a completion's text, without its end token or stop string."""
        text = self.decode(tokens[:-1] if tokens[-1] in self.stop_tokens(sampling) else tokens, special)
        return text[: min((text.index(stop) for stop in sampling.stop if stop in text), default=None)]

    def end_of_stop(self, tokens: list[int], stops: Sequence[str]) -> int | None:
        """Returns the length of the shortest prefix of `tokens` that holds a stop string, if there is one."""

        def has_stop(count: int) -> bool:
            text = self.decode(tokens[:count], special=True)
            return any(stop in text for stop in stops)

        if not stops or not has_stop(len(tokens)):
            return None
        return bisect_left(range(len(tokens)), True, key=has_stop)

    def decode(self, tokens: list[int], special: bool = False) -> str:
        """Returns the text of the tokens, with special tokens only if `special`."""
        return str(self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))
