"""Where rows come from, and how they become prompts."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from covey.parts import Count, Source


@dataclass(frozen=True)
class Data:
    path: Source  # a file, or in Python the rows themselves
    columns: dict[str, str] = field(default_factory=dict)  # old name: new name
    system: str | None = None  # for rows that have no system message
    chat: bool | None = None  # whether a text `prompt` is a user's message; None: only if there is a system message
    max_prompt_tokens: Count | None = None  # None: what the model's context leaves after `sampling.max_tokens`
    overlong: Literal["skip", "refuse"] = "skip"

    shorthand: ClassVar = "path"

    def like(self, training: "Data") -> "Data":
        """Held-out prompts are built like the training ones, unless they say otherwise."""
        unset = [key for key in ("columns", "system", "chat") if getattr(self, key) in (None, {})]
        return replace(self, **{key: getattr(training, key) for key in unset})
