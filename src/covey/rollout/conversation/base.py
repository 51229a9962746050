"""Putting questions to an engine, from any thread."""

import copy
import secrets
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from covey.background import run_into_future
from covey.chat.template import Template
from covey.engines.base import Completion, Request, Sampling
from covey.engines.forced_calls import build_forced_call
from covey.engines.request_queue import PendingRequest
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError, LimitReached
from covey.records import Message
from covey.rollout.conversation.history import EncodedPrompt, TokenHistory
from covey.rollout.conversation.request import ChatRequest, Turn
from covey.rollout.parsing import parse_sampled

MAX_CHARS_PER_TOKEN = 64  # to a token; a longer text is refused without encoding it


@dataclass(frozen=True)
class ChatContext:
    """What all conversations with one engine share."""

    model_name: str  # of the model
    template: Template
    vocabulary: Vocabulary
    sampling: Sampling  # where a question does not say
    max_model_len: int  # the longest sequence
    append_only: bool
    template_args: dict[str, Any]
    submit: Callable[[list[PendingRequest]], None] = lambda _: None
    pending: set[Future[list[Turn]]] = field(default_factory=set)


class Stream(Protocol):
    """Follows the replies to a question while they are sampled."""

    def on_start(self, question: ChatRequest, prompt: tuple[int, ...]) -> None:
        """Takes the question as it goes to the engine, and its ids."""

    def on_token(self, choice: int, token: int) -> None:
        """Takes the index of a reply, and its next token."""


class Conversation:
    """Any number of them, in fact: it tells them apart by their messages. Nothing is kept for training."""

    def __init__(self, chat_context: ChatContext) -> None:
        self.chat_context = chat_context
        self._history = TokenHistory(chat_context.template, chat_context.vocabulary, chat_context.append_only)

    @property
    def template_args(self) -> dict[str, Any]:
        return self.chat_context.template_args

    def submit(self, question: ChatRequest, stream: Stream | None = None) -> Future[list[Turn]]:
        """Cancelling the future withdraws the question."""
        chat_context, question = (
            self.chat_context,
            replace(question, template_args=self.template_args | question.template_args),
        )
        question = replace(question, messages=self._history.restore_reasoning(question.row)["prompt"])
        if (ends := self._end_strings(question)) and not question.sampling.ignore_eos:
            stop = tuple(dict.fromkeys((*question.sampling.stop, *ends)))
            question = replace(question, sampling=replace(question.sampling, stop=stop))
        call = build_forced_call(chat_context.template, question.tools, question.tool_choice, question.one_call)
        chat_context.vocabulary.build_matcher(call.sampling(question.sampling) if call else question.sampling)
        context = self.encode(question)
        tokens = (*context.tokens, *question.reply_prefix)
        requests = [
            replace(each, call=call, may_call=question.may_call_tools) for each in self._requests(question, tokens)
        ]
        if stream:
            stream.on_start(question, context.tokens)
        future, completions = Future[list[Turn]](), dict[int, Completion]()

        def turns() -> list[Turn]:
            made = [self._turn(question, context.tokens, completions[index]) for index in range(question.n)]
            for turn in made:
                self._history.remember(context, (*tokens, *turn.completion.tokens), turn.message)
            self._answered(made)
            return made

        def done(index: int, completion: Completion) -> None:
            completions[index] = completion
            if len(completions) == question.n and not future.done():
                run_into_future(future, turns)

        def failed(error: Exception) -> None:
            with suppress(InvalidStateError):  # it was cancelled, or another of its choices failed first
                future.set_exception(error)

        def ended(finished: Future[list[Turn]]) -> None:
            chat_context.pending.discard(finished)
            for order in orders:
                order.is_withdrawn = True
            orders.clear()  # they refer to the future, and the cycle would keep the messages until a full collection

        orders = [
            PendingRequest(
                request, done=partial(done, at), drew=partial(stream.on_token, at) if stream else None, failed=failed
            )
            for at, request in enumerate(requests)
        ]
        chat_context.pending.add(future)
        future.add_done_callback(ended)
        chat_context.submit(list(orders))
        return future

    def set_reply_ids(self, question: ChatRequest, text: str, ids: Sequence[int]) -> None:
        """Where a later question shows `text` as the reply to this one, the model will read these ids."""
        context = self.encode(question)
        self._history.remember(context, (*context.tokens, *ids), {"role": "assistant", "content": text})

    def encode(self, question: ChatRequest) -> EncodedPrompt:
        row = self._history.restore_reasoning(question.row)
        text = self._history.render(row)
        if len(text) > MAX_CHARS_PER_TOKEN * self.chat_context.max_model_len:
            raise self._too_long()
        return self._history.encode(row, text, self._pictured(question))

    def _end_strings(self, question: ChatRequest) -> tuple[str, ...]:
        """What ends a turn although it is no end token."""
        template, end = self.chat_context.template, self.chat_context.template.parser.call_end
        if (
            end
            and question.may_call_tools
            and template.tokenize(end)[-1] not in self.chat_context.vocabulary.end_tokens
        ):
            return (*template.end_strings, end)
        return template.end_strings

    def _pictured(self, question: ChatRequest) -> tuple[int, ...] | None:
        """The ids of the opening, if the question has images."""
        if any(isinstance(message["content"], list) for message in question.messages):
            raise InputError("images can only come from a row of the data, at the start of an episode.")
        return None

    def _requests(self, question: ChatRequest, tokens: tuple[int, ...]) -> list[Request]:
        if (room := self.chat_context.max_model_len - len(tokens)) < 1:
            raise self._too_long()
        sampling = replace(question.sampling, max_tokens=min(question.sampling.max_tokens, room))
        seed = secrets.randbits(63) if question.seed is None else question.seed % 2**64
        return [Request(tokens, sampling, (seed, at), top_logprobs=question.top_logprobs) for at in range(question.n)]

    def _too_long(self) -> LimitReached:
        return LimitReached(f"The messages do not fit in the context of {self.chat_context.max_model_len} tokens.")

    def _answered(self, turns: list[Turn]) -> None:
        pass

    def _turn(self, question: ChatRequest, prompt: tuple[int, ...], completion: Completion) -> Turn:
        chat_context, context = self.chat_context, (*prompt, *question.reply_prefix)
        tools = question.tools if question.may_call_tools else ()
        ids = completion.tokens
        reply = parse_sampled(
            chat_context.template, chat_context.vocabulary, prompt, ids, question.sampling, tools, question.reply_prefix
        )
        text = chat_context.vocabulary.decode(list(question.reply_prefix)) + completion.text
        if reply.tool_calls:
            reasoning = chat_context.vocabulary.decode([*question.reply_prefix, *ids][: reply.reasoning_tokens])
            rest = text.removeprefix(reasoning)
            text = (reasoning + rest.removesuffix(rest.lstrip()) + reply.text).strip()
        message: Message = {"role": "assistant", "content": reply.text if question.separates_reasoning else text}
        if question.separates_reasoning and reply.reasoning is not None:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            # Some templates show the ids, so they must not vary from run to run; Mistral's take nine characters.
            serial = zlib.crc32(repr((context, completion.tokens)).encode())
            message["tool_calls"] = [
                {"id": f"c{(serial + at) % 2**32:08x}", "type": "function", "function": call}
                for at, call in enumerate(copy.deepcopy(reply.tool_calls[: 1 if question.one_call else None]))
            ]
        return Turn(question, context, completion, message, reply, text)
