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

from covey.background import fulfil
from covey.data.template import Template
from covey.engines.base import Completion, Request, Sampling
from covey.engines.draft import Vocabulary
from covey.engines.forced_calls import forced_call
from covey.engines.orders import Order
from covey.errors import InputError, LimitReached
from covey.records import Message
from covey.rollout.chat.history import Context, History
from covey.rollout.chat.question import Question, Turn
from covey.rollout.parsing import parse_sampled

MOST_CHARACTERS = 64  # to a token; a longer text is refused without encoding it


@dataclass(frozen=True)
class Desk:
    """What all conversations with one engine share."""

    name: str  # of the model
    template: Template
    vocabulary: Vocabulary
    sampling: Sampling  # where a question does not say
    context: int  # the longest sequence
    appends: bool
    template_args: dict[str, Any]
    place: Callable[[list[Order]], None] = lambda _: None
    pending: set[Future[list[Turn]]] = field(default_factory=set)


class Stream(Protocol):
    """Follows the replies to a question while they are sampled."""

    def begin(self, question: Question, prompt: tuple[int, ...]) -> None:
        """Takes the question as it goes to the engine, and its ids."""

    def drew(self, choice: int, token: int) -> None:
        """Takes the index of a reply, and its next token."""


class Conversation:
    """Any number of them, in fact: it tells them apart by their messages. Nothing is kept for training."""

    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self._history = History(desk.template, desk.vocabulary, desk.appends)

    @property
    def template_args(self) -> dict[str, Any]:
        return self.desk.template_args

    def ask(self, question: Question, stream: Stream | None = None) -> Future[list[Turn]]:
        """Cancelling the future withdraws the question."""
        desk, question = self.desk, replace(question, template_args=self.template_args | question.template_args)
        question = replace(question, messages=self._history.with_omitted_reasoning(question.row)["prompt"])
        if (ends := self._end_strings(question)) and not question.sampling.ignore_eos:
            stop = tuple(dict.fromkeys((*question.sampling.stop, *ends)))
            question = replace(question, sampling=replace(question.sampling, stop=stop))
        call = forced_call(desk.template, question.tools, question.tool_choice, question.one_call)
        desk.vocabulary.guide(call.sampling(question.sampling) if call else question.sampling)
        context = self.context(question)
        tokens = (*context.tokens, *question.begun)
        requests = [
            replace(each, call=call, may_call=question.reads_calls) for each in self._requests(question, tokens)
        ]
        if stream:
            stream.begin(question, context.tokens)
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
                fulfil(future, turns)

        def failed(error: Exception) -> None:
            with suppress(InvalidStateError):  # it was cancelled, or another of its choices failed first
                future.set_exception(error)

        def ended(finished: Future[list[Turn]]) -> None:
            desk.pending.discard(finished)
            for order in orders:
                order.is_withdrawn = True
            orders.clear()  # they refer to the future, and the cycle would keep the messages until a full collection

        orders = [
            Order(request, done=partial(done, at), drew=partial(stream.drew, at) if stream else None, failed=failed)
            for at, request in enumerate(requests)
        ]
        desk.pending.add(future)
        future.add_done_callback(ended)
        desk.place(list(orders))
        return future

    def restate(self, question: Question, text: str, ids: Sequence[int]) -> None:
        """Where a later question shows `text` as the reply to this one, the model will read these ids."""
        context = self.context(question)
        self._history.remember(context, (*context.tokens, *ids), {"role": "assistant", "content": text})

    def context(self, question: Question) -> Context:
        row = self._history.with_omitted_reasoning(question.row)
        text = self._history.render(row)
        if len(text) > MOST_CHARACTERS * self.desk.context:
            raise self._too_long()
        return self._history.context(row, text, self._pictured(question))

    def _end_strings(self, question: Question) -> tuple[str, ...]:
        """What ends a turn although it is no end token."""
        template, end = self.desk.template, self.desk.template.replies.call_end
        if end and question.reads_calls and template.ids(end)[-1] not in self.desk.vocabulary.end_tokens:
            return (*template.end_strings, end)
        return template.end_strings

    def _pictured(self, question: Question) -> tuple[int, ...] | None:
        """The ids of the opening, if the question has images."""
        if any(isinstance(message["content"], list) for message in question.messages):
            raise InputError("images can only come from a row of the data, at the start of an episode.")
        return None

    def _requests(self, question: Question, tokens: tuple[int, ...]) -> list[Request]:
        if (room := self.desk.context - len(tokens)) < 1:
            raise self._too_long()
        sampling = replace(question.sampling, max_tokens=min(question.sampling.max_tokens, room))
        seed = secrets.randbits(63) if question.seed is None else question.seed % 2**64
        return [Request(tokens, sampling, (seed, at), alternatives=question.alternatives) for at in range(question.n)]

    def _too_long(self) -> LimitReached:
        return LimitReached(f"The messages do not fit in the context of {self.desk.context} tokens.")

    def _answered(self, turns: list[Turn]) -> None:
        pass

    def _turn(self, question: Question, prompt: tuple[int, ...], completion: Completion) -> Turn:
        desk, context = self.desk, (*prompt, *question.begun)
        tools = question.tools if question.reads_calls else ()
        ids = completion.tokens
        reply = parse_sampled(desk.template, desk.vocabulary, prompt, ids, question.sampling, tools, question.begun)
        text = desk.vocabulary.text(list(question.begun)) + completion.text
        if reply.tool_calls:
            reasoning = desk.vocabulary.text([*question.begun, *ids][: reply.reasoning_tokens])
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
