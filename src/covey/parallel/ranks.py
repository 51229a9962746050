"""The processes of a run, and what they tell each other. A lone process is a run of one rank."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from covey.errors import InputError
from covey.parallel.watchdog import Watchdog

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)  # a rank may sample for long; noticing a dead one is the watchdog's job
_BUCKET = 1 << 25  # values sent at once


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def on_all_ranks(self, work: Callable[[], T]) -> list[T]:
        """As `gather`, of what `work` gives. A mistake of the user's that any rank finds is raised on all."""
        try:
            result: Any = work()
        except InputError as error:
            result = error
        for each in (results := self.all_gather(result)):
            if isinstance(each, InputError):
                raise each
        return results

    def on_rank0(self, work: Callable[[], T]) -> T:
        return self.on_all_ranks(lambda: work() if self.is_rank0 else None)[0]  # type: ignore[return-value]

    def merge_column(self, column: Tensor) -> Tensor:
        """A column of which each rank has filled in its own part, leaving NaN elsewhere."""
        if self.size == 1:
            return column
        lowest = column.nan_to_num(torch.inf, torch.inf, -torch.inf)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, group=self.host_group)
        return lowest.masked_fill(lowest == torch.inf, torch.nan)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        self._in_buckets(tensors, dist.all_reduce)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        self._in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))

    def partition(self, costs: Sequence[int]) -> list[int]:
        """This rank's share of some pieces of work: each, from the largest down, goes to the least loaded rank."""
        loads, chosen = [0] * self.size, []
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            lightest = loads.index(min(loads))
            loads[lightest] += max(costs[index], 1)
            chosen += [index] * (lightest == self.rank)
        return sorted(chosen)

    @property
    def host_group(self) -> Any:
        return _host_groups[-1] if self.size > 1 else None

    @torch.no_grad()
    def _in_buckets(self, tensors: Sequence[Tensor], exchange: Callable[[Tensor], object]) -> None:
        pieces = [piece for tensor in tensors for piece in tensor.view(-1).split(_BUCKET)] if self.size > 1 else []
        while pieces:
            bucket, size = [], 0
            while pieces and size + len(pieces[-1]) <= _BUCKET:
                size += len(pieces[-1])
                bucket.append(pieces.pop())
            exchange(flat := torch.cat(bucket))
            torch._foreach_copy_(bucket, flat.split([len(piece) for piece in bucket]))


_host_groups: list[Any] = []  # over gloo, whatever the devices use


@contextmanager
def init_distributed(device: str) -> Iterator[Ranks]:
    """Joins the other processes, if torchrun started any. If one of them fails, all end."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(f"WORLD_SIZE is set, but {missing[0]} is not. Start with torchrun, or unset WORLD_SIZE.")
    local, on_gpu = int(os.environ.get("LOCAL_RANK", 0)), device in ("auto", "cuda") and torch.cuda.is_available()
    if on_gpu:
        if local >= torch.cuda.device_count():
            raise InputError(f"torchrun started more processes here than there are GPUs, {torch.cuda.device_count()}.")
        torch.cuda.set_device(local)  # for this thread only; `background.start_thread` passes it on to others
    elif device == "mps" or (device == "auto" and torch.backends.mps.is_available()):
        raise InputError("Several processes cannot share an MPS device. Run one, or set device: cpu.")
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_PATIENCE)
    if not _host_groups:
        _host_groups.append(dist.new_group(backend="gloo", timeout=_PATIENCE))
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    with Watchdog(ranks.rank, ranks.size).watching():
        yield ranks
        sys.stdout.flush()
        ranks.all_gather(None)
