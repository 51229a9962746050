"""What an engine's settings do, and what they are told of the run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from covey.engines.base import Engine, Sampling
from covey.engines.vocabulary import Vocabulary
from covey.model.loading import ModelSpec
from covey.model.runner import ModelRunner
from covey.model.weights import Weights
from covey.parallel.ranks import Ranks


@dataclass(frozen=True)
class EngineContext:
    """All that is known before the weights load."""

    spec: ModelSpec
    preprocessor: Any
    vocabulary: Vocabulary
    sampling: Sampling  # that of training
    max_len: int  # a prompt and its completion, in tokens
    max_episode_len: int  # which a shorter context only ends sooner
    has_adapter: bool
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks
    folder: Path
    has_image_episodes: bool = False  # episodes that open with images
    width: int | None = None  # how many sequences the memory plan lets the built-in engine decode at once


@dataclass(frozen=True)
class EngineLimits:
    """What the run must allow for."""

    why_no_logprobs: str | None = None
    cautions: tuple[str, ...] = ()


@dataclass(frozen=True)
class EngineSettings(ABC):
    shares_model: ClassVar[bool] = False  # the trainer's own, which must then be whole and on the device
    is_local: ClassVar[bool] = True

    def check(self, site: EngineContext) -> EngineLimits:
        """Refuses a run that the engine cannot serve."""
        return EngineLimits()

    def estimate_memory(self, device: torch.device, weights: int) -> tuple[int, int]:
        """The bytes that it takes from the trainer's device while it samples, and in between."""
        return 0, 0

    @abstractmethod
    def start(self, site: EngineContext, weights: Weights, runner: ModelRunner) -> Engine: ...
