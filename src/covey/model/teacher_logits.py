"""What a teacher makes of a transcript, and comparing a student with that, a few positions at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from covey.model.head import KEPT_CHUNKS, LMHead, LogprobOutput

_IMPOSSIBLE = -1e4  # a logit; an infinite one would give NaN
_COPIES = 2  # chunks are this much lower than a log-prob's, since both models' logits are worked on


class TeacherOutput(NamedTuple):
    """A row per sampled token, on the host."""

    logprobs: Tensor
    # The whole distribution, if it was asked for: the input of `head`, or without one the log-probs of `ids`.
    states: Tensor | None = None
    head: LMHead | None = None
    ids: Tensor | None = None


@dataclass(frozen=True)
class TeacherTargets:
    lessons: Sequence[TeacherOutput]  # one for each transcript
    divergence: Callable[[Tensor, Tensor], Tensor]  # of the student's logits from the teacher's, row by row
    top_k: int | None = None

    def compute_logprobs(
        self, head: LMHead, hidden: Tensor, targets: Tensor, heats: Tensor, temperature: float
    ) -> LogprobOutput:
        """The tensors have a row per sampled token. Log-probs are taken at `heats`, divergences at `temperature`."""
        theirs = list(self._chunks(max(1, head.chunk_size_on(hidden.device) // _COPIES), hidden.device))
        sizes = [len(chunk.logprobs) for chunk in theirs]
        chunks = zip(theirs, hidden.split(sizes), targets.split(sizes), heats.split(sizes), strict=True)
        scores = [
            self._score_chunk(head, temperature, *chunk)
            if index < KEPT_CHUNKS
            else checkpoint(self._score_chunk, head, temperature, *chunk, use_reentrant=False)
            for index, chunk in enumerate(chunks)
        ]
        logprobs, divergence = map(torch.cat, zip(*scores, strict=True))
        return LogprobOutput(logprobs, divergence=divergence)

    def _chunks(self, height: int, device: torch.device) -> Iterator[TeacherOutput]:
        """Each is of one teacher."""
        for _, run in groupby(self.lessons, key=lambda lesson: id(lesson.head)):
            logprobs, states, heads, ids = zip(*run, strict=True)
            columns = [torch.cat(logprobs).split(height), torch.cat(states).to(device).split(height)]
            columns += [torch.cat(ids).to(device).split(height)] if heads[0] is None else []
            for own, state, *listed in zip(*columns, strict=True):
                yield TeacherOutput(own, state, heads[0], *listed)

    def _score_chunk(
        self, head: LMHead, temperature: float, lesson: TeacherOutput, hidden: Tensor, targets: Tensor, heats: Tensor
    ) -> tuple[Tensor, Tensor]:
        ours, ids = head.logits(hidden), lesson.ids
        heated = ours / heats[:, None]
        logprobs = heated.gather(1, targets[:, None])[:, 0] - heated.logsumexp(1)
        assert lesson.states is not None
        with torch.no_grad():
            theirs = lesson.states if lesson.head is None else lesson.head.logits(lesson.states)
            if ids is None:  # models of one family pad their vocabularies to different sizes
                theirs = theirs[:, : ours.shape[1]]
                theirs, ids = theirs.topk(min(self.top_k, theirs.shape[1])) if self.top_k else (theirs, None)
        if ids is None:
            return logprobs, self.divergence(ours[:, : theirs.shape[1]] / temperature, theirs / temperature)
        unknown = ids >= ours.shape[1]
        pair = ours.gather(1, ids.masked_fill(unknown, 0)), theirs
        return logprobs, self.divergence(*((each / temperature).masked_fill(unknown, _IMPOSSIBLE) for each in pair))
