"""A run's place in its prompts."""

from itertools import count, islice
from typing import NamedTuple

from covey.data.prompts import Prompts
from covey.records import Prompt


class Place(NamedTuple):
    rows: int = 0  # read so far, over all epochs
    prompts: int = 0  # drawn so far: fewer, if some rows proved too long


class Feed:
    """Batches of prompts, up to `limit` in all."""

    def __init__(self, prompts: Prompts, seed: int, shuffle: bool, size: int, limit: int | None, place: Place) -> None:
        self._prompts, self._size, self._limit = prompts, size, limit
        self.place = place
        self._entries = islice(prompts.endless(seed, shuffle), place.rows, None)

    def take(self) -> list[Prompt]:
        rows, drawn = self.place
        wanted, read = self._size if self._limit is None else min(self._size, self._limit - drawn), count(rows)
        entries = (entry for entry, _ in zip(self._entries, read, strict=False))
        batch = list(islice(self._prompts.encoded(entries, count(drawn)), wanted))
        self.place = Place(next(read), drawn + len(batch))
        return batch
