"""A batch's columns: from trajectories, and from models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from covey.model.head import Scores
from covey.model.paths import Path
from covey.records import Batch, Trajectory
from covey.training.microbatches import cut


@dataclass(frozen=True)
class Scoring:
    """Runs one model over batches. The objective reads a few numbers per token, so it gets float64 on the host."""

    path: Path
    temperature: float
    micro_batch_tokens: int
    trunks: bool = False

    def micro_batches(
        self, batch: Batch, rows: Tensor, whole_groups: bool = False
    ) -> Iterator[tuple[list[int], "Scoring"]]:
        """Cuts up the rows marked true, and gives with each piece the means to score it."""
        units: dict[int, list[int]] = {}
        for row in rows.nonzero().flatten().tolist():
            units.setdefault(int(batch.group[row]) if whole_groups else row, []).append(row)
        pieces = cut(batch.trajectories, list(units.values()), self.path, self.micro_batch_tokens, self.trunks)
        return ((part, replace(self, path=path)) for part, path in pieces)

    def score(self, batch: Batch, entropy: bool = False, routing: bool = False) -> Scores:
        """The routers' imbalance is given per row."""
        transcripts = [transcript for row in batch.trajectories for transcript in row.transcripts]
        scores = self.path.score(transcripts, self.temperature, entropy, routing)
        logprobs, entropies, imbalance = (None if values is None else values.cpu().double() for values in scores)
        if imbalance is not None:
            counts = [len(row.transcripts) for row in batch.trajectories]
            imbalance = torch.stack([values.mean() for values in imbalance.split(counts)])
        assert logprobs is not None
        return Scores(logprobs, entropies, imbalance)

    @torch.no_grad()
    def measure(self, batch: Batch, rows: Tensor | None = None, entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies without a gradient; NaN where they were not asked for."""
        logprobs, entropies = unknown(batch.sampler), unknown(batch.sampler)
        present = batch.lengths > 0
        with self.path.running():
            for part, scoring in self.micro_batches(batch, present if rows is None else present & rows):
                index, scores = batch.token_index(part), scoring.score(batch.select(part), entropy)
                logprobs[index] = scores.logprobs
                if scores.entropies is not None:
                    entropies[index] = scores.entropies
        return logprobs, entropies


def batch_of(groups: Sequence[Sequence[Trajectory]]) -> Batch:
    trajectories = [trajectory for group in groups for trajectory in group]
    sampled = [list(_sampled(trajectory)) for trajectory in trajectories]
    sampler = floats([logprob for row in sampled for _, logprob in row])
    return Batch(
        trajectories,
        lengths=torch.tensor([len(row) for row in sampled]),
        group=torch.tensor([index for index, group in enumerate(groups) for _ in group]),
        row_advantage=floats([0.0] * len(trajectories)),
        position=torch.tensor([at for row in sampled for at, _ in row]),
        advantage=torch.zeros_like(sampler),
        sampler=sampler,
        old=unknown(sampler),
        reference=unknown(sampler),
        entropy=unknown(sampler),
    )


def floats(values: Sequence[object]) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64))  # None becomes NaN


def unknown(like: Tensor) -> Tensor:
    return torch.full_like(like, torch.nan)


def _sampled(trajectory: Trajectory) -> Iterator[tuple[int, float]]:
    """The position and the sampler's log-prob of each sampled token."""
    starts = accumulate((len(transcript.tokens) for transcript in trajectory.transcripts), initial=0)
    for start, transcript in zip(starts, trajectory.transcripts, strict=False):
        yield from ((start + at, transcript.logprobs[at]) for at in transcript.sampled)
