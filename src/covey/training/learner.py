"""The update: from scored groups to new weights."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from covey.engines.base import Progress
from covey.errors import user_code
from covey.kernels.patching import ForwardPatches, patch_forwards
from covey.model.references import Reference, ReferenceSnapshot
from covey.model.teacher_logits import TeacherOutput, TeacherTargets
from covey.objectives.objective import Normalizers, Objective
from covey.objectives.terms import SFTLoss
from covey.observe.metrics import average_metrics
from covey.records import Batch, Group, Metrics, counted_rewards
from covey.rollout.weight_sync import check_gap
from covey.training.demonstrations import SFTLoader
from covey.training.distillation import TeacherPool
from covey.training.logprobs import LogprobModel, build_batch, floats, unknown
from covey.training.optimizer import ScheduledOptimizer


@dataclass(frozen=True)
class Portion:
    """A part of an update's loss."""

    objective: Objective
    weight: float
    batch: Batch
    active: Tensor  # the rows that have a gradient
    totals: Normalizers
    current: Tensor  # the log-probs, filled in as they are computed
    lessons: Mapping[int, list[TeacherOutput]] = field(
        default_factory=dict
    )  # by row, for a term that reads distributions

    @property
    def tokens(self) -> float:
        return float(self.batch.lengths[self.active].sum())

    def backward(self, policy: LogprobModel, progress: Progress) -> Metrics:
        """Adds this rank's part of the gradient to the parameters, and returns its part of the loss."""
        objective, batch, totals, done = self.objective, self.batch, self.totals, 0
        sums = {"loss": 0.0} | ({"router_loss": 0.0} if objective.router_loss else {})
        for rows, scoring in policy.micro_batches(batch, self.active, objective.whole_groups):
            part = batch.select(rows)
            scores = scoring.score(part, routing=objective.router_loss > 0, against=self._comparison(rows))
            with blamed_on(objective.term):
                share = objective.loss(scores.logprobs, part, totals, scores.divergence)
            if scores.router_loss is not None:
                share = share + objective.router_loss * scores.router_loss.sum() / totals.rows
                sums["router_loss"] += scores.router_loss.sum().item() / totals.rows
            (self.weight * share).backward()
            sums["loss"] += self.weight * share.item()
            self.current[batch.token_index(rows)] = scores.logprobs.detach()
            progress(min((done := done + len(rows)) * scoring.ranks.size / int(self.active.sum()), 1))
        return sums

    def _comparison(self, rows: list[int]) -> TeacherTargets | None:
        if (term := self.objective.gkd) is None:
            return None
        return TeacherTargets([lesson for row in rows for lesson in self.lessons[row]], term.divergence, term.top_k)


def blamed_on(part: object) -> AbstractContextManager[None]:
    kind = type(part)
    return nullcontext() if kind.__module__.startswith("covey.") else user_code(kind.__name__)


@dataclass
class Learner:
    policy: LogprobModel
    reference: Reference | None
    objective: Objective
    optimizer: ScheduledOptimizer
    reward_weights: Mapping[str, float]
    max_tokens: int
    updates_per_step: int = 1
    passes: int = 1
    recomputed: ForwardPatches = field(default_factory=dict)
    teachers: TeacherPool | None = None
    sft_loader: SFTLoader | None = None

    def update(self, batch: Batch, progress: Progress = lambda _: None, max_gap: float | None = None) -> Metrics:
        """Makes one step's updates, and returns the mean of their metrics. Past `max_gap`, it makes none."""
        groups = batch.groups
        updates = self._split(batch) * self.passes
        if len(updates) > 1:
            self._record_old(batch, after=updates[0])
        reports: list[Metrics] = []
        skipped = 0
        for index, rows in enumerate(updates):
            share = partial(_share_of, progress, index, len(updates))
            metrics, current = self.accumulate(batch.select(rows), share)
            if index == 0:  # the weights have not moved yet
                batch.old[batch.token_index(rows)] = current
                metrics |= self._sampler_gap(batch, groups, max_gap)
                self.optimizer.begin_step([group.total_rewards(self.reward_weights) for group in groups])
            is_sound = math.isfinite(metrics["loss"])
            is_wanted = bool(rows or metrics["tokens/trained"]) and not metrics.get("ratio_stopped")
            metrics |= self.optimizer.step(len(rows), skip=not (is_wanted and is_sound))
            skipped += not (is_sound and math.isfinite(metrics["grad_norm"]))
            reports.append(metrics)
            if self._sync_reference() and index + 1 < len(updates):
                batch = self._with_reference(batch)
        trained = sum(report["tokens/trained"] for report in reports)
        reports = [report for report, rows in zip(reports, updates, strict=True) if rows] or reports
        return (
            average_metrics(reports) | {"tokens/trained": trained} | ({"skipped_updates": skipped} if skipped else {})
        )

    def compute_advantages(self, groups: Sequence[Group]) -> Batch:
        """The step's rows and tokens, with their advantages."""
        objective = self.objective
        batch = build_batch([group.trajectories for group in groups], [group.prompt for group in groups])
        batch = replace(batch, groups=groups)
        if objective.log_entropy:
            self._note_entropies(batch)
        if self.reference and objective.kl_in == "reward":
            old = (
                batch.sampler.clone() if objective.old_logprobs == "sampler" else self.policy.compute_logprobs(batch)[0]
            )
            batch = replace(batch, old=old, reference=self._under(self.reference, batch))
        rewards = floats(
            [[row[name] for name in self.reward_weights] for row in counted_rewards(groups, self.reward_weights)]
        )
        rewards = rewards.reshape(len(batch.trajectories), len(self.reward_weights))
        failed = torch.tensor([each.has_failed(self.reward_weights) for each in batch.trajectories], dtype=torch.bool)
        with blamed_on(objective.advantage):
            advantage, stays = objective.compute_advantages(
                batch, rewards, floats(list(self.reward_weights.values())), failed
            )
        for trajectory, value in zip(batch.trajectories, advantage.tolist(), strict=True):
            trajectory.advantage = value
        batch = replace(batch, row_advantage=advantage, advantage=batch.spread(advantage))
        if objective.mask_truncated:
            batch = batch.emptied(torch.tensor([each.truncated for each in batch.trajectories], dtype=torch.bool))
        batch = batch.select(stays.nonzero().flatten().tolist())
        if objective.old_logprobs == "sampler":  # `old` holds only what the trainer computed
            batch = replace(batch, old=unknown(batch.sampler))
        if self.teachers and objective.gkd:
            self.teachers.begin(batch)
        elif self.teachers:
            batch = self.teachers.taught(batch, self.policy)
        return self._with_reference(batch)

    def try_gradient(self, groups: Sequence[Group]) -> Metrics:
        """Computes and discards a gradient, as if every completion had an advantage, so that none is skipped."""
        batch = self.compute_advantages(groups)
        ones = torch.ones_like(batch.row_advantage)
        metrics, current = self.accumulate(replace(batch, row_advantage=ones, advantage=batch.spread(ones)))
        self.optimizer.zero_grad()
        return {"loss": metrics["loss"], "sampler_gap": (current - batch.sampler).abs().nanmean().item()}

    def accumulate(self, batch: Batch, progress: Progress = lambda _: None) -> tuple[Metrics, Tensor]:
        """Adds one update's gradient to the parameters. Returns its metrics, and the log-probs that it computed."""
        objective, ranks = self.objective, self.policy.ranks
        imitated = self.sft_loader.mixing.weight_at(self.optimizer.updates_done) if self.sft_loader else 0.0
        own = self._own_portion(batch, 1 - imitated)
        portions = [own, *([self._demonstrated_portion(imitated)] if imitated else [])]
        sums = self.policy.within_memory(partial(self._backward, portions, progress))
        if self.policy.sharding is None:
            self.optimizer.add_up_gradients()
        current, metrics = ranks.merge_column(own.current), dict[str, float]()
        for name, value in (item for of_rank in ranks.all_gather(sums) for each in of_rank for item in each.items()):
            metrics[name] = metrics.get(name, 0.0) + value
        metrics["tokens/trained"] = sum(portion.tokens for portion in portions)
        if self.sft_loader:
            metrics["demonstrations/weight"] = imitated
        if imitated and portions[1].tokens:
            metrics["demonstrations/loss"] = -ranks.merge_column(portions[1].current).mean().item()
        with blamed_on(objective.term):
            metrics |= objective.metrics(current, own.batch, own.totals)
        if objective.ratio_stop is not None:
            metrics["ratio_stopped"] = float(objective.stops(metrics))
            if metrics["ratio_stopped"]:
                self.optimizer.zero_grad()
                metrics["loss"] = 0.0
        return metrics, current

    def _own_portion(self, batch: Batch, weight: float) -> Portion:
        objective, current, lessons = self.objective, unknown(batch.sampler), dict[int, list[TeacherOutput]]()
        if self.teachers and objective.gkd:  # whole distributions are too large to keep for a step
            logprobs, lessons = self.teachers.lessons(batch, self.policy, whole=True)
            batch = replace(batch, teacher=logprobs)
        active = objective.rows_with_gradient(batch) & (weight > 0)
        if objective.needs_preview:
            current, entropy = self.policy.compute_logprobs(batch, entropy=objective.top_entropy < 1)
            batch = replace(batch, entropy=entropy)
        elif objective.reads_every_row:
            current, _ = self.policy.compute_logprobs(batch, ~active)
        totals = objective.normalizers(batch, current, self.max_tokens)
        return Portion(objective, weight, batch, active, totals, current, lessons)

    def _demonstrated_portion(self, weight: float) -> Portion:
        assert self.sft_loader is not None
        objective = Objective(term=SFTLoss(self.sft_loader.mixing.token_weights))
        batch = build_batch([group.trajectories for group in self.sft_loader.take(self.optimizer.updates_done)])
        current = unknown(batch.sampler)
        return Portion(objective, weight, batch, batch.lengths > 0, objective.normalizers(batch, current, 1), current)

    def _backward(self, portions: Sequence[Portion], progress: Progress) -> list[Metrics]:
        """From nothing, so that it can be tried again."""
        self.optimizer.zero_grad()
        self.optimizer.begin()
        with self.policy.forward.activate(), patch_forwards(self.recomputed):
            return [
                portion.backward(self.policy, partial(_share_of, progress, index, len(portions)))
                for index, portion in enumerate(portions)
            ]

    def _note_entropies(self, batch: Batch) -> None:
        """The built-in engine reports them. vLLM does not, so they then cost a pass."""
        lacking = torch.tensor([each.entropy is None for each in batch.trajectories], dtype=torch.bool)
        means = batch.row_mean(self.policy.compute_logprobs(batch, lacking, entropy=True)[1]).tolist()
        for trajectory, mean in zip(batch.trajectories, means, strict=True):
            trajectory.entropy = trajectory.extras["entropy"] = (
                mean if trajectory.entropy is None else trajectory.entropy
            )

    def _split(self, batch: Batch) -> list[list[int]]:
        """The rows of each update: consecutive, and as evenly as the objective allows."""
        unit = batch.group if self.objective.whole_groups else torch.arange(len(batch.group))
        shares = unit.unique().tensor_split(self.updates_per_step)
        return [torch.isin(unit, share).nonzero().flatten().tolist() for share in shares]

    def _record_old(self, batch: Batch, after: list[int]) -> None:
        """Before the weights move, scores the rows of later updates. The first update scores its own as it goes."""
        objective = self.objective
        if objective.old_logprobs == "trainer" or objective.log_mismatch:
            needed = objective.rows_with_gradient(batch) | objective.reads_every_row
            needed &= batch.row_sum(batch.old).isnan()
            needed[after] = False
            tokens = batch.spread(needed)
            batch.old[tokens] = self.policy.compute_logprobs(batch, needed)[0][tokens]

    def _sampler_gap(self, batch: Batch, groups: Sequence[Group], limit: float | None) -> Metrics:
        first = [t for group in groups for t in group.trajectories if t.transcripts][:1]
        gaps, one = (batch.old - batch.sampler).abs(), build_batch([first])
        if one.sampler.isnan().all():  # the engine has none to compare
            return {}
        if gaps.isnan().all():  # nothing needed scoring, but the sampler is still checked
            gaps = (self.policy.compute_logprobs(one)[0] - one.sampler).abs()
        if limit is not None and not gaps.isnan().all():  # a low temperature magnifies rounding, too
            check_gap("sampler_gap", gaps.clamp(max=1).nanmean().item(), limit / min(self.policy.temperature, 1))
        return {"sampler_gap": gaps.nanmean().item()}

    def _with_reference(self, batch: Batch) -> Batch:
        """KL in the reward is part of the advantages, which stay as they were when the batch was sampled."""
        if self.reference is None or self.objective.kl_in == "reward":
            return batch
        return replace(batch, reference=self._under(self.reference, batch))

    def _under(self, reference: Reference, batch: Batch) -> Tensor:
        with reference.in_use():
            return self.policy.compute_logprobs(batch)[0]

    def _sync_reference(self) -> bool:
        if not isinstance(self.reference, ReferenceSnapshot) or (sync := self.objective.reference_sync) is None:
            return False
        return sync.apply(self.optimizer.updates_done, self.reference.blend)


def _share_of(progress: Progress, index: int, count: int, share: float) -> None:
    progress((index + share) / count)
