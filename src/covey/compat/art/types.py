"""Small records, and the names that scripts use in annotations."""

from dataclasses import dataclass
from typing import Any

from openai.types.chat.chat_completion import Choice
from pydantic import BaseModel

Message = dict[str, Any]
MessageOrChoice = Message | Choice
Messages = list[Message]
MessagesAndChoices = list[MessageOrChoice]
Tools = list[dict[str, Any]]


class TrainConfig(BaseModel, extra="allow"):
    """Other keys are kept, and checked with the rest of the options when training starts."""

    learning_rate: float = 5e-6
    kl_penalty_coef: float = 0.0
    grad_accumulation_sequences: int | None = None


@dataclass(frozen=True)
class TrainResult:
    step: int
    metrics: dict[str, float]
    checkpoint_path: str | None = None


LocalTrainResult = TrainResult
