"""ART's small records, and the type names that scripts use in annotations."""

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
    """The `config` of `model.train`. Other keys are kept, and checked with the other options when training starts."""

    learning_rate: float = 5e-6
    kl_penalty_coef: float = 0.0
    grad_accumulation_sequences: int | None = None


@dataclass(frozen=True)
class TrainResult:
    """What `backend.train` returns."""

    step: int
    metrics: dict[str, float]
    checkpoint_path: str | None = None


LocalTrainResult = TrainResult
