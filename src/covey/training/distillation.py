"""Having each row of a batch scored by its teacher. Every rank makes the same calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from covey.chat import long_texts
from covey.chat.control_tokens import replace_last
from covey.chat.messages import content_text
from covey.chat.template import Template
from covey.engines.vllm.connection import is_address, parse_base_url
from covey.engines.vllm.teacher import TeacherClient
from covey.errors import InputError, short_repr
from covey.model.head import LMHead
from covey.model.loading import Quantize
from covey.model.teacher_logits import TeacherOutput
from covey.parallel.ranks import Ranks
from covey.parts import PathField, PathOrName, Positive
from covey.records import Batch, Prompt, Row, Transcript
from covey.training.logprobs import LogprobModel, unknown

_OF_A_MODEL, _OF_A_SERVER = ("adapter", "tokenizer", "quantize"), ("start_timeout", "timeout")


@dataclass(frozen=True)
class Teacher:
    """With neither `model` nor `url`, it is the policy itself."""

    model: PathOrName = None
    url: str | None = None  # of a vLLM server
    prompt: str | None = None  # a column that it reads in place of the last user's message
    when: dict[str, Any] = field(default_factory=dict)  # column: the value, or values, of the rows that it takes
    adapter: Annotated[str | None, PathField()] = None
    tokenizer: PathOrName = None
    quantize: Quantize | None = None
    start_timeout: Positive = 240.0
    timeout: Positive = 1800.0  # for one request

    shorthand: ClassVar = "model"

    def __post_init__(self) -> None:
        if isinstance(self.model, str) and self.url is None and is_address(self.model):
            object.__setattr__(self, "url", self.model)
            object.__setattr__(self, "model", None)
        if self.model is not None and self.url is not None:
            raise InputError("give `model` or `url`, not both.")
        if self.model is None and self.url is None and self.prompt is None:
            raise InputError("give a `model`, a `url`, or a `prompt` with which the policy can teach itself.")
        for kind, keys in (("model", _OF_A_MODEL), ("url", _OF_A_SERVER)):
            for key in (key for key in keys if getattr(self, key) != getattr(Teacher, key)):
                if getattr(self, kind) is None:
                    raise InputError(f"`{key}` has no effect without `{kind}`. Leave it out.")
        if self.url is not None:
            parse_base_url(self.url)

    def takes(self, row: Row) -> bool:
        listed = {name: value if isinstance(value, list | tuple) else [value] for name, value in self.when.items()}
        return all(
            name in row and (row[name] in values or str(row[name]) in map(str, values))
            for name, values in listed.items()
        )


def teacher_of(row: Row, teachers: Sequence[Teacher]) -> int:
    """The first that takes the row."""
    for index, teacher in enumerate(teachers):
        if teacher.takes(row):
            return index
    cells = {name: row.get(name) for teacher in teachers for name in teacher.when}
    raise InputError(
        f"no teacher takes a row with {short_repr(cells)}. Add that to a teacher's `when`, or list one without `when` last."
    )


@dataclass(frozen=True)
class PrivilegedPrompt:
    template: Template
    column: str

    def row(self, row: Row) -> Row:
        """As the teacher reads it."""
        told, prompt = self.told(row), row["prompt"]
        if isinstance(prompt, str):
            return row | {"prompt": told}
        at = _last_question(row)
        return row | {"prompt": [*prompt[:at], prompt[at] | {"content": told}, *prompt[at + 1 :]]}

    def told(self, row: Row) -> str:
        if not isinstance(told := row.get(self.column), str) or not told.strip():
            raise InputError(f"teacher.prompt: the column '{self.column}' must hold text, not {short_repr(told)}.")
        long_texts.check(told, f"teacher.prompt: the column '{self.column}'")
        return told

    def transcripts(self, prompt: Prompt, transcripts: Sequence[Transcript]) -> list[Transcript]:
        """Sampled ids stay as they are. A side conversation, which lacks the question, stays whole."""
        seen = [self._of(prompt, transcript) for transcript in transcripts]
        if not any(seen):
            raise InputError("the episode never put the row's question to the model, so teacher.prompt has no place.")
        return [new or old for new, old in zip(seen, transcripts, strict=True)]

    def _of(self, prompt: Prompt, transcript: Transcript) -> Transcript | None:
        row, start = prompt.row, len(prompt.tokens)
        if transcript.prompt[:start] == prompt.tokens:
            opening = self.template.encode(self.row(row))
        else:  # an episode has added to the question, or put something before it
            start, controls = len(transcript.prompt), self.template.controls
            asked = row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][_last_question(row)]["content"]
            told = controls.escape(self.told(row), "user")
            text = replace_last(controls.decode(transcript.prompt), content_text(asked).strip() or "\0", told)
            if text is None:
                return None
            opening = tuple(self.template.tokenize(text))
        mask, logprobs = (False,) * len(opening), (0.0,) * len(opening)
        return replace(
            transcript,
            tokens=opening + transcript.tokens[start:],
            mask=mask + transcript.mask[start:],
            logprobs=logprobs + transcript.logprobs[start:],
        )


def _last_question(row: Row) -> int:
    asked = [at for at, message in enumerate(row["prompt"]) if message["role"] == "user"]
    if not asked:
        raise InputError("teacher.prompt replaces the last user's message, and this row has none.")
    return asked[-1]


@dataclass(kw_only=True)
class TeacherModel(ABC):
    view: PrivilegedPrompt | None = None
    context: int | None = None

    def begin(self, transcripts: Sequence[Transcript]) -> None:  # noqa: B027
        """These are all that it will be asked about in this step, whose weights have not yet moved."""

    @abstractmethod
    def teach(self, transcripts: Sequence[Transcript], whole: bool) -> list[TeacherOutput]:
        """Each rank passes its own, perhaps none. With `whole`, the lessons hold distributions."""


@dataclass
class LocalTeacher(TeacherModel):
    scoring: LogprobModel
    head: LMHead  # it can be run outside the model's own pass

    def teach(self, transcripts: Sequence[Transcript], whole: bool) -> list[TeacherOutput]:
        return self.scoring.lessons(transcripts, self.head if whole else None)


@dataclass
class ServerTeacher(TeacherModel):
    """It asks at the start of a step, so that a server that fails leaves the weights those of a whole step."""

    reader: TeacherClient
    ranks: Ranks
    _known: dict[tuple[object, ...], TeacherOutput] = field(default_factory=dict)

    def begin(self, transcripts: Sequence[Transcript]) -> None:
        distinct = list({_key(each): each for each in transcripts}.values())
        mine = [distinct[index] for index in self.ranks.partition([len(each.tokens) for each in distinct])]
        shares = self.ranks.on_all_ranks(
            lambda: dict(zip(map(_key, mine), self.reader.compute_logprobs(mine), strict=True))
        )
        self._known = {key: lesson for share in shares for key, lesson in share.items()}

    def teach(self, transcripts: Sequence[Transcript], whole: bool) -> list[TeacherOutput]:
        return [self._known[_key(transcript)] for transcript in transcripts]


def _key(transcript: Transcript) -> tuple[object, ...]:
    return transcript.tokens, transcript.mask


@dataclass
class TeacherPool:
    teachers: Sequence[Teacher]
    tutors: Sequence[TeacherModel]
    _seen: dict[int, tuple[int, list[Transcript]]] = field(default_factory=dict)  # by trajectory: its tutor and view

    def begin(self, batch: Batch) -> None:
        """Until the next call, any part of this batch can be asked about."""
        rows = (batch.lengths > 0).nonzero().flatten().tolist()
        self._seen = {id(batch.trajectories[row]): self._assigned(batch, row) for row in rows}
        for index, tutor in enumerate(self.tutors):
            tutor.begin([each for chosen, seen in self._seen.values() if chosen == index for each in seen])

    def lessons(
        self, batch: Batch, student: LogprobModel, whole: bool
    ) -> tuple[Tensor, dict[int, list[TeacherOutput]]]:
        """The log-probs of all tokens, and by row the lessons of those that this rank trains on."""
        mine = [row for group in student.share(batch, batch.lengths > 0) for row in group]
        seen, lessons = {row: self._seen[id(batch.trajectories[row])] for row in mine}, dict[int, list[TeacherOutput]]()
        for index, tutor in enumerate(self.tutors):
            own = {row: transcripts for row, (chosen, transcripts) in seen.items() if chosen == index}
            taught = iter(tutor.teach([each for transcripts in own.values() for each in transcripts], whole))
            lessons |= {row: [next(taught) for _ in transcripts] for row, transcripts in own.items()}
        column = unknown(batch.sampler)
        if mine:
            column[batch.token_index(mine)] = torch.cat([each.logprobs for row in mine for each in lessons[row]])
        return student.ranks.merge_column(column), lessons

    def taught(self, batch: Batch, student: LogprobModel) -> Batch:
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
