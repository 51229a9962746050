"""Computing a model's log-probs of a batch, in micro-batches and across ranks."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from covey.errors import InputError
from covey.model.forward import Forward
from covey.model.head import LMHead, LogprobOutput
from covey.model.teacher_logits import TeacherOutput
from covey.objectives.batch import Batch, Column, build_batch
from covey.parallel.ranks import Ranks
from covey.parallel.sharding import Sharding
from covey.records import Group, Prompt, Trajectory, Transcript
from covey.training.microbatches import split_micro_batches

T = TypeVar("T")
# The indices of each micro-batch's completions, and the model to run it on, which may hold their shared prompts.
MicroBatches = Iterator[tuple[list[int], "LogprobModel"]]


@dataclass
class LogprobModel:
    """A model, the policy or a teacher, with the settings for running it over batches."""

    forward: Forward
    temperature: float
    micro_batch_tokens: int
    share_prefixes: bool = False  # prompts are computed once, and held across micro-batches
    ranks: Ranks = field(default_factory=Ranks)
    sharding: Sharding | None = None

    def run(self, transcripts: Sequence[Transcript], **options: Any) -> LogprobOutput:
        """Makes one forward pass. The objective reads a few numbers per token, so it gets float64 on the host."""
        work = partial(self.forward.compute_logprobs, transcripts, self.temperature, **options)
        output = self.sharding.run_forward(work) if self.sharding else work()
        return LogprobOutput._make(x if x is None or x is output.hidden else x.cpu().double() for x in output)

    def partition(self, batch: Batch, wanted: Tensor) -> list[list[int]]:
        """Returns this rank's share of the completions marked in `wanted` [completions], as one list for each group."""
        by_group: dict[int, list[int]] = {}
        for index, group in zip(wanted.nonzero().flatten().tolist(), batch.group[wanted].tolist(), strict=True):
            by_group.setdefault(group, []).append(index)
        units = list(by_group.values())
        if self.ranks.size == 1:
            return units
        transcripts = ([each for index in unit for each in batch.trajectories[index].transcripts] for unit in units)
        return [units[index] for index in self.ranks.partition(list(map(self.forward.count_tokens, transcripts)))]

    def micro_batches(self, batch: Batch, wanted: Tensor, whole_groups: bool = False) -> MicroBatches:
        """Splits this rank's share of the `wanted` completions into micro-batches."""
        units = self.partition(batch, wanted)
        return self._split(batch.trajectories, units if whole_groups else [[i] for unit in units for i in unit])

    @torch.no_grad()
    def compute_logprobs(
        self, batch: Batch, wanted: Tensor | None = None, entropy: bool = False
    ) -> tuple[Column, Column]:
        """Computes the log-probs, and if asked the entropies, of the `wanted` completions. All ranks get them all."""
        wanted = batch.lengths > 0 if wanted is None else (batch.lengths > 0) & wanted
        logprobs, entropies = Column.empty(len(batch.position)), Column.empty(len(batch.position))

        def fill() -> None:
            with self.forward.activate():
                for indices, model in self.micro_batches(batch, wanted):
                    output = model.run(batch.select(indices).transcripts, entropy=entropy)
                    logprobs.values[tokens := batch.token_index(indices)] = output.logprobs
                    if output.entropies is not None:
                        entropies.values[tokens] = output.entropies

        self.retry_out_of_memory(fill)
        for column in (logprobs, entropies) if entropy else (logprobs,):
            column.values, column.filled = self.ranks.merge_column(column.values), batch.per_token(wanted)
        return logprobs, entropies

    def transcript_logprobs(self, transcripts: Sequence[Transcript]) -> list[list[float]]:
        """Computes the log-probs of each transcript's sampled tokens. Every rank must pass the same transcripts."""
        batch = build_batch([Group(Prompt({}, (), "", 0), list(map(Trajectory.from_transcript, transcripts)))])
        return [each.tolist() for each in self.compute_logprobs(batch)[0].values.split(batch.lengths.tolist())]

    @torch.no_grad()
    def lessons(self, transcripts: Sequence[Transcript], head: LMHead | None) -> list[TeacherOutput]:
        """Runs as a teacher on this rank's own transcripts. With a `head`, it keeps the hidden states for that head."""
        trajectories, outputs = list(map(Trajectory.from_transcript, transcripts)), dict[int, TeacherOutput]()

        def fill() -> None:
            with self.forward.activate():
                for indices, model in self._split(trajectories, [[index] for index in range(len(transcripts))]):
                    output = model.run([transcripts[index] for index in indices], states=head is not None)
                    sizes = [sum(transcripts[index].mask) for index in indices]
                    hidden = [None] * len(indices) if output.hidden is None else output.hidden.cpu().split(sizes)
                    for index, logprobs, states in zip(indices, output.logprobs.split(sizes), hidden, strict=True):
                        outputs[index] = TeacherOutput(logprobs, states, head)

        self.retry_out_of_memory(fill)
        return [outputs[index] for index in range(len(transcripts))]

    def retry_out_of_memory(self, work: Callable[[], T]) -> T:
        """Calls `work`, halving `micro_batch_tokens` for the rest of the run whenever it runs out of memory."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                says_so = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
                if not (says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)):
                    raise
            # Under FSDP the other ranks are in the middle of an exchange with this one.
            if self.sharding is not None or self.micro_batch_tokens == 1:
                remedy = "Lower micro_batch_tokens, or set" if self.sharding else "Lower sampling.max_tokens, or set"
                raise InputError(f"The update ran out of memory. {remedy} gradient_checkpointing: true, and run again.")
            self.micro_batch_tokens //= 2
            gc.collect()  # frees the failed pass's graph

    def _split(self, trajectories: Sequence[Trajectory], units: list[list[int]]) -> MicroBatches:
        split = split_micro_batches(trajectories, units, self.forward, self.micro_batch_tokens, self.share_prefixes)
        if self.sharding is None:
            yield from ((indices, replace(self, forward=forward)) for indices, forward in split)
            return
        own = [(indices, self) for indices, _ in split]
        passes = max(self.ranks.all_gather(len(own)))
        yield from own
        for _ in range(passes - len(own)):  # dummy passes, since the other ranks need this one's shards
            logprobs = self.run([Transcript.from_completion([0], [0], [0.0])]).logprobs
            if logprobs.requires_grad:
                (logprobs * 0).sum().backward()
        self.sharding.reshard()
