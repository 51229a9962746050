"""Constraining completions to a regular expression, a JSON schema or a Lark grammar, through llguidance."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from covey import parts
from covey.errors import InputError, first_line, short_repr
from covey.text_files import read_text

# Unbounded white space would let a completion run on for ever.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows `$ref`s by recursion, and some 1,500 levels overflow the stack, which kills the process.
_MAX_DEPTH = 1000
_MAX_COMPILED = 16  # grammars kept for reuse; each grows to megabytes as it is used


class SchemaText(parts.CustomField):
    """The type of a setting that takes a JSON schema as a mapping, text or a file, and keeps it as text."""

    def build(self, value: Any, where: str) -> str:
        if isinstance(value, Path) or (isinstance(value, str) and not value.lstrip().startswith("{")):
            value = read_text(Path(parts.PathField(or_name=False).resolve(value)))
        try:
            schema = json.loads(value) if isinstance(value, str) else value
            if isinstance(schema, Mapping):
                is_wrapped = isinstance(schema.get("schema"), Mapping)  # as OpenAI's API takes it, beside a name
                return json.dumps(schema["schema"] if is_wrapped else schema)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{where} is not valid JSON: {first_line(error)}") from None
        raise InputError(f"{where} takes a JSON schema or a file of one, not {short_repr(value)}.")

    def dump(self, value: str | None) -> Any:
        return value and json.loads(value)


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and caches them."""

    def __init__(self, tokenizer: Any, end_tokens: frozenset[int]) -> None:
        self._hf_tokenizer, self._ends = tokenizer, sorted(end_tokens)
        self._compiled = lru_cache(_MAX_COMPILED)(self._compile)

    def start(self, regex: str | None, schema: str | None, lark: str | None = None) -> "GrammarMatcher":
        """Returns a matcher at the start of the one grammar that is given."""
        return GrammarMatcher(self._compiled(regex, schema, lark).deep_copy())

    def _compile(self, regex: str | None, schema: str | None, lark: str | None) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        key = "tool_choice" if lark else "sampling.json_schema" if regex is None else "sampling.regex"
        try:
            if lark:
                grammar = LLMatcher.grammar_from_lark(lark)
            elif regex is None:
                check_depth(json.loads(schema or ""))
                grammar = LLMatcher.grammar_from_json_schema(schema or "", defaults=SPACING)
            else:
                grammar = LLMatcher.grammar_from_regex(regex)
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        except ValueError as error:
            raise InputError(f"{key} cannot be used: {first_line(error)}") from None
        trial = matcher.deep_copy()
        trial.compute_logit_bias()
        if trial.is_error():
            raise InputError(f"{key} cannot be used: {_reason(trial)}")
        return matcher

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        if not self._ends:
            raise ValueError("the model has no end token with which to finish a match")
        return from_tokenizer(self._hf_tokenizer, len(self._hf_tokenizer), self._ends)


class GrammarMatcher:
    """Tracks one completion's state in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._forbidden: np.ndarray | None = None

    def forbidden(self) -> np.ndarray:
        """Returns a mask [vocab] of the tokens that cannot come next. Raises `InputError` at a dead end."""
        if self._forbidden is None:
            mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0
            if self._matcher.is_error():
                raise InputError(f"sampling: the regex or JSON schema cannot be completed: {_reason(self._matcher)}")
            self._forbidden = mask
        return self._forbidden

    def take(self, token: int) -> None:
        """Advances past a sampled token."""
        self._matcher.consume_token(token)
        self._forbidden = None


def _reason(matcher: Any) -> str:
    reason = " ".join(matcher.get_error().removesuffix("<non-verbose>").split())[:300]
    if reason.startswith("NoExtension"):
        return "no text matches it. Does a definition require itself?"
    return reason


def check_depth(schema: Any) -> None:
    """Refuses a schema that might be too deep once its `$ref`s are followed. Each is counted once."""
    depths: dict[str, int] = {}
    pending = [(schema, 0)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, list):
            pending += [(item, depth) for item in value]
        elif isinstance(value, dict):
            pending += [(item, depth + 1) for item in value.values()]
            if isinstance(target := value.get("$ref"), str):
                depths[target] = max(depths.get(target, 0), depth)
    if sum(depths.values()) > _MAX_DEPTH:
        raise ValueError(
            f"it refers to {len(depths)} definitions, which could nest more than {_MAX_DEPTH} levels deep. Use fewer."
        )
