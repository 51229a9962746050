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
        held += [value for tensor in held for value in learner.optimizer.param_state(tensor).values()]
        if isinstance(learner.reference, ReferenceSnapshot):
            held += learner.reference.values.values()
    moved = [each for each in held if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
    if with_model and not weights.quantize:  # a quantised base stays, since its scales are held apart from it
        moved += weights.model.parameters()
    devices = {tensor: tensor.device for tensor in moved}
    try:
        for tensor in devices:
            tensor.data = tensor.data.to("cpu", copy=True)
        yield
    finally:
        for tensor, device in devices.items():
            tensor.data = tensor.data.to(device)
