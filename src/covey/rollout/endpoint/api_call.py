"""What the HTTP APIs share: each translates a request onto the chat path, and writes the reply in its own JSON."""

import json
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from covey.errors import InputError
from covey.rollout.conversation.base import ChatContext
from covey.rollout.conversation.request import ChatRequest, Turn
from covey.rollout.endpoint.chat_body import Json, parse_chat_body
from covey.rollout.endpoint.response_store import ResponseStore

TextKind = Literal["reasoning_content", "content"]


@dataclass(frozen=True)
class ApiContext:
    """What a request needs of the address that it was sent to."""

    chat_context: ChatContext
    chat_defaults: Json  # for keys that a chat completion request leaves out
    responses: ResponseStore
    is_episode: bool


@dataclass(frozen=True)
class ApiError:
    """A failed request's HTTP status, its message, and OpenAI's code for it."""

    status: int
    message: str
    code: str | None


class ApiCall(ABC):
    """One request to an API, and the writer of its response, whole or as events. It is that request's `Stream`."""

    end_of_stream: ClassVar = "data: [DONE]\n\n"

    def __init__(self, keys: Json, context: ApiContext) -> None:
        self._context, self._serial, self._created = context, secrets.token_hex(12), int(time.time())
        self.body, self.request = parse_chat_body(self._to_chat_keys(keys), context.chat_context)
        self.model = context.chat_context.model_name if self.body.model is None else self.body.model
        self._prompt: tuple[int, ...] = ()
        self._tokens: list[list[int]] = [[] for _ in range(self.request.n)]
        self._parsed = [0] * self.request.n  # how many of each choice's tokens have been parsed
        self._sent: list[dict[TextKind, str]] = [{"reasoning_content": "", "content": ""} for _ in self._tokens]

    @abstractmethod
    def _to_chat_keys(self, keys: Json) -> Json:
        """Translates the request into a chat completion request."""

    @abstractmethod
    def response(self, turns: Sequence[Turn]) -> Json:
        """The response to a request that is not streamed."""

    def first_events(self) -> Iterable[Json]:
        """The events that open a stream."""
        return ()

    @abstractmethod
    def new_events(self) -> Iterator[Json]:
        """The events for what has been sampled since the last."""

    @abstractmethod
    def last_events(self, turns: Sequence[Turn]) -> Iterator[Json]:
        """The rest of each finished reply, and the events that close a stream."""

    def format_events(self, events: Iterable[Json]) -> str:
        """Writes events in the format of server-sent events."""
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events)

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        """The body of a failed request's response."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}

    def error_event(self, error: ApiError) -> Json:
        """The event that ends a stream which has failed."""
        return self.error_body(error)

    def on_start(self, request: ChatRequest, prompt: tuple[int, ...]) -> None:
        """Keeps the prompt's ids, which decide whether the replies start inside the reasoning."""
        self.request, self._prompt = request, prompt

    def on_token(self, choice: int, token: int) -> None:
        """Keeps a choice's next token for `new_events`."""
        self._tokens[choice].append(token)

    def _new_text(self) -> Iterator[tuple[int, TextKind, str]]:
        """Yields each choice's reasoning and text that has not been sent yet, and that later tokens cannot change."""
        for at, tokens in enumerate(map(list, self._tokens)):  # copied, since the engine's thread appends to them
            if len(tokens) == self._parsed[at]:
                continue
            self._parsed[at], sent = len(tokens), self._sent[at]
            for kind, text in zip(sent, self._parse_partial(tokens), strict=True):
                if text != sent[kind] and text.startswith(sent[kind]):
                    yield at, kind, text.removeprefix(sent[kind])
                    sent[kind] = text

    def _parse_partial(self, tokens: list[int]) -> tuple[str, str]:
        """Returns as much of an unfinished reply's reasoning and text as can be sent."""
        request, parser = self.request, self._context.chat_context.template.parser
        tools = request.tools if request.may_call_tools else ()
        return parser.parse_partial(self._prompt, tokens, request.sampling.stop, tools)

    def _unsent_text(self, at: int, turn: Turn) -> tuple[str, str]:
        """Returns the rest of a finished reply's reasoning, and of its text."""
        content, sent = turn.message["content"], self._sent[at]["content"]
        reasoning = (turn.reply.reasoning or "").removeprefix(self._sent[at]["reasoning_content"])
        return reasoning, content.removeprefix(sent if content.startswith(sent) else sent.lstrip())


class ChoicesCall(ApiCall):
    """A call whose response is a list of `choices`, as in OpenAI's two completion APIs."""

    def _usage(self, turns: Sequence[Turn]) -> Json:
        prompt, completion = len(turns[0].context), sum(len(turn.completion.tokens) for turn in turns)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "completion_tokens_details": {"reasoning_tokens": sum(turn.reply.reasoning_tokens for turn in turns)},
        }

    def _finish_fields(self, at: int, turn: Turn) -> Json:
        """The fields of a choice that are known only once it has finished."""
        completion = turn.completion
        reason = "tool_calls" if "tool_calls" in turn.message else completion.finish
        fields: Json = {"index": at, "finish_reason": reason, "logprobs": None}
        if self.body.logprobs:
            if any(map(math.isnan, completion.logprobs)):
                raise InputError("With these sampling settings, the engine has no log-probs to give.")
            tops = completion.top_logprobs or [{}] * len(completion.tokens)
            entries = [
                self._logprob(token, logprob) | {"top_logprobs": [self._logprob(*pair) for pair in top.items()]}
                for token, logprob, top in zip(completion.tokens, completion.logprobs, tops, strict=True)
            ]
            fields["logprobs"] = {"content": entries}
        if self.body.return_token_ids:
            fields |= {"prompt_token_ids": turn.context, "token_ids": completion.tokens}
            fields |= {"forced_tokens": sorted(completion.forced)}
            fields |= {"temperature": turn.request.sampling.temperature, "weight_version": completion.version}
        return fields

    def _logprob(self, token: int, logprob: float) -> Json:
        text = self._context.chat_context.vocabulary.decode([token], special=True)
        name = f"token_id:{token}" if self.body.return_tokens_as_token_ids else text
        encoded = None if "\ufffd" in text else list(text.encode())  # None for part of a character
        return {"token": name, "logprob": max(logprob, -9999.0), "bytes": encoded}

    @property
    def _streams_usage(self) -> bool:
        return bool((self.body.stream_options or {}).get("include_usage"))
