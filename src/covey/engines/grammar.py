"""Keeping completions to a regular expression or a JSON schema, through llguidance."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from covey import parts
from covey.data.text import read_text
from covey.errors import InputError, brief, first_line

# Unbounded white space would let a completion run on for ever.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class SchemaText(parts.Custom):
    """A schema, given as a mapping, JSON text or a file, and kept as text."""

    def build(self, value: Any, where: str) -> str:
        if isinstance(value, Path) or (isinstance(value, str) and not value.lstrip().startswith("{")):
            value = read_text(Path(parts.Located(or_name=False).resolve(value)))
        try:
            schema = json.loads(value) if isinstance(value, str) else value
            if isinstance(schema, Mapping):
                is_wrapped = isinstance(schema.get("schema"), Mapping)  # as OpenAI's API takes it, beside a name
                return json.dumps(schema["schema"] if is_wrapped else schema)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{where} is not valid JSON: {first_line(error)}") from None
        raise InputError(f"{where} takes a JSON schema or a file of one, not {brief(value)}.")

    def dump(self, value: str | None) -> Any:
        return value and json.loads(value)


class Grammars:
    """The compiled grammars of one vocabulary."""

    def __init__(self, tokenizer: Any, end_tokens: frozenset[int]) -> None:
        self._source, self._ends = tokenizer, sorted(end_tokens)
        self._compiled = lru_cache(256)(self._compile)

    def start(self, regex: str | None, schema: str | None) -> "Guide":
        return Guide(self._compiled(regex, schema).deep_copy())

    def _compile(self, regex: str | None, schema: str | None) -> Any:
        from llguidance import LLMatcher

        key = "json_schema" if regex is None else "regex"
        try:
            if regex is None:
                grammar = LLMatcher.grammar_from_json_schema(schema or "", defaults=_SPACING)
            else:
                grammar = LLMatcher.grammar_from_regex(regex)
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        except ValueError as error:
            raise InputError(f"sampling.{key} cannot be used: {first_line(error)}") from None
        trial = matcher.deep_copy()
        trial.compute_logit_bias()
        if trial.is_error():
            raise InputError(f"sampling.{key} cannot be used: {' '.join(trial.get_error().split())[:300]}")
        return matcher

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        if not self._ends:
            raise ValueError("the model has no end token with which to finish a match")
        return from_tokenizer(self._source, len(self._source), self._ends)


class Guide:
    """One completion's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def forbidden(self) -> np.ndarray:
        mask: np.ndarray = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0
        if self._matcher.is_error():
            raise InputError(f"sampling: the grammar cannot go on: {first_line(Exception(self._matcher.get_error()))}")
        return mask

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
