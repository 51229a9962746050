"""What an engine's settings do, and what they are told of the run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from covey.engines.base import Engine, Sampling
from covey.engines.draft import Vocabulary
from covey.model.loading import Blueprint
from covey.model.network import Network
from covey.model.weights import Weights
from covey.parallel.ranks import Ranks


@dataclass(frozen=True)
class Site:
    """All that is known before the weights load."""

    blueprint: Blueprint
    preprocessor: Any
    vocabulary: Vocabulary
    sampling: Sampling  # that of training
    longest: int  # a prompt and its completion, in tokens
    longest_episode: int  # which a shorter context only ends sooner
    has_adapter: bool
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks
    folder: Path
    has_pictured_turns: bool = False  # episodes that open with images


@dataclass(frozen=True)
class Terms:
    """What the run must allow for."""

    why_no_logprobs: str | None = None
    cautions: tuple[str, ...] = ()


@dataclass(frozen=True)
class EngineSettings(ABC):
    runs_the_model: ClassVar[bool] = False  # the trainer's own, which must then be whole and on the device
    is_local: ClassVar[bool] = True

    def terms(self, site: Site) -> Terms:
        """Refuses a run that the engine cannot serve."""
        return Terms()

    def memory(self, device: torch.device, weights: int) -> tuple[int, int]:
        """The bytes that it takes from the trainer's device while it samples, and in between."""
        return 0, 0

    @abstractmethod
    def start(self, site: Site, weights: Weights, network: Network) -> Engine: ...
