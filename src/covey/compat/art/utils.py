"""Going through a dataset."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tqdm.auto import tqdm  # type: ignore[import-untyped]

from covey import parts

T = TypeVar("T")


@dataclass(frozen=True)
class DatasetBatch(Generic[T]):
    items: list[T]
    step: int
    epoch: int
    epoch_step: int


def iterate_dataset(
    dataset: Sequence[T], groups_per_step: int = 1, num_epochs: int = 1, initial_step: int = 0, use_tqdm: bool = True
) -> Iterator[DatasetBatch[T]]:
    """An epoch's order depends only on its number, so a resumed run sees the same batches."""
    size = parts.build(parts.Count, groups_per_step, "groups_per_step")
    first, each_epoch = parts.build(parts.Whole, initial_step, "initial_step"), -(-len(dataset) // size)
    total, order = each_epoch * parts.build(parts.Whole, num_epochs, "num_epochs"), list[int]()
    for step in tqdm(range(first, total), "Iterating dataset", total, initial=first, disable=not use_tqdm):
        epoch, at = divmod(step, each_epoch)
        if not (at and order):
            random.Random(epoch).shuffle(order := list(range(len(dataset))))
        yield DatasetBatch([dataset[index] for index in order[at * size : (at + 1) * size]], step, epoch, at)
