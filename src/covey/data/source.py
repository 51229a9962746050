"""The `data` settings: where the rows come from, and how they become prompts."""

import io
import os
import re
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from covey import parts, plugins
from covey.data import splits
from covey.data.columns import PROMPTS
from covey.errors import InputError
from covey.parts import Count, CountOrShare, CountOrZero, NonNegative, PathField, PathOrName, Positive

_ROW_KEYS = (
    *("columns", "system", "chat", "transform", "template_args", "tools", "max_images", "needs_prompt"),
    *("continue_final_message", "response_prefix"),
)
_READING_KEYS = ("split", "subset", "encoding", "stream")
PROMPT_KEYS = ("system", "columns", "transform", "tools", "response_prefix")  # a verifiers source takes none
_MIX_ONLY_KEYS = ("holdout", "chat_template", "max_prompt_tokens", "overlong")
_GENERATED = re.compile(r"(reasoning-gym|verifiers|seeds):.*", re.DOTALL)


def generated_kind(path: Any) -> str | None:
    """Returns the KIND of a path `KIND:NAME`, whose rows are made and not read. None for any other."""
    return match[1] if isinstance(path, str) and (match := _GENERATED.fullmatch(path)) else None


class Mix(tuple["Data", ...]):
    """A list of sources. Its own type tells it from a list of rows."""


class _PathOrMix(parts.CustomField):
    """Builds and dumps the field `path`, which is one source or a `Mix`."""

    def build(self, value: Any, where: str) -> Any:
        if generated_kind(value) == "verifiers" and value.endswith(".py"):
            file = Path(getattr(value, "folder", ""), value.partition(":")[2])
            return f"verifiers:{os.path.abspath(file)}"
        if generated_kind(value):
            return str(value)
        if not (isinstance(value, list | tuple) and value and is_source(value[0])):
            return PathField().resolve(value)
        where = where.removesuffix(".path")
        return Mix(parts.build(Data, item, f"{where}[{index}]") for index, item in enumerate(value))

    def dump(self, value: Any) -> Any:
        return [parts.dump(data, Data) for data in value] if isinstance(value, Mix) else parts.dump(value, PathOrName)


def is_source(item: Any) -> bool:
    """Whether an item of a list under `path` is a source, and not a row."""
    if not parts.is_mapping(item):
        return isinstance(item, str | os.PathLike | Data | Iterable) and not isinstance(item, tuple)
    # Rows too can have a column named `path`.
    is_written = isinstance(item.get("path"), parts.FileText) and not PROMPTS & item.keys()
    return is_written or ("path" in item and item.keys() <= {each.name for each in fields(Data)})


@dataclass(frozen=True)
class Data:
    """The settings of a data source, or of a list of sources. The fields are the run file's keys under `data`."""

    path: Annotated[Any, _PathOrMix()]  # a file, folder or hub id, in Python the rows themselves, or a list of sources
    name: str | None = None  # of one of several sources, in metrics, logs and its rows' column `dataset`
    arguments: dict[str, Any] | None = None  # of a reasoning-gym task or a verifiers environment
    split: str | None = None
    subset: str | None = None
    encoding: str | None = None  # None: worked out from the file
    stream: bool = False  # read rows only as training reaches them
    rows: Count | None = None  # use only this many
    repeat: bool = False  # whether `rows` may be more than there are
    weight: Positive = 1.0  # how often each row comes in an epoch
    schedule: tuple[NonNegative, ...] = ()  # factors on `weight`, evenly spaced from the first step to the last
    holdout: CountOrShare | None = None
    columns: dict[str, str] = field(default_factory=dict)  # old name: new name
    transform: Annotated[Any, PathField(or_plain=True)] = None
    system: str | None = None  # for rows that have no system message
    chat: bool | None = None  # whether a text `prompt` is a user's message; None: only if something needs a template
    chat_template: Annotated[str | None, PathField()] = None  # Jinja text, or a file of it
    template_args: dict[str, Any] = field(default_factory=dict)
    tools: Annotated[Any, PathField(or_plain=True)] = None  # schemas, or a JSON file of them; see also `own_tools`
    continue_final_message: bool | None = None  # whether the model continues a last assistant turn; None: it does not
    response_prefix: str | None = None  # a started assistant turn for every prompt, which the model continues
    needs_prompt: bool = True  # false under `episode` or `environment`, which can write their own
    max_images: CountOrZero = 64
    max_prompt_tokens: Count | None = None  # None: what the model's context leaves after `sampling.max_tokens`
    overlong: Literal["skip", "refuse", "cut"] = "skip"
    # A named source's own. `config/sources.py` moves them to the run's.
    rewards: Any = None
    environment: Any = None

    shorthand: ClassVar = "path"
    aliases: ClassVar = {"config": "subset", "streaming": "stream", "system_prompt": "system"}

    def __post_init__(self) -> None:
        splits.parse_slices(self.split)
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"there is no encoding '{self.encoding}'. Use a name such as cp1251 or gbk.") from None
        if len(set(self.columns.values())) < len(self.columns):
            raise InputError("columns gives two columns the same name. Rename only one of them.")
        for member in self.members if isinstance(self.path, Mix) else ():
            if isinstance(member.path, Mix):
                raise InputError("a list of sources cannot hold another list. Write them as one list.")
            if key := next(iter(member._given(_MIX_ONLY_KEYS)), None):
                raise InputError(f"{key} applies to all the sources. Set it beside `path: [...]`, not on one of them.")
            if member.is_stream:
                raise InputError("a stream in a list of sources needs `rows`, the number to take from it.")
        if isinstance(self.path, Mix):
            self._check_schedules()
            self._check_names()
        if self.arguments is not None and not self.kind:
            raise InputError("`arguments` are for one source such as reasoning-gym:TASK or verifiers:ID.")
        if any(isinstance(each, Mapping) and each.get("use") == "mcp" for each in self._listed_tools):
            raise InputError("tools: an MCP server belongs in the run's `tools`, and not in a source's.")
        if self.rewards or self.environment:
            raise InputError("only a named source in a list under `data` or `eval_data` has rewards or an environment.")
        if self.name is None and any(isinstance(each, str) and ".py:" in each for each in self._listed_tools):
            raise InputError("tools: only a source with a `name` runs tools of its own. Or set the run's `tools`.")
        if self.response_prefix and self.continue_final_message:
            raise InputError("response_prefix and continue_final_message both start the reply. Leave one out.")
        if self.repeat and self.rows is None:
            raise InputError("repeat has no effect without `rows`. To repeat every row, use `weight`.")
        if self.is_stream and self.weight != 1:
            raise InputError("weight has no effect on a stream, which has no epochs. Leave it out, or give `rows`.")
        if self.is_stream and isinstance(self.holdout, float):
            raise InputError("a stream has no length to take a share of. Give holdout as a number of rows.")

    @property
    def label(self) -> str:
        """What messages call it."""
        if isinstance(self.path, Mix):
            return " + ".join(data.label for data in self.path)
        return self.path if isinstance(self.path, str) else "the rows given"

    @property
    def kind(self) -> str | None:
        """What makes its rows, such as `reasoning-gym`, if they are not read."""
        return generated_kind(self.path)

    @property
    def task(self) -> str:
        """What such a source's path has after its kind."""
        return str(self.path).partition(":")[2]

    @property
    def members(self) -> list["Data"]:
        """The single sources. Each inherits from the list the settings that it does not give."""
        if not isinstance(self.path, Mix):
            return [self]
        return [data._inherit(self, (*_ROW_KEYS, *_READING_KEYS)) for data in self.path]

    @property
    def source_names(self) -> list[str]:
        """What metrics and logs call each member: its `name`, or else its file, or else its place in the list."""
        members = self.members
        stems = [
            each.name or (Path(each.path).name.split(".")[0] if isinstance(each.path, str) else "") for each in members
        ]
        if not isinstance(self.path, Mix):
            return [stems[0] or "data"]
        pairs = enumerate(zip(members, stems, strict=True), 1)
        return [
            stem if each.name or (stem and stems.count(stem) == 1) else f"source_{at}" for at, (each, stem) in pairs
        ]

    @property
    def own_tools(self) -> list[Any]:
        """The functions that a named source runs for its rows. Other `tools` are only shown to the model."""
        tools = self._listed_tools
        are_code = all(callable(each) or (isinstance(each, str) and plugins.is_reference(each)) for each in tools)
        return tools if self.name and are_code else []

    @property
    def _listed_tools(self) -> list[Any]:
        return list(self.tools) if isinstance(self.tools, list | tuple) else [self.tools] if self.tools else []

    @property
    def lacks_length(self) -> bool:
        """Whether the rows can only be counted by reading them all."""
        held = self.path.values() if isinstance(self.path, Mapping) else [self.path]
        return self.stream or any(isinstance(rows, Iterable) and not isinstance(rows, Sized) for rows in held)

    @property
    def is_stream(self) -> bool:
        return self.lacks_length and self.rows is None and not isinstance(self.path, Mix)

    def factor_at(self, progress: float) -> float:
        """Returns the `schedule`'s factor on `weight`, where `progress` goes from 0 to 1 over the run."""
        if len(self.schedule) < 2:
            return self.schedule[0] if self.schedule else 1.0
        position = progress * (len(self.schedule) - 1)
        index = min(int(position), len(self.schedule) - 2)
        return (index + 1 - position) * self.schedule[index] + (position - index) * self.schedule[index + 1]

    def with_row_settings(self, training: "Data") -> "Data":
        """Returns a copy that builds prompts from rows as `training` does, except where it has its own settings.

        Each of its sources first takes those of the training source with the same name.
        """
        data, twins = self, {each.name: each for each in training.members if each.name}
        if isinstance(self.path, Mix):
            own = (each._inherit(self, _ROW_KEYS) for each in self.path)
            members = (each._inherit(twins[each.name], _ROW_KEYS) if each.name in twins else each for each in own)
            data = replace(self, path=Mix(members))
        has_other_columns = {each.kind for each in data.members}.isdisjoint(each.kind for each in training.members)
        keys = tuple(key for key in _ROW_KEYS if not (has_other_columns and key in ("columns", "transform")))
        return data._inherit(training, (*keys, "chat_template"))

    def with_chat_settings(self, training: "Data") -> "Data":
        """Returns a copy that inherits only the chat settings of `training`, for rows that have other columns."""
        return self._inherit(training, ("system", "chat", "template_args", "tools", "chat_template"))

    def _check_schedules(self) -> None:
        """Refuses schedules under which, at some point, no source has any weight."""
        members = self.members
        for progress in (at / max(len(each.schedule) - 1, 1) for each in members for at in range(len(each.schedule))):
            if not any(each.factor_at(progress) for each in members):
                raise InputError(f"every source's schedule is 0 at {progress:.0%} of the run, so no row can be drawn.")

    def _check_names(self) -> None:
        names = [each.name for each in self.path if each.name is not None]
        for name in names:
            if not re.fullmatch(r"[\w.-]+", name):
                raise InputError(f"a source's name takes letters, digits, '_', '.' and '-', unlike {name!r}.")
            if names.count(name) > 1:
                raise InputError(f"two sources are called '{name}'. Rename one.")

    def _inherit(self, other: "Data", keys: tuple[str, ...]) -> "Data":
        keys = tuple(key for key in keys if not (self.kind == "verifiers" and key in PROMPT_KEYS))
        return replace(self, **{key: getattr(other, key) for key in keys if key not in self._given(keys)})

    def _given(self, keys: tuple[str, ...]) -> list[str]:
        return [key for key in keys if getattr(self, key) != getattr(Data, key, {})]
