"""The update: from scored groups to new weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from covey.model.head import Scores
from covey.model.patching import Forwards, replaced
from covey.model.paths import Path
from covey.objectives.advantages import advantages
from covey.objectives.objective import Objective
from covey.records import Batch, Group, Trajectory
from covey.training.microbatches import cut
from covey.training.optimizer import Stepper

Metrics = dict[str, float]


@dataclass
class Learner:
    policy: Path
    reference: Path | None
    objective: Objective
    stepper: Stepper
    weights: Mapping[str, float]
    temperature: float
    micro_batch_tokens: int
    recomputed: Forwards

    def learn(self, groups: Sequence[Group], progress: Callable[[float], None] = lambda _: None) -> Metrics:
        metrics = self.accumulate(self.prepare(groups), progress)
        return metrics | self.stepper.step()

    def prepare(self, groups: Sequence[Group]) -> Batch:
        """The step's tokens, with every column that the objective reads."""
        batch = _batch_of([group.trajectories for group in groups])
        rewards = _floats([[t.rewards[name] for name in self.weights] for t in batch.trajectories])
        advantage = advantages(rewards, _floats(list(self.weights.values())), batch.group)
        for trajectory, value in zip(batch.trajectories, advantage.tolist(), strict=True):
            trajectory.advantage = value
        batch = replace(batch, row_advantage=advantage, advantage=batch.spread(advantage))
        if self.objective.mask_truncated:
            batch = batch.emptied(torch.tensor([trajectory.truncated for trajectory in batch.trajectories]))
        if self.reference is not None:
            batch = replace(batch, reference=self._measure(self.reference, batch))
        return batch

    def accumulate(self, batch: Batch, progress: Callable[[float], None] = lambda _: None) -> Metrics:
        """Adds the batch's gradient to the parameters."""
        tokens = max(int(batch.lengths.sum()), 1)
        active = self.objective.rows_with_gradient(batch).nonzero().flatten().tolist()
        metrics: Metrics = defaultdict(float, loss=0.0)
        gaps, done = [], 0
        with self.policy.running(), replaced(self.recomputed):
            for rows in self._cut(self.policy, batch, active):
                part = batch.select(rows)
                logprobs = self._score(self.policy, part).logprobs
                loss, shares = self.objective.loss(logprobs, part, tokens)
                loss.backward()
                for name, share in {"loss": loss, **shares}.items():
                    metrics[name] += share.item()
                gaps.append((logprobs.detach() - part.sampler).abs())
                progress((done := done + len(rows)) / len(active))
        if not gaps:  # nothing was trained, but the sampler is still checked
            first = _batch_of([batch.trajectories[:1]])
            gaps.append((self._measure(self.policy, first) - first.sampler).abs())
        trained = float(batch.lengths[active].sum())
        return {**metrics, "sampler_gap": torch.cat(gaps).mean().item(), "tokens/trained": trained}

    @torch.no_grad()
    def _measure(self, path: Path, batch: Batch) -> Tensor:
        logprobs = torch.empty_like(batch.sampler)
        with path.running():
            for rows in self._cut(path, batch, batch.lengths.nonzero().flatten().tolist()):
                logprobs[batch.token_index(rows)] = self._score(path, batch.select(rows)).logprobs
        return logprobs

    def _cut(self, path: Path, batch: Batch, rows: list[int]) -> Iterator[list[int]]:
        return cut(batch.trajectories, [[row] for row in rows], path, self.micro_batch_tokens)

    def _score(self, path: Path, batch: Batch) -> Scores:
        """The objective works on a few numbers per token, so it can afford float64 on the host for every device."""
        scores = path.score([t for row in batch.trajectories for t in row.transcripts], self.temperature)
        return Scores(scores.logprobs.cpu().double())


def _batch_of(groups: Sequence[Sequence[Trajectory]]) -> Batch:
    trajectories = [trajectory for group in groups for trajectory in group]
    sampled = [[(at, t.logprobs[at]) for t in row.transcripts for at in t.sampled] for row in trajectories]
    sampler = _floats([logprob for row in sampled for _, logprob in row])
    return Batch(
        trajectories,
        lengths=torch.tensor([len(row) for row in sampled]),
        group=torch.tensor([index for index, group in enumerate(groups) for _ in group]),
        row_advantage=_floats([0.0] * len(trajectories)),
        position=torch.tensor([at for row in sampled for at, _ in row]),
        advantage=torch.zeros_like(sampler),
        sampler=sampler,
    )


def _floats(values: Sequence[object]) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64))  # None becomes NaN
