"""The policy's weights as another program loads them. Under FSDP every rank must ask for the same, in step."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from covey.model.weights import Weights

Named = Iterator[tuple[str, Tensor]]


def whole(weights: Weights, dtype: torch.dtype) -> Named:
    """Under a checkpoint's names, with any adapter merged in, and a tied matrix under both of its names.

    Only one layer is gathered, merged or converted at a time.
    """
    for _, layer in groupby(_walk(weights.model, "", dtype), key=lambda pair: re.split(r"(?<=\.\d)\d*\.", pair[0])[0]):
        yield from revert_weight_conversion(weights.model, dict(layer)).items()


def adapter(weights: Weights) -> dict[str, Tensor]:
    """As in a peft adapter's file."""
    from peft import get_peft_model_state_dict

    adapted: Any = weights.adapted
    trained = {
        name: _gathered(p, p.dtype) for name, p in adapted.named_parameters() if p.requires_grad or "lora_" in name
    }
    return dict(get_peft_model_state_dict(adapted, trained, adapted.active_adapter, save_embedding_layers=False))


def _walk(module: Any, prefix: str, dtype: torch.dtype) -> Named:
    if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
        yield from _walk(module.modules_to_save[module.active_adapters[0]], prefix, dtype)
    elif hasattr(module, "base_layer"):
        with _merged(module) as base:
            merged = [(name, tensor.to(dtype)) for name, tensor in _walk(base, prefix, dtype)]
        yield from merged
    else:
        for name, parameter in module.named_parameters(recurse=False):
            yield prefix + name, _gathered(parameter, dtype)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer
        for name, child in module._modules.items():
            yield from _walk(child, f"{prefix}{name}.", dtype) if child is not None else ()


@contextmanager
def _merged(layer: Any) -> Iterator[nn.Module]:
    """For a while, the base layer holds float32 copies of its weights, with the adapter added."""
    base = layer.get_base_layer()
    is_rounded = hasattr(getattr(base, "weight", None), "quant_state")
    originals = [(module, dict(module._parameters)) for module in layer.modules()]
    wrappers = [module for module in layer.modules() if hasattr(module, "base_layer")]
    try:
        for module, parameters in originals:
            for name, parameter in ((name, p) for name, p in parameters.items() if p is not None):
                copy = _gathered(parameter, torch.float32).to(torch.float32, copy=True)
                module._parameters[name] = nn.Parameter(copy, requires_grad=False)
        for wrapper in wrappers:
            if is_rounded:  # peft would round the sum again
                base.weight += sum(wrapper.get_delta_weight(n) for n in wrapper.active_adapters if n in wrapper.lora_A)
            else:
                wrapper.merge()
        yield base
    finally:
        for module, parameters in originals:
            module._parameters.update(parameters)
        for wrapper in wrappers:
            wrapper.merged_adapters.clear()


def _gathered(parameter: Any, dtype: torch.dtype) -> Tensor:
    """A shard is sent in `dtype`, as FSDP would for a forward pass."""
    if isinstance(parameter, DTensor):
        return parameter.detach().to(dtype).full_tensor()  # type: ignore[attr-defined, no-any-return]
    if hasattr(parameter, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(parameter.data, parameter.quant_state).to(dtype)
    return parameter.detach()  # type: ignore[no-any-return]
