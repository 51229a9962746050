"""The policy term of the loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Gt
from torch import Tensor

from covey.errors import InputError
from covey.objectives.divergences import jensen_shannon
from covey.objectives.ratios import bounded_exp
from covey.parts import Choice, Count, NonNegative, Positive, Share
from covey.records import Batch


@dataclass(frozen=True)
class Tokens:
    """What a term reads: one float64 value per sampled token, for whole completions laid end to end."""

    logprobs: Tensor  # under the current weights; the source of every gradient
    log_ratio: Tensor  # `logprobs` less those from when the token was sampled
    ratio: Tensor  # at the objective's level: token, sequence, ...
    advantage: Tensor
    kept: Tensor  # false in rows that the off-policy mask drops
    batch: Batch
    divergence: Tensor | None = None  # from the teacher's whole distribution, for a term that asks

    def row_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its completion."""
        return self.batch.spread(self.batch.row_mean(values))


@dataclass(frozen=True)
class Term(ABC):
    """Subclass this, as a frozen dataclass, for a new loss. Its fields become its settings."""

    needs_advantage: ClassVar[bool] = False  # zero advantage means zero loss, so such rows may be skipped

    @abstractmethod
    def loss(self, tokens: Tokens) -> Tensor:
        """One value per token. The objective masks, weighs and reduces them."""

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        """Per-token values, to be logged as their means."""
        return {}


@dataclass(frozen=True)
class GroupTerm(Term):
    """A loss of whole groups: `loss` gives one value per group, and they are averaged."""


@dataclass(frozen=True)
class _Bounded(Term):
    epsilon: Share = 0.2
    epsilon_high: NonNegative | None = None  # None: as `epsilon`

    needs_advantage: ClassVar[bool] = True

    @property
    def bounds(self) -> tuple[float, float]:
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)

    def _pessimistic(self, ratio: Tensor, unclipped: Tensor, advantage: Tensor) -> Tensor:
        free, held = unclipped * advantage, ratio.clamp(*self.bounds) * advantage
        return -torch.where(held < free, held, free)

    def _clip_metrics(self, ratio: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        low, high = (ratio < self.bounds[0]) & (advantage < 0), (ratio > self.bounds[1]) & (advantage > 0)
        return {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}


@dataclass(frozen=True)
class Clipped(_Bounded):
    delta: Annotated[float, Gt(1)] | None = None  # a cap on the ratio, which bounds the loss of negative advantages

    def loss(self, tokens: Tokens) -> Tensor:
        return self._pessimistic(tokens.ratio, self._capped(tokens.ratio), tokens.advantage)

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        return self._clip_metrics(self._capped(tokens.ratio), tokens.advantage)

    def _capped(self, ratio: Tensor) -> Tensor:
        return ratio if self.delta is None else ratio.clamp(max=self.delta)


@dataclass(frozen=True)
class Cispo(Term):
    cap: Positive = 5.0

    needs_advantage: ClassVar[bool] = True
    aliases: ClassVar = {"epsilon_high": "cap"}

    def loss(self, tokens: Tokens) -> Tensor:
        return -tokens.ratio.detach().clamp(max=self.cap) * tokens.advantage * tokens.logprobs

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        return {"cispo_clip_ratio": (tokens.ratio > self.cap) & (tokens.advantage > 0)}


@dataclass(frozen=True)
class Sapo(Term):
    tau_pos: Positive = 1.0
    tau_neg: Positive = 1.05

    needs_advantage: ClassVar[bool] = True

    def loss(self, tokens: Tokens) -> Tensor:
        tau = torch.full_like(tokens.ratio, self.tau_neg).masked_fill(tokens.advantage > 0, self.tau_pos)
        return -tokens.advantage * (4 / tau) * torch.sigmoid(tau * (tokens.ratio - 1))


@dataclass(frozen=True)
class Fipo(Clipped):
    """The clipped term, weighted by how far the rest of the completion has moved."""

    half_life: Positive = 32.0  # tokens
    clip_range: NonNegative | None = 0.2
    clip_high_only: bool = True
    safety_threshold: Positive | None = 4.0

    def __post_init__(self) -> None:
        if not self.clip_range and not self.clip_high_only:
            raise InputError("clip_high_only has no effect without clip_range.")

    def loss(self, tokens: Tokens) -> Tensor:
        return super().loss(tokens) * self._influence(tokens)

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        return super().metrics(tokens) | {"fipo/influence_weight_mean": self._influence(tokens)}

    @torch.no_grad()
    def _influence(self, tokens: Tokens) -> Tensor:
        moved = tokens.log_ratio if self.delta is None else tokens.log_ratio * (tokens.ratio <= self.delta)
        weight = bounded_exp(_discounted_future(moved, tokens.batch, 2 ** (-1 / self.half_life)))
        if self.clip_range:
            weight = weight.clamp(1 if self.clip_high_only else 1 - self.clip_range, 1 + self.clip_range)
        if self.safety_threshold is None:
            return weight
        unsafe = (tokens.advantage < 0) & (tokens.ratio > self.safety_threshold)
        return torch.where(unsafe, weight.clamp(0.8, 1), weight)


def _discounted_future(values: Tensor, batch: Batch, discount: float) -> Tensor:
    """Each value plus the later ones of its row, discounted by distance. Every round doubles the reach."""
    sums, row, position, reach = values.clone(), batch.row, batch.position.to(values.dtype), 1
    while reach < batch.lengths.max():
        decay = discount ** (position[reach:] - position[:-reach]).abs()
        sums[:-reach] += sums[reach:] * decay * (row[reach:] == row[:-reach])
        reach *= 2
    return sums


@dataclass(frozen=True)
class Real(GroupTerm):
    """Rewards as labels: a group's better completions should gain probability, and the others lose it."""

    tau: Positive = 0.5

    needs_advantage: ClassVar[bool] = True

    def loss(self, tokens: Tokens) -> Tensor:
        batch = tokens.batch
        score = batch.row_mean(tokens.log_ratio) / self.tau
        present, better = batch.row_sum(tokens.kept.double()) > 0, batch.row_advantage > 0
        losses = []
        for group in batch.group.unique():
            members = present & (batch.group == group)
            sides = (-score[members & better], score[members & ~better])
            both = all(len(side) for side in sides)
            losses.append(both * sum(torch.cat([side, side.new_zeros(1)]).logsumexp(0) for side in sides))
        return torch.stack(losses)  # type: ignore[arg-type]


@dataclass(frozen=True)
class ArtPpo(_Bounded):
    negative_cap: Positive | None = None  # on the ratio, where the advantage is negative
    mask_prob_ratio: bool = False  # tokens whose ratio is out of bounds carry no loss

    def loss(self, tokens: Tokens) -> Tensor:
        ratio, (low, high) = self._capped(tokens), self.bounds
        loss = self._unmasked(ratio, tokens)
        return loss * ((low < ratio) & (ratio < high)) if self.mask_prob_ratio else loss

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        return self._clip_metrics(self._capped(tokens), tokens.advantage)

    def _unmasked(self, ratio: Tensor, tokens: Tokens) -> Tensor:
        return self._pessimistic(ratio, ratio, tokens.advantage)

    def _capped(self, tokens: Tokens) -> Tensor:
        if self.negative_cap is None:
            return tokens.ratio
        return torch.where(tokens.advantage < 0, tokens.ratio.clamp(max=self.negative_cap), tokens.ratio)


@dataclass(frozen=True)
class ArtCispo(ArtPpo):
    epsilon: Share = 1.0
    epsilon_high: NonNegative | None = 4.0

    def _unmasked(self, ratio: Tensor, tokens: Tokens) -> Tensor:
        return -ratio.detach().clamp(*self.bounds) * tokens.advantage * tokens.logprobs


@dataclass(frozen=True)
class Gkd(Term):
    """Matches the teacher's whole distribution at each token. It reads no advantage."""

    beta: Share = 0.5
    student_share: Share | None = None  # of the steps; the others take the data's responses. None: half, if it has any
    sft_weight: NonNegative = 0.0  # of the cross-entropy on those responses
    top_k: Count | None = None  # both distributions are cut to the teacher's likeliest tokens

    aliases: ClassVar = {"lmbda": "student_share", "sft_alpha": "sft_weight", "gkd_logits_topk": "top_k"}

    def __post_init__(self) -> None:
        if self.sft_weight and self.student_share == 1:
            raise InputError("sft_weight acts on the data's responses, which a student_share of 1 never uses.")
        if self.top_k == 1:
            raise InputError("over a top_k of 1 any two distributions are equal. Use 2 or more.")

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return jensen_shannon(student, teacher, self.beta)

    def loss(self, tokens: Tokens) -> Tensor:
        assert tokens.divergence is not None
        if not self.sft_weight:
            return tokens.divergence
        return tokens.divergence - self.sft_weight * tokens.logprobs * tokens.batch.from_data


@dataclass(frozen=True)
class SFTLoss(Term):
    """Cross-entropy, for demonstrations."""

    token_weights: bool = False

    def loss(self, tokens: Tokens) -> Tensor:
        chance = tokens.logprobs.detach().exp()
        return -tokens.logprobs * (chance * (1 - chance) if self.token_weights else 1)


TERMS = {
    "clipped": Clipped,
    "cispo": Cispo,
    "sapo": Sapo,
    "fipo": Fipo,
    "real": Real,
    "gkd": Gkd,
    "art_ppo": ArtPpo,
    "art_cispo": ArtCispo,
}
AnyTerm = Annotated[Term, Choice(TERMS)]
