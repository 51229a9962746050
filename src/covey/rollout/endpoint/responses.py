"""OpenAI's /v1/responses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from covey import parts
from covey.errors import InputError, short_repr
from covey.rollout.conversation.request import Turn
from covey.rollout.endpoint.api_call import ApiContext, ApiError
from covey.rollout.endpoint.blocks import Block, BlocksCall, reply_blocks
from covey.rollout.endpoint.chat_body import Json, drop_unsupported, split_common_keys, without_nulls
from covey.rollout.endpoint.response_store import StoredResponse

_UNSUPPORTED_UNLESS = {
    **dict.fromkeys(("conversation", "prompt", "moderation")),
    **{"background": False, "truncation": "disabled", "top_logprobs": 0, "context_management": []},
}
_IGNORED_KEYS = ("max_tool_calls", "stream_options")  # the first limits only hosted tools
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_ID_PREFIXES = {"reasoning_content": "rs", "content": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning_content": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


@dataclass(frozen=True)
class _Reasoning:
    effort: str | None = None
    summary: str | None = None  # no effect: the reasoning is given whole
    generate_summary: str | None = None
    context: Literal["auto"] | None = None


@dataclass(frozen=True)
class _Text:
    format: Any = None
    verbosity: str | None = None


@dataclass(frozen=True)
class _Body:
    """The keys of a request for a response, apart from those of every API."""

    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Any = None
    tools: tuple[Any, ...] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    text: _Text = field(default_factory=_Text)
    include: tuple[Literal["reasoning.encrypted_content"], ...] = ()  # no effect: the reasoning is in clear text
    chat_template_kwargs: Any = None


class ResponsesCall(BlocksCall):
    """A request for a response, and that response."""

    def __init__(self, keys: Json, context: ApiContext) -> None:
        super().__init__(keys, context)
        self._sequence_numbers = count()

    def _to_chat_keys(self, keys: Json) -> Json:
        common, own = split_common_keys(drop_unsupported(without_nulls(keys, *_IGNORED_KEYS), _UNSUPPORTED_UNLESS))
        body = self._own = parts.build(_Body, own)
        self._items = self._collect_items(body)
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        choice, form = body.tool_choice, body.text.format
        chat = {
            "messages": [*system, *map(_without_bookkeeping, self._items)],
            "max_tokens": body.max_output_tokens,
            "tools": list(map(_to_chat_tool, body.tools)),
            "tool_choice": {"function": choice} if _type_of(choice) == "function" else choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "response_format": {"type": "json_schema", "json_schema": form}
            if _type_of(form) == "json_schema"
            else form,
            "reasoning_effort": body.reasoning.effort,
            "verbosity": body.text.verbosity,
            "chat_template_kwargs": body.chat_template_kwargs,
        }
        return common | without_nulls(chat)

    def _collect_items(self, body: _Body) -> list[Json]:
        """Returns the items of the previous response and those before it, and then the request's own."""
        given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or []
        if not isinstance(given, list) or not (given or body.previous_response_id):
            raise InputError(f"input must be some text or a list of items, not {short_repr(body.input)}.")
        earlier = []
        if body.previous_response_id:
            previous = self._context.responses.get(body.previous_response_id)
            earlier = [*previous.input, *previous.response["output"]]
        return [*earlier, *map(self._resolve_item, given)]

    def _resolve_item(self, item: Any) -> Json:
        """Checks an item's type, and replaces a reference with the item of a stored response that it names."""
        match item:
            case {"type": "item_reference", "id": str(item_id)} if item_id.count("_") == 2:
                stored = self._context.responses.get(f"resp_{item_id.split('_')[1]}")
                if found := next((each for each in stored.response["output"] if each["id"] == item_id), None):
                    return dict(found)
            case dict() if (item.get("type") or "message") in _ITEM_TYPES:
                return item
        kinds = ", ".join(_ITEM_TYPES)
        raise InputError(f"an item must be a {kinds} or a reference to one of covey's, not {short_repr(item)}.")

    def response(self, turns: Sequence[Turn]) -> Json:
        (turn,) = turns
        prompt, completion = len(turn.context), len(turn.completion.tokens)
        is_cut = turn.completion.finish == "length" and "tool_calls" not in turn.message
        status = "incomplete" if is_cut else "completed"
        response = self._unfinished_response() | {
            # The agents SDK raises on an incomplete response, and an episode's cut reply is still to be scored.
            "status": "completed" if self._context.is_episode else status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(index, block, status) for index, block in enumerate(reply_blocks(turn))],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": completion,
                "output_tokens_details": {"reasoning_tokens": turn.reply.reasoning_tokens},
                "total_tokens": prompt + completion,
            },
        }
        if self._own.store:
            self._context.responses.add(StoredResponse(self._items, response))
        return response

    def first_events(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._unfinished_response()}

    def error_event(self, error: ApiError) -> Json:
        # OpenAI's client raises only for the key `error`, while the API's own event has the fields beside `type`.
        return {"type": "error", "code": error.code, "message": error.message, "param": None} | self.error_body(error)

    def format_events(self, events: Iterable[Json]) -> str:
        return super().format_events(event | {"sequence_number": next(self._sequence_numbers)} for event in events)

    def _start_block(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(index, block, "in_progress")
        empty = item if block.kind == "call" else item | {"content": []}
        yield {"type": "response.output_item.added", "output_index": index, "item": empty}
        if block.kind != "call":
            yield self._event("content_part.added", index, block) | {"part": item["content"][0]}

    def _extend_block(self, index: int, block: Block) -> Json:
        return self._event(f"{_EVENT_NAMES[block.kind]}.delta", index, block) | {"delta": block.text}

    def _end_block(self, index: int, block: Block) -> Iterator[Json]:
        item, done = (
            self._item(index, block, "completed"),
            self._event(f"{_EVENT_NAMES[block.kind]}.done", index, block),
        )
        if block.kind == "call":
            yield done | {"name": block.name, "arguments": block.text}
        else:
            yield done | {"text": block.text}
            yield self._event("content_part.done", index, block) | {"part": item["content"][0]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def _end_reply(self, turn: Turn) -> Iterator[Json]:
        response = self.response([turn])
        yield {"type": f"response.{response['status']}", "response": response}

    def _event(self, name: str, index: int, block: Block) -> Json:
        event: Json = {"type": f"response.{name}", "item_id": self._item_id(index, block), "output_index": index}
        if block.kind != "call":
            event["content_index"] = 0
        return event | {"logprobs": []} if name.startswith("output_text") else event

    def _item_id(self, index: int, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._serial}_{index}"

    def _item(self, index: int, block: Block, status: str) -> Json:
        item = {"id": self._item_id(index, block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "content":
            text = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [text]}
        return item | {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": block.text}]}

    def _unfinished_response(self) -> Json:
        body, sampling = self._own, self.request.sampling
        return {
            "id": f"resp_{self._serial}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "output": [],
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "tools": list(body.tools),
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_output_tokens": sampling.max_tokens,
        }


def _type_of(value: Any) -> Any:
    return value.get("type") if isinstance(value, dict) else None


def _without_bookkeeping(item: Json) -> Json:
    """Leaves out a message's id and status, which a chat template could otherwise show."""
    return {"role": item["role"], "content": item.get("content")} if "role" in item else item


def _to_chat_tool(tool: Any) -> Json:
    if _type_of(tool) != "function":
        raise InputError(f"covey hosts no tools, so each must have the type `function`, unlike {short_repr(tool)}.")
    return {"type": "function", "function": {key: tool.get(key) for key in ("name", "description", "parameters")}}
