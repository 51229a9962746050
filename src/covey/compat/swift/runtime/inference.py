"""The template and the engine of a plugin's own model. Torch is imported late, since reward workers load this."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from covey import parts
from covey.chat import template as rendering
from covey.chat.messages import content_text, parse_messages
from covey.compat.swift.runtime.protocol import (
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    InferRequest,
    RequestConfig,
    fields_of,
)
from covey.errors import InputError

if TYPE_CHECKING:
    from covey.engines.base import Engine, Sampling
    from covey.model.loading import ModelSpec
    from covey.rewards.classifier import Classifier

_LONGEST_REPLY = 2048  # where a plugin sets no max_tokens


class Template:
    def __init__(self, tokenizer: Any, classifier: "Classifier | None" = None) -> None:
        self.tokenizer = self.processor = tokenizer
        self._classifier, self._template = classifier, rendering.Template(tokenizer)

    def encode(self, inputs: InferRequest | dict[str, Any]) -> dict[str, Any]:
        """A conversation that the assistant has closed is encoded as it stands; any other, for the next reply."""
        messages = [m | {"content": content_text(m["content"])} for m in parse_messages(fields_of(inputs)["messages"])]
        if messages[-1]["role"] != "assistant":
            return {"input_ids": list(self._template.encode({"prompt": messages}))}
        escaped = self._template.controls.escape_messages(messages)
        if self.tokenizer.chat_template:
            ids = self._template.tokenize(self.tokenizer.apply_chat_template(escaped, tokenize=False))
        else:
            before, after = rendering.added_special_ids(self.tokenizer)
            ids = before + self._template.tokenize("\n\n".join(message["content"] for message in escaped)) + after
        limit = self._classifier and self._classifier.context
        return {"input_ids": ids[-limit:] if limit else ids}  # the completion, which is being scored, comes last

    def data_collator(self, batch: Sequence[dict[str, Any]]) -> dict[str, Any]:
        if self._classifier:
            return self._classifier.padded([tuple(each["input_ids"]) for each in batch])
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        return dict(self.tokenizer.pad(list(batch), padding_side="left", return_tensors="pt"))


class TransformersEngine:
    """Answers with covey's own engine, on a loaded model or one that it loads."""

    def __init__(
        self, model: Any, template: Template | None = None, max_batch_size: int = 0, torch_dtype: Any = None
    ) -> None:
        from covey.model.loading import ModelSpec

        self._blueprint: ModelSpec = ModelSpec.resolve(model, template and template.tokenizer)
        self._source, self._dtype, self.max_batch_size = model, torch_dtype, max_batch_size
        self.template = self.default_template = template or Template(self._blueprint.tokenizer)
        self.tokenizer = self.processor = self.template.tokenizer

    @classmethod
    def from_model_template(cls, model: Any, template: Template | None = None, max_batch_size: int = 0) -> Self:
        return cls(model, template, max_batch_size)

    @cached_property
    def model(self) -> Any:
        from covey.model.hardware import choose_device, choose_dtype

        if not isinstance(self._source, str):
            return self._source
        device = choose_device("auto")
        return chat_model(self._blueprint, device, self._dtype or choose_dtype("auto", device))

    def infer(
        self, infer_requests: Sequence[Any], request_config: RequestConfig | None = None, use_tqdm: bool | None = None
    ) -> list[ChatCompletionResponse]:
        from covey.engines.base import Request
        from covey.kernels.patching import MODEL_LOCK

        config = request_config or RequestConfig()
        prompts = [tuple(self.template.encode(request)["input_ids"]) for request in infer_requests]
        requests = [
            Request(prompt, self._sampling(config, prompt), (config.seed or 0, zlib.crc32(repr(prompt).encode()), at))
            for prompt in prompts
            for at in range(config.n)
        ]
        size = self.max_batch_size * config.n or len(requests) or 1
        with MODEL_LOCK:
            done = [
                each for at in range(0, len(requests), size) for each in self._engine.generate(requests[at:][:size])
            ]
        choices = [ChatCompletionResponseChoice.of(at % config.n, each.text, each) for at, each in enumerate(done)]
        return [
            ChatCompletionResponse.of(self._blueprint.name, prompt, choices[at * config.n : (at + 1) * config.n])
            for at, prompt in enumerate(prompts)
        ]

    def _sampling(self, config: RequestConfig, prompt: tuple[int, ...]) -> "Sampling":
        """What the plugin leaves out is the model's own, as in ms-swift."""
        from covey.engines.base import Sampling

        own = self.model.generation_config
        usual = RequestConfig(_LONGEST_REPLY, 0.0, repetition_penalty=own.repetition_penalty)
        if own.do_sample:
            usual = replace(usual, temperature=own.temperature, top_k=own.top_k, top_p=own.top_p)
        sampling = parts.build(Sampling, usual.sampling() | config.sampling(), "RequestConfig")
        context = self._blueprint.max_model_len
        if context and len(prompt) >= context:
            raise InputError(f"{self._blueprint.name} reads {context} tokens, but a plugin asks with {len(prompt)}.")
        return replace(sampling, max_tokens=min(sampling.max_tokens, context - len(prompt))) if context else sampling

    @cached_property
    def _engine(self) -> "Engine":
        from covey.engines.builtin.engine import BuiltinEngine
        from covey.engines.vocabulary import Vocabulary
        from covey.model.runner import ModelRunner

        runner = ModelRunner.build(self.model, self.tokenizer, self.model.device, self.model.dtype)
        return BuiltinEngine(runner, Vocabulary.from_spec(self._blueprint))


def chat_model(spec: "ModelSpec", device: Any, dtype: Any) -> Any:
    from covey.model.weights import Weights, WeightsConfig

    return Weights(spec, WeightsConfig(device, dtype), trainable=False).model


def tokenizer_of(model: str, remote_code: bool) -> Any:
    from covey.model.loading import ModelSpec

    return ModelSpec.resolve(model, None, remote_code).tokenizer
