"""Temporary changes to a model, each of which is undone when its context ends."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

ForwardPatches = Mapping[nn.Module, Callable[..., Any]]

# Held while any model runs. Some patches are process-wide, and under `lag` a reward's model runs on another thread.
MODEL_LOCK = threading.RLock()


@contextmanager
def patch_attribute(name: str, values: Mapping[Any, Any]) -> Iterator[None]:
    """Sets the attribute `name` of each key of `values` to its value."""
    originals = {owner: vars(owner).get(name) for owner in values}
    for owner, value in values.items():
        vars(owner)[name] = value
    try:
        yield
    finally:
        for owner, original in originals.items():
            if original is None:
                del vars(owner)[name]
            else:
                vars(owner)[name] = original


patch_forwards = partial(patch_attribute, "forward")


@contextmanager
def patch_attention(model: Any, name: str) -> Iterator[None]:
    """Makes the model's text layers use the attention function that is registered with transformers as `name`."""
    config = model.config.get_text_config()
    original, config._attn_implementation_internal = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation_internal = original
