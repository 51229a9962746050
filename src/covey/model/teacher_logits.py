"""Comparing the student's logits with a teacher's, a chunk of tokens at a time, for GKD."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from covey.model.head import KEPT_CHUNKS, LMHead, LogprobOutput

_IMPOSSIBLE = -1e4  # a logit; an infinite one would give NaN


class TeacherOutput(NamedTuple):
    """A teacher's output at the sampled tokens of one transcript, on the host."""

    logprobs: Tensor  # [tokens]
    # The distributions, if asked for: the input of `head` [tokens, hidden], or the log-probs of `ids` [tokens, top_k].
    states: Tensor | None = None
    head: LMHead | None = None
    ids: Tensor | None = None


@dataclass(frozen=True)
class TeacherTargets:
    """The teachers' distributions for one micro-batch, and the divergence to take from them."""

    outputs: Sequence[Sequence[TeacherOutput]]  # by completion, and then by transcript
    divergence: Callable[[Tensor, Tensor], Tensor]  # of the student's logits and the teacher's
    top_k: int | None = None

    def compute_logprobs(
        self, head: LMHead, hidden: Tensor, targets: Tensor, temperatures: Tensor, temperature: float
    ) -> LogprobOutput:
        """Computes the student's log-probs, at `temperatures` [tokens], and its divergences, at `temperature`."""
        size = max(1, head.chunk_size_on(hidden.device) // 2)  # both models' logits are held at once
        theirs = list(self._chunks(size, hidden.device))
        sizes = [len(chunk.logprobs) for chunk in theirs]
        chunks = zip(theirs, hidden.split(sizes), targets.split(sizes), temperatures.split(sizes), strict=True)
        results = [
            self._compare(head, temperature, *chunk)
            if index < KEPT_CHUNKS
            else checkpoint(self._compare, head, temperature, *chunk, use_reentrant=False)
            for index, chunk in enumerate(chunks)
        ]
        logprobs, divergence = map(torch.cat, zip(*results, strict=True))
        return LogprobOutput(logprobs, divergence=divergence)

    def _chunks(self, size: int, device: torch.device) -> Iterator[TeacherOutput]:
        """Regroups the outputs into chunks on the device, each from one teacher."""
        for _, run in groupby(chain.from_iterable(self.outputs), key=lambda output: id(output.head)):
            logprobs, states, heads, ids = zip(*run, strict=True)
            columns = [torch.cat(logprobs).split(size), torch.cat(states).to(device).split(size)]
            columns += [torch.cat(ids).to(device).split(size)] if heads[0] is None else []
            for own, state, *listed in zip(*columns, strict=True):
                yield TeacherOutput(own, state, heads[0], *listed)

    def _compare(
        self, head: LMHead, temperature: float, teacher: TeacherOutput, hidden: Tensor, targets: Tensor, each: Tensor
    ) -> tuple[Tensor, Tensor]:
        ours, ids = head.logits(hidden), teacher.ids
        scaled = ours / each[:, None]
        logprobs = scaled.gather(1, targets[:, None])[:, 0] - scaled.logsumexp(1)
        assert teacher.states is not None
        with torch.no_grad():
            theirs = teacher.states if teacher.head is None else teacher.head.logits(teacher.states)
            if ids is None:  # models of one family pad their vocabularies to different sizes
                theirs = theirs[:, : ours.shape[1]]
                theirs, ids = theirs.topk(min(self.top_k, theirs.shape[1])) if self.top_k else (theirs, None)
        if ids is None:
            return logprobs, self.divergence(ours[:, : theirs.shape[1]] / temperature, theirs / temperature)
        unknown = ids >= ours.shape[1]
        pair = ours.gather(1, ids.masked_fill(unknown, 0)), theirs
        return logprobs, self.divergence(*((x / temperature).masked_fill(unknown, _IMPOSSIBLE) for x in pair))
