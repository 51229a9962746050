"""Faster equivalents of a model's layers. A layer is recognised by what it computes, never by its model's name."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from covey.kernels import rowwise
from covey.kernels.cpu import ops
from covey.kernels.cpu.library import suits
from covey.kernels.linear import accumulates, embedded, gated_down, linear
from covey.kernels.patching import ForwardPatches, patch_forwards

Forward = Callable[..., Any]
_ROTARY = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Fusion:
    forwards: ForwardPatches = field(default_factory=dict)
    rotaries: dict[ModuleType, Forward] = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: nn.Module) -> "Fusion":
        modules = [module for module in model.modules() if "forward" not in vars(module)]
        forwards = {m: forward for m in modules for find in _FINDERS if (forward := _unless_it_fails(find, m))}
        homes = {sys.modules.get(type(module).__module__) for module in modules}
        return cls(forwards, {home: found for home in homes if home and (found := _unless_it_fails(_rotary, home))})

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = {home: getattr(home, _ROTARY) for home in self.rotaries}
        try:
            for home, rotary in self.rotaries.items():
                setattr(home, _ROTARY, rotary)
            with patch_forwards(self.forwards):
                yield
        finally:
            for home, rotary in before.items():
                setattr(home, _ROTARY, rotary)


@torch.no_grad()
def _unless_it_fails(find: Callable[[Any], Forward | None], candidate: Any) -> Forward | None:
    try:
        return find(candidate)
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):  # it only looked like that layer
        return None


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=1e-6)


def _is_bare(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and not (module._forward_hooks or module._forward_pre_hooks)


def _linear(layer: Any) -> Forward | None:
    return (lambda x: linear(x, layer.weight, layer.bias)) if type(layer) is nn.Linear else None


def _embedding(layer: Any) -> Forward | None:
    if type(layer) is not nn.Embedding or layer.max_norm or layer.scale_grad_by_freq or layer.sparse:
        return None
    stock = layer.forward
    return lambda ids: embedded(ids, layer) if accumulates(layer.weight) else stock(ids)


def _adapted_linear(layer: Any) -> Forward | None:
    kind, stock = type(layer), layer.forward
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or layer.lora_variant:
        return None
    if not _is_bare(layer.base_layer, nn.Linear) or any(layer.lora_bias.values()):
        return None
    base, adapters = layer.base_layer, {name: (layer.lora_A[name], layer.lora_B[name]) for name in layer.lora_A}

    def forward(x: Tensor) -> Any:
        active = layer.active_adapters
        if layer.disable_adapters or layer.merged or len(active) != 1 or active[0] not in adapters:
            return stock(x)
        down, up = adapters[active[0]]
        return linear(x, base.weight, base.bias, (down.weight, up.weight, layer.scaling[active[0]]))

    return forward


def _norm(layer: Any) -> Forward | None:
    """Root-mean-square normalisation, scaled by the weight or by one more than it."""
    if [(name, parameter.ndim) for name, parameter in layer.named_parameters()] != [("weight", 1)]:
        return None
    epsilon, stock = getattr(layer, "variance_epsilon", None) or layer.eps, layer.forward
    width = len(layer.weight)
    trial = copy.deepcopy(layer, {id(layer.weight): nn.Parameter(_noise(width))}).to("cpu", torch.float32)
    x = (_noise(1, 3, width) + 0.5) * torch.tensor([[1e-3], [1.0], [1e3]])
    seen, normal = trial.forward(x), nn.functional.rms_norm(x, [width], eps=epsilon)
    offset = next((offset for offset in (0.0, 1.0) if _same(seen, normal * (offset + trial.weight))), None)
    if offset is None:
        return None

    def forward(x: Tensor, *more: Any, **named: Any) -> Any:
        weight = layer.weight
        if not more and not named and x.shape[-1] == width:
            if suits(x, weight):
                return ops.norm(x, weight, epsilon, offset)
            if x.is_cuda and not offset and x.dtype == weight.dtype:
                return nn.functional.rms_norm(x, [width], weight, epsilon)
        return stock(x, *more, **named)

    return forward


def _gated(layer: Any) -> Forward | None:
    """down(silu(gate(x)) * up(x))"""
    if (
        not {"gate_proj", "up_proj", "down_proj"}
        <= layer._modules.keys()
        <= {"gate_proj", "up_proj", "down_proj", "act_fn"}
    ):
        return None
    gate, up, down, stock = layer.gate_proj, layer.up_proj, layer.down_proj, layer.forward
    x, mix = _noise(1, 2, 64) * torch.tensor([[1.0], [100.0]]), _noise(64)
    with patch_forwards({gate: torch.clone, up: mix.mul, down: mix.add}):
        if not _same(stock(x), nn.functional.silu(x) * (x * mix) + mix):
            return None

    def forward(x: Tensor, *more: Any, **named: Any) -> Any:
        if more or named:
            return stock(x, *more, **named)
        gates, ups = gate(x), up(x)
        if not rowwise.suits(gates, ups) or gates.shape != ups.shape:
            return down(nn.functional.silu(gates) * ups)
        if _is_bare(down, nn.Linear) and down.bias is None and torch.is_grad_enabled() and down.weight.requires_grad:
            return gated_down(gates, ups, down.weight)
        return down(rowwise.gated(gates, ups))

    return forward


def _rotary(home: Any) -> Forward | None:
    """The rotary embedding that pairs the two halves of a head."""
    stock = getattr(home, _ROTARY)
    query, key, (cos, sin) = _noise(1, 3, 5, 8), _noise(1, 2, 5, 8), _noise(2, 1, 5, 8)
    for x, seen in zip((query, key), stock(query, key, cos, sin), strict=True):
        if not _same(seen, x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin):
            return None
    return partial(_rotate, stock)


def _rotate(stock: Forward, *args: Any, **named: Any) -> Any:
    if len(args) == 4 and not named and args[0].ndim == 4:
        query, key, cos, sin = args[0].transpose(1, 2), args[1].transpose(1, 2), *args[2:]
        angles = (1, query.shape[1], query.shape[3])
        is_whole = angles == cos.shape == sin.shape == key.shape[:2] + key.shape[3:] and len(query) == 1
        if is_whole and angles[2] % 2 == 0 and not cos.requires_grad and rowwise.suits(query, key, cos, sin):
            return rowwise.rotated(query, cos, sin).transpose(1, 2), rowwise.rotated(key, cos, sin).transpose(1, 2)
    return stock(*args, **named)


_FINDERS = (_linear, _embedding, _adapted_linear, _norm, _gated)
