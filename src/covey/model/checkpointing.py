"""Gradient checkpointing: recomputing as many layers in the backward pass as a micro-batch needs to fit."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from covey.kernels.patching import patch_forwards

_INPUT_SHARE = 1 / 16  # of a layer's activations: its input, which is kept even if the layer is recomputed


@dataclass
class Checkpointing:
    """A model's layers, and the tokens for which all their activations fit in memory.

    transformers' own checkpointing needs training mode, which turns dropout on.
    """

    layers: list[nn.Module]  # of the text decoder
    tower_layers: list[nn.Module] = field(default_factory=list)  # all recomputed if any of `layers` is
    max_tokens: float = math.inf  # 0: every layer is always recomputed

    @classmethod
    def from_model(cls, model: Any) -> "Checkpointing":
        """Finds the layers that can be recomputed. None is, until `max_tokens` is lowered."""
        found = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        in_decoder = set(model.get_decoder().modules()) & set(found) or set(found)  # some call their head `decoder`
        return cls([each for each in found if each in in_decoder], [each for each in found if each not in in_decoder])

    @property
    def least_share(self) -> float:
        """The share of all activations that remains if every layer is recomputed: their inputs, and one layer's."""
        return min(_INPUT_SHARE + 1 / len(self.layers), 1) if self.layers else 1

    def count_recomputed(self, tokens: int) -> int:
        """Returns how many layers a pass over that many tokens must recompute."""
        if tokens <= self.max_tokens:
            return 0
        kept = int(max(self.max_tokens / tokens - self.least_share, 0) * len(self.layers))
        return len(self.layers) - kept

    def applied(self, tokens: int) -> AbstractContextManager[None]:
        """Checkpoints a forward pass of that many tokens. The last layers are kept, since they are freed first."""
        count = self.count_recomputed(tokens)
        layers = [*self.tower_layers, *self.layers[:count]] if count else []
        return patch_forwards({layer: partial(_run_checkpointed, layer.forward) for layer in layers})


def _run_checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
