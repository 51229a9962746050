"""Correcting for, and measuring, a sampler whose log-probs differ from the trainer's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from covey.objectives.ratios import bounded_exp, k3
from covey.parts import Positive
from covey.records import Batch

Mode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]

# Each takes the tokens' weights, their rows' geometric means and the threshold. A product over the row would vanish
# on long completions, however small the difference per token.
_MODES: dict[Mode, Callable[[Tensor, Tensor, float], Tensor]] = {
    "token_truncate": lambda own, row, limit: own.clamp(max=limit),
    "token_mask": lambda own, row, limit: own * (own <= limit),
    "sequence_truncate": lambda own, row, limit: row.clamp(max=limit),
    "sequence_mask": lambda own, row, limit: own * (row <= limit),
}


@dataclass(frozen=True)
class Correction:
    mode: Mode
    threshold: Positive = 2.0

    shorthand: ClassVar = "mode"

    def weights(self, old: Tensor, batch: Batch) -> Tensor:
        own, row = _mismatch(old, batch)
        return _MODES[self.mode](own, batch.spread(row), self.threshold)

    def metrics(self, old: Tensor, batch: Batch) -> dict[str, Tensor]:
        (own, row), weights = _mismatch(old, batch), self.weights(old, batch)
        bounded = weights.clamp(1 / self.threshold, self.threshold)
        judged = own if self.mode.startswith("token") else row[batch.lengths > 0]
        return {
            "is_weight_mean": weights.mean(),
            "ess": (bounded.mean() + 1e-8).square() / bounded.square().mean(),
            "clipped_frac": (judged > self.threshold).double().mean(),
        }


def diagnostics(old: Tensor, batch: Batch) -> dict[str, Tensor]:
    sampler, rows = torch.where(batch.sampler.isnan(), old, batch.sampler), batch.lengths > 0
    trainer_loss, sampler_loss = -batch.row_mean(old)[rows], -batch.row_mean(sampler)[rows]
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


def _mismatch(old: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Trainer over sampler, per token and per row. A token with no log-prob from the sampler counts as agreeing."""
    log_ratio = (old - batch.sampler).nan_to_num(0).clamp(-20, 20)
    return log_ratio.exp(), batch.row_mean(log_ratio).exp()
