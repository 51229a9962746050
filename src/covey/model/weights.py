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
    BASE_INFO_FILE,
    ModelSpec,
    Quantize,
    embedding_layers,
    explain_load_errors,
    generation_config_of,
    open_like,
    save_model,
)
from covey.model.precision import MasterWeights, dtypes_of, swap_parameters
from covey.model.references import Reference, ReferenceAdapter, ReferenceSnapshot
from covey.model.vision import Vision, find_vision_tower
from covey.parallel.sharding import Sharding

FINGERPRINT_SIZE = 65536  # values at the start of each tensor


@dataclass(frozen=True)
class WeightsConfig:
    """How a run holds its model."""

    device: torch.device
    dtype: torch.dtype
    lora: Lora | None = None
    quantize: Quantize | None = None
    vision: Vision = Vision()  # noqa: RUF009
    seed: int = 0
    sharded: bool = False
    copy_lm_head: bool = False  # a copy of the output layer, which is not sharded


class Weights:
    """With `trainable` false they cost no more than sampling needs."""

    def __init__(self, spec: ModelSpec, setup: WeightsConfig, trainable: bool = True) -> None:
        self._lora = setup.lora or (Lora() if spec.has_adapter else None)
        exact = trainable and self._lora is None
        self._dtype, self._stops = setup.dtype, spec.stops
        self._source, self.quantize = spec.source, setup.quantize or spec.base_info.get("quantize")
        self.model = spec.load_model(
            torch.device("cpu") if setup.sharded else setup.device, setup.dtype, exact, self.quantize
        )
        self.is_resized = bool(self._lora) and spec.is_resized
        self._fingerprint = fingerprint(self.model) if self._lora else None
        check_base(spec, self.model, self._fingerprint)
        is_borrowed = self._lora and not isinstance(self._source, str) and not spec.has_adapter
        self._lent = {parameter: parameter.requires_grad for parameter in self.model.parameters() if is_borrowed}
        tower = find_vision_tower(self.model) if spec.has_vision and not setup.vision.train else None
        self.peft_model = self._lora.attach(self.model, spec, tower, setup.seed) if self._lora else None
        if tower is not None:
            tower.requires_grad_(False)
        if not trainable:
            self.model.requires_grad_(False)
        self.trained_names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        self.frozen_checksum = zlib.crc32(repr(fingerprint(self.model, set(self.trained_names))).encode())
        if trainable and not self.trained_names:
            raise InputError("model: none of its parameters requires a gradient, so there is nothing to train.")
        if (
            trainable
            and setup.vision.train
            and not any(p.requires_grad for p in find_vision_tower(self.model).parameters())
        ):
            raise InputError("vision.train is true, but the adapter has no layer in the vision tower. Leave it out.")
        stored = torch.float32 if setup.sharded and trainable else setup.dtype
        self.lm_head_copy = copy.deepcopy(self.model.get_output_embeddings()) if setup.copy_lm_head else None
        self.sharding = Sharding(self.model, setup.device, setup.dtype, stored) if setup.sharded else None
        self.trained = [self.model.get_parameter(name) for name in self.trained_names]
        self.masters = MasterWeights(self.model, stored)

    @property
    def user_model(self) -> Any:
        """The model as its user knows it."""
        return self.model if self.peft_model is None else self.peft_model

    @property
    def trains_embeddings(self) -> bool:
        """Whether both the embedding and the output layer are trained whole."""
        return all(layer.weight.requires_grad for layer in embedding_layers(self.model).values())

    def reference(self) -> Reference:
        which = self._lora.reference if self._lora else "start"
        if which == "start":
            return ReferenceSnapshot(self.trained, self.sharding.swap_shards if self.sharding else swap_parameters)
        return ReferenceAdapter(self.peft_model, self.trained, which == "base")

    def adapter_reference(self, source: str) -> Reference:
        """For an adapter: `base`, or the folder of another of the same shape."""
        if self.peft_model is None:
            raise InputError("Another reference needs `lora`.")
        if source == "base":
            return ReferenceAdapter(self.peft_model, self.trained, bare=True)
        with explain_load_errors("reference", source):
            stored, snapshot = load_file(Path(source, "adapter_model.safetensors")), ReferenceSnapshot(self.trained)
        for name, value in zip(self.trained_names, snapshot.values.values(), strict=True):
            found = stored.get(f"base_model.model.{name.replace(f'.{self.peft_model.active_adapter}.', '.')}")
            if found is None or found.shape != value.shape:
                raise InputError(f"reference: {source} is not shaped like this run's adapter, in {name}.")
            value.copy_(found)
        return snapshot

    def gathered(self) -> AbstractContextManager[None]:
        """While this is held, the model can be run without the other ranks."""
        return self.sharding.gathered() if self.sharding else nullcontext()

    def gathered_by_layer(self) -> AbstractContextManager[None]:
        """While this is held, the model can be run with one layer gathered at a time, if all ranks run it alike."""
        return self.sharding.gathered_by_layer() if self.sharding else nullcontext()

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
        self.masters.release(widen_frozen=self.peft_model is None)
        if self._lent and self.peft_model is not None and not self.sharding:
            self.peft_model.unload()
            for parameter, requires_grad in self._lent.items():
                parameter.requires_grad_(requires_grad)

    def save(self, folder: Path) -> None:
        """Writes the model or the adapter in the run's dtype, so that it scores as the model that was evaluated."""
        with swap_parameters(dict(self._rounded(trained_only=self.peft_model is not None))):
            if self.peft_model is None:
                save_model(self.model, folder, self._stops)
            else:
                active = [self.peft_model.active_adapter]
                base = self._source if isinstance(self._source, str) else self.model.name_or_path
                self.peft_model.active_peft_config.base_model_name_or_path = base or None
                with_rows = self.is_resized and not self.trains_embeddings  # the base's files lack the new rows
                self.peft_model.save_pretrained(folder, selected_adapters=active, save_embedding_layers=with_rows)
                generation_config_of(self.model, self._stops).save_pretrained(folder)
                for file in folder.glob(f"{active[0]}/*"):  # where peft puts an adapter with a name
                    file.rename(folder / file.name)
                open_like(folder / "adapter_config.json", "adapter_model.safetensors")
                (folder / "README.md").unlink(missing_ok=True)
                notes = {"format": 1, "quantize": self.quantize, "fingerprint": self._fingerprint}
                notes |= {"dtype": str(self._dtype).removeprefix("torch."), "saved_in": str(folder.absolute())}
                (folder / BASE_INFO_FILE).write_text(json.dumps(notes), encoding="utf-8")

    def _rounded(self, trained_only: bool) -> Iterator[tuple[torch.nn.Parameter, torch.Tensor]]:
        """Each parameter that is now wider than the run computes with, and its value as the run has it."""
        for parameter, dtype in dtypes_of(self.model, self._dtype):
            if parameter.requires_grad or not trained_only:
                yield parameter, parameter.data.to(dtype)


def fingerprint(model: Any, without: Container[str] = ()) -> dict[str, str]:
    """Tells a base from one that was changed in memory. Signs are the same in every dtype, and flip in any training."""
    signs = {
        name.replace(".base_layer", "").replace(".original_module", ""): parameter.detach()
        .flatten()[:FINGERPRINT_SIZE]
        .signbit()
        for name, parameter in model.named_parameters()
        if name not in without
        and parameter.is_floating_point()
        and "lora_" not in name
        and "modules_to_save" not in name
    }
    return {name: f"{zlib.crc32(bits.cpu().numpy().tobytes()):08x}" for name, bits in signs.items()}


def check_base(spec: ModelSpec, model: Any, found: dict[str, str] | None) -> None:
    """Refuses a base that is not the one which the blueprint's adapter was trained on. `found` is its fingerprint."""
    noted = spec.base_info.get("fingerprint") or {}
    if spec.base_vocab_size:  # the new rows were drawn at random, and the adapter replaces them
        layers = embedding_layers(model)
        noted = {name: signs for name, signs in noted.items() if name.rpartition(".")[0] not in layers}
    if found and any(found.get(name, signs) != signs for name, signs in noted.items()):
        raise InputError(
            f"model: the adapter {spec.adapter} was trained on other weights than those in {spec.source}. "
            "Name the right base as `model` and the adapter as `lora.start`, or for `covey export` pass --base."
        )
