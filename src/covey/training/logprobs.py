"""A batch's columns: from trajectories, and from models."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from covey.errors import InputError
from covey.model.forward import Forward
from covey.model.head import LMHead, LogprobOutput
from covey.model.teacher_logits import TeacherOutput, TeacherTargets
from covey.parallel.ranks import Ranks
from covey.parallel.sharding import Sharding
from covey.records import Batch, Prompt, Trajectory, Transcript
from covey.training.microbatches import split_micro_batches

T = TypeVar("T")


@dataclass
class LogprobModel:
    """Runs one model over batches. The objective reads a few numbers per token, so it gets float64 on the host."""

    forward: Forward
    temperature: float
    micro_batch_tokens: int
    share_prefixes: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    sharding: Sharding | None = None

    def share(self, batch: Batch, rows: Tensor) -> list[list[int]]:
        """This rank's share of the rows marked true, group by group."""
        groups: dict[int, list[int]] = {}
        for row, group in zip(rows.nonzero().flatten().tolist(), batch.group[rows].tolist(), strict=True):
            groups.setdefault(group, []).append(row)
        units = list(groups.values())
        if self.ranks.size == 1:
            return units
        costs = [self.forward.count_tokens(_transcripts([batch.trajectories[row] for row in unit])) for unit in units]
        return [units[index] for index in self.ranks.partition(costs)]

    def micro_batches(
        self, batch: Batch, rows: Tensor, whole_groups: bool = False
    ) -> Iterator[tuple[list[int], "LogprobModel"]]:
        """Cuts up this rank's share, and gives with each piece the means to score it."""
        units = self.share(batch, rows)
        return self._pieces(batch.trajectories, units if whole_groups else [[row] for unit in units for row in unit])

    def score(
        self, batch: Batch, entropy: bool = False, routing: bool = False, against: TeacherTargets | None = None
    ) -> LogprobOutput:
        """The routers' imbalance is given per row."""
        scores = self._scores(_transcripts(batch.trajectories), entropy=entropy, routing=routing, against=against)
        scores = LogprobOutput._make(None if values is None else values.cpu().double() for values in scores)
        if scores.router_loss is None:
            return scores
        by_row = scores.router_loss.split([len(row.transcripts) for row in batch.trajectories])
        return scores._replace(router_loss=torch.stack([values.mean() for values in by_row]))

    @torch.no_grad()
    def lessons(self, transcripts: Sequence[Transcript], head: LMHead | None) -> list[TeacherOutput]:
        """As a teacher, of this rank's own transcripts. With a `head` to read them, it keeps its whole opinions."""
        made: dict[int, TeacherOutput] = {}

        def fill() -> None:
            rows = list(map(Trajectory.from_transcript, transcripts))
            with self.forward.activate():
                for part, scoring in self._pieces(rows, [[row] for row in range(len(rows))]):
                    scores = scoring._scores([transcripts[row] for row in part], states=head is not None)
                    sizes = [sum(transcripts[row].mask) for row in part]
                    states = [None] * len(part) if scores.hidden is None else scores.hidden.cpu().split(sizes)
                    for row, own, state in zip(part, scores.logprobs.cpu().double().split(sizes), states, strict=True):
                        made[row] = TeacherOutput(own, state, head)

        self.within_memory(fill)
        return [made[row] for row in range(len(transcripts))]

    @torch.no_grad()
    def compute_logprobs(
        self, batch: Batch, rows: Tensor | None = None, entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies without a gradient; NaN where they were not asked for."""
        logprobs, entropies = unknown(batch.sampler), unknown(batch.sampler)
        present = batch.lengths > 0

        def fill() -> None:
            with self.forward.activate():
                for part, scoring in self.micro_batches(batch, present if rows is None else present & rows):
                    index, scores = batch.token_index(part), scoring.score(batch.select(part), entropy)
                    logprobs[index] = scores.logprobs
                    if scores.entropies is not None:
                        entropies[index] = scores.entropies

        self.within_memory(fill)
        return self.ranks.merge_column(logprobs), self.ranks.merge_column(entropies) if entropy else entropies

    def transcript_logprobs(self, transcripts: Sequence[Transcript]) -> list[list[float]]:
        batch = build_batch([list(map(Trajectory.from_transcript, transcripts))])
        return [row.tolist() for row in self.compute_logprobs(batch)[0].split(batch.lengths.tolist())]

    def within_memory(self, work: Callable[[], T]) -> T:
        """Does `work` again in smaller micro-batches, for good, if it runs out of memory."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            # Under FSDP the other ranks are in the middle of an exchange with this one.
            if self.sharding is not None or self.micro_batch_tokens == 1:
                remedy = "Lower micro_batch_tokens, or set" if self.sharding else "Lower sampling.max_tokens, or set"
                raise InputError(f"The update ran out of memory. {remedy} gradient_checkpointing: true, and run again.")
            self.micro_batch_tokens //= 2
            gc.collect()  # the failed pass's graph

    def _pieces(
        self, trajectories: Sequence[Trajectory], units: list[list[int]]
    ) -> Iterator[tuple[list[int], "LogprobModel"]]:
        pieces = split_micro_batches(trajectories, units, self.forward, self.micro_batch_tokens, self.share_prefixes)
        if self.sharding is None:
            yield from ((part, replace(self, forward=path)) for part, path in pieces)
            return
        parts = [part for part, _ in pieces]
        passes = max(self.ranks.all_gather(len(parts)))
        yield from ((part, self) for part in parts)
        for _ in range(passes - len(parts)):  # the other ranks need this one's shards
            idle = self._scores([Transcript.from_completion([0], [0], [0.0])]).logprobs
            if idle.requires_grad:
                (idle * 0).sum().backward()
        self.sharding.reshard()

    def _scores(self, transcripts: list[Transcript], **wanted: Any) -> LogprobOutput:
        work = partial(self.forward.compute_logprobs, transcripts, self.temperature, **wanted)
        return self.sharding.run_forward(work) if self.sharding else work()


def _is_out_of_memory(error: BaseException) -> bool:
    is_told = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _transcripts(trajectories: Sequence[Trajectory]) -> list[Transcript]:
    return [transcript for trajectory in trajectories for transcript in trajectory.transcripts]


def build_batch(groups: Sequence[Sequence[Trajectory]], prompts: Sequence[Prompt] = ()) -> Batch:
    trajectories = [trajectory for group in groups for trajectory in group]
    sampled = [list(_sampled(trajectory)) for trajectory in trajectories]
    sampler = floats([logprob for row in sampled for _, logprob in row])
    return Batch(
        trajectories,
        lengths=torch.tensor([len(row) for row in sampled], dtype=torch.long),
        group=torch.tensor([index for index, group in enumerate(groups) for _ in group], dtype=torch.long),
        row_advantage=floats([0.0] * len(trajectories)),
        position=torch.tensor([at for row in sampled for at, _ in row], dtype=torch.long),
        advantage=torch.zeros_like(sampler),
        sampler=sampler,
        old=unknown(sampler),
        reference=unknown(sampler),
        entropy=unknown(sampler),
        teacher=unknown(sampler),
        prompts=prompts,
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
