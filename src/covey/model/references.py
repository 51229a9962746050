"""The reference models that the KL term compares the policy with. Each runs inside the policy's own model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from covey.model.adapters import REFERENCE_ADAPTER
from covey.model.precision import swap_parameters

Swap = Callable[[Mapping[nn.Parameter, Tensor]], AbstractContextManager[None]]


class ReferenceSnapshot:
    """A reference that is an earlier copy of the trained parameters. Frozen parameters need no second copy."""

    def __init__(self, trained: list[nn.Parameter], swap: Swap = swap_parameters) -> None:
        self._swap = swap
        self.values: dict[nn.Parameter, Tensor] = {parameter: parameter.detach().clone() for parameter in trained}

    def in_use(self) -> AbstractContextManager[None]:
        """Makes the policy's model run as the reference."""
        return self._swap(self.values)

    @torch.no_grad()
    def blend(self, share: float) -> None:
        """Moves that share of the way towards the policy."""
        for parameter, value in self.values.items():
            value.lerp_(parameter, share)


@dataclass(frozen=True)
class ReferenceAdapter:
    """A reference that is another LoRA adapter on the policy's base, or that base alone."""

    adapted: Any
    trained: list[nn.Parameter]
    bare: bool  # no adapter at all

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the policy's model run as the reference."""
        active = self.adapted.active_adapter
        try:
            if self.bare:
                with self.adapted.disable_adapter():
                    yield
            else:
                self.adapted.set_adapter(REFERENCE_ADAPTER)
                yield
        finally:
            self.adapted.set_adapter(active)
            self.adapted.requires_grad_(False)  # peft resets `requires_grad` when it switches adapters
            for parameter in self.trained:
                parameter.requires_grad_()


Reference = ReferenceSnapshot | ReferenceAdapter
