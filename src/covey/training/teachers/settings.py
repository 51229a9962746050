"""The setting `teacher`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from covey.engines.vllm.connection import is_address, root_of
from covey.errors import InputError, brief
from covey.model.loading import Quantize
from covey.parts import Located, Positive, Source
from covey.records import Row

_OF_A_MODEL, _OF_A_SERVER = ("adapter", "tokenizer", "quantize"), ("start_timeout", "timeout")


@dataclass(frozen=True)
class Teacher:
    """With neither `model` nor `url`, it is the policy itself."""

    model: Source = None
    url: str | None = None  # of a vLLM server
    prompt: str | None = None  # a column that it reads in place of the last user's message
    when: dict[str, Any] = field(default_factory=dict)  # column: the value, or values, of the rows that it takes
    adapter: Annotated[str | None, Located()] = None
    tokenizer: Source = None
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
            root_of(self.url)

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
        f"no teacher takes a row with {brief(cells)}. Add that to a teacher's `when`, or list one without `when` last."
    )
