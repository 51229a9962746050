"""How the parts combine: per token, `off-policy mask * correction * (entropy mask * term + kl * KL)`, then reduced."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal

import torch
from annotated_types import Gt, Le
from torch import Tensor

from covey.errors import InputError, short_repr
from covey.objectives.advantages import AnyAdvantage, Gdpo, GroupMean, Rewards
from covey.objectives.control import ReferenceSync, Resample
from covey.objectives.correction import Correction, diagnostics
from covey.objectives.ratios import RATIOS, Level, bounded_exp, k3
from covey.objectives.terms import AnyTerm, Clipped, Gkd, GroupTerm, Tokens
from covey.parts import NonNegative, Positive
from covey.records import Batch

Reduction = Literal["token_mean", "row_mean", "row_sum", "constant"]


@dataclass(frozen=True)
class Normalizers:
    """What a micro-batch must know of its whole update, so that the cut changes nothing."""

    rows: int
    tokens: int
    groups: int
    max_tokens: int
    entropy_threshold: float | None = None
    mean_kl: float | None = None


_REDUCTIONS: dict[Reduction, Callable[[Tensor, Batch, Normalizers], Tensor]] = {
    "token_mean": lambda values, batch, totals: values.sum() / totals.tokens,
    "row_mean": lambda values, batch, totals: batch.row_mean(values).sum() / totals.rows,
    "row_sum": lambda values, batch, totals: values.sum() / totals.rows,
    "constant": lambda values, batch, totals: values.sum() / (totals.rows * totals.max_tokens),
}


@dataclass(frozen=True)
class Objective:
    advantage: AnyAdvantage = field(default_factory=GroupMean)
    term: AnyTerm = field(default_factory=Clipped)
    ratio: Level = "token"
    reduction: Reduction = "token_mean"
    old_logprobs: Literal["trainer", "sampler"] = "trainer"
    kl: NonNegative = 0.0
    kl_in: Literal["loss", "reward", "advantage"] = "loss"
    kl_times_ratio: bool = False  # in the loss, which makes its gradient that of KL(policy, reference)
    reference_sync: ReferenceSync | None = None
    kimi_tau: NonNegative = 0.0
    teacher_weight: NonNegative = 1.0
    mask_truncated: bool = False
    top_entropy: Annotated[float, Gt(0), Le(1)] = 1.0
    off_policy_mask: NonNegative | None = None
    correction: Correction | None = None
    log_mismatch: bool = False
    log_entropy: bool = False
    ratio_stop: Positive | None = None
    resample: Resample | None = None
    router_loss: NonNegative = 0.0

    aliases: ClassVar = {
        "beta": "kl",
        "loss_type": "term",
        "epsilon": "term.epsilon",
        "scale": "advantage.scale",
        "teacher_kl_coef": "teacher_weight",
        "router_aux_loss_coef": "router_loss",
    }

    def __post_init__(self) -> None:
        if self.reference_sync and not self.kl:
            raise InputError("reference_sync moves the reference model, but without `kl` there is none.")
        if self.kl_times_ratio and not self.kl_coef_in("loss"):
            raise InputError("kl_times_ratio has no effect without a `kl` in the loss.")
        if self.correction and self.old_logprobs == "sampler":
            raise InputError(
                "with `old_logprobs: sampler` the ratio already corrects for the sampler. Drop `correction`."
            )
        if self.ratio_stop is not None and self.ratio_stop <= 1:
            raise InputError("the ratio starts at 1, so a ratio_stop of 1 or less would skip every update.")
        if isinstance(self.advantage, Gdpo) and self.kl_coef_in("reward"):
            raise InputError(
                "gdpo standardises each reward apart, so there is no sum to take KL from. Use `kl_in: loss`."
            )
        if self.gkd:
            plain = Objective()
            idle = ("advantage", "ratio", "kimi_tau", "teacher_weight", "off_policy_mask", "resample")
            for key in (key for key in idle if getattr(self, key) != getattr(plain, key)):
                raise InputError(f"gkd has no advantage and no ratio, so `{key}` would have no effect. Leave it out.")
            if self.kl and self.kl_in != "loss":
                raise InputError("gkd has no advantage to take KL from. Use `kl_in: loss`.")
        if self.whole_groups:
            per_token = {
                "ratio": self.ratio != "token",
                "reduction": self.reduction != "token_mean",
                "top_entropy": self.top_entropy < 1,
                "correction": self.correction,
                "kimi_tau": self.kimi_tau,
                "kl_in": self.kl_coef_in("advantage"),
                "advantage": self.advantage.drops_ties
                or not self.advantage.compares
                or isinstance(self.advantage, Gdpo),
                "advantage.scale": getattr(self.advantage, "scale", "none") != "none",
            }
            for key in (key for key, used in per_token.items() if used):
                raise InputError(
                    f"this term only asks which of a group's completions are better, so it cannot use that `{key}`. "
                    "`recipe: real` has the settings that go with it."
                )

    def kl_coef_in(self, place: str) -> float:
        return self.kl if self.kl_in == place else 0.0

    @property
    def whole_groups(self) -> bool:
        return isinstance(self.term, GroupTerm)

    @property
    def gkd(self) -> Gkd | None:
        """The term, if it reads the teacher's whole distributions."""
        return self.term if isinstance(self.term, Gkd) else None

    @property
    def needs_preview(self) -> bool:
        """Whether `totals` reads the current log-probs or entropies, which takes a pass before the first gradient."""
        return self.top_entropy < 1 or self.kl_coef_in("advantage") > 0

    @property
    def reads_every_row(self) -> bool:
        """Whether `metrics` needs the log-probs of rows that have no gradient."""
        return self.log_mismatch or self.correction is not None or self.ratio_stop is not None

    def compute_advantages(
        self, batch: Batch, rewards: Tensor, weights: Tensor, failed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's advantage, and whether the row stays in the batch.

        Whatever the estimator gives, a row that `failed` gets no more than 0, nor more than any it is compared with.
        """
        failed = torch.zeros_like(batch.group, dtype=torch.bool) if failed is None else failed
        penalty = torch.zeros_like(batch.row_advantage)
        if weight := self.kl_coef_in("reward"):
            penalty = weight * batch.row_sum((batch.old - batch.reference).nan_to_num(0))
            penalty = torch.where(failed, _reduced(penalty, batch.group, "amax"), penalty)
        scored = Rewards(rewards, weights, batch.group, penalty)
        stays = scored.centred.abs() > 0 if self.advantage.drops_ties else torch.ones_like(penalty, dtype=torch.bool)
        values = _checked(self.advantage, "of", self.advantage.of(scored), len(penalty), "row").nan_to_num(0)
        compared = batch.group if self.advantage.compares else torch.zeros_like(batch.group)
        return torch.where(failed, _reduced(values, compared, "amin").clamp(max=0), values), stays

    def rows_with_gradient(self, batch: Batch) -> Tensor:
        present = batch.lengths > 0
        if not self.term.needs_advantage or self.kimi_tau or self.router_loss or (self.kl and self.kl_in != "reward"):
            return present
        signal = batch.row_advantage != 0
        if self.teacher_weight:
            signal |= ~batch.row_sum(batch.teacher).isnan()
        return present & (torch.isin(batch.group, batch.group[signal]) if self.whole_groups else signal)

    def normalizers(self, batch: Batch, current: Tensor, max_tokens: int) -> Normalizers:
        totals = Normalizers(len(batch.lengths), max(len(current), 1), len(batch.group.unique()), max_tokens)
        if self.top_entropy < 1 and len(current):
            totals = replace(totals, entropy_threshold=_quantile(batch.entropy, 1 - self.top_entropy))
        if self.kl_coef_in("advantage"):
            totals = replace(totals, mean_kl=(current - batch.reference).sum().item() / totals.tokens)
        return totals

    def loss(self, logprobs: Tensor, batch: Batch, totals: Normalizers, divergence: Tensor | None = None) -> Tensor:
        """This micro-batch's share of the update's loss."""
        tokens = replace(self._tokens(logprobs, batch, totals), divergence=divergence)
        weight, reduce = tokens.kept.double(), _REDUCTIONS[self.reduction]
        if self.correction:
            weight = weight * self.correction.weights(_known(batch.old, logprobs), batch)
        count, unit = (len(batch.group.unique()), "group") if self.whole_groups else (len(logprobs), "token")
        term = _checked(self.term, "loss", self.term.loss(tokens), count, unit)
        if logprobs.requires_grad and not term.requires_grad:
            raise InputError(f"{type(self.term).__name__}.loss has no gradient. It must depend on `tokens.logprobs`.")
        if self.whole_groups:
            loss = term.sum() / totals.groups
        else:
            uncertain = True if totals.entropy_threshold is None else batch.entropy >= totals.entropy_threshold
            loss = reduce(term * weight * uncertain, batch, totals)
        if kl := self.kl_coef_in("loss"):
            weight = weight * bounded_exp(tokens.log_ratio) if self.kl_times_ratio else weight
            loss = loss + kl * reduce(weight * k3(batch.reference - logprobs), batch, totals)
        return loss

    def metrics(self, current: Tensor, batch: Batch, totals: Normalizers) -> dict[str, float]:
        """For a whole update. `current` is NaN in rows that were skipped, which then count as not having moved."""
        if not len(current):
            return {}
        logprobs = _known(current, _known(batch.old, batch.sampler.nan_to_num(0)))
        tokens, old = self._tokens(logprobs, batch, totals), _known(batch.old, logprobs)
        values = {name: torch.as_tensor(value) for name, value in self.term.metrics(tokens).items()}
        if self.kl_coef_in("reward"):
            sampled = batch.sampler if self.old_logprobs == "sampler" else old
            values["kl"] = batch.row_sum(sampled - batch.reference)[batch.lengths > 0]
        elif self.kl:
            values["kl"] = k3(batch.reference - logprobs)
        values |= teacher_kl(batch, _known(batch.sampler, old) if self.old_logprobs == "sampler" else old)
        if self.ratio_stop is not None:
            values["ratio_mean"] = tokens.ratio
        if self.off_policy_mask is not None:
            values["off_policy_masked"] = ~tokens.kept
        if self.correction or self.log_mismatch:
            found = diagnostics(old, batch) | (self.correction.metrics(old, batch) if self.correction else {})
            values |= {f"rollout_correction/{name}": value for name, value in found.items()}
        known = {"entropy/threshold": totals.entropy_threshold, "kl_policy_ref": totals.mean_kl}
        return {name: value.double().mean().item() for name, value in values.items()} | {
            name: value for name, value in known.items() if value is not None
        }

    def stops(self, metrics: dict[str, float]) -> bool:
        return self.ratio_stop is not None and metrics.get("ratio_mean", 1) > self.ratio_stop

    def _tokens(self, logprobs: Tensor, batch: Batch, totals: Normalizers) -> Tokens:
        now = logprobs.detach()
        old = _known(batch.sampler if self.old_logprobs == "sampler" else batch.old, now)
        log_ratio = logprobs - old
        advantage = batch.advantage - self.kimi_tau * (now - old)
        advantage = advantage + self.teacher_weight * (_known(batch.teacher, old) - old)
        if totals.mean_kl is not None:
            advantage = advantage + self.kl * (totals.mean_kl - (now - batch.reference))
        kept = torch.ones_like(batch.lengths, dtype=torch.bool)
        if self.off_policy_mask is not None:
            kept = (batch.row_advantage >= 0) | (
                batch.row_mean(_known(batch.sampler, old) - now) <= self.off_policy_mask
            )
        ratio = RATIOS[self.ratio](log_ratio, batch.spread(batch.row_mean(log_ratio)))
        return Tokens(logprobs, log_ratio, ratio, advantage, batch.spread(kept), batch)


def teacher_kl(batch: Batch, old: Tensor) -> dict[str, Tensor]:
    """Per token, an estimate of KL(student, teacher). It holds only for tokens that the student sampled."""
    gaps = (batch.teacher - old)[~batch.teacher.isnan() & ~batch.from_data]
    return {"teacher_kl": bounded_exp(gaps) - gaps - 1} if len(gaps) else {}


def _checked(part: object, method: str, values: object, count: int, unit: str) -> Tensor:
    """A user's part that returned one number would otherwise be broadcast in silence."""
    if isinstance(values, Tensor) and values.shape == (count,):
        return values.double()
    found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else short_repr(values)
    raise InputError(
        f"{type(part).__name__}.{method} must return a tensor of one value per {unit} ({count}), not {found}."
    )


def _reduced(values: Tensor, group: Tensor, how: Literal["amin", "amax"]) -> Tensor:
    """For each row, the least or the greatest value in its group."""
    return torch.zeros_like(values).scatter_reduce(0, group, values, how, include_self=False)[group]


def _known(values: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(values.isnan(), otherwise.detach(), values)


def _quantile(values: Tensor, share: float) -> float:
    # torch.quantile refuses more than 16 million values.
    ordered, at = values.sort().values, (len(values) - 1) * share
    return ordered[int(at)].lerp(ordered[min(int(at) + 1, len(values) - 1)], at % 1).item()
