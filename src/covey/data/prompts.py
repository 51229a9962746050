"""Checks the lengths of a run's prompts, and tokenises them in the order in which training takes them."""

import heapq
import random
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import count, islice

from covey.chat import long_texts
from covey.chat.template import Template
from covey.data.columns import has_no_question
from covey.data.rows import Rows
from covey.errors import InputError
from covey.records import Media, Prompt, Row

SHUFFLE_WINDOW = 1000  # a stream is shuffled this many rows at a time
_ALWAYS_ENCODED = 1000  # the first rows are all encoded, so that a template's errors show at the start
_IMAGE_ROWS_ENCODED = 32  # processing images is slow, so later rows with them are measured when drawn
_LONGEST_ENCODED = 64  # of the rows that are known to fit, those with the largest bounds give `longest`
_REMEDY = "The limit is data.max_prompt_tokens, or the model's context less sampling.max_tokens."


class Prompts:
    """The rows as prompts, tokenised when they are drawn. One that is too long is skipped, refused, or cut.

    `room` is the most tokens that the model's context leaves for a prompt.
    """

    def __init__(self, rows: Rows, template: Template, room: int | None) -> None:
        self.rows, self.template = rows, template
        self.limit = min((limit for limit in (rows.data.max_prompt_tokens, room) if limit is not None), default=None)
        self.longest, self._needs_prompt = 0, all(each.needs_prompt for each in rows.data.members)
        self._skipped: dict[str, None] = {}
        self.first_cut: str | None = None  # the location of the first prompt that was cut
        self._kept = array("q")
        self._check_lengths()
        if not self._kept:
            raise InputError(f"Every prompt in {rows.label} is over the limit of {self.limit} tokens. {_REMEDY}")

    @property
    def skipped(self) -> list[str]:
        """The locations of the prompts that are too long; for a stream, of those met so far."""
        return list(self._skipped)

    @property
    def max_length(self) -> int:
        """The most tokens to allow for a prompt. Rows of a stream, or with images, have not all been measured."""
        is_open = self.rows.is_stream or self.rows.has_images
        return (self.limit or 0) if is_open and self.rows.data.max_prompt_tokens else self.longest

    @property
    def size(self) -> int | None:
        """The number of prompts, or None for a stream."""
        return None if self.rows.is_stream else len(self._kept)

    def __bool__(self) -> bool:
        return True  # or Python would ask `__len__`, which a stream does not have

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("a stream has no length")
        return self.size

    def __iter__(self) -> Iterator[Prompt]:
        return self.encode(self._epoch(None), count())

    def first_with_images(self) -> Prompt | None:
        """Returns the first prompt that has images, if any does."""
        entries = (self.rows[index] for index in (self._kept if self.rows.has_images else ()))
        return next(self.encode((entry for entry in entries if entry[1].get("images")), count()), None)

    def cycle(self, seed: int, shuffle: bool) -> Iterator[tuple[str, Row]]:
        """Yields `(where, row)` for epoch after epoch, each with every row once."""
        for epoch in count():
            yield from self._epoch(random.Random(f"{seed}/{epoch}") if shuffle else None)

    def origins(self) -> tuple[list[int], list[int]]:
        """Returns each prompt's row, which those that `weight` repeats have in common, and the index of its source."""
        rows = list(map(self.rows.identity, self._kept))
        return rows, list(map(self.rows.source_of, rows))

    def get(self, index: int, serial: int) -> Prompt | None:
        """Encodes the prompt at an index below `len(self)`. Returns None if it proves too long."""
        return next(self.encode([self.rows[self._kept[index]]], count(serial)), None)

    def checksum(self) -> int:
        """Computes a checksum of the rows in their order; for a stream, of those that were read ahead."""
        return zlib.crc32(array("I", map(self.rows.checksum, self._kept)))

    def _epoch(self, shuffler: random.Random | None) -> Iterator[tuple[str, Row]]:
        if not self.rows.is_stream:
            order = self._kept[:]
            if shuffler:
                shuffler.shuffle(order)
            yield from map(self.rows.__getitem__, order)
            return
        entries = iter(self.rows)
        while window := list(islice(entries, SHUFFLE_WINDOW if shuffler else 1)):
            if shuffler:
                shuffler.shuffle(window)
            yield from window

    def encode(self, entries: Iterable[tuple[str, Row]], serials: Iterator[int]) -> Iterator[Prompt]:
        """Encodes the rows that fit as prompts, and numbers them from `serials`."""
        for where, row in entries:
            if (tokens := self._encode_within_limit(where, row)) is not None:
                if row["prompt"] == "":  # ready ids: rewards and logs still want text
                    row["prompt"] = self.template.render(row)
                yield Prompt(row, tokens, where, next(serials), self._media(where, row, tokens))

    def _media(self, where: str, row: Row, tokens: tuple[int, ...]) -> Media | None:
        try:
            return self.template.media(row, tokens) if tokens else None
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _check_lengths(self) -> None:
        bounds = long_texts.LengthBounds(self.template)
        largest: list[tuple[int, int]] = []
        image_rows = count()
        for index in range(len(self.rows)):
            where, row = self.rows[index]
            bound = bounds.upper_bound(row) if index >= _ALWAYS_ENCODED and not has_no_question(row) else None
            if row.get("images") and next(image_rows) >= _IMAGE_ROWS_ENCODED:
                pass  # measured when it is drawn
            elif bound is not None and (self.limit is None or bound <= self.limit):
                heapq.heappush(largest, (bound, index))
                if len(largest) > _LONGEST_ENCODED:
                    heapq.heappop(largest)
            elif self._encode_within_limit(where, row) is None:
                continue
            self._kept.append(index)
        for _, index in largest:
            self._encode_within_limit(*self.rows[index])

    def _encode_within_limit(self, where: str, row: Row) -> tuple[int, ...] | None:
        if not self._needs_prompt and has_no_question(row):
            return ()
        is_cut = self.rows.data.overlong == "cut" and not row.get("images")
        try:
            tokens = long_texts.encode(self.template, row, None if is_cut else self.limit)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if tokens is not None and self.limit and len(tokens) > self.limit and is_cut:
            tokens, self.first_cut = tokens[-self.limit :], self.first_cut or where
        if tokens is not None and (self.limit is None or len(tokens) <= self.limit):
            self.longest = max(self.longest, len(tokens))
            return tokens
        if self.rows.data.overlong == "refuse":
            size = "is far" if tokens is None else f"has {len(tokens)} tokens,"
            raise InputError(f"{where}: the prompt {size} over the limit of {self.limit} tokens. {_REMEDY}")
        self._skipped[where] = None
        return None
