"""Computing in bfloat16 without losing small updates."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Masters:
    """The float32 tensors that the optimiser updates. A float32 parameter is its own master.

    Making them also casts the model to `dtype`, so that weights stored in float32 keep their low bits.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model = model
        self._pairs: list[tuple[nn.Parameter, Tensor]] = []
        self._hooks = []
        self.tensors: list[Tensor] = []
        kept = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for name, parameter in model.named_parameters():
            wanted = torch.float32 if any(re.search(pattern, name) for pattern in kept) else dtype
            master: Tensor = parameter
            if parameter.requires_grad and wanted != torch.float32:
                master = parameter.detach().float()
                self._pairs.append((parameter, master))
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(wanted)
            if parameter.requires_grad:
                self.tensors.append(master)
        for parameter, master in self._pairs:
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master)))

    @torch.no_grad()
    def publish(self) -> None:
        """Round the masters into the weights that the model computes with."""
        for parameter, master in self._pairs:
            parameter.copy_(master)

    def release(self) -> None:
        """End of training: the model takes the float32 weights as its own."""
        for hook in self._hooks:
            hook.remove()
        for parameter, master in self._pairs:
            parameter.data = master.detach()
        for parameter in self._model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.float()
        self._pairs, self._hooks = [], []


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches are summed in float32, so that their number does not add rounding."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
