"""The gradient of one objective on one batch."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from torch import Tensor

from covey.engines.base import Progress
from covey.errors import user_code
from covey.model.lessons import Comparison, Lesson
from covey.objectives.objective import Objective, Totals
from covey.records import Batch, Metrics
from covey.training.scoring import Scoring


@dataclass(frozen=True)
class Portion:
    """A part of an update's loss."""

    objective: Objective
    weight: float
    batch: Batch
    active: Tensor  # the rows that have a gradient
    totals: Totals
    current: Tensor  # the log-probs, filled in as they are computed
    lessons: Mapping[int, list[Lesson]] = field(default_factory=dict)  # by row, for a term that reads distributions

    @property
    def tokens(self) -> float:
        return float(self.batch.lengths[self.active].sum())

    def backward(self, policy: Scoring, progress: Progress) -> Metrics:
        """Adds this rank's part of the gradient to the parameters, and returns its part of the loss."""
        objective, batch, totals, done = self.objective, self.batch, self.totals, 0
        sums = {"loss": 0.0} | ({"router_loss": 0.0} if objective.router_loss else {})
        for rows, scoring in policy.micro_batches(batch, self.active, objective.whole_groups):
            part = batch.select(rows)
            scores = scoring.score(part, routing=objective.router_loss > 0, against=self._comparison(rows))
            with blamed_on(objective.term):
                share = objective.loss(scores.logprobs, part, totals, scores.divergence)
            if scores.imbalance is not None:
                share = share + objective.router_loss * scores.imbalance.sum() / totals.rows
                sums["router_loss"] += scores.imbalance.sum().item() / totals.rows
            (self.weight * share).backward()
            sums["loss"] += self.weight * share.item()
            self.current[batch.token_index(rows)] = scores.logprobs.detach()
            progress(min((done := done + len(rows)) * scoring.ranks.size / int(self.active.sum()), 1))
        return sums

    def _comparison(self, rows: list[int]) -> Comparison | None:
        if (term := self.objective.distillation) is None:
            return None
        return Comparison([lesson for row in rows for lesson in self.lessons[row]], term.divergence, term.top_k)


def blamed_on(part: object) -> AbstractContextManager[None]:
    kind = type(part)
    return nullcontext() if kind.__module__.startswith("covey.") else user_code(kind.__name__)
