"""Optimisers and the schedule of their rate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from annotated_types import Ge, Lt
from torch import Tensor

from covey.errors import InputError
from covey.model.loading import require_bitsandbytes
from covey.model.precision import MasterWeights
from covey.objectives.control import RewardStdTrend
from covey.parallel.ranks import Ranks
from covey.parallel.sharding import local_shard
from covey.parts import Choice, Count, CountOrZero, NonNegative, Positive, Share, resolve_count

Beta = Annotated[float, Ge(0), Lt(1)]

_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Optimizer(ABC):
    lr: NonNegative = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: NonNegative = 0  # updates, or below 1 their share of the run
    hold: CountOrZero | None = None  # updates at the full rate after that. None: those that `decay` leaves
    decay: Count | None = None  # updates that the fall takes. None: all the rest
    min_lr_ratio: Share = 0.0  # where the schedule ends, as a share of `lr`
    weight_decay: NonNegative = 0.0  # matrices only
    max_grad_norm: Positive | None = 1.0
    rows_power: float = 0.0  # the rate is multiplied by the update's number of completions to this power
    follow_reward_std: bool = False  # the rate follows the trend of the rewards' spread within groups

    state_bytes: ClassVar[int] = 0  # per parameter
    aliases: ClassVar = {"learning_rate": "lr", "warmup_steps": "warmup", "warmup_ratio": "warmup"}

    def __post_init__(self) -> None:
        if self.warmup > 1 and self.warmup % 1:
            raise InputError(f"warmup is a whole number of updates, or a share below 1, not {self.warmup}.")
        for key in (key for key in ("min_lr_ratio", "hold", "decay") if getattr(self, key)):
            if self.schedule == "constant":
                raise InputError(f"{key} has no effect on a constant rate. Set `schedule` to linear or cosine.")

    def learning_rate_at(self, done: int, total: int) -> float:
        """The rate of the next update, when `done` of `total` are made. No update has a rate of zero."""
        warmup = resolve_count(self.warmup, total)
        if done < warmup:
            return self.lr * (done + 1) / warmup
        start = max(total - (self.decay or total), warmup) if self.hold is None else warmup + self.hold
        decay = _DECAYS[self.schedule](min(max(done - start, 0) / (self.decay or max(total - start, 1)), 1))
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * decay)

    @abstractmethod
    def make(self, groups: list[dict[str, object]]) -> torch.optim.Optimizer: ...


@dataclass(frozen=True)
class AdamW(Optimizer):
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8

    state_bytes: ClassVar[int] = 8

    def make(self, groups: list[dict[str, object]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=self.betas, eps=self.eps, fused=True)


@dataclass(frozen=True)
class AdamW8bit(AdamW):
    state_bytes: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_bitsandbytes("adamw_8bit")

    def make(self, groups: list[dict[str, object]]) -> torch.optim.Optimizer:
        from bitsandbytes.optim import adamw

        return adamw.AdamW8bit(groups, betas=self.betas, eps=self.eps)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class SGD(Optimizer):
    def make(self, groups: list[dict[str, object]]) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups)


AnyOptimizer = Annotated[Optimizer, Choice({"adamw": AdamW, "adamw_8bit": AdamW8bit, "sgd": SGD}, key="name")]


class ScheduledOptimizer:
    """Turns the accumulated gradient into a change of the weights."""

    def __init__(self, settings: Optimizer, masters: MasterWeights, total: int, ranks: Ranks | None = None) -> None:
        self.settings, self._masters, self._total, self._ranks = settings, masters, total, ranks or Ranks()
        self.updates_done = 0
        self.is_mid_step = False  # the weights may have had only some of a step's updates
        self._steps, self._trend = 0, RewardStdTrend()
        matrices = [tensor for tensor in masters.tensors if tensor.ndim > 1]
        vectors = [tensor for tensor in masters.tensors if tensor.ndim <= 1]
        groups: list[dict[str, object]] = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        self._optimizer = settings.make([group for group in groups if group["params"]])

    @property
    def schedule_state(self) -> dict[str, Any]:
        """In the schedule."""
        return {"updates": self.updates_done, "steps": self._steps, "spreads": self._trend.records}

    @schedule_state.setter
    def schedule_state(self, stored: dict[str, Any]) -> None:
        self.updates_done, self._steps, self._trend = (
            stored["updates"],
            stored["steps"],
            RewardStdTrend(stored["spreads"]),
        )

    def param_state(self, tensor: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self._optimizer.state[tensor]
        return state

    def add_up_gradients(self) -> None:
        """Once per update. torch's DDP wrapper would need every rank to make the same passes, through autograd."""
        self._ranks.all_reduce([tensor.grad for tensor in self._masters.tensors if tensor.grad is not None])

    def begin_step(self, groups: Sequence[Sequence[float]]) -> None:
        """Call once per step, before its updates."""
        self._trend.record(self._steps, groups)
        self._steps += 1
        self.is_mid_step = True

    def end_step(self) -> None:
        self.is_mid_step = False

    def learning_rate(self, rows: int) -> float:
        trend = self._trend.factor if self.settings.follow_reward_std else 1
        factor = trend * float(max(rows, 1) ** self.settings.rows_power)
        return self.settings.learning_rate_at(self.updates_done, self._total) * factor

    def begin(self) -> None:
        """Gives every tensor a gradient. Made ahead of the activations, they do not break up the memory."""
        for tensor in self._masters.tensors:
            tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad

    def step(self, rows: int = 1, skip: bool = False) -> dict[str, float]:
        """A skipped update leaves weights and momentum alone, but still counts in the schedule."""
        tensors = self._masters.tensors
        self.begin()  # skipped rows add zero, so momentum and decay must act as if they had been computed
        gradients = [local_shard(tensor.grad) for tensor in tensors if tensor.grad is not None]
        norm = _norm(gradients)
        if local_shard(tensors[0]) is not tensors[0]:
            norm = math.hypot(*self._ranks.all_gather(norm))
        rate, limit = self.learning_rate(rows), self.settings.max_grad_norm
        if math.isfinite(norm) and not skip:
            if limit is not None and norm > limit:
                torch._foreach_mul_(gradients, limit / (norm + 1e-6))
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._optimizer.step()
            self._masters.copy_to_model()
        self.zero_grad()
        self.updates_done += 1
        return {"grad_norm": norm, "learning_rate": rate}

    def zero_grad(self) -> None:
        """Forgets the accumulated gradient."""
        self._optimizer.zero_grad()


def _norm(gradients: list[Tensor]) -> float:
    # Row by row: on a CPU one float32 sum over a whole embedding matrix is wrong in the fourth digit.
    rows = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients]
    return float(torch.cat(rows).cpu().double().norm())
