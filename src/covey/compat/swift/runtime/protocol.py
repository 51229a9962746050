"""ms-swift's request and response types, which plugins receive and return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from covey.errors import InputError
from covey.records import Message

if TYPE_CHECKING:
    from covey.engines.base import Completion

Messages = list[Message]

SAME_IN_SAMPLING = ("max_tokens", "temperature", "top_p", "min_p", "repetition_penalty")
_UNSUPPORTED = (
    *("num_beams", "best_of", "length_penalty", "presence_penalty", "frequency_penalty"),
    *("stream", "top_logprobs", "prompt_logprobs"),
)


@dataclass
class InferRequest:
    """A conversation to answer, with its media and tools."""

    messages: Messages
    images: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    tools: list[Any] | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def remove_response(messages: Messages) -> Any:
        """Removes a closing assistant message from the list, and returns its content."""
        return messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None


@dataclass
class RolloutInferRequest(InferRequest):
    """A scheduler's request, with the row's other columns and the trajectory's id."""

    data_dict: dict[str, Any] = field(default_factory=dict)
    uuid: str | None = None


@dataclass
class RequestConfig:
    """The sampling settings of a request."""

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

    def sampling_keys(self) -> dict[str, Any]:
        """Returns what it sets as keys of a run's `sampling`, and refuses what covey's engines lack."""
        for name in _UNSUPPORTED:
            if getattr(self, name) not in (None, getattr(RequestConfig, name)):
                raise InputError(f"a plugin sets RequestConfig.{name}, which covey's engines lack. Leave it out.")
        keys = {name: getattr(self, name) for name in SAME_IN_SAMPLING}
        keys |= {"stop": self.stop or None, "regex": self.structured_outputs_regex}
        keys = {name: value for name, value in keys.items() if value is not None}
        return keys if self.top_k is None else keys | {"top_k": self.top_k if self.top_k > 0 else None}


@dataclass
class Function:
    """The name and arguments of a tool call."""

    name: str
    arguments: str  # JSON


@dataclass
class ChatCompletionMessageToolCall:
    """A tool call in a reply."""

    function: Function
    type: str = "function"
    id: str = ""


@dataclass
class ChatMessage:
    """A reply's text and tool calls."""

    role: str
    content: str
    tool_calls: list[ChatCompletionMessageToolCall] | None = None


@dataclass
class ChatCompletionResponseChoice:
    """One completion, with its ids and logprobs."""

    index: int
    message: ChatMessage
    finish_reason: str | None
    logprobs: dict[str, list[dict[str, Any]]] | None = None
    token_ids: list[int] | None = None


@dataclass
class UsageInfo:
    """The token counts of a response."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class ChatCompletionResponse:
    """The completions for one request."""

    model: str
    choices: list[ChatCompletionResponseChoice]
    usage: UsageInfo
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid4().hex}")
    prompt_token_ids: list[int] | None = None


@dataclass(kw_only=True)
class RolloutOutput:
    """What a scheduler's `run` returns: the conversation, and which of its ids to train on."""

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


def build_response(model: str, prompt: Sequence[int], completions: Sequence["Completion"]) -> ChatCompletionResponse:
    """Builds the response that has one choice for each of a prompt's completions."""
    choices = []
    for index, completion in enumerate(completions):
        message, ids = ChatMessage("assistant", completion.text), list(completion.tokens)
        logprobs = {"content": [{"logprob": logprob} for logprob in completion.logprobs]}
        choices.append(ChatCompletionResponseChoice(index, message, completion.finish, logprobs, ids))
    sampled = sum(len(completion.tokens) for completion in completions)
    usage = UsageInfo(len(prompt), sampled, len(prompt) + sampled)
    return ChatCompletionResponse(model, choices, usage, prompt_token_ids=list(prompt))


def request_fields(request: InferRequest | dict[str, Any]) -> dict[str, Any]:
    """Returns a request's fields as a dict. Plugins pass either a request or a row."""
    return request if isinstance(request, dict) else vars(request)
