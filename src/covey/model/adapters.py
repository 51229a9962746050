"""LoRA's settings, and attaching a new or a stored adapter through peft."""

import warnings
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from covey.errors import InputError, first_line, suggest
from covey.model.loading import ModelSpec, embedding_layers, explain_load_errors, read_adapter_config
from covey.parts import Count, PathField, Positive

_TRAINED_ADAPTER, REFERENCE_ADAPTER = "default", "reference"
_DEFAULT_RANK = 16
_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


@dataclass(frozen=True)
class Lora:
    """The `lora` settings of a run."""

    rank: Count | None = None  # None: 16
    alpha: Positive | None = None  # None: twice the rank
    targets: tuple[str, ...] = ()  # none: every linear layer but the output layer
    modules_to_save: tuple[str, ...] = ()
    rslora: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"  # which of the base's biases are trained too, as in peft
    start: Annotated[str | None, PathField()] = None  # an adapter to continue training
    reference: Annotated[str, PathField(words=("start", "base"))] = "start"  # or another adapter

    shorthand: ClassVar = "rank"
    aliases: ClassVar = {"r": "rank", "lora_alpha": "alpha", "target_modules": "targets", "use_rslora": "rslora"}

    def check(self, spec: ModelSpec) -> None:
        """Checks all that can be known before the weights load."""
        if self.start and spec.has_adapter:
            raise InputError("lora.start: `model` is an adapter already. Name its base as `model`, or drop lora.start.")
        if self.start:
            read_adapter_config(self.start, "lora.start")
        if self.reference not in ("start", "base"):
            read_adapter_config(self.reference, "lora.reference")
        shape = [key for key in ("rank", "alpha", "targets", "modules_to_save", "rslora") if getattr(self, key)]
        if self.bias != "none":
            shape.append("bias")
            if self.reference != "start":
                raise InputError("lora.bias trains the base's biases, so lora.reference must be start.")
        if shape and (self.start or spec.has_adapter):
            raise InputError(
                f"lora.{shape[0]} is fixed by the adapter that training starts from. Leave it out, or merge that "
                "adapter with `covey export` and start a new one."
            )

    def planned_rank(self, spec: ModelSpec) -> int:
        """Returns the rank that the adapter will have, without loading it."""
        start = self.start or spec.adapter
        return int(read_adapter_config(start, "lora.start")["r"]) if start else self.rank or _DEFAULT_RANK

    def attach(self, model: Any, spec: ModelSpec, frozen: nn.Module | None, seed: int, with_experts: bool) -> Any:
        """Puts the adapter's layers into `model`, but no new ones inside `frozen`. Returns the peft model."""
        import peft

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if isinstance(spec.source, peft.PeftModel):
                peft_model = spec.source
                peft_model.set_adapter(peft_model.active_adapter)  # one loaded for inference is frozen
            elif start := self.start or spec.adapter:
                peft_model = load_adapter(model, start, "lora.start" if self.start else "model")
            else:
                peft_model = self._create_adapter(model, set(frozen.modules()) if frozen else set(), with_experts)
            if self.reference not in ("start", "base"):
                _load_weights(peft_model, self.reference, REFERENCE_ADAPTER, "lora.reference")
        return peft_model.eval()

    def _create_adapter(self, model: Any, frozen: set[nn.Module], with_experts: bool) -> Any:
        import peft

        try:
            with warnings.catch_warnings(action="ignore"):  # of settings that peft corrects by itself
                return peft.get_peft_model(model, self._build_config(model, frozen, with_experts))
        except torch.OutOfMemoryError:
            raise
        except (ValueError, TypeError, RuntimeError) as error:
            message = f"lora: peft cannot adapt this model with these settings: {first_line(error)}"
            if "is not supported" in str(error):
                kind = first_line(error).removeprefix("Target module ").partition("(")[0]
                message = f"lora.targets: a {kind} cannot take an adapter. Name the linear layers in it."
            raise InputError(message) from None

    def _build_config(self, model: Any, frozen: set[nn.Module], with_experts: bool) -> Any:
        import peft

        wanted = _find_default_targets(model) if self.targets == ("usual",) else self.targets
        names = [name for name, module in model.named_modules() if name and module not in frozen]
        experts, matched = _match_experts(model, wanted, with_experts and self.targets != ("usual",))
        only_experts = {each for each in matched if not any(f".{name}".endswith(f".{each}") for name in names)}
        modules = [name for name in wanted if name != "all-linear" and name not in only_experts]
        targets = [name for each in modules for name in _match_modules(each, names, "lora.targets")]
        if "all-linear" in wanted or not wanted:
            targets += _find_linear_layers(model, frozen)
        saved = {name for each in self.modules_to_save for name in _match_modules(each, names, "lora.modules_to_save")}
        if any(not p.is_floating_point() for name in saved for p in model.get_submodule(name).parameters()):
            raise InputError("lora.modules_to_save: a quantised layer cannot be trained whole. Make it a target.")
        whole = tuple(f".{name}." for name in self.modules_to_save)
        targets = [name for name in dict.fromkeys(targets) if not any(part in f".{name}." for part in whole)]
        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        tied = output is not None and output.weight is embedding.weight
        rank = self.rank or _DEFAULT_RANK
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=self.alpha or 2 * rank,  # type: ignore[arg-type]
            target_modules=targets,
            target_parameters=experts or None,
            modules_to_save=list(self.modules_to_save) or None,
            use_rslora=self.rslora,
            bias=self.bias,
            ensure_weight_tying=tied and bool(saved & embedding_layers(model).keys()),
        )


def load_adapter(model: Any, adapter: str, key: str) -> Any:
    """Loads a stored adapter onto `model` for training, and returns the peft model. Errors name the setting `key`."""
    import peft

    with explain_load_errors(key, adapter), warnings.catch_warnings(action="ignore"):
        peft_model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    _load_weights(peft_model, adapter, _TRAINED_ADAPTER, key)
    return peft_model


def _load_weights(peft_model: Any, adapter: str, name: str, key: str) -> None:
    """Loads an adapter's weights under `name`, and refuses any that do not fit, of which peft at most warns."""
    with explain_load_errors(key, adapter), warnings.catch_warnings(action="ignore"):
        report = peft_model.load_adapter(adapter, name, is_trainable=name == _TRAINED_ADAPTER)
    # Beside a resized embedding that was trained whole, peft saves second copies of it.
    unexpected = [each for each in report.unexpected_keys if ".modules_to_save." not in each]
    for fault, names in (("lacks", report.missing_keys), ("has no place in this model for", unexpected)):
        if names:
            raise InputError(f"{key}: {adapter} {fault} {names[0]}. Was it made for this model?")


def _find_default_targets(model: Any) -> tuple[str, ...]:
    """Returns the modules that peft adapts when it is given no targets."""
    from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual

    kind, text_kind = model.config.model_type, model.config.get_text_config().model_type
    if not (known := [each for each in (kind, text_kind) if each in usual]):
        raise InputError(f"lora.targets: peft has no usual layers for a {kind} model. Name them, or use all-linear.")
    return tuple(usual[known[0]])


def _match_experts(model: Any, wanted: tuple[str, ...], by_bare_names: bool) -> tuple[list[str], set[str]]:
    """Returns the stacks of experts that the targets name, which are parameters and not modules, and those targets."""
    found: dict[str, list[str]] = {}
    for stack, parameter in model.named_parameters():
        if parameter.ndim == 3 and ".experts." in stack:
            spellings = [stack, *(stack.replace(_FUSED, half) for half in _HALVES if stack.endswith(_FUSED))]
            targets = (each for each in wanted if by_bare_names or "experts." in each)
            named = {name: each for each in targets for name in spellings if name.endswith(f".{each}")}
            if len(named) == 1 and stack not in named:
                raise InputError(
                    f"lora.targets: the experts hold {' and '.join(_HALVES)} as one matrix, {_FUSED}. Name both. To "
                    "adapt only a layer outside the experts, give more of its name, such as shared_expert.up_proj."
                )
            found |= {stack: list(named.values())} if named else {}
    return list(found), {each for targets in found.values() for each in targets}


def _match_modules(wanted: str, names: list[str], key: str) -> list[str]:
    if found := [name for name in names if f".{name}".endswith(f".{wanted}")]:
        return found
    last = {part for name in names if not (part := name.rpartition(".")[2]).isdigit()}
    raise InputError(f"{key}: the model has no module '{wanted}' to train. {suggest(wanted, last)}")


def _find_linear_layers(model: Any, frozen: set[nn.Module]) -> list[str]:
    """Names the linear layers that can take an adapter. One whose weight the model reads directly would skip it."""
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
        is_mamba = "Mamba" in type(parent).__name__ or type(parent).__name__ == "FalconH1Mixer"
        if name.endswith("out_proj") and is_mamba:  # peft refuses it, since a fused kernel reads the weight
            return False
        if type(module).__module__.startswith("transformers.") and type(module).__name__.endswith("Router"):
            return False
        return module in called or parent not in called  # idle experts and the vision tower

    return [name for module, name in layers.items() if is_usable(module, name)]
