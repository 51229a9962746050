"""Parsing a model's reply into its reasoning, its final text and its tool calls."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from covey.control_tokens import ControlTokens, cut_at, unescape
from covey.data.calls import CallFormat
from covey.data.reasoning import REASONING_KEYS, ReasoningFormat
from covey.records import Reply

PromptState = Literal["open", "closed", "absent"]  # of the reasoning, where the prompt ends

_ANSWER_TAGS = ("<answer>", "</answer>")  # rewards read these, even where they are special tokens
_PROMPTS_CACHED = 64


class ReplyParser:
    """Parses one model's replies from their ids. It is safe to share between threads, and `parse` never raises."""

    def __init__(
        self, tokenizer: Any, chat_template: str | None, controls: ControlTokens, calls: CallFormat | None
    ) -> None:
        self.format = ReasoningFormat.of(tokenizer, chat_template)
        self._tokenizer, self._controls, self._calls = tokenizer, controls, calls
        fields = {} if chat_template else (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        self._reasoning_field = next((name for name in REASONING_KEYS if name in fields), None)
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        hidden = sorted(special - set(_ANSWER_TAGS), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, hidden)) or "(?!)")
        self._decoded_prompt = lru_cache(_PROMPTS_CACHED)(controls.decode)

    def prompt_state(self, prompt: tuple[int, ...]) -> PromptState:
        """Whether the prompt has opened the reply's reasoning, has closed it already, or leaves that to the model."""
        text, form = self._decoded_prompt(prompt), self.format
        _, header, turn = text.rpartition(form.turn_header) if form.turn_header else ("", "", text)
        opened, closed = turn.rfind(form.opening_tag), turn.rfind(form.closing_tag)
        if header:
            return "open" if opened > closed else "closed" if closed >= 0 else "absent"
        # Without a turn to go by, the tags may only be mentioned, as in "Think inside <think> tags."
        before, after = turn[:opened], turn[opened + len(form.opening_tag) :]
        if opened > closed and (not after.strip() or _ends_a_line(before)):
            return "open"
        return "closed" if turn.rstrip().endswith(form.closing_tag) else "absent"

    def parse(
        self,
        prompt: tuple[int, ...],
        ids: Sequence[int],
        stop: Sequence[str] = (),
        tools: Sequence[dict[str, Any]] = (),
    ) -> Reply:
        """`ids` follow the prompt, without their end token. The text is cut at `stop`. Calls need `tools`."""
        state, form = self.prompt_state(prompt), self.format
        text = self._decoded(ids, stop)
        raw = (form.opening if state == "open" else "") + unescape(text)
        blocks, rest, is_closed = self._split(text, state, self._calls.marker if self._calls and tools else "")
        calls, fault = [], None
        if self._calls and tools:
            parsed = self._calls.parse(unescape(rest), tools)
            calls, fault = [dict(vars(call)) for call in parsed.calls], parsed.fault
            rest = parsed.content if calls else rest
        answer = form.answer_in(rest)
        # transformers cannot tell whether the reasoning was closed, and keeps only the last block of several.
        if self._reasoning_field and is_closed and len(blocks) == 1 and not (calls or fault):
            blocks, answer = self._by_tokenizer(prompt, text) or (blocks, answer)
        answer = self._plain(answer)
        reasoning_tokens = (self._reasoning_tokens(ids) if is_closed else len(ids)) if blocks else 0
        return Reply(
            text=answer.strip() if blocks or form.has_channels else answer,
            reasoning="\n\n".join(self._plain(block).strip() for block in blocks).strip() if blocks else None,
            is_closed=is_closed,
            tool_calls=calls,
            call_fault=fault,
            raw=raw,
            reasoning_tokens=reasoning_tokens,
            answer_tokens=len(ids) - reasoning_tokens,
        )

    def _decoded(self, ids: Sequence[int], stop: Sequence[str]) -> str:
        """Escaped text, in which a tag that the model only spelt out of other tokens does not match."""
        text = self._controls.decode(ids)
        plain = unescape(text)
        if plain.lstrip().startswith(self.format.opening_tag) and self.format.opening_tag not in text:
            text = plain  # this model spells its tags, although it has tokens for them
        ends = [plain.index(string) for string in stop if string in plain]
        return cut_at(text, min(ends)) if ends else text

    def _split(self, text: str, state: PromptState, call_marker: str) -> tuple[list[str], str, bool]:
        """The blocks of reasoning, the text outside them, and whether the last block was closed."""
        form, blocks, outside = self.format, list[str](), ""
        is_open = state == "open"
        if state == "absent" and not form.has_channels and self._next_opening(text, call_marker) < 0:
            before, closing, _ = text.partition(form.closing_tag)  # some models leave the opening tag out
            is_open = bool(closing) and not (call_marker and call_marker in before)
        while is_open or (start := self._next_opening(text, call_marker)) >= 0:
            if not is_open:
                outside, text = outside + text[:start], text[start + len(form.opening_tag) :]
            block, closing, text = text.partition(form.closing_tag)
            blocks.append(block)
            if not closing:
                return blocks, "", False  # what came before it is no answer either, since the model went on thinking
            is_open = False
        return blocks, outside + text, True

    def _next_opening(self, text: str, call_marker: str) -> int:
        """Where a block of reasoning starts, or -1. A tag in mid-line or in a tool call is only quoted."""
        for found in re.finditer(re.escape(self.format.opening_tag), text):
            before = text[: found.start()]
            if call_marker and call_marker in before:
                break
            if self.format.has_channels or _ends_a_line(before):
                return found.start()
        return -1

    def _by_tokenizer(self, prompt: tuple[int, ...], text: str) -> tuple[list[str], str] | None:
        """The reasoning and the answer by the tokenizer's `response_template`. None if that finds no reasoning."""
        with suppress(Exception):  # it raises on what it takes for a malformed tool call
            message = self._tokenizer.parse_response(text, prefix=self._decoded_prompt(prompt))
            if message.get(self._reasoning_field) and not message.get("tool_calls"):
                return [message[self._reasoning_field]], message.get("content") or ""
        return None

    def _plain(self, text: str) -> str:
        return unescape(self._special.sub("", text))

    def _reasoning_tokens(self, ids: Sequence[int]) -> int:
        """How many of the ids it takes to close the last block."""
        tag = self.format.closing_tag
        (token, *others) = self._controls.encode(tag)
        if not others and token in ids:
            return ids.index(token) + 1 if self.format.has_channels else len(ids) - list(ids)[::-1].index(token)
        total = unescape(self._controls.decode(ids)).count(tag)
        return bisect_left(range(len(ids)), total, key=lambda end: self._tokenizer.decode(ids[:end]).count(tag))


def _ends_a_line(text: str) -> bool:
    return not text.rpartition("\n")[2].strip()
