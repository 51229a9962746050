"""Parsing a model's reply into its reasoning, its final text and its tool calls."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate, islice
from typing import Any, Literal

from covey.chat.calls import CallFormat, Parsed
from covey.chat.control_tokens import ControlTokens, cut_at, unescape
from covey.chat.reasoning import REASONING_KEYS, ReasoningFormat
from covey.chat.splitting import Parts, is_a_word, split_at_tags, split_channels
from covey.records import Reply

PromptState = Literal["open", "closed", "absent"]  # of the reasoning, where the prompt ends

_ANSWER_TAGS = ("<answer>", "</answer>")  # rewards read these, even where they are special tokens
_PROMPTS_CACHED = 16
_USUAL_HEADER = 48  # tokens, in which the opening of the reply's turn is looked for first


class ReplyParser:
    """Parses one model's replies from their ids. It is safe to share between threads, and `parse` never raises.

    It works on escaped text, in which a control token that the model only spelt out of other tokens does not match.
    """

    def __init__(
        self, tokenizer: Any, chat_template: str | None, controls: ControlTokens, calls: CallFormat | None
    ) -> None:
        self.format = ReasoningFormat.detect(tokenizer, chat_template)
        self._tokenizer, self._controls, self._calls = tokenizer, controls, calls
        fields = {} if chat_template else (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        self._reasoning_field = next((name for name in REASONING_KEYS if name in fields), None)
        added = tokenizer.added_tokens_decoder
        special = {token.content for token in added.values() if token.special}
        hidden = sorted(special - set(_ANSWER_TAGS), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, hidden)) or "(?!)")
        self._closing_token = next((at for at, each in added.items() if each.content == self.format.closing_tag), None)
        self._prompt_end = lru_cache(_PROMPTS_CACHED)(self._decode_prompt_end)
        self._token_text = cache(lambda token: tokenizer.decode([token]))

    @property
    def call_end(self) -> str | None:
        """The tag with which a call ends the turn, as gpt-oss's `<|call|>`. Generation configs may not list it."""
        end = self._calls.layout.end if self._calls and self.format.has_channels else ""
        return end if end not in ("", self.format.closing_tag) else None

    def prompt_state(self, prompt: tuple[int, ...]) -> PromptState:
        """Whether the prompt has opened the reply's reasoning, has closed it already, or leaves that to the model."""
        text, form = self._prompt_end(prompt), self.format
        opened, closed = text.rfind(form.opening_tag), text.rfind(form.closing_tag)
        if form.turn_header and text.startswith(form.turn_header):
            if opened > closed:
                return "open"
            return "closed" if (form.answer_header in text if form.has_channels else closed >= 0) else "absent"
        # Without a turn to go by, the tags may only be mentioned.
        before, after = text[:opened], text[opened + len(form.opening_tag) :]
        is_quoted = bool(before and after) and before[-1] == after[0] and after[0] in "`'\""
        if opened > closed and not (is_quoted or is_a_word(before, after)):
            return "open"
        return "closed" if text.rstrip().endswith(form.closing_tag) else "absent"

    def parse(
        self,
        prompt: tuple[int, ...],
        ids: Sequence[int],
        stop: Sequence[str] = (),
        tools: Sequence[dict[str, Any]] = (),
        begun: Sequence[int] = (),
    ) -> Reply:
        """The reply in the ids that follow a prompt, without their end token. Calls are read only given `tools`.

        The text is cut at `stop`. `begun` is a start of the reply from before these ids, in which `stop` is kept.
        """
        state, form = self.prompt_state(prompt), self.format
        text, ids = self._decoded(begun, ids, stop), (*begun, *ids)
        parts = self._split(text, state, tools)
        parsed = self._parse_calls(parts, tools)
        if self._reasoning_field and not (parsed.calls or parsed.fault):
            parts = self._by_tokenizer(prompt, text, parts)
        answer = parsed.content if parsed.calls else self._plain(parts.answer or parts.preamble)
        reasoning_tokens = self._reasoning_tokens(ids, text, parts)
        needs_opening = state == "open" and not text.lstrip().startswith(form.opening_tag)
        return Reply(
            text=answer.strip() if parts.reasoning or form.has_channels else answer,
            reasoning=self._reasoning(parts) if parts.reasoning else None,
            is_closed=parts.is_closed,
            tool_calls=[dict(vars(call)) for call in parsed.calls],
            call_fault=parsed.fault,
            raw=(form.opening if needs_opening else "") + unescape(text),
            reasoning_tokens=reasoning_tokens,
            answer_tokens=len(ids) - reasoning_tokens,
        )

    def parse_partial(
        self, prompt: tuple[int, ...], ids: Sequence[int], stop: Sequence[str], tools: Sequence[dict[str, Any]]
    ) -> tuple[str, str]:
        """The starts of an unfinished reply's reasoning and final text, as far as they can be streamed.

        Half a character is held back, as is what may be the start of a tag, a stop string or a tool call.
        """
        form, calls = self.format, self._calls if tools else None
        text = self._decoded((), ids, stop)
        plain = unescape(text).rstrip("\ufffd")
        pending = [*stop, form.opening_tag, form.closing_tag, *([calls.marker] if calls else [])]
        parts = self._split(cut_at(text, _start_of_unfinished(plain, pending)), self.prompt_state(prompt), tools)
        answer = parts.answer
        if calls and not (form.has_channels and calls.is_native):
            start = unescape(answer).find(calls.marker)
            answer = cut_at(answer, start) if start >= 0 else answer
        answer = self._plain(answer).rstrip()
        return self._reasoning(parts), answer.lstrip() if parts.reasoning or form.has_channels else answer

    def _decode_prompt_end(self, prompt: tuple[int, ...]) -> str:
        """The prompt from the header of its last assistant turn, or all of it if there is none."""
        for ids in (prompt[-_USUAL_HEADER:], prompt):
            text = self._controls.decode(ids)
            if self.format.turn_header and (start := text.rfind(self.format.turn_header)) >= 0:
                return text[start:]
        return text

    def _decoded(self, begun: Sequence[int], ids: Sequence[int], stop: Sequence[str]) -> str:
        text = self._controls.decode([*begun, *ids])
        plain = unescape(text)
        if plain.lstrip().startswith(self.format.opening_tag) and self.format.opening_tag not in text:
            text = plain  # this model spells its tags, although it has tokens for them
        start = len(unescape(self._controls.decode(begun)))
        ends = [end for string in stop if (end := plain.find(string, start)) >= 0]
        return cut_at(text, min(ends)) if ends else text

    def _split(self, text: str, state: PromptState, tools: Sequence[dict[str, Any]]) -> Parts:
        form, calls = self.format, self._calls if tools else None
        if form.has_channels:
            header = {"open": form.opening_tag, "closed": form.answer_header, "absent": ""}[state]
            return split_channels(text, form, header, calls)
        return split_at_tags(text, form, state == "open", calls, is_token=self._closing_token is not None)

    def _parse_calls(self, parts: Parts, tools: Sequence[dict[str, Any]]) -> Parsed:
        """The calls outside the reasoning, and the text around them."""
        if not (self._calls and tools):
            return Parsed("", [], None)
        if self.format.has_channels and self._calls.is_native:
            messages = [self._calls.parse(unescape(message), tools) for message in parts.calls]
            fault = next((each.fault for each in messages if each.fault), None)
            calls = [] if fault else [call for each in messages for call in each.calls]
            return Parsed(self._plain(parts.answer or parts.preamble), calls, fault)
        text = parts.answer or parts.preamble
        parsed, sampled = self._calls.parse(unescape(text), tools), set(self._special.findall(text))
        content = self._special.sub(lambda found: "" if found[0] in sampled else found[0], parsed.content)
        return replace(parsed, content=content)

    def _by_tokenizer(self, prompt: tuple[int, ...], text: str, parts: Parts) -> Parts:
        """The parts by the tokenizer's `response_template`, or `parts` where that would get them wrong.

        transformers does not say whether the reasoning was closed, keeps only the last block of several, and takes
        any tag for one that opens a block.
        """
        tags, blocks = (self.format.opening_tag, self.format.closing_tag), len(parts.reasoning)
        if not parts.is_closed or blocks > 1 or any(text.count(tag) > blocks for tag in tags):
            return parts
        with suppress(Exception):  # it raises on what it takes for a malformed tool call
            message = self._tokenizer.parse_response(text, prefix=self._prompt_end(prompt))
            if message.get(self._reasoning_field) and not message.get("tool_calls"):
                reasoning, answer = message[self._reasoning_field], message.get("content") or ""
                if blocks:
                    return replace(parts, reasoning=[reasoning], answer=answer)
                # The format was not learnt, so only an answer shows that the reasoning was closed.
                return Parts([reasoning], bool(answer.strip()), text.rfind(answer.strip()), answer)
        return parts

    def _reasoning(self, parts: Parts) -> str:
        return "\n\n".join(filter(None, (self._plain(block).strip() for block in parts.reasoning)))

    def _plain(self, text: str) -> str:
        return unescape(self._special.sub("", text))

    def _reasoning_tokens(self, ids: Sequence[int], text: str, parts: Parts) -> int:
        """How many of the ids it takes to reach the end of the reasoning."""
        if not (parts.reasoning and parts.is_closed):
            return len(ids) if parts.reasoning else 0
        tag, before = self.format.closing_tag, text[: parts.reasoning_end]
        if (closings := before.count(tag)) and self._closing_token in ids:
            places = [at + 1 for at, token in enumerate(ids) if token == self._closing_token]
            return places[:closings][-1]
        pieces, plain = list(map(self._token_text, ids)), unescape(before)
        # A token's own text may be half a character, so tags are a surer guide than lengths.
        ends = [found.end() for found in islice(re.finditer(re.escape(tag), "".join(pieces)), plain.count(tag))]
        return min(bisect_left(list(accumulate(map(len, pieces))), ends[-1] if ends else len(plain)) + 1, len(ids))


def _start_of_unfinished(text: str, strings: Sequence[str]) -> int:
    """Where the text's end may be a start of one of the strings, or else its length."""
    whole = max((text.rfind(each) + len(each) for each in strings if each and each in text), default=0)
    first = max(whole, len(text) - max(map(len, strings)))
    places = (at for at in range(first, len(text)) if any(each.startswith(text[at:]) for each in strings))
    return next(places, len(text))
