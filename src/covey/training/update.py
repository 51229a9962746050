"""The update: from scored groups to new weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from covey.errors import user_code
from covey.model.patching import Forwards, replaced
from covey.model.weights import Reference, Snapshot
from covey.objectives.objective import Objective, Totals
from covey.observe.metrics import mean_of
from covey.records import Batch, Group
from covey.rollout.audit import check_gap
from covey.training.optimizer import Stepper
from covey.training.scoring import Scoring, batch_of, floats, unknown

Metrics = dict[str, float]
Progress = Callable[[float], None]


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
            metrics |= self.stepper.step(len(rows), skip=not (rows and is_sound) or bool(metrics.get("ratio_stopped")))
            skipped += not (is_sound and math.isfinite(metrics["grad_norm"]))
            reports.append(metrics)
            if self._sync_reference() and index + 1 < len(updates):
                batch = self._with_reference(batch)
        trained = sum(report["tokens/trained"] for report in reports)
        reports = [report for report, rows in zip(reports, updates, strict=True) if rows] or reports
        return mean_of(reports) | {"tokens/trained": trained} | ({"skipped_updates": skipped} if skipped else {})

    def prepare(self, groups: Sequence[Group]) -> Batch:
        """The step's rows and tokens, with their advantages."""
        objective, batch = self.objective, batch_of([group.trajectories for group in groups])
        if self.reference and objective.kl_in == "reward":
            old = batch.sampler.clone() if objective.old_logprobs == "sampler" else self.policy.measure(batch)[0]
            batch = replace(batch, old=old, reference=self._under(self.reference, batch))
        rewards = floats([[t.rewards[name] for name in self.weights] for t in batch.trajectories])
        with _blamed_on(objective.advantage):
            advantage, stays = objective.advantages(batch, rewards, floats(list(self.weights.values())))
        for trajectory, value in zip(batch.trajectories, advantage.tolist(), strict=True):
            trajectory.advantage = value
        batch = replace(batch, row_advantage=advantage, advantage=batch.spread(advantage))
        if objective.mask_truncated:
            batch = batch.emptied(torch.tensor([trajectory.truncated for trajectory in batch.trajectories]))
        batch = batch.select(stays.nonzero().flatten().tolist())
        if objective.old_logprobs == "sampler":  # `old` holds only what the trainer computed
            batch = replace(batch, old=unknown(batch.sampler))
        return self._with_reference(batch)

    def accumulate(self, batch: Batch, progress: Progress = lambda _: None) -> tuple[Metrics, Tensor]:
        """Adds one update's gradient to the parameters. Returns its metrics, and the log-probs that it computed."""
        objective, current = self.objective, unknown(batch.sampler)
        active = objective.rows_with_gradient(batch)
        if objective.needs_preview:
            current, entropy = self.policy.measure(batch, entropy=objective.top_entropy < 1)
            batch = replace(batch, entropy=entropy)
        elif objective.reads_every_row:
            current, _ = self.policy.measure(batch, ~active)
        totals, ranks = objective.totals(batch, current, self.max_tokens), self.policy.ranks
        sums = self.policy.within_memory(partial(self._backward, batch, active, totals, current, progress))
        if self.policy.sharding is None:
            self.stepper.add_up_gradients()
        current, every = ranks.merged(current), ranks.gather(sums)
        metrics = {name: sum(each[name] for each in every) for name in sums}
        metrics["tokens/trained"] = float(batch.lengths[active].sum())
        with _blamed_on(objective.term):
            metrics |= objective.metrics(current, batch, totals)
        if objective.ratio_stop is not None:
            metrics["ratio_stopped"] = float(objective.stops(metrics))
            if metrics["ratio_stopped"]:
                self.stepper.discard()
                metrics["loss"] = 0.0
        return metrics, current

    def _backward(self, batch: Batch, active: Tensor, totals: Totals, current: Tensor, progress: Progress) -> Metrics:
        """This rank's part of the gradient and of the loss, from nothing. Fills in `current`."""
        objective, done = self.objective, 0
        sums = {"loss": 0.0} | ({"router_loss": 0.0} if objective.router_loss else {})
        self.stepper.discard()
        self.stepper.begin()
        with self.policy.path.running(), replaced(self.recomputed):
            for rows, scoring in self.policy.micro_batches(batch, active, objective.whole_groups):
                part = batch.select(rows)
                logprobs, _, imbalance = scoring.score(part, routing=objective.router_loss > 0)
                with _blamed_on(objective.term):
                    share = objective.loss(logprobs, part, totals)
                if imbalance is not None:
                    share = share + objective.router_loss * imbalance.sum() / totals.rows
                    sums["router_loss"] += imbalance.sum().item() / totals.rows
                share.backward()
                sums["loss"] += share.item()
                current[batch.token_index(rows)] = logprobs.detach()
                progress(min((done := done + len(rows)) * scoring.ranks.size / int(active.sum()), 1))
        return sums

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
        first = next((t for group in groups for t in group.trajectories if t.transcripts), groups[0].trajectories[0])
        gaps, one = (batch.old - batch.sampler).abs(), batch_of([[first]])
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


def _blamed_on(part: object) -> AbstractContextManager[None]:
    kind = type(part)
    return nullcontext() if kind.__module__.startswith("covey.") else user_code(kind.__name__)
