"""The loaded model's weights: which are trained, their reference, and how they are saved."""

import copy
import json
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from covey.errors import InputError
from covey.kernels.quantized import QuantizedStack
from covey.model import loading
from covey.model.adapters import Lora
from covey.model.loading import BASE_INFO_FILE, ModelSpec, Quantize, embedding_layers, explain_load_errors
from covey.model.precision import MasterWeights, find_casts, swap_parameters
from covey.model.references import Reference, ReferenceAdapter, ReferenceSnapshot
from covey.model.vision import Vision, find_vision_tower
from covey.parallel.sharding import Sharding

FINGERPRINT_SIZE = 65536  # values at the start of each tensor


@dataclass(frozen=True)
class WeightsConfig:
    """Where, in which dtype and with which adapter a run holds its model."""

    device: torch.device
    dtype: torch.dtype
    lora: Lora | None = None
    quantize: Quantize | None = None
    vision: Vision = Vision()  # noqa: RUF009
    seed: int = 0
    sharded: bool = False
    copy_lm_head: bool = False  # whether to keep an unsharded copy of the output layer
    compact: bool = False  # whether master weights are 16-bit residuals
    with_experts: bool = True  # whether `quantize`, and LoRA targets such as `up_proj`, cover stacked experts


class Weights:
    """A loaded model with its adapter, shards and master weights. Unless `trainable`, it can only be run."""

    def __init__(self, spec: ModelSpec, config: WeightsConfig, trainable: bool = True) -> None:
        self._lora = config.lora or (Lora() if spec.has_adapter else None)
        exact = trainable and self._lora is None
        self._dtype, self._stops, self._source = config.dtype, spec.stops, spec.source
        self.quantize = config.quantize or spec.base_info.get("quantize")
        device = torch.device("cpu") if config.sharded else config.device
        self.with_experts = config.with_experts and not spec.has_plain_experts
        self.model = spec.load_model(device, config.dtype, exact, self.quantize, self.with_experts)
        self.is_resized = bool(self._lora) and spec.is_resized
        self._fingerprint = fingerprint(self.model) if self._lora else None
        check_base(spec, self.model, self._fingerprint)
        adapts_user_object = self._lora and not isinstance(self._source, str) and not spec.has_adapter
        self._original_requires_grad = {p: p.requires_grad for p in self.model.parameters() if adapts_user_object}
        tower = find_vision_tower(self.model) if spec.has_vision and not config.vision.train else None
        self.peft_model = (
            self._lora.attach(self.model, spec, tower, config.seed, self.with_experts) if self._lora else None
        )
        if tower is not None:
            tower.requires_grad_(False)
        if not trainable:
            self.model.requires_grad_(False)
        self.trained_names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        self.frozen_checksum = zlib.crc32(repr(fingerprint(self.model, set(self.trained_names))).encode())
        if trainable and not self.trained_names:
            raise InputError("model: none of its parameters requires a gradient, so there is nothing to train.")
        trains_tower = trainable and config.vision.train
        if trains_tower and not any(p.requires_grad for p in find_vision_tower(self.model).parameters()):
            raise InputError("vision.train is true, but the adapter has no layer in the vision tower. Leave it out.")
        stored = torch.float32 if config.sharded and trainable else config.dtype
        self.lm_head_copy = copy.deepcopy(self.model.get_output_embeddings()) if config.copy_lm_head else None
        self.sharding = Sharding(self.model, config.device, config.dtype, stored) if config.sharded else None
        self.trained = [self.model.get_parameter(name) for name in self.trained_names]
        self.masters = MasterWeights(self.model, stored, config.compact)

    @property
    def user_model(self) -> Any:
        """The model that the user is given: the peft model, if there is an adapter."""
        return self.model if self.peft_model is None else self.peft_model

    @property
    def trains_embeddings(self) -> bool:
        """Whether both the embedding and the output layer are trained whole."""
        return all(layer.weight.requires_grad for layer in embedding_layers(self.model).values())

    def reference(self) -> Reference:
        """Builds the reference for the KL term: the starting weights, unless `lora.reference` names another."""
        which = self._lora.reference if self._lora else "start"
        if which == "start":
            return ReferenceSnapshot(self.trained, self.sharding.swap_shards if self.sharding else swap_parameters)
        return ReferenceAdapter(self.peft_model, self.trained, which == "base")

    def adapter_reference(self, source: str) -> Reference:
        """Builds another reference for a LoRA run. `source` is `base`, or the folder of an adapter like the run's."""
        if self.peft_model is None:
            raise InputError("Another reference needs `lora`.")
        if source == "base" and self._lora and self._lora.bias != "none":
            raise InputError("lora.bias trains the base's biases, so the base cannot be the reference.")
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
        """Gathers any shards for the length of the context, so that the model can run without the other ranks."""
        return self.sharding.gathered() if self.sharding else nullcontext()

    def gathered_by_layer(self) -> AbstractContextManager[None]:
        """Gathers each sharded layer while it runs. Within the context, all ranks must make the same calls."""
        return self.sharding.gathered_by_layer() if self.sharding else nullcontext()

    def finish(self) -> None:
        """Ends training. Trained weights become float32 at the values that sampled. An adapter's base is restored."""
        self._original_requires_grad = {}
        self.model.generation_config = self._stops.added_to(self.model.generation_config)
        if self.sharding:
            self.sharding.remove()
        self.release()
        for parameter, value in self._round_parameters(trained_only=True):
            parameter.data = value.float()

    def release(self) -> None:
        """Drops the master weights. A model object loses an unfinished adapter, so the call can be repeated."""
        self.masters.release(widen_frozen=self.peft_model is None)
        if self._original_requires_grad and self.peft_model is not None and not self.sharding:
            self.peft_model.unload()
            for parameter, requires_grad in self._original_requires_grad.items():
                parameter.requires_grad_(requires_grad)

    def save(self, folder: Path) -> None:
        """Saves the model or the adapter in the run's dtype, so that it gives the log-probs that were evaluated."""
        with swap_parameters(dict(self._round_parameters(trained_only=self.peft_model is not None))):
            if self.peft_model is None:
                loading.save_model(self.model, folder, self._stops)
                return
            adapter = self.peft_model.active_adapter
            base = self._source if isinstance(self._source, str) else self.model.name_or_path
            self.peft_model.active_peft_config.base_model_name_or_path = base or None
            with_embeddings = self.is_resized and not self.trains_embeddings  # the base's files lack the new rows
            self.peft_model.save_pretrained(folder, selected_adapters=[adapter], save_embedding_layers=with_embeddings)
        loading.build_generation_config(self.model, self._stops).save_pretrained(folder)
        for file in folder.glob(f"{adapter}/*"):  # where peft puts an adapter with a name
            file.rename(folder / file.name)
        loading.copy_file_mode(folder / "adapter_config.json", "adapter_model.safetensors")
        (folder / "README.md").unlink(missing_ok=True)
        info = {"format": 1, "quantize": self.quantize, "experts": self.with_experts, "fingerprint": self._fingerprint}
        info |= {"dtype": str(self._dtype).removeprefix("torch."), "saved_in": str(folder.absolute())}
        (folder / BASE_INFO_FILE).write_text(json.dumps(info), encoding="utf-8")

    def _round_parameters(self, trained_only: bool) -> Iterator[tuple[torch.nn.Parameter, torch.Tensor]]:
        """Yields each parameter that is not in the run's dtype, and its value in that dtype, of the same shape."""
        for parameter, dtype in find_casts(self.model, self._dtype):
            if parameter.requires_grad or not trained_only:
                yield parameter, parameter.data.to(dtype)


def covers_experts(sizes: Mapping[str, int]) -> bool:
    """Returns `with_experts` for a run that resumes with these sizes, or has none. Format 1 left experts out."""
    return not sizes or bool(sizes.get("experts"))


def fingerprint(model: Any, without: Container[str] = ()) -> dict[str, str]:
    """Checksums the signs of each base tensor. Signs are the same in every dtype, and some flip in any training."""
    checksums = {}
    for name, parameter in model.named_parameters():
        is_adapter = "lora_" in name or "modules_to_save" in name
        is_exact = parameter.is_floating_point() and not isinstance(parameter, QuantizedStack)
        if name not in without and is_exact and not is_adapter:
            signs = parameter.detach().flatten()[:FINGERPRINT_SIZE].signbit().cpu().numpy().tobytes()
            checksums[name.replace(".base_layer", "").replace(".original_module", "")] = f"{zlib.crc32(signs):08x}"
    return checksums


def check_base(spec: ModelSpec, model: Any, found: dict[str, str] | None) -> None:
    """Refuses a base other than the one that the spec's adapter was trained on. `found` is its fingerprint."""
    stored = spec.base_info.get("fingerprint") or {}
    if spec.base_vocab_size:  # the new rows were drawn at random, and the adapter replaces them
        layers = embedding_layers(model)
        stored = {name: signs for name, signs in stored.items() if name.rpartition(".")[0] not in layers}
    if found and any(found.get(name, signs) != signs for name, signs in stored.items()):
        raise InputError(
            f"model: the adapter {spec.adapter} was trained on other weights than those in {spec.source}. "
            "Name the right base as `model` and the adapter as `lora.start`, or for `covey export` pass --base."
        )
