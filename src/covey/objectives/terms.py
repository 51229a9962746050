"""The losses that `objective.term` can name. A new one is one subclass of `Term`, listed in `TERMS` if built in."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Gt
from torch import Tensor

from covey.errors import InputError
from covey.objectives.batch import Batch
from covey.objectives.ratios import bounded_exp
from covey.parts import Choice, Count, NonNegative, Positive, Share


@dataclass(frozen=True)
class Tokens:
    """The input of a loss. Each tensor has one value per sampled token, for whole completions laid end to end."""

    logprobs: Tensor  # float64, under the current weights; the source of every gradient
    log_ratio: Tensor  # `logprobs` less the old policy's; by default 0 in a step's first update
    ratio: Tensor  # at the objective's level, such as the token or the sequence
    advantage: Tensor  # that of the token's completion or turn, with any teacher's part
    kept: Tensor  # false in completions that the off-policy mask drops
    batch: Batch  # which completion and group each token belongs to
    divergence: Tensor | None = None  # under GKD, from the teacher's whole distribution

    def row_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of `values` over its completion: [tokens] to [tokens]."""
        return self.batch.per_token(self.batch.completion_mean(values))


@dataclass(frozen=True)
class Term(ABC):
    """The policy loss. Subclass it as a frozen dataclass, and pass `objective={"term": MyLoss()}` to `covey.train`."""

    needs_advantage: ClassVar[bool] = False  # zero advantage means zero loss, so such completions may be skipped

    @abstractmethod
    def loss(self, tokens: Tokens) -> Tensor:
        """Returns the losses [tokens] of one micro-batch, so it must take no statistic across completions."""

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        """Returns named values [tokens], whose means are logged."""
        return {}


@dataclass(frozen=True)
class GroupTerm(Term):
    """A loss of whole groups: `loss` gives one value per group, and they are averaged."""


@dataclass(frozen=True)
class _Bounded(Term):
    """The base of the losses that clip the ratio."""

    epsilon: Share = 0.2
    epsilon_high: NonNegative | None = None  # None: as `epsilon`

    needs_advantage: ClassVar[bool] = True

    @property
    def bounds(self) -> tuple[float, float]:
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)

    def _pessimistic(self, ratio: Tensor, unclipped: Tensor, advantage: Tensor) -> Tensor:
        plain, clipped = unclipped * advantage, ratio.clamp(*self.bounds) * advantage
        return -torch.where(clipped < plain, clipped, plain)

    def _clip_metrics(self, ratio: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        low, high = (ratio < self.bounds[0]) & (advantage < 0), (ratio > self.bounds[1]) & (advantage > 0)
        return {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}


@dataclass(frozen=True)
class Clipped(_Bounded):
    """PPO's clipped loss, which GRPO and DAPO use."""

    delta: Annotated[float, Gt(1)] | None = None  # a cap on the ratio, which bounds the loss of negative advantages

    def loss(self, tokens: Tokens) -> Tensor:
        return self._pessimistic(tokens.ratio, self._capped(tokens.ratio), tokens.advantage)

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        return self._clip_metrics(self._capped(tokens.ratio), tokens.advantage)

    def _capped(self, ratio: Tensor) -> Tensor:
        return ratio if self.delta is None else ratio.clamp(max=self.delta)


@dataclass(frozen=True)
class Cispo(Term):
    """CISPO's loss: the policy gradient, weighted by the capped and detached ratio."""

    cap: Positive = 5.0

    needs_advantage: ClassVar[bool] = True
    aliases: ClassVar = {"epsilon_high": "cap"}

    def loss(self, tokens: Tokens) -> Tensor:
        return -tokens.ratio.detach().clamp(max=self.cap) * tokens.advantage * tokens.logprobs

    def metrics(self, tokens: Tokens) -> dict[str, Tensor]:
        return {"cispo_clip_ratio": (tokens.ratio > self.cap) & (tokens.advantage > 0)}


@dataclass(frozen=True)
class Sapo(Term):
    """SAPO's loss: a sigmoid of the ratio takes the place of the clip."""

    tau_pos: Positive = 1.0
    tau_neg: Positive = 1.05

    needs_advantage: ClassVar[bool] = True

    def loss(self, tokens: Tokens) -> Tensor:
        tau = torch.full_like(tokens.ratio, self.tau_neg).masked_fill(tokens.advantage > 0, self.tau_pos)
        return -tokens.advantage * (4 / tau) * torch.sigmoid(tau * (tokens.ratio - 1))


@dataclass(frozen=True)
class Fipo(Clipped):
    """FIPO's loss: the clipped one, weighted by how far the rest of the completion has moved."""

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
    """Adds to each value the later ones of its completion, discounted by distance. Every round doubles the reach."""
    sums, completion, position, reach = values.clone(), batch.completion, batch.position.to(values.dtype), 1
    while reach < batch.lengths.max():
        decay = discount ** (position[reach:] - position[:-reach]).abs()
        sums[:-reach] += sums[reach:] * decay * (completion[reach:] == completion[:-reach])
        reach *= 2
    return sums


@dataclass(frozen=True)
class Real(GroupTerm):
    """Rewards as labels: a group's better completions should gain probability, and the others lose it."""

    tau: Positive = 0.5

    needs_advantage: ClassVar[bool] = True

    def loss(self, tokens: Tokens) -> Tensor:
        batch = tokens.batch
        logit = batch.completion_mean(tokens.log_ratio) / self.tau
        present, better = batch.completion_sum(tokens.kept.double()) > 0, batch.advantage > 0
        losses = []
        for group in batch.group.unique():
            members = present & (batch.group == group)
            sides = (-logit[members & better], logit[members & ~better])
            both = all(len(side) for side in sides)
            losses.append(both * sum(torch.cat([side, side.new_zeros(1)]).logsumexp(0) for side in sides))
        return torch.stack(losses)  # type: ignore[arg-type]


@dataclass(frozen=True)
class ArtPpo(_Bounded):
    """OpenPipe ART's form of the clipped loss."""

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
    """OpenPipe ART's form of CISPO's loss."""

    epsilon: Share = 1.0
    epsilon_high: NonNegative | None = 4.0

    def _unmasked(self, ratio: Tensor, tokens: Tokens) -> Tensor:
        return -ratio.detach().clamp(*self.bounds) * tokens.advantage * tokens.logprobs


@dataclass(frozen=True)
class Gkd(Term):
    """Generalised knowledge distillation: matches the teacher's distribution at each token, and reads no advantage."""

    beta: Share = 0.5  # 0 gives KL(teacher, student), and 1 gives KL(student, teacher)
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
        """Computes the generalised Jensen-Shannon divergence of two sets of logits: [tokens, vocabulary] to [tokens].

        The gradient is written out, so that the backward pass keeps one tensor of this size and not a dozen.
        """
        beta = self.beta
        with torch.no_grad():
            ours, theirs = student.log_softmax(-1), teacher.log_softmax(-1)
            if beta == 0:
                value, grad = _kl(theirs, ours), ours.exp().sub_(theirs.exp_())
            else:
                mixed = theirs if beta == 1 else torch.logaddexp(theirs + math.log(beta), ours + math.log1p(-beta))
                value = _kl(ours, mixed)
                grad = (ours - mixed).sub_(value[:, None]).mul_(ours.exp_())
                if beta < 1:
                    value, grad = beta * _kl(theirs, mixed) + (1 - beta) * value, grad.mul_(1 - beta)
        surrogate = (student * grad).sum(-1)
        return value + (surrogate - surrogate.detach())

    def loss(self, tokens: Tokens) -> Tensor:
        assert tokens.divergence is not None
        if not self.sft_weight:
            return tokens.divergence
        return tokens.divergence - self.sft_weight * tokens.logprobs * tokens.batch.from_data


def _kl(logprobs: Tensor, other: Tensor) -> Tensor:
    return (logprobs - other).mul_(logprobs.exp()).sum(-1)


@dataclass(frozen=True)
class SFTLoss(Term):
    """The cross-entropy loss of demonstrations."""

    token_weights: bool = False

    def loss(self, tokens: Tokens) -> Tensor:
        probs = tokens.logprobs.detach().exp()
        return -tokens.logprobs * (probs * (1 - probs) if self.token_weights else 1)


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
