"""Giving a chat template its messages and tools in the spelling that it reads."""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from covey.chat.messages import content_text
from covey.chat.reasoning import REASONING_KEYS
from covey.errors import InputError, first_line
from covey.plugins import callable_name
from covey.records import Message

_QUESTION = {"role": "user", "content": "?"}
_NAME, _VALUE = "zq_name", "zq_value"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "?", "parameters": _PARAMETERS}}
_FUNCTIONS_CACHED = 1024


class TemplateInputs:
    """Respells standard messages and tools for one template. What that needs is found by trying it."""

    def __init__(self, tokenizer: Any, chat_template: str | None) -> None:
        self._tokenizer, self._chat_template = tokenizer, chat_template
        source = str(chat_template or tokenizer.chat_template)
        self._reasoning_keys = [key for key in REASONING_KEYS if re.search(rf"""[.'"]{key}\b""", source)]
        self._described = lru_cache(_FUNCTIONS_CACHED)(self._describe)

    def schemas(self, tools: list[Any] | None) -> list[Any] | None:
        """With each Python function as the schema that transformers makes of it."""
        return tools and [self._described(tool) if callable(tool) else tool for tool in tools]

    def tools(self, tools: list[Any] | None) -> list[Any] | None:
        """Without the wrapping, if the template looks for a tool's name outside it."""
        return [tool.get("function", tool) for tool in tools] if tools and self._reads_bare_tools else tools

    def message(self, message: Message) -> Message:
        """With its calls and its reasoning where the template looks for them."""
        if len(message) == 2:
            return message
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
        if message.get("tool_calls"):
            if reasoning and message["content"] and self._refuses_text_beside_reasoned_call:
                reasoning, message = f"{reasoning}\n\n{content_text(message['content'])}", message | {"content": ""}
            with suppress(KeyError, TypeError):  # a row's calls may be in a form of their own
                message = _respelt(message, *self._call_spelling)
        if not reasoning:
            return message
        return message | {key: reasoning for key in REASONING_KEYS if key in message or key in self._reasoning_keys}

    def _describe(self, function: Any) -> Any:
        try:
            options = {"tools": [function], "chat_template": "{{ tools[0] | tojson }}", "tokenize": False}
            return json.loads(self._tokenizer.apply_chat_template([_QUESTION], **options))
        except Exception as error:  # transformers has error types of its own for hints and docstrings
            raise InputError(f"the tool {callable_name(function)} cannot be described: {first_line(error)}") from None

    @cached_property
    def _reads_bare_tools(self) -> bool:
        return _NAME not in self._rendered() and _NAME in self._rendered(tool=_TOOL["function"])

    @cached_property
    def _call_spelling(self) -> tuple[bool, bool]:
        """The first arguments of `_respelt` with which the template shows a call."""
        spellings = [(is_bare, as_text) for is_bare in (False, True) for as_text in (False, True)]
        shown = (each for each in spellings if _VALUE in self._rendered(_respelt(_call(), *each)))
        return next(shown, spellings[0])

    @cached_property
    def _refuses_text_beside_reasoned_call(self) -> bool:
        """gpt-oss's does, since it writes either of them as the call's reasoning."""
        reasoned = _call() | dict.fromkeys(REASONING_KEYS, "?")
        return bool(self._rendered(reasoned)) and not self._rendered(reasoned | {"content": "?"})

    def _rendered(self, *replies: Message, tool: Any = _TOOL) -> str:
        with suppress(Exception):  # there may be no template, or one that refuses this
            options = {"tools": [tool], "chat_template": self._chat_template, "tokenize": False}
            return str(self._tokenizer.apply_chat_template([_QUESTION, *replies], **options))
        return ""


def _call() -> Message:
    call = {"id": "c00000000", "type": "function", "function": {"name": _NAME, "arguments": {"key": _VALUE}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _respelt(message: Message, is_bare: bool, arguments_as_text: bool) -> Message:
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        if arguments_as_text and not isinstance(function["arguments"], str):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        calls.append(call | (function if is_bare else {"function": function}))
    return message | {"tool_calls": calls}
