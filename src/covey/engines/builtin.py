"""The built-in engine, which samples from the trainer's own weights."""

from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

import torch

from covey.engines.base import Engine, Progress
from covey.engines.batching import ContinuousBatch
from covey.engines.draft import Draft, Vocabulary
from covey.engines.orders import Orders
from covey.engines.setup import EngineSettings, Site
from covey.engines.stepping import PromptByPrompt
from covey.model.allocator import held_for_reuse
from covey.model.hardware import free_memory
from covey.model.network import Network
from covey.model.paths import Packed
from covey.model.weights import Weights
from covey.parts import Count

_WIDTH = {"cuda": 512, "mps": 64, "cpu": 64}
_SHARE_OF_FREE_MEMORY = 0.6


def usual_width(device: torch.device) -> int:
    return _WIDTH[device.type]


@dataclass(frozen=True)
class Builtin(EngineSettings):
    width: Count | None = None  # most sequences decoded at once; None suits the device

    runs_the_model: ClassVar[bool] = True

    def start(self, site: Site, weights: Weights, network: Network) -> "BuiltinEngine":
        return BuiltinEngine(network, site.vocabulary, self.width)


class BuiltinEngine(Engine):
    """The cache lives for one call of `serve`: it cannot outlive its weights, and the update gets its memory."""

    def __init__(self, network: Network, vocabulary: Vocabulary, width: int | None = None) -> None:
        self._network, self._vocabulary, self.width = network, vocabulary, width or usual_width(network.device)
        self._version = 0
        self._bytes_per_token = network.cache_bytes_per_token() if isinstance(network.path, Packed) else 0

    def load(self, version: int) -> None:
        self._version = version

    def describe(self) -> str:
        return f"built in, {self.width} sequences at a time"

    def serve(self, orders: Orders, progress: Progress) -> None:
        seen = 0
        with closing(self._batch(lasts=orders.is_open)) as batch:
            while not orders.are_over:
                with torch.no_grad(), self._network.path.running():  # let go while idle, for other models' sake
                    while (taken := orders.take()) or len(batch):
                        seen += len(taken)
                        batch.add([Draft(order, self._vocabulary, self._version) for order in taken])
                        batch.step()
                        progress((seen - len(batch) + sum(draft.progress for draft in batch)) / seen)
                if orders.is_open:
                    orders.wait()
                    progress(1)

    def _batch(self, lasts: bool) -> ContinuousBatch | PromptByPrompt:
        network, path = self._network, self._network.path
        if not isinstance(path, Packed):
            return PromptByPrompt(path, self._vocabulary, self.width, cached=network.why_not_cached is None)
        free = free_memory(path.device) + (held_for_reuse() if path.device.type == "cpu" else 0)
        most = int(free * _SHARE_OF_FREE_MEMORY) // self._bytes_per_token
        return ContinuousBatch(path, self._vocabulary, self.width, most, network.bursts, lasts)
