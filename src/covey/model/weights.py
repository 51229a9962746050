"""The model being trained: what in it is trained, its reference, and how it is saved."""

import copy
import json
import zlib
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from covey.errors import InputError
from covey.model.adapters import Lora
from covey.model.loading import (
    BASE_NOTES,
    Blueprint,
    Quantize,
    embedding_layers,
    generation_config_of,
    open_like,
    reading,
    save,
)
from covey.model.precision import Masters, dtypes_of, swapped
from covey.model.references import OtherAdapter, Reference, Snapshot
from covey.model.vision import Vision, tower_of
from covey.parallel.sharding import Sharding

FINGERPRINTED = 65536  # values at the start of each tensor


@dataclass(frozen=True)
class Setup:
    """How a run holds its model."""

    device: torch.device
    dtype: torch.dtype
    lora: Lora | None = None
    quantize: Quantize | None = None
    vision: Vision = Vision()  # noqa: RUF009
    seed: int = 0
    sharded: bool = False
    keeps_output: bool = False  # a copy of the output layer, which is not sharded


class Weights:
    """With `trainable` false they cost no more than sampling needs."""

    def __init__(self, blueprint: Blueprint, setup: Setup, trainable: bool = True) -> None:
        self._lora = setup.lora or (Lora() if blueprint.is_adapted else None)
        exact = trainable and self._lora is None
        self._dtype, self._stops = setup.dtype, blueprint.stops
        self._source, self.quantize = blueprint.source, setup.quantize or blueprint.notes.get("quantize")
        self.model = blueprint.load(
            torch.device("cpu") if setup.sharded else setup.device, setup.dtype, exact, self.quantize
        )
        self.is_resized = bool(self._lora) and blueprint.is_resized
        self._fingerprint = fingerprint(self.model) if self._lora else None
        check_base(blueprint, self.model, self._fingerprint)
        is_borrowed = self._lora and not isinstance(self._source, str) and not blueprint.is_adapted
        self._lent = {parameter: parameter.requires_grad for parameter in self.model.parameters() if is_borrowed}
        tower = tower_of(self.model) if blueprint.sees_images and not setup.vision.train else None
        self.adapted = self._lora.attach(self.model, blueprint, tower, setup.seed) if self._lora else None
        if tower is not None:
            tower.requires_grad_(False)
        if not trainable:
            self.model.requires_grad_(False)
        self.names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        self.frozen_checksum = zlib.crc32(repr(fingerprint(self.model, set(self.names))).encode())
        if trainable and not self.names:
            raise InputError("model: none of its parameters requires a gradient, so there is nothing to train.")
        if trainable and setup.vision.train and not any(p.requires_grad for p in tower_of(self.model).parameters()):
            raise InputError("vision.train is true, but the adapter has no layer in the vision tower. Leave it out.")
        stored = torch.float32 if setup.sharded and trainable else setup.dtype
        self.output = copy.deepcopy(self.model.get_output_embeddings()) if setup.keeps_output else None
        self.sharding = Sharding(self.model, setup.device, setup.dtype, stored) if setup.sharded else None
        self.trained = [self.model.get_parameter(name) for name in self.names]
        self.masters = Masters(self.model, stored)

    @property
    def outer(self) -> Any:
        """The model as its user knows it."""
        return self.model if self.adapted is None else self.adapted

    @property
    def trains_embeddings(self) -> bool:
        """Whether both the embedding and the output layer are trained whole."""
        return all(layer.weight.requires_grad for layer in embedding_layers(self.model).values())

    def reference(self) -> Reference:
        which = self._lora.reference if self._lora else "start"
        if which == "start":
            return Snapshot(self.trained, self.sharding.exchanged if self.sharding else swapped)
        return OtherAdapter(self.adapted, self.trained, which == "base")

    def other_reference(self, source: str) -> Reference:
        """For an adapter: `base`, or the folder of another of the same shape."""
        if self.adapted is None:
            raise InputError("Another reference needs `lora`.")
        if source == "base":
            return OtherAdapter(self.adapted, self.trained, bare=True)
        with reading("reference", source):
            stored, snapshot = load_file(Path(source, "adapter_model.safetensors")), Snapshot(self.trained)
        for name, value in zip(self.names, snapshot.values.values(), strict=True):
            found = stored.get(f"base_model.model.{name.replace(f'.{self.adapted.active_adapter}.', '.')}")
            if found is None or found.shape != value.shape:
                raise InputError(f"reference: {source} is not shaped like this run's adapter, in {name}.")
            value.copy_(found)
        return snapshot

    def gathered(self) -> AbstractContextManager[None]:
        """While this is held, the model can be run without the other ranks."""
        return self.sharding.gathered() if self.sharding else nullcontext()

    def in_step(self) -> AbstractContextManager[None]:
        """While this is held, the model can be run with one layer gathered at a time, if all ranks run it alike."""
        return self.sharding.in_step() if self.sharding else nullcontext()

    def finish(self) -> None:
        """End of training. What was trained is left in float32, with the values that sampled and were evaluated.

        Under an adapter, the base goes back to what it was.
        """
        self._lent = {}
        self.model.generation_config = self._stops.added_to(self.model.generation_config)
        if self.sharding:
            self.sharding.undo()
        self.release()
        for parameter, value in self._rounded(trained_only=True):
            parameter.data = value.float()

    def release(self) -> None:
        """A model passed as an object loses an unfinished adapter, so that the same call can be made again."""
        self.masters.release(widen_frozen=self.adapted is None)
        if self._lent and self.adapted is not None and not self.sharding:
            self.adapted.unload()
            for parameter, requires_grad in self._lent.items():
                parameter.requires_grad_(requires_grad)

    def save(self, folder: Path) -> None:
        """Writes the model or the adapter in the run's dtype, so that it scores as the model that was evaluated."""
        with swapped(dict(self._rounded(trained_only=self.adapted is not None))):
            if self.adapted is None:
                save(self.model, folder, self._stops)
            else:
                active = [self.adapted.active_adapter]
                base = self._source if isinstance(self._source, str) else self.model.name_or_path
                self.adapted.active_peft_config.base_model_name_or_path = base or None
                with_rows = self.is_resized and not self.trains_embeddings  # the base's files lack the new rows
                self.adapted.save_pretrained(folder, selected_adapters=active, save_embedding_layers=with_rows)
                generation_config_of(self.model, self._stops).save_pretrained(folder)
                for file in folder.glob(f"{active[0]}/*"):  # where peft puts an adapter with a name
                    file.rename(folder / file.name)
                open_like(folder / "adapter_config.json", "adapter_model.safetensors")
                (folder / "README.md").unlink(missing_ok=True)
                notes = {"format": 1, "quantize": self.quantize, "fingerprint": self._fingerprint}
                notes |= {"dtype": str(self._dtype).removeprefix("torch."), "saved_in": str(folder.absolute())}
                (folder / BASE_NOTES).write_text(json.dumps(notes), encoding="utf-8")

    def _rounded(self, trained_only: bool) -> Iterator[tuple[torch.nn.Parameter, torch.Tensor]]:
        """Each parameter that is now wider than the run computes with, and its value as the run has it."""
        for parameter, dtype in dtypes_of(self.model, self._dtype):
            if parameter.requires_grad or not trained_only:
                yield parameter, parameter.data.to(dtype)


def fingerprint(model: Any, without: Container[str] = ()) -> dict[str, str]:
    """Tells a base from one that was changed in memory. Signs are the same in every dtype, and flip in any training."""
    signs = {
        name.replace(".base_layer", "").replace(".original_module", ""): parameter.detach()
        .flatten()[:FINGERPRINTED]
        .signbit()
        for name, parameter in model.named_parameters()
        if name not in without
        and parameter.is_floating_point()
        and "lora_" not in name
        and "modules_to_save" not in name
    }
    return {name: f"{zlib.crc32(bits.cpu().numpy().tobytes()):08x}" for name, bits in signs.items()}


def check_base(blueprint: Blueprint, model: Any, found: dict[str, str] | None) -> None:
    """Refuses a base that is not the one which the blueprint's adapter was trained on. `found` is its fingerprint."""
    noted = blueprint.notes.get("fingerprint") or {}
    if blueprint.base_rows:  # the new rows were drawn at random, and the adapter replaces them
        layers = embedding_layers(model)
        noted = {name: signs for name, signs in noted.items() if name.rpartition(".")[0] not in layers}
    if found and any(found.get(name, signs) != signs for name, signs in noted.items()):
        raise InputError(
            f"model: the adapter {blueprint.adapter} was trained on other weights than those in {blueprint.source}. "
            "Name the right base as `model` and the adapter as `lora.start`, or for `covey export` pass --base."
        )
