"""Shards a model's weights, gradients and optimiser state over the ranks, through FSDP2."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

T = TypeVar("T")


class _Root(nn.Module):
    """FSDP's root module. It runs the backbone and the chunked head inside one forward pass, as FSDP needs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Sharding:
    """A model's shards, held in `shard_dtype` and gathered in `dtype`. Float32 shards are their own master weights."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype, shard_dtype: torch.dtype) -> None:
        self._model, self._root = model, _Root(model)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self._units: list[Any] = [*reversed(layers), self._root]
        for unit in self._units:  # one at a time, so that the whole model is never held in float32
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.to(device, shard_dtype)
                    dist.broadcast(parameter.data, 0)
            fully_shard(unit, mesh=mesh, mp_policy=policy)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        with torch.no_grad():
            self.run_forward(lambda: None)  # FSDP sets itself up in its first pass
        self.reshard()

    def run_forward(self, work: Callable[[], T]) -> T:
        """Runs `work` as one forward pass. Every rank must make the same number of forward and backward passes."""
        return self._root(work)  # type: ignore[no-any-return]

    def reshard(self) -> None:
        """Frees whatever is still gathered, which would go stale when the shards change."""
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Gathers all the weights on every rank, which can then run the model without the others."""
        with self._without_fsdp_hooks():
            for unit in self._units:
                unit.unshard()
            yield

    @contextmanager
    def gathered_by_layer(self) -> Iterator[None]:
        """Lets the model be called directly, by all ranks alike. Each layer is gathered for the length of its call."""
        with self._without_fsdp_hooks():
            self._units[-1].unshard()
            for unit in self._units[:-1]:
                unit.register_forward_pre_hook(lambda unit, _: unit.unshard())
                unit.register_forward_hook(self._reshard_after_forward, always_call=True)
            yield

    def _reshard_after_forward(self, unit: Any, _: Any, output: Any) -> None:
        def gather_for_backward(grad: Tensor) -> None:
            for other in self._units[:-1]:
                if other is unit:
                    other.unshard()
                else:
                    other.reshard()

        unit.reshard()
        for tensor in (each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad):
            tensor.register_hook(gather_for_backward)

    @contextmanager
    def _without_fsdp_hooks(self) -> Iterator[None]:
        self.reshard()
        saved = [(hooks, dict(hooks)) for u in self._units for hooks in (u._forward_pre_hooks, u._forward_hooks)]
        for hooks, _ in saved:
            hooks.clear()
        try:
            yield
        finally:
            for hooks, entries in saved:
                hooks.clear()
                hooks.update(entries)
            self._model.zero_grad()
            self.reshard()

    @contextmanager
    def swap_shards(self, values: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
        """Swaps each parameter's shard with that of its value, of the same shape, while the context lasts."""

        @torch.no_grad()
        def swap() -> None:
            self.reshard()
            for parameter, value in values.items():
                previous = local_shard(parameter).clone()
                local_shard(parameter).copy_(local_shard(value))
                local_shard(value).copy_(previous)

        swap()
        try:
            yield
        finally:
            swap()

    def remove(self) -> None:
        """Undoes the sharding, and leaves a plain model on the host. Only rank 0's has the weights."""
        self.reshard()
        whole: dict[Tensor, nn.Parameter] = {}
        for module in self._model.modules():
            for name, shard in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if shard not in whole:
                    assert isinstance(shard, DTensor)
                    values = shard.full_tensor().detach().to("cpu" if dist.get_rank() == 0 else "meta")
                    whole[shard] = nn.Parameter(values, shard.requires_grad)
                setattr(module, name, whole[shard])
        for unit in self._units:
            unit._forward_pre_hooks.clear()
            unit._forward_hooks.clear()
            unit.__class__ = type(unit).__bases__[1]
        for module in self._model.modules():
            module._buffers.update({name: b.cpu() for name, b in module._buffers.items() if b is not None})
            module._state_dict_pre_hooks.clear()
            module._load_state_dict_post_hooks.clear()


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a tensor of any shape, sharing its memory. Sharding cuts the first dimension."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
