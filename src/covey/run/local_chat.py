"""A second model that only answers, for rewards that ask a judge."""

from collections.abc import Sequence
from functools import cached_property

import torch

from covey.data.template import Template
from covey.engines.base import Engine, Request, Sampling
from covey.engines.builtin import BuiltinEngine
from covey.engines.draft import Vocabulary
from covey.errors import InputError
from covey.model.loading import Blueprint
from covey.model.network import Network
from covey.model.patching import TURN
from covey.model.weights import Setup, Weights
from covey.records import Message


class LocalChat:
    def __init__(self, device: torch.device, dtype: torch.dtype, name: str, max_tokens: int) -> None:
        self._blueprint, self._device, self._dtype = Blueprint.of(name), device, dtype
        self._sampling = Sampling(max_tokens=max_tokens, temperature=0)
        if not self._blueprint.tokenizer.chat_template:
            raise InputError(f"{name} has no chat template, so it cannot act as a judge.")

    def __call__(self, conversations: Sequence[list[Message]]) -> list[str | None]:
        template, context = Template(self._blueprint.tokenizer), self._blueprint.context
        prompts = [template.encode({"prompt": messages}) for messages in conversations]
        fitting = [p for p in dict.fromkeys(prompts) if not context or len(p) + self._sampling.max_tokens <= context]
        with TURN:
            replies = self._engine.sample([Request(prompt, self._sampling, (0,)) for prompt in fitting])
        texts = {prompt: reply.text for prompt, reply in zip(fitting, replies, strict=True)}
        return [texts.get(prompt) for prompt in prompts]

    @cached_property
    def _engine(self) -> Engine:
        model = Weights(self._blueprint, Setup(self._device, self._dtype), trainable=False).model
        network = Network.of(model, self._blueprint.tokenizer, self._device, self._dtype)
        return BuiltinEngine(network, Vocabulary.of(self._blueprint))
