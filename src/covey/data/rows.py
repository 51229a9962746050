"""A source's rows, checked and held in memory."""

import copy
from collections.abc import Iterator

from covey.data.reading import read
from covey.data.shapes import normalise
from covey.data.source import Data
from covey.errors import InputError, suggest
from covey.records import Row


class Rows:
    def __init__(self, data: Data) -> None:
        self.data = data
        self.name = data.path if isinstance(data.path, str) else "the rows given"
        self.columns: set[str] = set()
        self._rows: list[tuple[str, Row]] = []
        stored: set[str] = set()
        for where, row in read(data.path):
            stored.update(row)
            try:
                self._rows.append((where, normalise(row, data)))
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            self.columns.update(self._rows[-1][1])
        if not self._rows:
            raise InputError(f"There are no rows in {self.name}.")
        for name in data.columns.keys() - stored:
            raise InputError(f"columns: {self.name} has no column '{name}' to rename. {suggest(name, stored)}")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[str, Row]:
        """A row and where it stands. The row is a copy, so user code cannot alter the dataset."""
        return copy.deepcopy(self._rows[index])

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        return iter(self._rows)
