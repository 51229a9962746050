"""Detects how a chat template writes tool calls, by having it render known calls and reading what surrounds them.

A template that cannot show tool calls gets a fallback format, which is written into the text of the messages.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, takewhile
from typing import Any

from covey.chat.call_syntax import NAME, Body, Call, Cursor, Inline, Layout, Named, Parsed, Tagged, Whole
from covey.chat.messages import content_parts
from covey.chat.probing import QUESTION, TAG, assistant_message, probe_tool, render_replies
from covey.chat.reasoning import ReasoningFormat
from covey.records import Message

_FALLBACK = Layout(Whole("name", "arguments", '{"name": "', '", "arguments":'), "<tool_call>", "", "</tool_call>")
_INSTRUCTIONS = (
    "You can use these tools:\n{}\n"
    'To use one, write <tool_call>{{"name": "tool name", "arguments": {{"parameter": "value"}}}}</tool_call>'
)
_OTHER, _KEY, _KEY2, _VALUE, _TEXT, _NUMBER = "zq_probe_two", "zq_a", "zq_b", "zq_value", "zq_text", 73519
_ARGUMENTS = {"s": 'a, "b" c: d=e', "t": "12", "n": -1.5, "b": True, "l": [1, "x"], "o": {"k": False}}
_TYPES = {"s": "string", "t": "string", "n": "number", "b": "boolean", "l": "array", "o": "object"}
_PROBE_TOOLS = [probe_tool(name, _TYPES) for name in (NAME, _OTHER)]
_json = partial(json.dumps, ensure_ascii=False)


class CallFormat:
    """How one model writes tool calls: in its template's own layout (`is_native`), or else in the fallback's."""

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout or _FALLBACK
        self._parse_response: Callable[..., Any] | None = None  # the tokenizer's own parser, if that is right
        self.is_native: bool = layout is not None
        self.marker: str = self.layout.marker

    @classmethod
    def detect(cls, tokenizer: Any, chat_template: str | None = None) -> CallFormat:
        """Detects the template's format. If calls that it renders do not parse back, the fallback is used."""
        try:
            probe = _Probe(tokenizer, chat_template)
            found = cls(_detect_layout(probe))
        except Exception:  # the template writes calls in no known way, or not at all
            return cls()
        if chat_template is None and getattr(tokenizer, "response_template", None):
            found._parse_response = partial(tokenizer.parse_response, prefix=probe.prompt)
            if any(found._parse_with_tokenizer(text, _PROBE_TOOLS) != calls for text, calls in probe.examples()):
                found._parse_response = None
        return found

    def parse(self, text: str, tools: Sequence[dict[str, Any]]) -> Parsed:
        """Parses the text outside a reply's reasoning, decoded with its special tokens. Never raises."""
        parsed = self.layout.parse(text, tools)
        if parsed.calls:  # the tokenizer's parser reports no faults, so it only sees well-formed calls
            calls = self._parse_with_tokenizer(text, tools)
            if [call.name for call in calls] == [call.name for call in parsed.calls]:
                return Parsed(parsed.content, calls, None)
        return parsed

    def _parse_with_tokenizer(self, text: str, tools: Sequence[dict[str, Any]]) -> list[Call]:
        if self._parse_response:
            with suppress(Exception):  # the layout's result is used instead
                calls = self._parse_response(text, tools=list(tools))["tool_calls"]
                return [Call(call["function"]["name"], {**call["function"]["arguments"]}) for call in calls]
        return []


def inline_tool_use(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Writes a conversation's tools, calls and results into its text, for a template that cannot show them."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            blocks = [_join_contents(["<tool_response>", each.get("content"), "</tool_response>"], "") for each in run]
            plain.append({"role": "user", "content": _join_contents(blocks, "\n")})
        else:
            plain.extend(map(_inline_calls, run))
    if tools:
        system = plain.pop(0) if plain and plain[0]["role"] == "system" else {"role": "system"}
        instructions: Any = _INSTRUCTIONS.format("\n".join(_json(tool.get("function", tool)) for tool in tools))
        if "content" not in system and plain and isinstance(plain[0].get("content"), list):
            instructions = content_parts(instructions)  # templates for images may read nothing but parts
        plain.insert(0, {**system, "content": _join_contents([system.get("content"), instructions], "\n\n")})
    return plain


def _inline_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"] or ()]
    calls = [_json({"name": each["name"], "arguments": each.get("arguments") or {}}) for each in functions]
    content = _join_contents([message.get("content"), *(f"<tool_call>{call}</tool_call>" for call in calls)], "\n")
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _join_contents(contents: list[Any], separator: str) -> str | list[Message]:
    """Joins the contents of messages. The result is a list of parts if any of them is."""
    present = [content for content in contents if content]
    if not any(isinstance(content, list) for content in contents):
        return separator.join(present)
    separated = [each for content in present for each in (separator, content)][1:]
    return [part for content in separated if content for part in content_parts(content)]


class _Probe:
    """Renders a test question, and replies to it, with one chat template."""

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self.render = partial(render_replies, tokenizer, template, tools=_PROBE_TOOLS)
        self.reasoning = ReasoningFormat.detect(tokenizer, template)
        self.prompt = self.render()
        self._header = self.prompt.rpartition(QUESTION)[2]
        self.before_text, _, self.after_text = self.reply([], _TEXT).partition(_TEXT)

    def reply(self, calls: list[Call], content: str = "") -> str:
        """Renders a reply, without the start that it shares with the generation prompt."""
        text = self.render(assistant_message(*calls, content=content)).rpartition(QUESTION)[2]
        return text[len(_common_prefix(text, self._header)) :]

    def split_turn_end(self, text: str) -> tuple[str, str]:
        """Splits a reply with calls before what ends the turn, which need not be what ends a plain reply."""
        text, end = text.rstrip(), self.after_text.strip()
        if not text.endswith(end):
            end = last[0] if (last := re.search(f"(?:{TAG.pattern})$", text)) else ""
        return text.removesuffix(end).rstrip(), end

    def examples(self) -> list[tuple[str, list[Call]]]:
        """Renders replies that a parser must get right, each with its calls."""
        one, two = Call(NAME, _ARGUMENTS), Call(_OTHER, {})
        examples = [(self.reply([call]), [call]) for call in (one, two)]
        if both := self.pair(two, one):
            examples.append((both, [two, one]))
        return [(self.split_turn_end(text)[0], calls) for text, calls in examples]

    def pair(self, first: Call, second: Call) -> str:
        """Renders a reply with both calls; empty if the template takes only one call a turn."""
        text = self.reply([first, second])
        return text if first.name in text and second.name in text else ""


def _detect_layout(probe: _Probe) -> Layout:
    """Detects the layout. Raises if the template cannot show tools, calls or results, or a call does not parse."""
    call = Call(NAME, {_KEY: _VALUE})
    result = {"role": "tool", "name": NAME, "tool_call_id": "probe0000", "content": _TEXT}
    if NAME not in probe.prompt or _TEXT not in probe.render(assistant_message(call), result):
        raise ValueError("the template does not show tools and their results")
    text, end = probe.split_turn_end(probe.reply([call]))
    body, start, stop = _detect_body(probe, text)
    lead, marker, begin = _split_head(text[:start], probe.before_text, probe.reasoning)

    between = ""
    if pair := probe.pair(call, Call(_OTHER, call.arguments)):
        second = pair.rindex(_OTHER) - (text.rindex(NAME) - start)
        between = pair[stop:second].replace(_OTHER, NAME)

    if not probe.reasoning.has_channels and probe.reasoning.closing_tag in lead:
        lead = lead.rpartition(probe.reasoning.closing_tag)[2].lstrip()  # an empty block of reasoning is no part of it
    end = "".join(_pieces(end)[:1])
    layout = Layout(body, marker, begin, text[stop:], between, lead, end)
    if any(layout.parse(reply, _PROBE_TOOLS).calls != calls for reply, calls in probe.examples()):
        raise ValueError("the template's calls do not read back")
    return layout


def _detect_body(probe: _Probe, text: str) -> tuple[Body, int, int]:
    """Detects the syntax of the one call in `text`, and returns it with the call's start and end."""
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
    after_value = _common_prefix(to_next, text[valued:]).rstrip()
    before_key = to_next.removeprefix(after_value).lstrip()
    tagged = Tagged(to_key.removesuffix(before_key), before_key, to_string, to_number, after_value)
    return tagged, name, valued + len(after_value)


def _split_head(head: str, plain: str, reasoning: ReasoningFormat) -> tuple[str, str, str]:
    """Splits what precedes a call at its marker: the first thing there that a plain reply does not have."""
    skip = head.rindex(NAME) + len(NAME) if NAME in head else len(_common_prefix(head, plain))
    for tag in TAG.finditer(head):
        if tag.start() >= skip and tag[0] not in (*_pieces(plain), reasoning.opening_tag, reasoning.closing_tag):
            return head[: tag.start()], tag[0], head[tag.end() :]
    rest = head[skip:].lstrip()
    marker = rest.strip() if re.search(r"\w", rest) else ""
    return head.removesuffix(rest), marker, rest.removeprefix(marker)


def _between(text: str, left: str, right: str) -> str:
    return text[text.rindex(left) + len(left) : text.rindex(right)]


def _pieces(text: str) -> list[str]:
    return re.findall(rf"{TAG.pattern}|\w+|.", text, re.S)


def _common_prefix(one: str, other: str) -> str:
    """Returns the longest common prefix that splits no tag or word."""
    pairs = zip(_pieces(one), _pieces(other), strict=False)
    return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
