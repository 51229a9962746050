"""Moving what only the update needs off the device, to leave room for sampling."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from covey.model.references import ReferenceSnapshot
from covey.model.weights import Weights
from covey.training.learner import Learner


@contextmanager
def offload_to_host(weights: Weights, learner: Learner | None, with_model: bool) -> Iterator[None]:
    """Keeps the master weights, and any learner's optimiser state and reference, in host memory for a while."""
    held = list(weights.masters.tensors)
    if learner:
        held += [
            value for tensor in weights.masters.tensors for value in learner.optimizer.param_state(tensor).values()
        ]
        if isinstance(learner.reference, ReferenceSnapshot):
            held += learner.reference.values.values()
    moved = [t for t in held if isinstance(t, Tensor) and not isinstance(t, nn.Parameter)]
    # A quantised base stays: its scales are held apart from it.
    homes = {
        t: t.device for t in (*moved, *(weights.model.parameters() if with_model and not weights.quantize else ()))
    }
    try:
        for tensor in homes:
            tensor.data = tensor.data.to("cpu", copy=True)
        yield
    finally:
        for tensor, device in homes.items():
            tensor.data = tensor.data.to(device)
