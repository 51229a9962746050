"""Tool calls in a model's reply: in the format of its chat template, or in a fallback where that has none."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from covey.chat.calls.learning import PROBE_TOOLS, Probe, learn
from covey.chat.calls.syntax import Call, Layout, Parsed, Whole

__all__ = ["Call", "CallFormat", "Parsed", "spelt_out"]

Message = dict[str, Any]

_FALLBACK = Layout(Whole("name", "arguments", '{"name": "', '", "arguments":'), "<tool_call>", "", "</tool_call>")
_HOW_TO = (
    "You can use these tools:\n{}\n"
    'To use one, write <tool_call>{{"name": "tool name", "arguments": {{"parameter": "value"}}}}</tool_call>'
)


class CallFormat:
    """How one model writes tool calls."""

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout or _FALLBACK
        self._parser: tuple[Any, str] | None = None  # a tokenizer that parses replies, and a prompt for it
        self.is_native: bool = layout is not None
        self.marker: str = self.layout.marker

    @classmethod
    def detect(cls, tokenizer: Any, chat_template: str | None = None) -> CallFormat:
        """The format that the template writes, if calls written by it read back the same; else the fallback."""
        try:
            probe = Probe(tokenizer, chat_template)
            found = cls(learn(probe))
        except Exception:  # a template is a program, and may refuse the probes with any error
            return cls()
        if chat_template is None and getattr(tokenizer, "response_template", None):
            found._parser = (tokenizer, probe.prompt)
            if any(found._own_reading(text, PROBE_TOOLS) != calls for text, calls in probe.trials()):
                found._parser = None
        return found

    def parse(self, text: str, tools: Sequence[dict[str, Any]]) -> Parsed:
        """Reads the text outside a reply's reasoning, decoded with its special tokens. Never raises."""
        parsed = self.layout.parse(text, tools)
        if parsed.calls:  # the tokenizer's parser does not tell faults, so it only sees well-formed calls
            calls = self._own_reading(text, tools)
            if [call.name for call in calls] == [call.name for call in parsed.calls]:
                return Parsed(parsed.content, calls, None)
        return parsed

    def end_of_call(self, text: str, start: int) -> int | None:
        """Where the call ends that starts there. None if none does, or if it cannot be read."""
        return self.layout.end_of_call(text, start)

    def _own_reading(self, text: str, tools: Sequence[dict[str, Any]]) -> list[Call]:
        if self._parser is None:
            return []
        tokenizer, prompt = self._parser
        try:
            calls = tokenizer.parse_response(text, prefix=prompt, tools=list(tools))["tool_calls"]
            return [Call(call["function"]["name"], {**call["function"]["arguments"]}) for call in calls]
        except Exception:  # the learnt layout's reading stands
            return []


def spelt_out(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """The conversation with its tools, calls and results as plain text, for a template that cannot show them."""
    spelt: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            blocks = (_joined(["<tool_response>", result.get("content"), "</tool_response>"], "") for result in run)
            spelt.append({"role": "user", "content": _joined(list(blocks), "\n")})
        else:
            spelt.extend(map(_with_calls_spelt, run))
    if tools:
        system = spelt.pop(0) if spelt and spelt[0]["role"] == "system" else {"role": "system"}
        how_to: Any = _HOW_TO.format("\n".join(_json(tool.get("function", tool)) for tool in tools))
        if "content" not in system and spelt and isinstance(spelt[0].get("content"), list):
            how_to = _parts(how_to)  # templates for images may read nothing but parts
        spelt.insert(0, {**system, "content": _joined([system.get("content"), how_to], "\n\n")})
    return spelt


def _with_calls_spelt(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"] or ()]
    calls = [_json({"name": one["name"], "arguments": one.get("arguments") or {}}) for one in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": _joined([rest.get("content"), *(f"<tool_call>{c}</tool_call>" for c in calls)], "\n")}


def _joined(contents: list[Any], separator: str) -> str | list[Message]:
    """One content out of several: a list of parts if any of them is."""
    present = [content for content in contents if content]
    if not any(isinstance(content, list) for content in contents):
        return separator.join(present)
    return [part for index, content in enumerate(present) for part in _parts(separator * (index > 0)) + _parts(content)]


def _parts(content: str | list[Message]) -> list[Message]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
