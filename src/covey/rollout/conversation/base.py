"""Submitting chat requests to an engine from any thread, and parsing its completions into turns."""

import copy
import secrets
import zlib
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from covey.background import run_into_future
from covey.chat.template import Template
from covey.engines.base import Completion, PendingRequest, Request, Sampling
from covey.engines.forced_calls import build_forced_call
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError, LimitReached
from covey.records import ImageInput, Message, Row
from covey.rollout.conversation.history import EncodedPrompt, Encoding, TokenHistory
from covey.rollout.conversation.images import image_parts, message_images, read_images
from covey.rollout.conversation.raw_history import RawHistory
from covey.rollout.conversation.request import ChatRequest, Turn
from covey.rollout.parsing import parse_sampled

MAX_CHARS_PER_TOKEN = 64  # a text that is too long even at this rate is refused without encoding it


@dataclass(frozen=True)
class ChatContext:
    """What all conversations with one engine share. `EpisodeRunner` or `Service` connects it to the engine."""

    model_name: str
    template: Template
    vocabulary: Vocabulary
    sampling: Sampling  # the defaults of a request
    max_model_len: int
    append_only: bool  # as under `history: append`
    template_args: dict[str, Any]
    max_images: int = 0  # in one conversation
    why_no_images: str | None = None  # besides a row's own
    submit: Callable[[list[PendingRequest]], None] = lambda _: None
    abort: Callable[[list[PendingRequest]], None] = lambda _: None
    pending: set[Future[list[Turn]]] = field(default_factory=set)

    def cancel_pending(self) -> None:
        """Cancels every chat request that has not been answered."""
        for future in list(self.pending):
            future.cancel()


class Stream(Protocol):
    """Receives the replies to a chat request while they are sampled."""

    def on_start(self, request: ChatRequest, prompt: tuple[int, ...], /) -> None:
        """Takes the request as it goes to the engine, and its token ids."""

    def on_token(self, choice: int, token: int, /) -> None:
        """Takes the index of a reply, and its next token."""


class Conversation:
    """Answers chat requests without recording them. A request that extends an earlier one reuses its token ids."""

    def __init__(self, chat_context: ChatContext) -> None:
        self.chat_context = chat_context
        self._history = TokenHistory(chat_context.template, chat_context.vocabulary, chat_context.append_only)
        self._raw_history = RawHistory(chat_context.template, chat_context.vocabulary, chat_context.append_only)

    @property
    def template_args(self) -> dict[str, Any]:
        return self.chat_context.template_args

    def submit(self, request: ChatRequest, stream: Stream | None = None) -> Future[list[Turn]]:
        """Submits a chat request, and returns the future of its `n` turns. Cancelling that aborts the request."""
        context, request = self.chat_context, self._with_defaults(request)
        call = build_forced_call(context.template, request.tools, request.tool_choice, request.one_call)
        context.vocabulary.build_matcher(call.sampling(request.sampling) if call else request.sampling)  # checks it
        prompt = self.encode(request)
        tokens = (*prompt.tokens, *request.reply_prefix)
        choices = self._build_requests(request, tokens)
        choices = [
            replace(choice, media=prompt.media, call=call, may_call=request.may_call_tools) for choice in choices
        ]
        if stream:
            stream.on_start(request, prompt.tokens)
        future, completions = Future[list[Turn]](), dict[int, Completion]()

        def build_turns() -> list[Turn]:
            turns = [self._build_turn(request, prompt, completions[index]) for index in range(request.n)]
            for turn in turns:
                if request.raw_prompt is None:
                    self._history.remember(prompt, (*tokens, *turn.completion.tokens), turn.message)
                else:
                    self._raw_history.remember(turn)
            self._record(turns)
            return turns

        def on_done(index: int, completion: Completion) -> None:
            completions[index] = completion
            if len(completions) == request.n and not future.done():
                run_into_future(future, build_turns)

        def on_error(error: Exception) -> None:
            with suppress(InvalidStateError):  # it was cancelled, or another of its choices failed first
                future.set_exception(error)

        def clean_up(finished: Future[list[Turn]]) -> None:
            context.pending.discard(finished)
            context.abort(submitted)
            submitted.clear()  # they refer to the future, and the cycle would keep the messages until a full collection

        submitted = [
            PendingRequest(choice, partial(on_done, at), partial(stream.on_token, at) if stream else None, on_error)
            for at, choice in enumerate(choices)
        ]
        context.pending.add(future)
        future.add_done_callback(clean_up)
        context.submit(list(submitted))
        return future

    def set_reply_ids(self, request: ChatRequest, text: str, ids: Sequence[int]) -> None:
        """Makes the model read these ids wherever a later request shows `text` as the reply to this one."""
        prompt = self.encode(request)
        self._history.remember(prompt, (*prompt.tokens, *ids), {"role": "assistant", "content": text})

    def encode(self, request: ChatRequest) -> EncodedPrompt:
        """Renders and tokenises the request's messages, reusing the sampled ids of earlier replies."""
        if request.raw_prompt is not None:
            self._check_length(request.raw_prompt)
            return EncodedPrompt(self._raw_history.encode(request.raw_prompt))
        row = self._history.restore_reasoning(self.with_images_read(request).row)
        self._check_length(text := self._history.render(row))
        return self._history.encode(row, text, self._known_encoding(row, text))

    def count_tokens(self, request: ChatRequest) -> int:
        """Returns the length of the prompt that `submit` would give the model."""
        return len(self.encode(self._with_defaults(request)).tokens)

    def with_images_read(self, request: ChatRequest) -> ChatRequest:
        """Returns the request with an `ImageInput` in each image part. Refuses images that the run cannot take."""
        context, count = self.chat_context, sum(1 for _ in image_parts(request.messages))
        if not count:
            return request
        if count > context.max_images:
            raise InputError(f"the messages have {count} images, and data.max_images is {context.max_images}.")
        messages = read_images(request.messages, self._row_images)
        if context.why_no_images and not set(message_images(messages)) <= set(self._row_images):
            raise InputError(f"the messages have an image, which this run cannot take: {context.why_no_images}")
        return replace(request, messages=messages)

    @property
    def _row_images(self) -> tuple[ImageInput, ...]:
        """The images of the row that the conversation is about."""
        return ()

    def _with_defaults(self, request: ChatRequest) -> ChatRequest:
        """Adds the template's arguments, the reasoning that a client left out, and the strings that end a turn."""
        request = replace(self.with_images_read(request), template_args=self.template_args | request.template_args)
        request = replace(request, messages=self._history.restore_reasoning(request.row)["prompt"])
        template, end_tokens = self.chat_context.template, self.chat_context.vocabulary.end_tokens
        ends, call_end = template.end_strings, template.parser.call_end
        if call_end and request.may_call_tools and template.tokenize(call_end)[-1] not in end_tokens:
            ends = (*ends, call_end)
        if not ends or request.sampling.ignore_eos:
            return request
        stop = tuple(dict.fromkeys((*request.sampling.stop, *ends)))
        return replace(request, sampling=replace(request.sampling, stop=stop))

    def _known_encoding(self, row: Row, text: str) -> Encoding | None:
        """Returns the encoding of a request that is rendered as `text`, if that need not be worked out."""
        return None

    def _build_requests(self, request: ChatRequest, tokens: tuple[int, ...]) -> list[Request]:
        if (room := self.chat_context.max_model_len - len(tokens)) < 1:
            raise self._too_long()
        sampling = replace(request.sampling, max_tokens=min(request.sampling.max_tokens, room))
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        return [Request(tokens, sampling, (seed, at), top_logprobs=request.top_logprobs) for at in range(request.n)]

    def _check_length(self, prompt: Sized) -> None:
        if len(prompt) > MAX_CHARS_PER_TOKEN * self.chat_context.max_model_len:
            raise self._too_long()

    def _too_long(self) -> LimitReached:
        return LimitReached(f"The messages do not fit in the context of {self.chat_context.max_model_len} tokens.")

    def _record(self, turns: list[Turn]) -> None:
        """Takes the turns of each answered request, for a subclass to keep."""

    def _build_turn(self, request: ChatRequest, encoded: EncodedPrompt, completion: Completion) -> Turn:
        template, vocabulary, prompt = self.chat_context.template, self.chat_context.vocabulary, encoded.tokens
        context, ids = (*prompt, *request.reply_prefix), completion.tokens
        tools = request.tools if request.may_call_tools else ()
        reply = parse_sampled(template, vocabulary, prompt, ids, request.sampling, tools, request.reply_prefix)
        text = vocabulary.decode(list(request.reply_prefix)) + completion.text
        if reply.tool_calls:
            reasoning = vocabulary.decode([*request.reply_prefix, *ids][: reply.reasoning_tokens])
            rest = text.removeprefix(reasoning)
            text = (reasoning + rest.removesuffix(rest.lstrip()) + reply.text).strip()
        message: Message = {"role": "assistant", "content": reply.text if request.separates_reasoning else text}
        if request.separates_reasoning and reply.reasoning is not None:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            # Some templates show the ids, so they must not vary from run to run; Mistral's take nine characters.
            serial = zlib.crc32(repr((context, completion.tokens)).encode())
            message["tool_calls"] = [
                {"id": f"c{(serial + at) % 2**32:08x}", "type": "function", "function": call}
                for at, call in enumerate(copy.deepcopy(reply.tool_calls[: 1 if request.one_call else None]))
            ]
        return Turn(request, context, completion, message, reply, text, encoded.media)
