"""Holds a run's rows: mixes and limits the sources, and keeps held-out rows and their copies out of training."""

import copy
import random
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise

from covey.data.normalize import check_renames, load_rows
from covey.data.source import Data, Mix
from covey.data.store import RowStore, prompt_key, row_key
from covey.errors import InputError
from covey.records import Location, Row, dataset_of

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
LOOKAHEAD = 100  # how many of a stream's rows are checked before the model loads
_MAX_CONSECUTIVE_COPIES = 100_000  # of held-out rows, in a stream that may never give another

HoldoutRecord = list[tuple[int, str]]  # each held-out row's place in its source, and its key


class Rows:
    """A sequence of `(where, row)`. For a stream, length, indices, `columns` and `has_images` cover only its start.

    Given a `holdout` record, the rows that it lists are held out, and none are drawn.
    """

    def __init__(
        self, data: Data, seed: int = 0, defaults: Sequence[str] = TRAIN_SPLITS, holdout: HoldoutRecord | None = None
    ) -> None:
        if data.name is not None:
            raise InputError("`name` is for one of a list of sources. For a hub dataset's configuration, set `subset`.")
        self.data, self.label, self.is_stream = data, data.label, data.is_stream
        self.columns: set[str] = set()
        self._columns_by_dataset = defaultdict[str | None, set[str]](set)
        self.has_images = False
        self.held_out: Rows | None = None
        self.with_copies: Rows | None = None  # these rows before any copy of a held-out one was left out
        self.copies = 0  # how many rows were left out as copies of held-out ones
        self.is_evaluated_on = False  # whether every prompt is also a held-out one
        self.lost = 0  # rows of the holdout record that the source no longer has
        self._key: Callable[[Row], str] = prompt_key  # rows with equal keys are copies
        self._excluded = set[str]()
        self._store, self._seed, self._default_splits = RowStore(), seed, defaults
        self._order: Sequence[int] = ()
        self._source_ends: list[int] = []
        if self.is_stream:
            self._read_ahead()
        else:
            self._read_all()
        if holdout:
            self.held_out = self._find_recorded(holdout)
        elif self.held_out:
            self._exclude(self.held_out)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> tuple[str, Row]:
        """Returns a row's location and a copy of the row, so that user code cannot alter the dataset."""
        return self._store[self._order[index]]

    def checksum(self, index: int) -> int:
        """Returns the checksum of a row, which does not depend on where its files are."""
        return self._store.checksums[self._order[index]]

    @property
    def datasets(self) -> list[str | None]:
        """The values of the column `dataset`, with None for rows that lack it."""
        return list(self._columns_by_dataset)

    def columns_of(self, is_wanted: Callable[[str | None], bool]) -> set[str]:
        """Returns the columns of the rows whose `dataset` is wanted."""
        return set[str]().union(*(own for name, own in self._columns_by_dataset.items() if is_wanted(name)))

    def identity(self, index: int) -> int:
        """Returns a row's place among all that were read, which its repeats share."""
        return self._order[index]

    def source_of(self, identity: int) -> int:
        """Returns the index in `data.members` of the source that a row was read from."""
        return bisect_right(self._source_ends, identity)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        if not self.is_stream:
            return map(self._store.__getitem__, self._order)
        return self._stream_without_copies() if self._excluded else self._stream()

    def without(self, others: "Rows") -> "Rows":
        """Returns the rows that are no copy of any of the others; or, if every one is, all of them."""
        part = copy.copy(self)
        part._exclude(others)
        return part

    def holdout_record(self) -> HoldoutRecord | None:
        """Returns what identifies the held-out rows, even after the source has been added to or reordered."""
        return [(at, self._key(self._store[at][1])) for at in self.held_out._order] if self.held_out else None

    def _exclude(self, others: "Rows") -> None:
        """Leaves out the rows with the same prompt as one of the others, or if none would be left, the same columns."""
        alike = self._find_datasets_with_one_prompt()

        def usual_key(row: Row) -> str:
            return row_key(row) if dataset_of(row) in alike else prompt_key(row)

        prompts = set[str]()  # a game may have one for all its rows
        for key in (usual_key, row_key):
            taken = {each for _, row in others for each in (key(row), row_key(row))}
            own = [key(self._store[at][1]) for at in self._order]
            kept = array("q", (at for at, each in zip(self._order, own, strict=True) if each not in taken))
            prompts = set(own) if key is usual_key else prompts
            may_have_more = self.is_stream and len(set(own)) > LOOKAHEAD // 2 and len(own) == LOOKAHEAD
            if kept or may_have_more:
                self.is_evaluated_on = key is row_key and (self.data.needs_prompt or len(prompts) > 1)
                self.with_copies = self.with_copies or copy.copy(self)
                self.copies += len(self._order) - len(kept)
                self._key, self._excluded = key, taken
                self._order = self._order if self.is_stream else kept
                return
        self._key, self.is_evaluated_on = row_key, True

    def _find_datasets_with_one_prompt(self) -> set[str | None]:
        """In a mix, finds the games whose rows all have the same prompt, or none. Their columns tell them apart."""
        keys = defaultdict[str | None, set[str]](set)
        spans = pairwise([0, *self._source_ends] if isinstance(self.data.path, Mix) else [])
        for member, span in zip(self.data.members, spans, strict=False):
            for _, row in map(self._store.__getitem__, () if member.needs_prompt else range(*span)):
                if len(own := keys[dataset_of(row)]) < 2:
                    own.add(prompt_key(row))
        return {name for name, own in keys.items() if len(own) == 1}

    def _stream_without_copies(self) -> Iterator[tuple[str, Row]]:
        skipped, has_rows = 0, False
        for where, row in self._stream():
            skipped = skipped + 1 if self._key(row) in self._excluded else 0
            if skipped > _MAX_CONSECUTIVE_COPIES:
                has_rows = False
                break
            if not skipped:
                has_rows = True
                yield where, row
        if not has_rows:
            raise InputError(f"{self.label} gives only rows that are evaluated on. Evaluate on other rows.")

    def _find_recorded(self, record: HoldoutRecord) -> "Rows":
        places: dict[str, list[int]] = {key: [] for _, key in record}
        for at in range(len(self._store)):
            row = self._store[at][1]
            for key in {prompt_key(row), row_key(row)} & places.keys():
                places[key].append(at)
        found = [at if at in places[key] else places[key][0] for at, key in record if places[key]]
        if not found:
            raise InputError(
                f"None of the rows that the run held out is in {self.label} now. Put them back, or name other rows "
                "with --data."
            )
        held_out = self._subset(found)
        held_out.lost = len(record) - len(found)
        return held_out

    def _read_all(self) -> None:
        data, stored, is_mix = self.data, set[str](), isinstance(self.data.path, Mix)
        spans: list[tuple[range, float]] = []
        chosen, names = array("q"), data.source_names
        for number, (member, written) in enumerate(zip(data.members, data.path if is_mix else [data], strict=True)):
            start, own = len(self._store), set[str]()
            for where, row in islice(
                load_rows(member, self._default_splits, own), member.rows if member.lacks_length else None
            ):
                if is_mix:
                    row.setdefault("dataset", member.path if isinstance(member.path, str) else f"source {number + 1}")
                    if member.name:
                        row["dataset"] = member.name
                    text = (
                        where if isinstance(member.path, str) else f"{member.name or f'source {number + 1}'}, {where}"
                    )
                    where = Location.of(text, names[number], where.row, is_mixed=True)
                self._append(where, row)
            span = range(start, len(self._store))
            if not span:
                raise InputError(f"There are no rows in {member.label}.")
            check_renames(written, own)
            self._source_ends.append(span.stop)
            stored |= own
            spans.append((span, member.weight * (data.weight if is_mix else 1)))
            chosen.extend(self._limit(span, member, f"rows/{number}"))
        check_renames(data, stored)
        self._order = self._limit(chosen, data, "rows") if is_mix else chosen
        if data.holdout is not None:
            self._hold_out()
        # After the holdout, so that no copy of a held-out row is trained on.
        if any(weight != 1 for _, weight in spans):
            self._order = array("q", (index for span, weight in spans for index in self._weighted(span, weight)))

    def _limit(self, indices: Sequence[int], data: Data, purpose: str) -> Sequence[int]:
        if data.repeat and data.rows is not None and data.rows > len(indices):
            times, rest = divmod(data.rows, len(indices))
            return [*indices] * times + self._sample(indices, rest, purpose)
        if data.rows is not None and data.rows > len(indices):
            raise InputError(
                f"rows is {data.rows:,}, but {data.label} has only {len(indices):,}. To repeat rows, set `repeat`."
            )
        return indices if data.rows is None else self._sample(indices, data.rows, purpose)

    def _hold_out(self) -> None:
        asked, size = self.data.holdout or 0, len(self._order)
        number = asked if isinstance(asked, int) else max(1, round(asked * size))
        if number >= size:
            raise InputError(f"holdout takes {number:,} of the {size:,} rows, which leaves none to train on.")
        held = set(self._sample(self._order, number, "holdout"))
        self.held_out = self._subset(sorted(held))
        self._order = array("q", (index for index in self._order if index not in held))

    def _weighted(self, span: range, weight: float) -> list[int]:
        own = [index for index in self._order if index in span]
        times, rest = divmod(max(1, round(weight * len(own))), len(own)) if own else (0, 0)
        return own * times + self._sample(own, rest, f"weight/{span.start}")

    def _sample(self, indices: Sequence[int], number: int, purpose: str) -> list[int]:
        places = random.Random(f"{self._seed}/{purpose}").sample(range(len(indices)), number)
        return [indices[place] for place in sorted(places)]

    def _subset(self, indices: Sequence[int]) -> "Rows":
        part = copy.copy(self)
        part._order, part.is_stream = indices, False
        return part

    def _append(self, where: str, row: Row) -> None:
        self.columns.update(row)
        self._columns_by_dataset[dataset_of(row)].update(row)
        self.has_images = self.has_images or bool(row.get("images"))
        self._store.append(where, row)

    def _read_ahead(self) -> None:
        stored, held = set[str](), int(self.data.holdout or 0)
        self._unread: Iterator[tuple[str, Row]] = load_rows(self.data, self._default_splits, stored)
        for where, row in islice(self._unread, held + LOOKAHEAD):
            self._append(where, row)
        if len(self._store) <= held:
            raise InputError(f"There are no rows in {self.label}{' beyond those held out' if held else ''}.")
        check_renames(self.data, stored)
        self._order = range(held, len(self._store))
        self.held_out = self._subset(range(held)) if held else None

    def _stream(self) -> Iterator[tuple[str, Row]]:
        """Yields one pass from the start. An iterator cannot be restarted, so the rows that it gives are stored."""
        index = self._order[0]
        while True:
            if index == len(self._store):
                if not isinstance(self.data.path, Iterator):
                    break
                if (entry := next(self._unread, None)) is None:
                    return
                self._store.append(*entry)
            yield self._store[index]
            index += 1
        rest, self._unread = self._unread, self._restart(index)
        yield from map(copy.deepcopy, rest)

    def _restart(self, held: int) -> Iterator[tuple[str, Row]]:
        """Yields a new pass, without the `held` rows that were read ahead."""
        entries = load_rows(self.data, self._default_splits, set())
        if not list(islice(entries, held)):
            raise InputError("The stream has ended, and gives no rows when started again. Pass iter(stream) instead.")
        yield from entries
