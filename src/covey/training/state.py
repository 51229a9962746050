"""What a checkpoint holds of a run in progress, and putting it back."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.errors import InputError
from covey.model.references import Snapshot
from covey.model.weights import Weights
from covey.parallel.ranks import Ranks
from covey.training.checkpoints import Checkpoint
from covey.training.update import Learner


@dataclass(frozen=True)
class State:
    weights: Weights
    learner: Learner
    ranks: Ranks

    def capture(self, generators: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        stepper, tensors = self.learner.stepper, named_weights(self.weights) | self._reference()
        numbers: dict[str, Any] = {}
        for name, tensor in zip(self.weights.names, self.weights.masters.tensors, strict=True):
            for slot, value in stepper.state_of(tensor).items():
                (tensors if isinstance(value, Tensor) else numbers)[f"optimizer/{name}/{slot}"] = value
        return tensors, {
            "optimizer": numbers,
            "schedule": stepper.position,
            "generators": self.ranks.gather(generators),
            "frozen": self.weights.frozen_checksum,
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        stepper, state, shapes = self.learner.stepper, checkpoint.state, checkpoint.shapes()
        check_fit(self.weights, checkpoint)
        # A KL term that is new since the checkpoint keeps the reference that it was given at the start.
        tensors = named_weights(self.weights) | {
            key: value for key, value in self._reference().items() if key in shapes
        }
        owners = dict(zip(self.weights.names, self.weights.masters.tensors, strict=True))
        for key, stored in shapes.items():
            if key.startswith("optimizer/"):
                owner, dtype = owners[key.split("/")[1]], stored.properties.dtype
                like_owner = stored.size == owner.shape  # and so sharded as it is
                tensors[key] = (
                    torch.empty_like(owner, dtype=dtype)
                    if like_owner
                    else torch.empty(stored.size, dtype=dtype, device=owner.device)
                )
        checkpoint.read_into(tensors, self.ranks)
        for key, value in (tensors | state["optimizer"]).items():
            kind, name, *slot = key.split("/")
            if kind == "optimizer":
                stepper.state_of(owners[name])[slot[0]] = value
        self.weights.masters.publish()
        stepper.position = state["schedule"]
        if self.ranks.rank < len(state["generators"]):
            _set_generators(state["generators"][self.ranks.rank])

    def _reference(self) -> dict[str, Tensor]:
        if not isinstance(reference := self.learner.reference, Snapshot):
            return {}
        return {
            f"reference/{name}": value
            for name, value in zip(self.weights.names, reference.values.values(), strict=True)
        }


def named_weights(weights: Weights) -> dict[str, Tensor]:
    return {
        f"weights/{name}": tensor.detach() for name, tensor in zip(weights.names, weights.masters.tensors, strict=True)
    }


def check_fit(weights: Weights, checkpoint: Checkpoint, with_frozen: bool = True) -> None:
    ours = {key: tuple(tensor.shape) for key, tensor in named_weights(weights).items()}
    stored = {key: tuple(entry.size) for key, entry in checkpoint.shapes().items() if key.startswith("weights/")}
    if differing := sorted(ours.items() ^ stored.items()):
        name = differing[0][0].removeprefix("weights/")
        raise InputError(f"model: it does not fit the checkpoint {checkpoint.folder}: they differ in {name}.")
    if with_frozen and checkpoint.state["frozen"] != weights.frozen_checksum:
        raise InputError(f"model: its frozen weights are not those that {checkpoint.folder} was trained with.")


def generators() -> dict[str, Any]:
    """covey's own draws are keyed, and need no state. These are for the user's code."""
    legacy: Any = np.random.get_state()
    return {
        "python": random.getstate()[1],
        "numpy": [legacy[1].tolist(), *legacy[2:]],
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }


def _set_generators(stored: dict[str, Any]) -> None:
    random.setstate((random.getstate()[0], tuple(stored["python"]), None))
    legacy: Any = ("MT19937", *stored["numpy"])
    np.random.set_state(legacy)
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(stored["torch"]), dtype=torch.uint8).clone())
