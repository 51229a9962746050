"""OpenAI's /v1/chat/completions."""

import json
from collections.abc import Iterator, Sequence

from covey.rollout.conversation.request import Turn
from covey.rollout.endpoint.api_call import ChoicesCall
from covey.rollout.endpoint.chat_body import Json, without_nulls


class ChatCompletionsCall(ChoicesCall):
    """A chat completion request and its response."""

    def _to_chat_keys(self, keys: Json) -> Json:
        return self._context.chat_defaults | without_nulls(keys, "store")

    def response(self, turns: Sequence[Turn]) -> Json:
        choices = [self._finish_fields(at, turn) | {"message": _message(turn)} for at, turn in enumerate(turns)]
        return self._header("chat.completion") | {"choices": choices, "usage": self._usage(turns)}

    def first_events(self) -> Iterator[Json]:
        return (self._chunk(at, {"role": "assistant", "content": ""}) for at in range(self.request.n))

    def new_events(self) -> Iterator[Json]:
        return (self._chunk(at, {kind: text}) for at, kind, text in self._new_text())

    def last_events(self, turns: Sequence[Turn]) -> Iterator[Json]:
        for at, turn in enumerate(turns):
            reasoning, content = self._unsent_text(at, turn)
            if reasoning:
                yield self._chunk(at, {"reasoning_content": reasoning})
            delta: Json = {"content": content}
            if calls := _message(turn).get("tool_calls"):
                delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
            yield self._chunk(at, delta, self._finish_fields(at, turn))
        if self._streams_usage:
            yield self._header("chat.completion.chunk") | {"choices": [], "usage": self._usage(turns)}

    def _header(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self._serial}", "created": self._created, "model": self.model, "object": kind}

    def _chunk(self, at: int, delta: Json, finish_fields: Json | None = None) -> Json:
        choice = (finish_fields or {"index": at, "finish_reason": None}) | {"delta": delta}
        return self._header("chat.completion.chunk") | {"choices": [choice]}


def _message(turn: Turn) -> Json:
    """The reply as OpenAI spells it, with each tool call's arguments as JSON text."""
    if "tool_calls" not in turn.message:
        return turn.message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in turn.message["tool_calls"]
    ]
    return turn.message | {"content": turn.message["content"] or None, "tool_calls": calls}
