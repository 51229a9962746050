"""From a prompt to its token ids."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from covey.errors import InputError, first_line
from covey.records import Row

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    embedded: int | None = None  # how many ids the model has embeddings for

    def render(self, row: Row) -> str:
        prompt = row["prompt"]
        if isinstance(prompt, str):
            return prompt
        if not self.tokenizer.chat_template:
            raise InputError("the prompt is a conversation, but this model has no chat template. Use text prompts.")
        try:
            return str(self.tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # templates are programs, and raise what they like
            raise InputError(f"the model's chat template rejects this prompt: {first_line(error)}") from None

    def encode(self, row: Row) -> tuple[int, ...]:
        text = self.render(row)
        if broken := _HALF_CHARACTER.search(text):
            raise InputError(f"the prompt holds half of a character, {broken[0]!a}. It was probably cut short.")
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        # A chat template writes its own start token, if its model wants one.
        if isinstance(row["prompt"], str) and tokens[: len(self._start)] != self._start:
            tokens = self._start + tokens
        if not tokens:
            raise InputError("the prompt has no tokens.")
        if self.embedded and max(tokens) >= self.embedded:
            raise InputError(f"the model has no embedding for token {max(tokens)}. Is this its own tokenizer?")
        return tuple(tokens)

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after, such as an end token, a prompt must not have."""
        bare, full = (self.tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
        return next((full[:at] for at in range(len(full)) if full[at : at + len(bare)] == bare), [])
