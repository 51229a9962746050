"""Importance ratios and KL estimates, and the correction for a sampler whose log-probs differ from the trainer's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from covey.objectives.batch import Batch
from covey.parts import Positive

Level = Literal["token", "sequence", "sequence_token", "average", "geometric_average"]


def bounded_exp(exponent: Tensor) -> Tensor:
    """Exponentiates without overflow. Clamping the result instead would still give a NaN gradient."""
    return exponent.clamp(-20, 20).exp()


def k3(log_ratio: Tensor) -> Tensor:
    """Computes Schulman's non-negative estimate of the KL divergence at each token, capped at 10."""
    bounded = log_ratio.clamp(-20, 20)
    return (bounded.expm1() - bounded).clamp(max=10)


# Each takes the tokens' log-ratios, and for each token the mean over its completion.
RATIOS: dict[Level, Callable[[Tensor, Tensor], Tensor]] = {
    "token": lambda token, mean: bounded_exp(token),
    "sequence": lambda token, mean: bounded_exp(mean),
    "sequence_token": lambda token, mean: bounded_exp(mean.detach() + (token - token.detach())),
    "average": lambda token, mean: (bounded_exp(token) + bounded_exp(mean)) / 2,
    "geometric_average": lambda token, mean: bounded_exp((token + mean) / 2),
}


@dataclass(frozen=True)
class Correction:
    """Importance sampling, which weighs each token by the trainer's probability over the sampler's."""

    mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
    threshold: Positive = 2.0

    shorthand: ClassVar = "mode"

    def importance_weights(self, old: Tensor, batch: Batch) -> Tensor:
        """Computes each token's weight from the trainer's `old` log-probs: [tokens] to [tokens]."""
        token, sequence = _trainer_over_sampler(old, batch)
        judged = token if self.mode.startswith("token") else batch.per_token(sequence)
        return token * (judged <= self.threshold) if self.mode.endswith("mask") else judged.clamp(max=self.threshold)

    def metrics(self, old: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Computes the mean weight, the effective sample size and the share that is over the threshold."""
        (token, sequence), importance = _trainer_over_sampler(old, batch), self.importance_weights(old, batch)
        bounded = importance.clamp(1 / self.threshold, self.threshold)
        judged = token if self.mode.startswith("token") else sequence[batch.lengths > 0]
        return {
            "is_weight_mean": importance.mean(),
            "ess": (bounded.mean() + 1e-8).square() / bounded.square().mean(),
            "clipped_frac": (judged > self.threshold).double().mean(),
        }


def mismatch_metrics(old: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Measures how far the sampler's log-probs are from the trainer's `old` ones [tokens]."""
    sampler, present = batch.sampler.or_else(old), batch.lengths > 0
    trainer_loss, sampler_loss = -batch.completion_mean(old)[present], -batch.completion_mean(sampler)[present]
    gap = trainer_loss - sampler_loss
    return {
        "kl": (sampler - old).mean(),
        "k3_kl": k3(old - sampler).mean(),
        "training_log_ppl": trainer_loss.mean(),
        "training_ppl": trainer_loss.exp().mean(),
        "rollout_log_ppl": sampler_loss.mean(),
        "rollout_ppl": sampler_loss.exp().mean(),
        "log_ppl_diff": gap.mean(),
        "log_ppl_abs_diff": gap.abs().mean(),
        "log_ppl_diff_max": gap.max(),
        "log_ppl_diff_min": gap.min(),
        "ppl_ratio": gap.exp().mean(),
        "chi2_token": bounded_exp(old - sampler).square().mean() - 1,
        "chi2_seq": (-2 * gap).exp().mean() - 1,
    }


def _trainer_over_sampler(old: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns trainer over sampler [tokens], and its geometric mean [completions]: a product would vanish."""
    log_ratio = (old - batch.sampler.or_else(old)).clamp(-20, 20)
    return log_ratio.exp(), batch.completion_mean(log_ratio).exp()
