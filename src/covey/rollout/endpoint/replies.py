"""Turns in the shapes of OpenAI's chat API."""

import json
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from covey.errors import InputError
from covey.rollout.chat.conversation import Desk
from covey.rollout.chat.question import Question, Turn
from covey.rollout.endpoint.requests import Asked

Json = dict[str, Any]


class Reply:
    def __init__(self, desk: Desk, asked: Asked, question: Question) -> None:
        self._desk, self._asked, self._question = desk, asked, question
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = asked.model or desk.name
        self._drawn: list[list[int]] = [[] for _ in range(question.n)]
        self._sent = [""] * question.n

    def drew(self, choice: int, token: int) -> None:
        """Notes a choice's next token, for the stream."""
        self._drawn[choice].append(token)

    def whole(self, turns: Sequence[Turn]) -> Json:
        choices = [self._ending(at, turn) | {"message": _message(turn)} for at, turn in enumerate(turns)]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": _usage(turns)}

    def first_chunks(self) -> Iterator[Json]:
        return (self._chunk(at, {"role": "assistant", "content": ""}) for at in range(self._question.n))

    def new_chunks(self) -> Iterator[Json]:
        for at, tokens in enumerate(self._drawn):
            if len(text := self._settled(list(tokens))) > len(self._sent[at]):
                yield self._chunk(at, {"content": text[len(self._sent[at]) :]})
                self._sent[at] = text

    def last_chunks(self, turns: Sequence[Turn]) -> Iterator[Json]:
        for at, turn in enumerate(turns):
            content, sent = turn.message["content"], self._sent[at]
            delta = {"content": content.removeprefix(sent if content.startswith(sent) else sent.lstrip())}
            if calls := _message(turn).get("tool_calls"):
                delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
            yield self._chunk(at, delta, self._ending(at, turn))
        if (self._asked.stream_options or {}).get("include_usage"):
            yield self._head | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(turns)}

    def _settled(self, tokens: list[int]) -> str:
        """The text that cannot turn out to be half a character, or the start of a stop string or a tool call."""
        question, vocabulary, calls = self._question, self._desk.vocabulary, self._desk.template.calls
        pending = [*question.sampling.stop, *([calls.marker] if calls and question.reads_calls else [])]
        if question.tool_choice not in ("auto", "none") or any(
            each in vocabulary.text(tokens, True) for each in pending
        ):
            return ""
        text = vocabulary.text(tokens)
        return text[: max(len(text) - max(map(len, pending), default=0), 0)].rstrip("\ufffd").rstrip()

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
            others = completion.alternatives or [{}] * len(completion.tokens)
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in rivals.items()]}
                for token, logprob, rivals in zip(completion.tokens, completion.logprobs, others, strict=True)
            ]
            ending["logprobs"] = {"content": entries}
        if self._asked.return_token_ids:
            ending |= {"prompt_token_ids": turn.context, "token_ids": completion.tokens}
            ending |= {"forced_tokens": sorted(completion.forced)}
            ending |= {"temperature": turn.question.sampling.temperature, "weight_version": completion.version}
        return ending

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._desk.vocabulary.text([token], special=True)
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
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
