"""OpenAI's /v1/completions, whose prompt goes to the model without a chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Annotated, Any

from annotated_types import Le

from covey import parts
from covey.chat.replies import start_of_unfinished
from covey.errors import InputError, short_repr
from covey.parts import CountOrZero
from covey.rollout.conversation.raw_history import completion_text
from covey.rollout.conversation.request import Turn
from covey.rollout.endpoint.api_call import ApiContext, ChoicesCall
from covey.rollout.endpoint.chat_body import Json, drop_unsupported, split_common_keys

_UNSUPPORTED_UNLESS = {
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "add_special_tokens": True,
    "skip_special_tokens": False,
}


@dataclass(frozen=True)
class _Body:
    """The keys of a completion request, apart from those of every API."""

    prompt: Any
    logprobs: Annotated[CountOrZero, Le(20)] | None = None
    n: Any = None
    stream_options: Any = None
    return_token_ids: Any = None
    return_tokens_as_token_ids: Any = None


class CompletionsCall(ChoicesCall):
    """A completion request and its response. Rewards and logs see its prompt as a user's message."""

    def __init__(self, keys: Json, context: ApiContext) -> None:
        super().__init__(keys, context)
        self.request = replace(self.request, raw_prompt=self._raw_prompt)

    def _to_chat_keys(self, keys: Json) -> Json:
        common, own = split_common_keys(drop_unsupported(keys, _UNSUPPORTED_UNLESS))
        body, context = parts.build(_Body, own), self._context.chat_context
        text = self._raw_prompt = _parse_prompt(body.prompt, context.vocabulary.size)
        if not isinstance(text, str):  # a longer prompt will be refused
            text = context.vocabulary.decode(list(text[: context.max_model_len]), special=True)
        logprobs = {"logprobs": body.logprobs is not None, "top_logprobs": body.logprobs}
        return common | own | logprobs | {"prompt": None, "messages": text}

    def response(self, turns: Sequence[Turn]) -> Json:
        choices = [self._finish_fields(at, turn) | {"text": self._text(turn)} for at, turn in enumerate(turns)]
        return self._with_header(choices) | {"usage": self._usage(turns)}

    def new_events(self) -> Iterator[Json]:
        for at, _, text in self._new_text():
            yield self._with_header([{"index": at, "finish_reason": None, "logprobs": None, "text": text}])

    def last_events(self, turns: Sequence[Turn]) -> Iterator[Json]:
        for at, turn in enumerate(turns):
            rest = self._text(turn).removeprefix(self._sent[at]["content"])
            yield self._with_header([self._finish_fields(at, turn) | {"text": rest}])
        if self._streams_usage:
            yield self._with_header([]) | {"usage": self._usage(turns)}

    def _with_header(self, choices: list[Json]) -> Json:
        header = {"id": f"cmpl-{self._serial}", "created": self._created, "model": self.model}
        return header | {"object": "text_completion", "choices": choices}

    def _text(self, turn: Turn) -> str:
        vocabulary = self._context.chat_context.vocabulary
        return completion_text(vocabulary, turn.context, turn.completion.tokens, turn.request.sampling)

    def _parse_partial(self, tokens: list[int]) -> tuple[str, str]:
        vocabulary, sampling = self._context.chat_context.vocabulary, self.request.sampling
        text = completion_text(vocabulary, self._prompt, tokens, sampling).rstrip("\ufffd")
        return "", text[: start_of_unfinished(text, sampling.stop)]

    def _finish_fields(self, at: int, turn: Turn) -> Json:
        fields = super()._finish_fields(at, turn)
        if self.body.logprobs:
            entries, decode = fields["logprobs"]["content"], self._context.chat_context.vocabulary.decode
            lengths = (len(decode([token], special=True)) for token in turn.completion.tokens[:-1])
            fields["logprobs"] = {
                "tokens": [entry["token"] for entry in entries],
                "token_logprobs": [entry["logprob"] for entry in entries],
                "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
                "text_offset": list(accumulate(lengths, initial=0)),
            }
        return fields


def _parse_prompt(prompt: Any, vocabulary_size: int) -> str | tuple[int, ...]:
    """Reads a text or a list of token ids, which may be the only item of a list."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise InputError(f"prompt is a list of {len(prompt)} prompts. Send each in a request of its own.")
        prompt = prompt[0]
    if isinstance(prompt, str) and prompt:
        return prompt
    if (
        isinstance(prompt, list)
        and prompt
        and all(type(each) is int and 0 <= each < vocabulary_size for each in prompt)
    ):
        return tuple(prompt)
    raise InputError(f"prompt must be some text, or token ids below {vocabulary_size}, not {short_repr(prompt)}.")
