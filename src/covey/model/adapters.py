"""LoRA, through peft."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from covey.errors import InputError, first_line, suggest
from covey.model.loading import ModelSpec, adapter_settings, embedding_layers, explain_load_errors
from covey.parts import Count, PathField, Positive

TRAINED, REFERENCE_ADAPTER = "default", "reference"
_RANK = 16


@dataclass(frozen=True)
class Lora:
    rank: Count | None = None  # None: 16
    alpha: Positive | None = None  # None: twice the rank
    targets: tuple[str, ...] = ()  # none: every linear layer but the output layer
    modules_to_save: tuple[str, ...] = ()
    rslora: bool = False
    start: Annotated[str | None, PathField()] = None  # an adapter to go on training
    reference: Annotated[str, PathField(words=("start", "base"))] = "start"  # or another adapter

    shorthand: ClassVar = "rank"
    aliases: ClassVar = {"r": "rank", "lora_alpha": "alpha", "target_modules": "targets", "use_rslora": "rslora"}

    def check(self, spec: ModelSpec) -> None:
        """All that can be known before the weights load."""
        if self.start and spec.has_adapter:
            raise InputError("lora.start: `model` is an adapter already. Name its base as `model`, or drop lora.start.")
        if self.start:
            adapter_settings(self.start, "lora.start")
        if self.reference not in ("start", "base"):
            adapter_settings(self.reference, "lora.reference")
        shape = [key for key in ("rank", "alpha", "targets", "modules_to_save", "rslora") if getattr(self, key)]
        if shape and (self.start or spec.has_adapter):
            raise InputError(
                f"lora.{shape[0]} is fixed by the adapter that training starts from. Leave it out, or merge that "
                "adapter with `covey export` and start a new one."
            )

    def planned_rank(self, spec: ModelSpec) -> int:
        start = self.start or spec.adapter
        return int(adapter_settings(start, "lora.start")["r"]) if start else self.rank or _RANK

    def attach(self, model: Any, spec: ModelSpec, frozen: nn.Module | None, seed: int) -> Any:
        """The peft model. Its layers go into `model` itself. Nothing inside `frozen` gets a new adapter."""
        import peft

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if isinstance(spec.source, peft.PeftModel):
                adapted = spec.source
                adapted.set_adapter(adapted.active_adapter)  # one loaded for inference is frozen
            elif start := self.start or spec.adapter:
                adapted = load_adapter(model, start, "lora.start" if self.start else "model")
            else:
                with _through_peft("lora"):
                    adapted = peft.get_peft_model(model, self._config(model, frozen))
            if self.reference not in ("start", "base"):
                _load_weights(adapted, self.reference, REFERENCE_ADAPTER, "lora.reference")
        return adapted.eval()

    def _config(self, model: Any, frozen: nn.Module | None) -> Any:
        import peft

        if self.targets == ("usual",):
            return replace(self, targets=_usual_targets(model))._config(model, frozen)
        inside = set(frozen.modules()) if frozen else set()
        names = [name for name, module in model.named_modules() if name and module not in inside]
        # The experts of a mixture are stacked in parameters, not modules.
        stacks = [name for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name]
        experts = [
            stack for stack in stacks if any(stack.endswith(f".{name}") for name in self.targets if "experts." in name)
        ]
        wanted = [
            name
            for name in self.targets
            if name != "all-linear" and not any(s.endswith(name) and "experts." in name for s in experts)
        ]
        targets = [name for each in wanted for name in _matching(each, names, "lora.targets")]
        if "all-linear" in self.targets or not self.targets:
            targets += _linear_layers(model, inside)
        saved = {name for each in self.modules_to_save for name in _matching(each, names, "lora.modules_to_save")}
        if any(not p.is_floating_point() for name in saved for p in model.get_submodule(name).parameters()):
            raise InputError("lora.modules_to_save: a quantised layer cannot be trained whole. Make it a target.")
        whole = tuple(f".{name}." for name in self.modules_to_save)
        targets = [name for name in dict.fromkeys(targets) if not any(part in f".{name}." for part in whole)]
        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        tied = output is not None and output.weight is embedding.weight
        ends = embedding_layers(model).keys()
        rank = self.rank or _RANK
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=self.alpha or 2 * rank,  # type: ignore[arg-type]
            target_modules=targets,
            target_parameters=experts or None,
            modules_to_save=list(self.modules_to_save) or None,
            use_rslora=self.rslora,
            ensure_weight_tying=tied and bool(saved & ends),
        )


def load_adapter(model: Any, adapter: str, key: str) -> Any:
    import peft

    with explain_load_errors(key, adapter), warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    _load_weights(adapted, adapter, TRAINED, key)
    return adapted


def _load_weights(adapted: Any, adapter: str, name: str, key: str) -> None:
    """At most, peft warns of weights that do not fit the model."""
    with explain_load_errors(key, adapter), warnings.catch_warnings(action="ignore"):
        report = adapted.load_adapter(adapter, name, is_trainable=name == TRAINED)
    # Beside a resized embedding that was trained whole, peft saves second copies of it.
    unexpected = [each for each in report.unexpected_keys if ".modules_to_save." not in each]
    for fault, names in (("lacks", report.missing_keys), ("has no place in this model for", unexpected)):
        if names:
            raise InputError(f"{key}: {adapter} {fault} {names[0]}. Was it made for this model?")


@contextmanager
def _through_peft(key: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of settings that peft corrects by itself
            yield
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        if "is not supported" in str(error):
            kind = first_line(error).removeprefix("Target module ").partition("(")[0]
            raise InputError(f"{key}.targets: a {kind} cannot take an adapter. Name the linear layers in it.") from None
        raise InputError(f"{key}: peft cannot adapt this model with these settings: {first_line(error)}") from None


def _usual_targets(model: Any) -> tuple[str, ...]:
    """What peft adapts when it is given no targets."""
    from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual

    kinds = model.config.model_type, model.config.get_text_config().model_type
    for kind in (kind for kind in kinds if kind in usual):
        return tuple(usual[kind])
    raise InputError(f"lora.targets: peft has no usual layers for a {kinds[0]} model. Name them, or use all-linear.")


def _matching(wanted: str, names: list[str], key: str) -> list[str]:
    if found := [name for name in names if f".{name}".endswith(f".{wanted}")]:
        return found
    last = {part for name in names if not (part := name.rpartition(".")[2]).isdigit()}
    raise InputError(f"{key}: the model has no module '{wanted}' to train. {suggest(wanted, last)}")


def _linear_layers(model: Any, frozen: set[nn.Module]) -> list[str]:
    """Only layers that are called count: an adapter would be passed over where the model reads the weight itself."""
    layers = {
        module: name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in frozen and module != model.get_output_embeddings()
    }
    called: set[nn.Module] = set()
    hooks = [module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in model.modules()]
    try:
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()

    def is_usable(module: nn.Module, name: str) -> bool:
        parent = model.get_submodule(name.rpartition(".")[0])
        if name.endswith("out_proj") and "Mamba" in type(parent).__name__:  # its fused kernel reads the weight
            return False
        if type(module).__module__.startswith("transformers.") and type(module).__name__.endswith("Router"):
            return False
        return module in called or parent not in called  # idle experts and the vision tower

    return [name for module, name in layers.items() if is_usable(module, name)]
