"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from covey import parts
from covey.errors import InputError, short_repr
from covey.parts import CountOrZero
from covey.rollout.conversation.request import Turn
from covey.rollout.endpoint.api_call import ApiError
from covey.rollout.endpoint.blocks import Block, BlocksCall, reply_blocks
from covey.rollout.endpoint.chat_body import Json, drop_unsupported, split_common_keys, without_nulls

_UNSUPPORTED_UNLESS: Json = {"container": None, "mcp_servers": [], "context_management": {}}
_IGNORED_KEYS = ("cache_control", "inference_geo", "speed")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_DELTAS = {
    "reasoning_content": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "covey"  # clients send back only the thinking blocks that have one


@dataclass(frozen=True)
class _ToolChoice:
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


@dataclass(frozen=True)
class _Thinking:
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: CountOrZero | None = None
    display: str | None = None  # no effect: the reasoning is given whole


@dataclass(frozen=True)
class _OutputConfig:
    effort: str | None = None
    format: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Body:
    """The keys of a request for a message, apart from those of every API."""

    messages: tuple[Any, ...]
    system: Any = None
    stop_sequences: tuple[str, ...] | None = None
    tools: tuple[Any, ...] = ()
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class MessagesCall(BlocksCall):
    """A request for a message, and that message."""

    def _to_chat_keys(self, keys: Json) -> Json:
        common, own = split_common_keys(drop_unsupported(without_nulls(keys, *_IGNORED_KEYS), _UNSUPPORTED_UNLESS))
        body = parts.build(_Body, own)
        self._stop_sequences = body.stop_sequences or ()
        messages = [each for message in body.messages for each in _to_chat_messages(message)]
        system = _to_chat_messages({"role": "system", "content": body.system}) if body.system and messages else []
        choice, form = body.tool_choice, body.output_config.format
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        chat = {
            "messages": [*system, *messages],
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "stop": body.stop_sequences,
            "tools": list(map(_to_chat_tool, body.tools)),
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": form and {"type": form.get("type"), "json_schema": form},
        }
        return common | without_nulls(chat | self._thinking_keys(body))

    def _thinking_keys(self, body: _Body) -> Json:
        keys = {"reasoning_effort": body.output_config.effort, "chat_template_kwargs": body.chat_template_kwargs}
        if body.thinking is None:
            return keys
        is_on, switch = body.thinking.type != "disabled", self._context.chat_context.template.parser.format.switch
        if switch:
            keys["chat_template_kwargs"] = {switch: is_on} | body.chat_template_kwargs
        elif not is_on:
            keys["reasoning_effort"] = "none"
        return keys | {"thinking_budget": body.thinking.budget_tokens}

    def response(self, turns: Sequence[Turn]) -> Json:
        (turn,) = turns
        content = list(map(_content_block, reply_blocks(turn)))
        return self._header() | {"content": content, "usage": _usage(turn)} | self._stop_fields(turn)

    def first_events(self) -> Iterator[Json]:
        usage = {"input_tokens": len(self._prompt), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._header() | empty}

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def _start_block(self, index: int, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": index, "content_block": _content_block(block)}

    def _extend_block(self, index: int, block: Block) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: block.text}}

    def _end_block(self, index: int, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning_content":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def _end_reply(self, turn: Turn) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop_fields(turn), "usage": _usage(turn)}
        yield {"type": "message_stop"}

    def _header(self) -> Json:
        return {"id": f"msg_{self._serial}", "type": "message", "role": "assistant", "model": self.model}

    def _stop_fields(self, turn: Turn) -> Json:
        if "tool_calls" in turn.message:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        text = self._context.chat_context.vocabulary.decode(turn.completion.tokens, special=True)
        if found := [stop for stop in self._stop_sequences if stop in text]:
            return {"stop_reason": "stop_sequence", "stop_sequence": min(found, key=text.index)}
        return {
            "stop_reason": "max_tokens" if turn.completion.finish == "length" else "end_turn",
            "stop_sequence": None,
        }


def _usage(turn: Turn) -> Json:
    return {"input_tokens": len(turn.context), "output_tokens": len(turn.completion.tokens)}


def _content_block(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text or "{}")}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}


def _to_chat_messages(message: Any) -> list[Json]:
    """Translates one message. Each tool result in it becomes a message of its own, before the rest."""
    if not (isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str | list)):
        raise InputError(f"a message needs a `role` and a `content`, unlike {short_repr(message)}.")
    if isinstance(message["content"], str):
        return [{"role": message["role"], "content": message["content"]}]
    results, calls, content = [], [], []
    for block in message["content"]:
        match block:
            case {"type": "tool_result"}:
                given = block.get("content") or ""
                result = list(map(_to_chat_part, given)) if isinstance(given, list) else given
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result})
            case {"type": "tool_use"}:
                calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
            case _:
                content.append(_to_chat_part(block))
    rest = {"role": message["role"], "content": content, "tool_calls": calls}
    return [*results, rest] if content or calls or not results else results


def _to_chat_part(block: Any) -> Any:
    """Translates an image. Text and thinking are read as they are, and any other block is refused later."""
    match block:
        case {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            return {"type": "image_url", "image_url": f"data:{media_type};base64,{data}"}
        case {"type": "image"}:
            raise InputError("an image's source must have the type base64. covey reads no file and fetches nothing.")
    return block


def _to_chat_tool(tool: Any) -> Json:
    if not (isinstance(tool, dict) and "input_schema" in tool):
        raise InputError(f"covey hosts no tools, so each needs an `input_schema`, unlike {short_repr(tool)}.")
    function = {"name": tool.get("name"), "description": tool.get("description"), "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}
