"""One request to the policy, and one answer."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey import parts
from covey.data.messages import conversation, text_of
from covey.engines.base import Completion, Sampling
from covey.errors import InputError, brief, first_line
from covey.records import Message, Reply, Row
from covey.rollout.chat.signatures import described

Tools = Sequence[Callable[..., Any] | Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    sampling: Sampling
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str = "auto"  # or none, required, or a function's name after "="
    one_call: bool = False  # later calls in a reply are left out of its message
    template_args: dict[str, Any] = field(default_factory=dict)
    n: int = 1
    alternatives: int = 0
    seed: int | None = None
    begun: tuple[int, ...] = ()  # the ids of the reply so far, which the model continues

    @property
    def row(self) -> Row:
        return {"prompt": self.messages, "tools": self.tools, "chat_template_kwargs": self.template_args}

    @property
    def reads_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"


@dataclass(frozen=True)
class Turn:
    question: Question
    context: tuple[int, ...]
    completion: Completion
    message: Message
    reply: Reply
    fault: str | None = None  # why a tool call in it could not be read


def question_of(usual: Sampling, messages: Any, tools: Tools, sampling: Mapping[str, Any]) -> Question:
    own = parts.build(Sampling, parts.dump(usual, Sampling) | dict(sampling), "sampling") if sampling else usual
    return Question(messages_of(messages), own, list(map(_schema, tools)))


def messages_of(given: Any) -> list[Message]:
    """In transformers' spelling, from that or OpenAI's. Nothing in the result is shared with `given`."""
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(given, Sequence) or not given:
        raise InputError(f"messages must be a list with at least one message, not {brief(given)}.")
    if isinstance(given[0], str):
        raise InputError("messages holds text. If that is a row's prompt, `data.chat: true` makes it a message.")
    return list(map(_message, given))


def _schema(tool: Callable[..., Any] | Mapping[str, Any]) -> dict[str, Any]:
    if callable(tool):
        return described(tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError(f"a tool must be a function, or a schema with a name, not {brief(tool)}.")
    return {"type": "function", "function": dict(function)}


def _message(given: Any) -> Message:
    given = given.model_dump() if hasattr(given, "model_dump") else given
    (message,) = conversation(
        [{**given, "content": given.get("content") or ""} if isinstance(given, Mapping) else given]
    )
    if message["role"] not in _ROLES:
        raise InputError(f"a message's role must be one of {', '.join(_ROLES)}, not {brief(message['role'])}.")
    message["role"] = _ROLES[message["role"]]
    if isinstance(message["content"], list) and all(part["type"] == "text" for part in message["content"]):
        message["content"] = text_of(message["content"])
    if "tool_calls" in message:
        try:
            message["tool_calls"] = list(map(_call, message["tool_calls"]))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"a tool call needs a function's name and its arguments: {first_line(error)}") from None
    return message


def _call(given: Any) -> dict[str, Any]:
    given = given.model_dump() if hasattr(given, "model_dump") else given
    function = given.get("function", given)
    arguments = function.get("arguments") or {}
    arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    call = {"type": "function", "function": {"name": str(function["name"]), "arguments": dict(arguments)}}
    return ({"id": given["id"]} if given.get("id") else {}) | call
