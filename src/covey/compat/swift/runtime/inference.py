"""The template and the engine for a plugin's own model. Torch is imported late, since reward workers load this."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from covey import parts
from covey.chat import template as rendering
from covey.chat.messages import content_text, parse_messages
from covey.compat.swift.runtime import protocol
from covey.compat.swift.runtime.protocol import ChatCompletionResponse, InferRequest, RequestConfig
from covey.errors import InputError

if TYPE_CHECKING:
    from covey.engines.base import Engine, Sampling
    from covey.model.loading import ModelSpec
    from covey.rewards.builtin.reward_model import Classifier

_DEFAULT_MAX_TOKENS = 2048  # where a plugin sets no max_tokens


class Template:
    """The part of ms-swift's `Template` that plugins use: it turns conversations into a model's inputs."""

    def __init__(self, tokenizer: Any, classifier: "Classifier | None" = None) -> None:
        self.tokenizer = self.processor = tokenizer
        self._classifier, self._template = classifier, rendering.Template(tokenizer)

    def encode(self, inputs: InferRequest | dict[str, Any]) -> dict[str, Any]:
        """Returns `input_ids`: as they stand if the assistant speaks last, and otherwise as a prompt for its reply."""
        given = parse_messages(protocol.request_fields(inputs)["messages"])
        messages = [message | {"content": content_text(message["content"])} for message in given]
        if messages[-1]["role"] != "assistant":
            return {"input_ids": list(self._template.encode({"prompt": messages}))}
        escaped = self._template.controls.escape_messages(messages)
        if self.tokenizer.chat_template:
            ids = self._template.tokenize(self.tokenizer.apply_chat_template(escaped, tokenize=False))
        else:
            before, after = rendering.added_special_ids(self.tokenizer)
            ids = before + self._template.tokenize("\n\n".join(message["content"] for message in escaped)) + after
        limit = self._classifier and self._classifier.max_len
        return {"input_ids": ids[-limit:] if limit else ids}  # the completion, which is being scored, comes last

    def data_collator(self, batch: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Pads encoded conversations into `input_ids` and `attention_mask`, each [batch, length]."""
        if self._classifier:
            return self._classifier.pad([tuple(each["input_ids"]) for each in batch])
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        return dict(self.tokenizer.pad(list(batch), padding_side="left", return_tensors="pt"))


class TransformersEngine:
    """ms-swift's engine of that name, run by covey's built-in one. `model` is a loaded model or its name."""

    def __init__(
        self, model: Any, template: Template | None = None, max_batch_size: int = 0, torch_dtype: Any = None
    ) -> None:
        self._spec = resolve_spec(model, template and template.tokenizer)
        self._source, self._dtype, self.max_batch_size = model, torch_dtype, max_batch_size
        self.template = self.default_template = template or Template(self._spec.tokenizer)
        self.tokenizer = self.processor = self.template.tokenizer

    @classmethod
    def from_model_template(cls, model: Any, template: Template | None = None, max_batch_size: int = 0) -> Self:
        """Makes the engine as ms-swift 3.x does."""
        return cls(model, template, max_batch_size)

    @cached_property
    def model(self) -> Any:
        from covey.model.hardware import choose_device, choose_dtype

        if not isinstance(self._source, str):
            return self._source
        device = choose_device("auto")
        return load_chat_model(self._spec, device, self._dtype or choose_dtype("auto", device))

    def infer(
        self, infer_requests: Sequence[Any], request_config: RequestConfig | None = None, use_tqdm: bool | None = None
    ) -> list[ChatCompletionResponse]:
        """Samples `request_config.n` completions for each request."""
        from covey.engines.base import Request
        from covey.kernels.patching import MODEL_LOCK

        config = request_config or RequestConfig()
        prompts = [tuple(self.template.encode(request)["input_ids"]) for request in infer_requests]
        requests = [
            Request(prompt, self._sampling(config, prompt), (config.seed or 0, zlib.crc32(repr(prompt).encode()), at))
            for prompt in prompts
            for at in range(config.n)
        ]
        n, size = config.n, self.max_batch_size * config.n or len(requests) or 1
        with MODEL_LOCK:
            done = [each for i in range(0, len(requests), size) for each in self._engine.generate(requests[i:][:size])]
        name = self._spec.name
        return [protocol.build_response(name, prompt, done[i * n : (i + 1) * n]) for i, prompt in enumerate(prompts)]

    def _sampling(self, config: RequestConfig, prompt: tuple[int, ...]) -> "Sampling":
        """Fills what the plugin leaves out from the model's generation config, as ms-swift does."""
        from covey.engines.base import Sampling

        stored = self.model.generation_config
        defaults = RequestConfig(_DEFAULT_MAX_TOKENS, 0.0, repetition_penalty=stored.repetition_penalty)
        if stored.do_sample:
            defaults = replace(defaults, temperature=stored.temperature, top_k=stored.top_k, top_p=stored.top_p)
        sampling = parts.build(Sampling, defaults.sampling_keys() | config.sampling_keys(), "RequestConfig")
        max_len = self._spec.max_model_len
        if max_len and len(prompt) >= max_len:
            raise InputError(f"{self._spec.name} reads {max_len} tokens, but a plugin asks with {len(prompt)}.")
        return replace(sampling, max_tokens=min(sampling.max_tokens, max_len - len(prompt))) if max_len else sampling

    @cached_property
    def _engine(self) -> "Engine":
        from covey.engines.builtin.engine import BuiltinEngine
        from covey.engines.vocabulary import Vocabulary
        from covey.model.runner import ModelRunner

        runner = ModelRunner.build(self.model, self.tokenizer, self.model.device, self.model.dtype)
        return BuiltinEngine(runner, Vocabulary.from_spec(self._spec))


def load_chat_model(spec: "ModelSpec", device: Any, dtype: Any) -> Any:
    """Loads a model's weights, frozen."""
    from covey.model.weights import Weights, WeightsConfig

    return Weights(spec, WeightsConfig(device, dtype), trainable=False).model


def resolve_spec(model: Any, tokenizer: Any = None, remote_code: Any = False) -> "ModelSpec":
    """Reads a model's configuration and tokenizer, without its weights."""
    from covey.model.loading import ModelSpec

    return ModelSpec.resolve(model, tokenizer, bool(remote_code))
