"""The update: from scored groups to new weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from covey.engines.base import Progress
from covey.model.lessons import Lesson
from covey.model.patching import Forwards, replaced
from covey.model.references import Reference, Snapshot
from covey.objectives.objective import Objective
from covey.objectives.terms import Imitation
from covey.observe.metrics import mean_of
from covey.records import Batch, Group, Metrics, counted_rewards
from covey.rollout.audit import check_gap
from covey.rollout.responses import Syllabus
from covey.training.gradient import Portion, blamed_on
from covey.training.optimizer import Stepper
from covey.training.scoring import Scoring, batch_of, floats, unknown
from covey.training.teachers.faculty import Faculty


@dataclass
class Learner:
    policy: Scoring
    reference: Reference | None
    objective: Objective
    stepper: Stepper
    weights: Mapping[str, float]
    max_tokens: int
    updates_per_step: int = 1
    passes: int = 1
    recomputed: Forwards = field(default_factory=dict)
    faculty: Faculty | None = None
    syllabus: Syllabus | None = None

    def learn(
        self, groups: Sequence[Group], progress: Progress = lambda _: None, max_gap: float | None = None
    ) -> Metrics:
        """Makes one step's updates, and returns the mean of their metrics. Past `max_gap`, it makes none."""
        batch = self.prepare(groups)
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
                self.stepper.note_rewards([group.totals(self.weights) for group in groups])
            is_sound = math.isfinite(metrics["loss"])
            is_wanted = bool(rows or metrics["tokens/trained"]) and not metrics.get("ratio_stopped")
            metrics |= self.stepper.step(len(rows), skip=not (is_wanted and is_sound))
            skipped += not (is_sound and math.isfinite(metrics["grad_norm"]))
            reports.append(metrics)
            if self._sync_reference() and index + 1 < len(updates):
                batch = self._with_reference(batch)
        trained = sum(report["tokens/trained"] for report in reports)
        reports = [report for report, rows in zip(reports, updates, strict=True) if rows] or reports
        return mean_of(reports) | {"tokens/trained": trained} | ({"skipped_updates": skipped} if skipped else {})

    def prepare(self, groups: Sequence[Group]) -> Batch:
        """The step's rows and tokens, with their advantages."""
        objective = self.objective
        batch = batch_of([group.trajectories for group in groups], [group.prompt for group in groups])
        if objective.log_entropy:
            self._note_entropies(batch)
        if self.reference and objective.kl_in == "reward":
            old = batch.sampler.clone() if objective.old_logprobs == "sampler" else self.policy.measure(batch)[0]
            batch = replace(batch, old=old, reference=self._under(self.reference, batch))
        rewards = floats([[row[name] for name in self.weights] for row in counted_rewards(groups, self.weights)])
        rewards = rewards.reshape(len(batch.trajectories), len(self.weights))
        failed = torch.tensor([each.has_failed(self.weights) for each in batch.trajectories], dtype=torch.bool)
        with blamed_on(objective.advantage):
            advantage, stays = objective.advantages(batch, rewards, floats(list(self.weights.values())), failed)
        for trajectory, value in zip(batch.trajectories, advantage.tolist(), strict=True):
            trajectory.advantage = value
        batch = replace(batch, row_advantage=advantage, advantage=batch.spread(advantage))
        if objective.mask_truncated:
            batch = batch.emptied(torch.tensor([each.truncated for each in batch.trajectories], dtype=torch.bool))
        batch = batch.select(stays.nonzero().flatten().tolist())
        if objective.old_logprobs == "sampler":  # `old` holds only what the trainer computed
            batch = replace(batch, old=unknown(batch.sampler))
        if self.faculty and objective.distillation:
            self.faculty.begin(batch)
        elif self.faculty:
            batch = self.faculty.taught(batch, self.policy)
        return self._with_reference(batch)

    def accumulate(self, batch: Batch, progress: Progress = lambda _: None) -> tuple[Metrics, Tensor]:
        """Adds one update's gradient to the parameters. Returns its metrics, and the log-probs that it computed."""
        objective, ranks = self.objective, self.policy.ranks
        imitated = self.syllabus.mixing.weight_at(self.stepper.done) if self.syllabus else 0.0
        own = self._own_portion(batch, 1 - imitated)
        portions = [own, *([self._demonstrated_portion(imitated)] if imitated else [])]
        sums = self.policy.within_memory(partial(self._backward, portions, progress))
        if self.policy.sharding is None:
            self.stepper.add_up_gradients()
        current, metrics = ranks.merged(own.current), dict[str, float]()
        for name, value in (item for of_rank in ranks.gather(sums) for each in of_rank for item in each.items()):
            metrics[name] = metrics.get(name, 0.0) + value
        metrics["tokens/trained"] = sum(portion.tokens for portion in portions)
        if self.syllabus:
            metrics["demonstrations/weight"] = imitated
        if imitated and portions[1].tokens:
            metrics["demonstrations/loss"] = -ranks.merged(portions[1].current).mean().item()
        with blamed_on(objective.term):
            metrics |= objective.metrics(current, own.batch, own.totals)
        if objective.ratio_stop is not None:
            metrics["ratio_stopped"] = float(objective.stops(metrics))
            if metrics["ratio_stopped"]:
                self.stepper.discard()
                metrics["loss"] = 0.0
        return metrics, current

    def _own_portion(self, batch: Batch, weight: float) -> Portion:
        objective, current, lessons = self.objective, unknown(batch.sampler), dict[int, list[Lesson]]()
        if self.faculty and objective.distillation:  # whole distributions are too large to keep for a step
            logprobs, lessons = self.faculty.lessons(batch, self.policy, whole=True)
            batch = replace(batch, teacher=logprobs)
        active = objective.rows_with_gradient(batch) & (weight > 0)
        if objective.needs_preview:
            current, entropy = self.policy.measure(batch, entropy=objective.top_entropy < 1)
            batch = replace(batch, entropy=entropy)
        elif objective.reads_every_row:
            current, _ = self.policy.measure(batch, ~active)
        totals = objective.totals(batch, current, self.max_tokens)
        return Portion(objective, weight, batch, active, totals, current, lessons)

    def _demonstrated_portion(self, weight: float) -> Portion:
        assert self.syllabus is not None
        objective = Objective(term=Imitation(self.syllabus.mixing.token_weights))
        batch = batch_of([group.trajectories for group in self.syllabus.take(self.stepper.done)])
        current = unknown(batch.sampler)
        return Portion(objective, weight, batch, batch.lengths > 0, objective.totals(batch, current, 1), current)

    def _backward(self, portions: Sequence[Portion], progress: Progress) -> list[Metrics]:
        """From nothing, so that it can be tried again."""
        self.stepper.discard()
        self.stepper.begin()
        with self.policy.path.running(), replaced(self.recomputed):
            return [
                portion.backward(self.policy, partial(_share_of, progress, index, len(portions)))
                for index, portion in enumerate(portions)
            ]

    def _note_entropies(self, batch: Batch) -> None:
        """The built-in engine reports them. vLLM does not, so they then cost a pass."""
        lacking = torch.tensor([each.entropy is None for each in batch.trajectories], dtype=torch.bool)
        means = batch.row_mean(self.policy.measure(batch, lacking, entropy=True)[1]).tolist()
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
            batch.old[tokens] = self.policy.measure(batch, needed)[0][tokens]

    def _sampler_gap(self, batch: Batch, groups: Sequence[Group], limit: float | None) -> Metrics:
        first = [t for group in groups for t in group.trajectories if t.transcripts][:1]
        gaps, one = (batch.old - batch.sampler).abs(), batch_of([first])
        if one.sampler.isnan().all():  # the engine has none to compare
            return {}
        if gaps.isnan().all():  # nothing needed scoring, but the sampler is still checked
            gaps = (self.policy.measure(one)[0] - one.sampler).abs()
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
            return self.policy.measure(batch)[0]

    def _sync_reference(self) -> bool:
        if not isinstance(self.reference, Snapshot) or (sync := self.objective.reference_sync) is None:
            return False
        return sync.apply(self.stepper.done, self.reference.blend)


def _share_of(progress: Progress, index: int, count: int, share: float) -> None:
    progress((index + share) / count)
