"""Correcting for, and measuring, a sampler whose log-probs differ from the trainer's."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from covey.objectives.batch import Batch
from covey.objectives.ratios import bounded_exp, k3
from covey.parts import Positive


@dataclass(frozen=True)
class Correction:
    """Importance sampling, which weighs each token by the trainer's probability over the sampler's."""

    mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
    threshold: Positive = 2.0

    shorthand: ClassVar = "mode"

    def importance_weights(self, old: Tensor, batch: Batch) -> Tensor:
        """Computes each token's weight from the trainer's `old` log-probs: [tokens] to [tokens]."""
        token, sequence = _ratios(old, batch)
        judged = token if self.mode.startswith("token") else batch.per_token(sequence)
        return (
            judged.clamp(max=self.threshold) if self.mode.endswith("truncate") else token * (judged <= self.threshold)
        )

    def metrics(self, old: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Computes the mean weight, the effective sample size and the share that is over the threshold."""
        (token, sequence), importance = _ratios(old, batch), self.importance_weights(old, batch)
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


def _ratios(old: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns trainer over sampler [tokens], and its geometric mean [completions]: a product would vanish."""
    log_ratio = (old - batch.sampler.or_else(old)).clamp(-20, 20)
    return log_ratio.exp(), batch.completion_mean(log_ratio).exp()
