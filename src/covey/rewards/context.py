"""What the built-in rewards need from a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from covey.records import Message

if TYPE_CHECKING:  # reward workers import this, and must start quickly
    import torch


@dataclass(frozen=True)
class ChatReply:
    """A chat model's answer to one conversation."""

    text: str = ""
    failure: str | None = None  # why the text is absent or incomplete
    is_error: bool = False  # the server gave no chat completion


Chat = Callable[[Sequence[list[Message]]], list[ChatReply]]


@dataclass(frozen=True)
class RewardContext:
    """The run's settings that built-in rewards read, and its means of running a local chat model."""

    max_tokens: int  # the run's longest completion
    device: "torch.device"
    dtype: "torch.dtype"
    # Takes a model's name and the longest reply. The result answers conversations greedily. The name is checked at
    # once; the weights load on first use.
    local_chat: Callable[[str, int], Chat]
