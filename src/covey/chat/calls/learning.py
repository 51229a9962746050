"""Learns a format of tool calls by having the chat template write known ones and reading off what surrounds them."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from covey.chat.calls.syntax import Body, Call, Inline, Layout, Named, Tagged, Whole
from covey.chat.calls.values import NAME, Cursor
from covey.chat.reasoning import TAG, ReasoningFormat

_OTHER, _KEY, _KEY2, _VALUE, _TEXT, _NUMBER = "zq_probe_two", "zq_a", "zq_b", "zq_value", "zq_text", 73519
_ARGUMENTS = {"s": 'a, "b" c: d=e', "t": "12", "n": -1.5, "b": True, "l": [1, "x"], "o": {"k": False}}
_KINDS = {"s": "string", "t": "string", "n": "number", "b": "boolean", "l": "array", "o": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A value."} for key, kind in _KINDS.items()},
    "required": [],
}
PROBE_TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS}}
    for name in (NAME, _OTHER)
]
_TAG = TAG.pattern
_QUESTION = "zq_question"


class Probe:
    """Renders one question and replies to it."""

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.reasoning = ReasoningFormat.detect(tokenizer, template)
        self.prompt = self.render([], add_generation_prompt=True)
        self._header = self.prompt.rpartition(_QUESTION)[2]
        self.before_text, _, self.after_text = self.reply([], _TEXT).partition(_TEXT)

    def render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *messages]
        options |= {"tools": PROBE_TOOLS, "chat_template": self._template, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def reply(self, calls: list[Call], content: str = "") -> str:
        """What follows the prompt, or as much of the prompt as a finished turn repeats."""
        text = self.render([_assistant(calls, content)]).rpartition(_QUESTION)[2]
        return text[len(_shared(text, self._header)) :]

    def unended(self, text: str) -> tuple[str, str]:
        """A reply with calls, split before what ends the turn, which need not be what ends a plain reply."""
        text, end = text.rstrip(), self.after_text.strip()
        if not text.endswith(end):
            end = last[0] if (last := re.search(f"(?:{_TAG})$", text)) else ""
        return text.removesuffix(end).rstrip(), end

    def trials(self) -> list[tuple[str, list[Call]]]:
        """Replies that a reader must get right, each with its calls."""
        one, two = Call(NAME, _ARGUMENTS), Call(_OTHER, {})
        trials = [(self.reply([call]), [call]) for call in (one, two)]
        if both := self.pair(two, one):
            trials.append((both, [two, one]))
        return [(self.unended(text)[0], calls) for text, calls in trials]

    def pair(self, first: Call, second: Call) -> str:
        """A reply with both calls; empty if the template takes one call a turn, by refusing or dropping the rest."""
        with suppress(Exception):
            text = self.reply([first, second])
            return text if first.name in text and second.name in text else ""
        return ""


def learn(probe: Probe) -> Layout:
    """The template's layout. Raises if it cannot show tools, calls or results, or its calls do not read back."""
    call = Call(NAME, {_KEY: _VALUE})
    result = {"role": "tool", "name": NAME, "tool_call_id": "probe0000", "content": _TEXT}
    if NAME not in probe.prompt or _TEXT not in probe.render([_assistant([call], ""), result]):
        raise ValueError("the template does not show tools and their results")
    text, end = probe.unended(probe.reply([call]))
    body, start, stop = _body(probe, text)
    lead, marker, begin = _split_head(text[:start], probe.before_text, probe.reasoning)

    between = ""
    if pair := probe.pair(call, Call(_OTHER, call.arguments)):
        second = pair.rindex(_OTHER) - (text.rindex(NAME) - start)
        between = pair[stop:second].replace(_OTHER, NAME)

    if not probe.reasoning.has_channels and probe.reasoning.closing_tag in lead:
        lead = lead.rpartition(probe.reasoning.closing_tag)[2].lstrip()  # an empty block of reasoning is no part of it
    end = "".join(_pieces(end)[:1])
    layout = Layout(body, marker, begin, text[stop:], between, lead, end)
    if any(layout.parse(reply, PROBE_TOOLS).calls != calls for reply, calls in probe.trials()):
        raise ValueError("the template's calls do not read back")
    return layout


def _body(probe: Probe, text: str) -> tuple[Body, int, int]:
    """The shape of the one call in `text`, and where it starts and stops."""
    name = text.rindex(NAME)
    named = name + len(NAME)
    for brace in re.finditer("{", text):
        cursor, start = Cursor(text, brace.start()), brace.start()
        try:
            found = cursor.json()
        except ValueError:
            continue
        if found == {_KEY: _VALUE}:
            return Named(text[named:start]), name, cursor.at
        keys = {json.dumps(value): key for key, value in found.items()}
        name_key, arguments_key = keys.get(json.dumps(NAME)), keys.get(json.dumps({_KEY: _VALUE}))
        if name_key and arguments_key:
            # The name goes first whatever the template's order, so that an opening can force it.
            space = " " if '": ' in text else ""
            before = text[start:name] if name < text.index(_KEY) else f'{{"{name_key}":{space}"'
            return Whole(name_key, arguments_key, before, f'",{space}"{arguments_key}":'), start, cursor.at

    two = probe.reply([Call(NAME, {_KEY: _VALUE, _KEY2: _NUMBER})])
    to_key, to_string = _between(text, NAME, _KEY), _between(text, _KEY, _VALUE)
    to_next, to_number = _between(two, _VALUE, _KEY2), _between(two, _KEY2, str(_NUMBER))
    valued = text.index(_VALUE) + len(_VALUE)
    if to_number.strip() in ("=", ":"):
        quote, close = to_string.removeprefix(to_number), {"(": ")", "{": "}"}[to_key.strip()[-1]]
        body = Inline(to_key, to_number, close, "" if quote in ("'", '"') else quote)
        return body, name, text.index(close, valued + len(quote)) + 1
    after_value = _shared(to_next, text[valued:]).rstrip()
    before_key = to_next.removeprefix(after_value).lstrip()
    tagged = Tagged(to_key.removesuffix(before_key), before_key, to_string, to_number, after_value)
    return tagged, name, valued + len(after_value)


def _split_head(head: str, plain: str, reasoning: ReasoningFormat) -> tuple[str, str, str]:
    """Splits what precedes a call at its marker: the first thing there that a plain reply does not have."""
    skip = head.rindex(NAME) + len(NAME) if NAME in head else len(_shared(head, plain))
    for tag in re.finditer(_TAG, head):
        if tag.start() >= skip and tag[0] not in (*_pieces(plain), reasoning.opening_tag, reasoning.closing_tag):
            return head[: tag.start()], tag[0], head[tag.end() :]
    rest = head[skip:].lstrip()
    marker = rest.strip() if re.search(r"\w", rest) else ""
    return head.removesuffix(rest), marker, rest.removeprefix(marker)


def _assistant(calls: list[Call], content: str) -> dict[str, Any]:
    # Mistral's templates want ids of nine letters and digits.
    spelt = [
        {"id": f"probe{index:04}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for index, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": spelt} if calls else {})


def _between(text: str, left: str, right: str) -> str:
    return text[text.rindex(left) + len(left) : text.rindex(right)]


def _pieces(text: str) -> list[str]:
    return re.findall(rf"{_TAG}|\w+|.", text, re.S)


def _shared(one: str, other: str) -> str:
    """The longest common prefix that splits no tag or word."""
    pairs = zip(_pieces(one), _pieces(other), strict=False)
    return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
