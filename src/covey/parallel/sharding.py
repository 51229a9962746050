"""Sharding a model's weights, gradients and optimiser state over the ranks, through FSDP2."""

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
    """Backbone and chunked head run inside one forward pass, as FSDP needs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Sharding:
    """Shards are held as `stored`, and gathered in `dtype`. In float32 they are their own master weights."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype, stored: torch.dtype) -> None:
        self._model, self._root = model, _Root(model)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._units: list[Any] = [
            m for m in reversed(list(model.modules())) if isinstance(m, GradientCheckpointingLayer)
        ]
        self._units.append(self._root)
        for unit in self._units:  # one at a time, so that the whole model is never held in float32
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.to(device, stored)
                    dist.broadcast(parameter.data, 0)
            fully_shard(unit, mesh=mesh, mp_policy=policy)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        with torch.no_grad():
            self.run_forward(lambda: None)  # FSDP sets itself up in its first pass
        self.reshard()

    def run_forward(self, work: Callable[[], T]) -> T:
        """Runs a forward pass. Every rank must make as many, forward and backward."""
        return self._root(work)  # type: ignore[no-any-return]

    def reshard(self) -> None:
        """Lets go of whatever is still gathered, which would otherwise outlive a change to the shards."""
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Each rank holds all the weights, and can run the model without the others."""
        with self._by_hand():
            for unit in self._units:
                unit.unshard()
            yield

    @contextmanager
    def gathered_by_layer(self) -> Iterator[None]:
        """The model can be called directly, by all ranks alike. Each layer is gathered for the length of its call."""
        with self._by_hand():
            self._units[-1].unshard()
            for unit in self._units[:-1]:
                unit.register_forward_pre_hook(lambda unit, _: unit.unshard())
                unit.register_forward_hook(self._let_go, always_call=True)
            yield

    def _let_go(self, unit: Any, _: Any, output: Any) -> None:
        def gather_for_backward(gradient: Tensor) -> None:
            for other in self._units[:-1]:
                other.unshard() if other is unit else other.reshard()

        unit.reshard()
        for tensor in (each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad):
            tensor.register_hook(gather_for_backward)

    @contextmanager
    def _by_hand(self) -> Iterator[None]:
        self.reshard()
        hooks = [
            (table, dict(table)) for unit in self._units for table in (unit._forward_pre_hooks, unit._forward_hooks)
        ]
        for table, _ in hooks:
            table.clear()
        try:
            yield
        finally:
            for table, entries in hooks:
                table.clear()
                table.update(entries)
            self._model.zero_grad()
            self.reshard()

    @contextmanager
    def swap_shards(self, values: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
        """For a while, the shards hold these values."""

        @torch.no_grad()
        def exchange() -> None:
            self.reshard()
            for parameter, value in values.items():
                held = local_shard(parameter).clone()
                local_shard(parameter).copy_(local_shard(value))
                local_shard(value).copy_(held)

        exchange()
        try:
            yield
        finally:
            exchange()

    def undo(self) -> None:
        """Leaves a plain model on the host. Only the first rank's has the weights."""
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
    """This rank's part of it, sharing its memory."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
