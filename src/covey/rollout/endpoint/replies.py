"""Turns in the shapes of OpenAI's chat API."""

import json
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from covey.errors import InputError
from covey.rollout.conversation.base import ChatContext
from covey.rollout.conversation.request import ChatRequest, Turn
from covey.rollout.endpoint.requests import Asked

Json = dict[str, Any]


class Writer:
    """Writes the response to one request, whole or as a stream."""

    def __init__(self, chat_context: ChatContext, asked: Asked, question: ChatRequest) -> None:
        self._desk, self._asked, self._question = chat_context, asked, question
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = asked.model or chat_context.model_name
        self._prompt: tuple[int, ...] = ()
        self._drawn: list[list[int]] = [[] for _ in range(question.n)]
        self._parsed = [0] * question.n  # how many of each choice's tokens have been looked at
        self._sent = [{"reasoning_content": "", "content": ""} for _ in range(question.n)]

    def on_start(self, question: ChatRequest, prompt: tuple[int, ...]) -> None:
        """Notes what the replies follow, which decides whether they start inside the reasoning."""
        self._question, self._prompt = question, prompt

    def on_token(self, choice: int, token: int) -> None:
        """Notes a choice's next token, for the stream."""
        self._drawn[choice].append(token)

    def whole(self, turns: Sequence[Turn]) -> Json:
        choices = [self._ending(at, turn) | {"message": _message(turn)} for at, turn in enumerate(turns)]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": _usage(turns)}

    def first_chunks(self) -> Iterator[Json]:
        return (self._chunk(at, {"role": "assistant", "content": ""}) for at in range(self._question.n))

    def new_chunks(self) -> Iterator[Json]:
        question, parser = self._question, self._desk.template.parser
        tools = question.tools if question.may_call_tools else ()
        for at, tokens in enumerate(map(list, self._drawn)):
            if len(tokens) == self._parsed[at]:
                continue
            self._parsed[at], sent = len(tokens), self._sent[at]
            reasoning, text = parser.parse_partial(self._prompt, tokens, question.sampling.stop, tools)
            for key, settled in (("reasoning_content", reasoning), ("content", text)):
                if settled != sent[key] and settled.startswith(sent[key]):
                    yield self._chunk(at, {key: settled.removeprefix(sent[key])})
                    sent[key] = settled

    def last_chunks(self, turns: Sequence[Turn]) -> Iterator[Json]:
        for at, turn in enumerate(turns):
            if reasoning := (turn.reply.reasoning or "").removeprefix(self._sent[at]["reasoning_content"]):
                yield self._chunk(at, {"reasoning_content": reasoning})
            content, sent = turn.message["content"], self._sent[at]["content"]
            delta = {"content": content.removeprefix(sent if content.startswith(sent) else sent.lstrip())}
            if calls := _message(turn).get("tool_calls"):
                delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
            yield self._chunk(at, delta, self._ending(at, turn))
        if (self._asked.stream_options or {}).get("include_usage"):
            yield self._head | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(turns)}

    def _chunk(self, at: int, delta: Json, ending: Json | None = None) -> Json:
        choice = (ending or {"index": at, "finish_reason": None}) | {"delta": delta}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _ending(self, at: int, turn: Turn) -> Json:
        completion = turn.completion
        reason = "tool_calls" if "tool_calls" in turn.message else completion.finish
        ending: Json = {"index": at, "finish_reason": reason, "logprobs": None}
        if self._asked.logprobs:
            if any(map(math.isnan, completion.logprobs)):
                raise InputError("With these sampling settings, the engine has no log-probs to give.")
            others = completion.top_logprobs or [{}] * len(completion.tokens)
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in rivals.items()]}
                for token, logprob, rivals in zip(completion.tokens, completion.logprobs, others, strict=True)
            ]
            ending["logprobs"] = {"content": entries}
        if self._asked.return_token_ids:
            ending |= {"prompt_token_ids": turn.context, "token_ids": completion.tokens}
            ending |= {"forced_tokens": sorted(completion.forced)}
            ending |= {"temperature": turn.request.sampling.temperature, "weight_version": completion.version}
        return ending

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._desk.vocabulary.decode([token], special=True)
        name = f"token_id:{token}" if self._asked.return_tokens_as_token_ids else text
        return {
            "token": name,
            "logprob": max(logprob, -9999.0),
            "bytes": None if "\ufffd" in text else list(text.encode()),
        }


def error(message: str, status: int, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _message(turn: Turn) -> Json:
    if "tool_calls" not in turn.message:
        return turn.message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in turn.message["tool_calls"]
    ]
    return turn.message | {"content": turn.message["content"] or None, "tool_calls": calls}


def _usage(turns: Sequence[Turn]) -> Json:
    read, written = len(turns[0].context), sum(len(turn.completion.tokens) for turn in turns)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "completion_tokens_details": {"reasoning_tokens": sum(turn.reply.reasoning_tokens for turn in turns)},
    }
