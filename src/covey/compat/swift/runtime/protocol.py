"""The records that plugins are handed, and hand back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from covey.errors import InputError
from covey.records import Message

if TYPE_CHECKING:
    from covey.engines.base import Completion

Messages = list[Message]

_SAME_IN_SAMPLING = ("max_tokens", "temperature", "top_p", "min_p", "repetition_penalty")
_UNSUPPORTED = (
    *("num_beams", "best_of", "length_penalty", "presence_penalty", "frequency_penalty"),
    *("stream", "top_logprobs", "prompt_logprobs"),
)


@dataclass
class InferRequest:
    messages: Messages
    images: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    tools: list[Any] | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def remove_response(messages: Messages) -> Any:
        """Takes a closing assistant message off the list, and returns its content."""
        return messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None


@dataclass
class RolloutInferRequest(InferRequest):
    data_dict: dict[str, Any] = field(default_factory=dict)
    uuid: str | None = None


@dataclass
class RequestConfig:
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    num_beams: int = 1
    stop: list[str] | None = field(default_factory=list)
    seed: int | None = None
    stream: bool = False
    logprobs: bool = False  # a choice always has them, and its ids
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    length_penalty: float = 1.0
    return_details: bool = False
    structured_outputs_regex: str | None = None

    def sampling(self) -> dict[str, Any]:
        """What it sets, as keys of a run's `sampling`."""
        for name in _UNSUPPORTED:
            if getattr(self, name) not in (None, getattr(RequestConfig, name)):
                raise InputError(f"a plugin sets RequestConfig.{name}, which covey's engines lack. Leave it out.")
        keys = {name: getattr(self, name) for name in _SAME_IN_SAMPLING}
        keys |= {"stop": self.stop or None, "regex": self.structured_outputs_regex}
        keys = {name: value for name, value in keys.items() if value is not None}
        return keys if self.top_k is None else keys | {"top_k": self.top_k if self.top_k > 0 else None}


@dataclass
class Function:
    name: str
    arguments: str  # JSON


@dataclass
class ChatCompletionMessageToolCall:
    function: Function
    type: str = "function"
    id: str = ""


@dataclass
class ChatMessage:
    role: str
    content: str
    tool_calls: list[ChatCompletionMessageToolCall] | None = None


@dataclass
class ChatCompletionResponseChoice:
    index: int
    message: ChatMessage
    finish_reason: str | None
    logprobs: dict[str, list[dict[str, Any]]] | None = None
    token_ids: list[int] | None = None

    @classmethod
    def of(cls, index: int, text: str, completion: Completion) -> ChatCompletionResponseChoice:
        logprobs = {"content": [{"logprob": logprob} for logprob in completion.logprobs]}
        return cls(index, ChatMessage("assistant", text), completion.finish, logprobs, list(completion.tokens))


@dataclass
class UsageInfo:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class ChatCompletionResponse:
    model: str
    choices: list[ChatCompletionResponseChoice]
    usage: UsageInfo
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid4().hex}")
    prompt_token_ids: list[int] | None = None

    @classmethod
    def of(
        cls, model: str, prompt: tuple[int, ...], choices: list[ChatCompletionResponseChoice]
    ) -> ChatCompletionResponse:
        drawn = sum(len(choice.token_ids or ()) for choice in choices)
        return cls(model, choices, UsageInfo(len(prompt), drawn, len(prompt) + drawn), prompt_token_ids=list(prompt))


@dataclass(kw_only=True)
class RolloutOutput:
    response: ChatCompletionResponse
    messages: Messages | None = None
    # These three hold one list for each assistant message.
    response_token_ids: list[Any] = field(default_factory=list)
    response_loss_mask: list[Any] = field(default_factory=list)
    rollout_logprobs: list[Any] = field(default_factory=list)
    rollout_infos: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("response_token_ids", "response_loss_mask", "rollout_logprobs"):
            given = list(getattr(self, name) or ())
            setattr(self, name, [given] if given and isinstance(given[0], int | float) else given)


def fields_of(request: InferRequest | dict[str, Any]) -> dict[str, Any]:
    """Plugins pass a request or a row alike."""
    return request if isinstance(request, dict) else vars(request)
