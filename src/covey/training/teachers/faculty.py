"""Having each row of a batch scored by its teacher. Every rank makes the same calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from covey.engines.vllm.reader import Reader
from covey.errors import InputError
from covey.model.head import Head
from covey.model.lessons import Lesson
from covey.parallel.ranks import Ranks
from covey.records import Batch, Transcript
from covey.training.scoring import Scoring, unknown
from covey.training.teachers.settings import Teacher, teacher_of
from covey.training.teachers.views import View


@dataclass(kw_only=True)
class Tutor(ABC):
    view: View | None = None
    context: int | None = None

    def begin(self, transcripts: Sequence[Transcript]) -> None:  # noqa: B027
        """These are all that it will be asked about in this step, whose weights have not yet moved."""

    @abstractmethod
    def teach(self, transcripts: Sequence[Transcript], whole: bool) -> list[Lesson]:
        """Each rank passes its own, perhaps none. With `whole`, the lessons hold distributions."""


@dataclass
class Local(Tutor):
    scoring: Scoring
    head: Head  # it can be run outside the model's own pass

    def teach(self, transcripts: Sequence[Transcript], whole: bool) -> list[Lesson]:
        return self.scoring.lessons(transcripts, self.head if whole else None)


@dataclass
class Remote(Tutor):
    """It asks at the start of a step, so that a server that fails leaves the weights those of a whole step."""

    reader: Reader
    ranks: Ranks
    _known: dict[tuple[object, ...], Lesson] = field(default_factory=dict)

    def begin(self, transcripts: Sequence[Transcript]) -> None:
        distinct = list({_key(each): each for each in transcripts}.values())
        mine = [distinct[index] for index in self.ranks.mine([len(each.tokens) for each in distinct])]
        shares = self.ranks.together(lambda: dict(zip(map(_key, mine), self.reader.lessons(mine), strict=True)))
        self._known = {key: lesson for share in shares for key, lesson in share.items()}

    def teach(self, transcripts: Sequence[Transcript], whole: bool) -> list[Lesson]:
        return [self._known[_key(transcript)] for transcript in transcripts]


def _key(transcript: Transcript) -> tuple[object, ...]:
    return transcript.tokens, transcript.mask


@dataclass
class Faculty:
    teachers: Sequence[Teacher]
    tutors: Sequence[Tutor]
    _seen: dict[int, tuple[int, list[Transcript]]] = field(default_factory=dict)  # by trajectory: its tutor and view

    def begin(self, batch: Batch) -> None:
        """Until the next call, any part of this batch can be asked about."""
        rows = (batch.lengths > 0).nonzero().flatten().tolist()
        self._seen = {id(batch.trajectories[row]): self._assigned(batch, row) for row in rows}
        for index, tutor in enumerate(self.tutors):
            tutor.begin([each for chosen, seen in self._seen.values() if chosen == index for each in seen])

    def lessons(self, batch: Batch, student: Scoring, whole: bool) -> tuple[Tensor, dict[int, list[Lesson]]]:
        """The log-probs of all tokens, and by row the lessons of those that this rank trains on."""
        mine = [row for group in student.share(batch, batch.lengths > 0) for row in group]
        seen, lessons = {row: self._seen[id(batch.trajectories[row])] for row in mine}, dict[int, list[Lesson]]()
        for index, tutor in enumerate(self.tutors):
            own = {row: transcripts for row, (chosen, transcripts) in seen.items() if chosen == index}
            taught = iter(tutor.teach([each for transcripts in own.values() for each in transcripts], whole))
            lessons |= {row: [next(taught) for _ in transcripts] for row, transcripts in own.items()}
        column = unknown(batch.sampler)
        if mine:
            column[batch.token_index(mine)] = torch.cat([each.logprobs for row in mine for each in lessons[row]])
        return student.ranks.merged(column), lessons

    def taught(self, batch: Batch, student: Scoring) -> Batch:
        self.begin(batch)
        return replace(batch, teacher=self.lessons(batch, student, whole=False)[0])

    def _assigned(self, batch: Batch, row: int) -> tuple[int, list[Transcript]]:
        prompt, transcripts = batch.prompts[int(batch.group[row])], batch.trajectories[row].transcripts
        try:
            tutor = self.tutors[index := teacher_of(prompt.row, self.teachers)]
            seen = tutor.view.transcripts(prompt, transcripts) if tutor.view else transcripts
            if tutor.context and (longest := max(len(each.tokens) for each in seen)) > tutor.context:
                raise InputError(f"its teacher would have to read {longest} tokens, and takes only {tutor.context}.")
        except InputError as error:
            raise InputError(f"{prompt.where}: {error}") from None
        return index, seen
