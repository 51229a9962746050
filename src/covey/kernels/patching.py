"""Changing a module's behaviour for a while, and leaving it as it was."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

ForwardPatches = Mapping[nn.Module, Callable[..., Any]]

# Held while any model runs. Some patches are process-wide, and under `lag` a reward's model runs on another thread.
MODEL_LOCK = threading.RLock()


@contextmanager
def patch_forwards(forwards: ForwardPatches) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in before.items():
            if original is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = original


@contextmanager
def attention_named(config: Any, name: str) -> Iterator[None]:
    before, config._attn_implementation_internal = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def checkpointed_layers(model: nn.Module) -> ForwardPatches:
    """Gradient checkpointing. That of transformers acts only in training mode, which would switch dropout on."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return {layer: partial(_recomputed, layer.forward) for layer in layers}


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
