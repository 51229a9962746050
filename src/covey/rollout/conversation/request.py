"""A chat request to the policy, and the turn that answers it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey import parts
from covey.chat.messages import normalize_messages, normalize_tool
from covey.chat.tool_schemas import tool_schema
from covey.engines.base import Completion, Sampling
from covey.errors import InputError, short_repr
from covey.records import Media, Message, Reply, Row

Tools = Sequence[Callable[..., Any] | Mapping[str, Any]]


@dataclass(frozen=True)
class ChatRequest:
    """A request for the assistant's next message, from an episode or from the HTTP endpoint."""

    messages: list[Message]
    sampling: Sampling
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str = "auto"  # or none, required, or a function's name after "="
    one_call: bool = False  # later calls in a reply are left out of its message
    template_args: dict[str, Any] = field(default_factory=dict)
    n: int = 1
    top_logprobs: int = 0
    seed: int | None = None
    reply_prefix: tuple[int, ...] = ()  # the ids of the reply so far, which the model continues
    separates_reasoning: bool = True  # if false, the reply's message has the reasoning within its content
    raw_prompt: str | tuple[int, ...] | None = None  # text or ids that the model reads in place of the messages

    @property
    def row(self) -> Row:
        """The request as the chat template takes it."""
        return {"prompt": self.messages, "tools": self.tools, "chat_template_kwargs": self.template_args}

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"


@dataclass(frozen=True)
class Turn:
    """One sampled reply to a request, as ids, as a parsed `Reply` and as a message."""

    request: ChatRequest
    context: tuple[int, ...]  # the ids that the completion follows
    completion: Completion
    message: Message
    reply: Reply
    text: str  # the reasoning and the final text together, without the parsed tool calls
    media: Media | None = None  # of `context`


def build_chat_request(defaults: Sampling, messages: Any, tools: Tools, overrides: Mapping[str, Any]) -> ChatRequest:
    """Builds a request from a caller's messages, tools (functions or schemas) and keys of `sampling`."""
    sampling = defaults
    if overrides:
        sampling = parts.build(Sampling, parts.dump(defaults, Sampling) | dict(overrides), "sampling")
    schemas = [tool_schema(tool) if callable(tool) else normalize_tool(tool, strict=True) for tool in tools]
    return ChatRequest(parse_messages(messages), sampling, schemas)


def parse_messages(given: Any) -> list[Message]:
    """Copies a text, or messages in OpenAI's or transformers' spelling, as messages in transformers' spelling."""
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(given, Sequence) or not given:
        raise InputError(f"messages must be a list with at least one message, not {short_repr(given)}.")
    if isinstance(given[0], str):
        raise InputError("messages holds text. If that is a row's prompt, `data.chat: true` makes it a message.")
    return normalize_messages(given, strict=True)
