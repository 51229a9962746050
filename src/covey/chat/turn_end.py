"""Finds the token or text that ends a model's turn, and writes it into the tokenizer and generation config."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from covey.chat.probing import TAG, try_render

if TYPE_CHECKING:
    from transformers import GenerationConfig

_MARK = "\N{SECTION SIGN}"


@dataclass(frozen=True)
class Stops:
    """The tokens that end a completion, and the strings that do where no single token ends the template's turn."""

    tokens: frozenset[int]
    strings: tuple[str, ...] = ()

    @classmethod
    def detect(cls, tokenizer: Any, generation: Any, is_new_template: bool) -> Stops:
        """Collects the stops of the generation config, the tokenizer and its chat template.

        A model's own template adds at most a special token, which some configs omit.
        """
        tokens = {tokenizer.eos_token_id, *_as_list(getattr(generation, "eos_token_id", None))}
        strings = _as_list(getattr(generation, "stop_strings", None))
        end = find_turn_end(tokenizer, by_next_turn=is_new_template)
        token = tokenizer.convert_tokens_to_ids(end) if end in tokenizer.added_tokens_encoder else None
        if token is not None and (is_new_template or tokenizer.added_tokens_decoder[token].special):
            tokens.add(token)
        elif end and is_new_template:
            strings.append(end)
        return cls(frozenset(tokens - {None}), tuple(dict.fromkeys(strings)))

    def added_to(self, generation: GenerationConfig) -> GenerationConfig:
        """Returns a copy of the generation config with which `generate` stops at these too."""
        generation = copy.deepcopy(generation)
        listed = _as_list(generation.eos_token_id)
        if missing := sorted(self.tokens - set(listed)):
            generation.eos_token_id = [*listed, *missing]
        if self.strings:
            generation.stop_strings = list(self.strings)
        return generation


def with_template(tokenizer: Any, chat_template: str | None) -> Any:
    """Returns a copy of the tokenizer with this template and its end token, or itself if it has the template."""
    if chat_template is None or chat_template == tokenizer.chat_template:
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = chat_template
    if getattr(tokenizer, "response_template", None):  # it parses replies in the format of the template before
        tokenizer.response_template = None
        tokenizer.init_kwargs.pop("response_template", None)
    # peft and servers take the base's generation config for an adapter, so only its tokenizer can tell them.
    end = find_turn_end(tokenizer, by_next_turn=False)
    is_special = any(token.special and token.content == end for token in tokenizer.added_tokens_decoder.values())
    if is_special and "eos_token" not in chat_template:
        tokenizer.eos_token = end
    return tokenizer


def find_turn_end(tokenizer: Any, by_next_turn: bool, chat_template: str | None = None) -> str:
    """Finds the token or text with which the template closes an assistant's turn; empty if it has none.

    With `by_next_turn`, a template that closes it only by opening the user's gives that opening.
    """
    after = _text_after_reply(tokenizer, chat_template, ("user", "assistant"))
    if by_next_turn and not after.strip():
        after = _text_after_reply(tokenizer, chat_template, ("user", "assistant", "user"))
    text = after.strip()
    added = [token for token in tokenizer.added_tokens_encoder if token.strip() and text.startswith(token)]
    if added:
        return str(max(added, key=len))
    if tag := TAG.match(text):
        return tag[0]
    return after.rstrip()  # with the line breaks before it, without which `User:` could be part of a reply


def _text_after_reply(tokenizer: Any, chat_template: str | None, roles: tuple[str, ...]) -> str:
    for content in (_MARK, [{"type": "text", "text": _MARK}]):
        turns = [{"role": role, "content": content} for role in roles]
        text = try_render(tokenizer, chat_template, turns)
        if text and len(pieces := text.split(_MARK)) >= len(roles) - 1:
            return pieces[1 - len(roles)]
    return ""


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
