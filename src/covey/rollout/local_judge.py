"""A judge model that runs in the trainer's process, for rewards that ask one."""

from collections.abc import Sequence
from functools import cached_property

import torch

from covey.chat.template import Template
from covey.engines.base import Engine, Request, Sampling
from covey.engines.builtin.engine import BuiltinEngine
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError
from covey.kernels.patching import MODEL_LOCK
from covey.model.loading import ModelSpec
from covey.model.runner import ModelRunner
from covey.model.weights import Weights, WeightsConfig
from covey.records import Message
from covey.rewards.context import ChatReply
from covey.rewards.replies import attach_reply
from covey.rollout.parsing import parse_sampled


class LocalJudge:
    """Answers conversations greedily with the built-in engine. The weights load on first use."""

    def __init__(self, device: torch.device, dtype: torch.dtype, name: str, max_tokens: int) -> None:
        self._spec, self._device, self._dtype, self._max_tokens = ModelSpec.resolve(name), device, dtype, max_tokens
        if not self._spec.tokenizer.chat_template:
            raise InputError(f"{name} has no chat template, so it cannot act as a judge.")
        self._template, self._vocabulary = Template(self._spec.tokenizer), Vocabulary.from_spec(self._spec)

    def __call__(self, conversations: Sequence[list[Message]]) -> list[ChatReply]:
        prompts = [self._template.encode({"prompt": messages}) for messages in conversations]
        fitting = [prompt for prompt in dict.fromkeys(prompts) if self._room(prompt) > 0]
        requests = [Request(prompt, Sampling(max_tokens=self._room(prompt), temperature=0), (0,)) for prompt in fitting]
        with MODEL_LOCK:
            completions = self._engine.generate(requests)
        replies = dict.fromkeys(prompts, ChatReply(failure="the conversation is too long for the judge's context"))
        for prompt, request, completion in zip(fitting, requests, completions, strict=True):
            limit = "its `max_tokens`" if self._room(prompt) == self._max_tokens else "the end of its context"
            failure = f"the judge's reply was cut off at {limit}" if completion.finish == "length" else None
            reply = parse_sampled(self._template, self._vocabulary, prompt, completion.tokens, request.sampling)
            replies[prompt] = ChatReply(attach_reply(completion.text, reply), failure)
        return [replies[prompt] for prompt in prompts]

    def _room(self, prompt: Sequence[int]) -> int:
        """Returns the most tokens that a reply to the prompt can have."""
        context = self._spec.max_model_len
        return min(self._max_tokens, context - len(prompt)) if context else self._max_tokens

    @cached_property
    def _engine(self) -> Engine:
        model = Weights(self._spec, WeightsConfig(self._device, self._dtype), trainable=False).model
        runner = ModelRunner.build(model, self._spec.tokenizer, self._device, self._dtype)
        return BuiltinEngine(runner, self._vocabulary)
