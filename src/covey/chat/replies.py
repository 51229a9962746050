"""Parses a model's reply into its reasoning, its final text and its tool calls, in linear time."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import accumulate, islice
from typing import Any, Literal

from covey.chat.call_syntax import Parsed
from covey.chat.calls import CallFormat
from covey.chat.control_tokens import ControlTokens, any_of, cut_at, cut_at_stop, unescape
from covey.chat.probing import TAG
from covey.chat.reasoning import REASONING_KEYS, ReasoningFormat, response_fields
from covey.records import Reply

PromptState = Literal["open", "closed", "absent"]  # of the reasoning, where the prompt ends

_ANSWER_TAGS = ("<answer>", "</answer>")  # rewards read these, even where they are special tokens
_PROMPTS_CACHED = 16
_HEADER_TOKENS = 48  # tokens, in which the opening of the reply's turn is looked for first
_FENCE = "```"
_LOOK_AROUND = 64  # characters on each side of a tag, which tell whether it is only quoted
_RECIPIENT = "to="  # in the header of a message to a tool


@dataclass
class _Split:
    """A reply's text, split into reasoning and the rest. Tool calls are still text."""

    reasoning: list[str] = field(default_factory=list)  # each block, without its tags
    is_closed: bool = True
    reasoning_end: int = 0  # the place in the text just after the last block
    answer: str = ""
    preamble: str = ""  # of a model with channels: what it tells the user before a call
    calls: list[str] = field(default_factory=list)  # of a model with channels: its messages to tools


class ReplyParser:
    """Parses one model's replies from their ids. It is safe to share between threads, and `parse` never raises.

    It works on escaped text, in which a control token that the model only spelt out of other tokens does not match.
    """

    def __init__(
        self, tokenizer: Any, chat_template: str | None, controls: ControlTokens, calls: CallFormat | None
    ) -> None:
        self.format = ReasoningFormat.detect(tokenizer, chat_template)
        self._tokenizer, self._controls, self._calls = tokenizer, controls, calls
        fields = response_fields(tokenizer, chat_template)
        self._reasoning_field = next((name for name in REASONING_KEYS if name in fields), None)
        added = tokenizer.added_tokens_decoder
        self._special = any_of({token.content for token in added.values() if token.special} - set(_ANSWER_TAGS))
        self._closing_token = next((at for at, each in added.items() if each.content == self.format.closing_tag), None)
        self._prompt_end = lru_cache(_PROMPTS_CACHED)(self._decode_prompt_end)
        self._token_text = cache(lambda token: tokenizer.decode([token]))

    @property
    def call_end(self) -> str | None:
        """The tag with which a call ends the turn, as gpt-oss's `<|call|>`. Generation configs may not list it."""
        end = self._calls.layout.end if self._calls and self.format.has_channels else ""
        return end if end not in ("", self.format.closing_tag) else None

    def prompt_state(self, prompt: tuple[int, ...]) -> PromptState:
        """Tells whether the prompt has opened the reply's reasoning, has closed it, or leaves that to the model."""
        text, form = self._prompt_end(prompt), self.format
        opened, closed = text.rfind(form.opening_tag), text.rfind(form.closing_tag)
        if form.turn_header and text.startswith(form.turn_header):
            if opened > closed:
                return "open"
            return "closed" if (form.answer_header in text if form.has_channels else closed >= 0) else "absent"
        # Without a turn to go by, the tags may only be mentioned.
        before, after = text[:opened], text[opened + len(form.opening_tag) :]
        is_quoted = bool(before and after) and before[-1] == after[0] and after[0] in "`'\""
        if opened > closed and not (is_quoted or is_mentioned(before, after)):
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
        """Parses the ids that follow a prompt, without their end token. Calls are parsed only if there are `tools`.

        The text is cut at `stop`. `begun` is a start of the reply from before these ids, in which `stop` is kept.
        """
        state, form = self.prompt_state(prompt), self.format
        text, ids = self._decode(begun, ids, stop), (*begun, *ids)
        parts = self._split(text, state, tools)
        parsed = self._parse_calls(parts, tools)
        if self._reasoning_field and not (parsed.calls or parsed.fault):
            parts = self._split_with_tokenizer(prompt, text, parts)
        answer = parsed.content if parsed.calls else self._visible_text(parts.answer or parts.preamble)
        reasoning_tokens = self._count_reasoning_tokens(ids, text, parts)
        needs_opening = state == "open" and not text.lstrip().startswith(form.opening_tag)
        return Reply(
            text=answer.strip() if parts.reasoning or form.has_channels else answer,
            reasoning=self._join_reasoning(parts) if parts.reasoning else None,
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
        """Returns as much of an unfinished reply's reasoning and final text as can be streamed.

        Half a character is held back, as is what may be the start of a tag, a stop string or a tool call.
        """
        form, calls = self.format, self._calls if tools else None
        text = self._decode((), ids, stop)
        plain = unescape(text).rstrip("\ufffd")
        pending = [*stop, form.opening_tag, form.closing_tag, *([calls.marker] if calls else [])]
        parts = self._split(cut_at(text, start_of_unfinished(plain, pending)), self.prompt_state(prompt), tools)
        answer = parts.answer
        if calls and not (form.has_channels and calls.is_native):
            start = unescape(answer).find(calls.marker)
            answer = cut_at(answer, start) if start >= 0 else answer
        answer = self._visible_text(answer).rstrip()
        return self._join_reasoning(parts), answer.lstrip() if parts.reasoning or form.has_channels else answer

    def _decode_prompt_end(self, prompt: tuple[int, ...]) -> str:
        """Decodes the prompt from the header of its last assistant turn, or all of it if there is none."""
        for ids in (prompt[-_HEADER_TOKENS:], prompt):
            text = self._controls.decode(ids)
            if self.format.turn_header and (start := text.rfind(self.format.turn_header)) >= 0:
                return text[start:]
        return text

    def _decode(self, begun: Sequence[int], ids: Sequence[int], stop: Sequence[str]) -> str:
        text = self._controls.decode([*begun, *ids])
        plain = unescape(text)
        if plain.lstrip().startswith(self.format.opening_tag) and self.format.opening_tag not in text:
            text = plain  # this model spells its tags, although it has tokens for them
        return cut_at_stop(text, stop, start=len(unescape(self._controls.decode(begun))))

    def _split(self, text: str, state: PromptState, tools: Sequence[dict[str, Any]]) -> _Split:
        form, calls = self.format, self._calls if tools else None
        if form.has_channels:
            header = {"open": form.opening_tag, "closed": form.answer_header, "absent": ""}[state]
            return _split_channels(text, form, header, calls)
        return _split_at_tags(text, form, state == "open", calls, is_token=self._closing_token is not None)

    def _parse_calls(self, parts: _Split, tools: Sequence[dict[str, Any]]) -> Parsed:
        """Parses the calls outside the reasoning, and the text around them."""
        if not (self._calls and tools):
            return Parsed("", [], None)
        if self.format.has_channels and self._calls.is_native:
            messages = [self._calls.parse(unescape(message), tools) for message in parts.calls]
            fault = next((each.fault for each in messages if each.fault), None)
            calls = [] if fault else [call for each in messages for call in each.calls]
            return Parsed(self._visible_text(parts.answer or parts.preamble), calls, fault)
        text = parts.answer or parts.preamble
        parsed, sampled = self._calls.parse(unescape(text), tools), set(self._special.findall(text))
        content = self._special.sub(lambda found: "" if found[0] in sampled else found[0], parsed.content)
        return replace(parsed, content=content)

    def _split_with_tokenizer(self, prompt: tuple[int, ...], text: str, parts: _Split) -> _Split:
        """Splits the text by the tokenizer's `response_template`, or keeps `parts` where that would be wrong.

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
                # The format was not detected, so only an answer shows that the reasoning was closed.
                return _Split([reasoning], bool(answer.strip()), text.rfind(answer.strip()), answer)
        return parts

    def _join_reasoning(self, parts: _Split) -> str:
        return "\n\n".join(filter(None, (self._visible_text(block).strip() for block in parts.reasoning)))

    def _visible_text(self, text: str) -> str:
        return unescape(self._special.sub("", text))

    def _count_reasoning_tokens(self, ids: Sequence[int], text: str, parts: _Split) -> int:
        """Counts the ids up to the end of the reasoning."""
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


def start_of_unfinished(text: str, strings: Sequence[str]) -> int:
    """Returns where the text's end may begin one of the strings, or else the text's length."""
    whole = max((text.rfind(each) + len(each) for each in strings if each and each in text), default=0)
    first = max(whole, len(text) - max(map(len, strings), default=0))
    places = (at for at in range(first, len(text)) if any(each.startswith(text[at:]) for each in strings))
    return next(places, len(text))


def _split_at_tags(text: str, form: ReasoningFormat, is_open: bool, calls: CallFormat | None, is_token: bool) -> _Split:
    """Splits a reply whose reasoning lies between two tags. `is_open` says that the prompt wrote the first.

    Outside the reasoning, a tag in a tool call, in code or in quotation marks is text. So is an opening tag that is
    only mentioned and never closed, unless the tokenizer has it as a token (`is_token`).
    """
    opening, closing = form.opening_tag, form.closing_tag
    if not (is_open or opening in text or closing in text):
        return _Split(answer=text)
    marks = re.compile("|".join(re.escape(each) for each in (opening, closing, _FENCE, calls and calls.marker) if each))
    parts, outside = _Split(), list[str]()
    start = at = 0  # where the present stretch of text starts, and how far it has been read
    is_code, last_closing = False, text.rfind(closing)
    while True:
        if is_open:
            end = text.find(closing, start)
            block = text[start : None if end < 0 else end]
            parts.reasoning.append(block.lstrip().removeprefix(opening))  # a model may repeat the prompt's tag
            if end < 0:  # what came before is no answer either, since the model resumed its reasoning
                return _Split(parts.reasoning, is_closed=False)
            start = at = parts.reasoning_end = end + len(closing)
            is_open = False
        if calls and not calls.marker and at == start:
            at = calls.layout.end_of_call(text, at) or at
        if (found := marks.search(text, at)) is None:
            parts.answer = "".join(outside) + text[start:]
            return parts
        at, before = found.end(), text[max(start, found.start() - _LOOK_AROUND) : found.start()]
        if found[0] == _FENCE:
            is_code = not is_code
        elif found[0] not in (opening, closing):
            if calls and (end_of_call := calls.layout.end_of_call(text, found.start())):
                at = end_of_call
            else:
                calls = None  # one unreadable call voids the others, so none need be read again
        elif is_code or _is_quoted(before, text[at : at + _LOOK_AROUND]):
            continue
        elif found[0] == opening and (is_token or last_closing >= at or not is_mentioned(before, text[at : at + 2])):
            outside.append(text[start : found.start()])
            start, is_open = at, True
        elif found[0] == closing:
            parts.reasoning.append(text[start : found.start()])  # models leave the opening tag out, or close twice
            start = parts.reasoning_end = at


def _split_channels(text: str, form: ReasoningFormat, start: str, calls: CallFormat | None) -> _Split:
    """Splits a reply of several messages, each with a header that names its channel, as gpt-oss writes.

    `start` is the header of the first message, if the prompt wrote that.
    """
    body_tag = form.body_tag
    reasoning_name = form.opening_tag.removesuffix(body_tag)
    answer_name = form.answer_header.removeprefix(form.turn_header).removesuffix(body_tag).strip()
    marker = calls.marker if calls and calls.is_native else ""
    parts, answers, preambles, end = _Split(), list[str](), list[str](), -len(start)
    messages = (start + text).split(form.closing_tag)
    for number, whole in enumerate(messages, 1):
        end += len(whole) + len(form.closing_tag)
        message = whole.lstrip().removeprefix(form.turn_header).lstrip()
        header, has_body, body = message.partition(body_tag)
        is_reasoning = message.startswith(form.opening_tag)
        if is_reasoning:
            body = message.removeprefix(form.opening_tag)
        elif marker and (marker in header or (body.lstrip().startswith(marker) and answer_name not in header)):
            parts.calls.append(message)
            continue
        if is_reasoning or (has_body and header.startswith(reasoning_name)):
            parts.reasoning.append(body)
            if number == len(messages):
                return _Split(parts.reasoning, is_closed=False)
            parts.reasoning_end, preambles = end, []
        elif has_body and answer_name in header:
            answers.append(body)
        elif has_body and _RECIPIENT not in header:
            preambles.append(body)
        elif number == 1 and not _is_header(message):
            preambles.append(whole)  # it has no header at all
    parts.answer, parts.preamble = "\n\n".join(answers), "\n\n".join(preambles)
    return parts


def _is_header(text: str) -> bool:
    return text.startswith(_RECIPIENT) or _RECIPIENT.startswith(text) or TAG.match(text) is not None


def _is_quoted(before: str, after: str) -> bool:
    """Whether what stands between these is in inline code, or alone in quotation marks."""
    left, right = before.rpartition("\n")[2].replace(_FENCE, ""), after.partition("\n")[0]
    return (left.count("`") % 2 == 1 and "`" in right) or (left.endswith(('"', "'")) and right.startswith(left[-1]))


def is_mentioned(before: str, after: str) -> bool:
    """Whether a tag between these is only mentioned, as in "Think inside <think> tags." """
    return bool(re.search(r"\w,? $", before[-3:]) and re.match(r" [a-z]|[.,;:]", after))
