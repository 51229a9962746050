"""The prompts that fit, in the order a run takes them."""

import random
from collections.abc import Iterator
from itertools import count

from covey.data.rows import Rows
from covey.data.template import Template
from covey.errors import InputError
from covey.records import Prompt


class Prompts:
    """Rows are tokenised when they are drawn. A prompt is never cut: one that is too long is skipped or refused."""

    def __init__(self, rows: Rows, template: Template, room: int | None) -> None:
        self.rows, self._template = rows, template
        self.limit = min((limit for limit in (rows.data.max_prompt_tokens, room) if limit is not None), default=None)
        self.skipped: list[str] = []
        self.longest = 0
        self._kept: list[int] = []
        for index, (where, row) in enumerate(rows):
            try:
                length = len(template.encode(row))
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            if self.limit is None or length <= self.limit:
                self._kept.append(index)
                self.longest = max(self.longest, length)
            elif rows.data.overlong == "refuse":
                raise InputError(f"{where}: the prompt has {length} tokens, over the limit of {self.limit}. {_REMEDY}")
            else:
                self.skipped.append(where)
        if not self._kept:
            raise InputError(f"Every prompt in {rows.name} is over the limit of {self.limit} tokens. {_REMEDY}")

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Prompt]:
        return (self._prompt(index, serial) for serial, index in enumerate(self._kept))

    def endless(self, seed: int, shuffle: bool) -> Iterator[Prompt]:
        """Epoch after epoch, each with every row once."""
        for epoch in count():
            order = list(self._kept)
            if shuffle:
                random.Random(f"{seed}/{epoch}").shuffle(order)
            for serial, index in enumerate(order, epoch * len(order)):
                yield self._prompt(index, serial)

    def _prompt(self, index: int, serial: int) -> Prompt:
        where, row = self.rows[index]
        return Prompt(row, self._template.encode(row), where, serial)


_REMEDY = "The limit is data.max_prompt_tokens, or the model's context less sampling.max_tokens."
