"""The processes of a run, and the collectives between them. A single process is a run of one rank."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from covey.errors import InputError
from covey.parallel.watchdog import Watchdog

T = TypeVar("T")

_TIMEOUT = timedelta(hours=12)  # a rank may sample for long; noticing a dead one is the watchdog's job
_BUCKET_SIZE = 1 << 25  # values sent at once


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of the run. Every rank must call the collectives in the same order."""

    rank: int = 0
    size: int = 1
    local_size: int = 1  # ranks on this machine

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def on_all_ranks(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank and gathers the results. An `InputError` on any rank is raised on all."""
        try:
            result: Any = work()
        except InputError as error:
            result = error
        for each in (results := self.all_gather(result)):
            if isinstance(each, InputError):
                raise each
        return results

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only. Every rank gets its result, or its `InputError`."""
        return self.on_all_ranks(lambda: work() if self.is_rank0 else None)[0]  # type: ignore[return-value]

    def merge_column(self, column: Tensor) -> Tensor:
        """Merges a host tensor [n] of which each rank has filled in its own part, leaving NaN elsewhere."""
        if self.size == 1:
            return column
        lowest = column.nan_to_num(torch.inf, torch.inf, -torch.inf)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, group=self.host_group)
        return lowest.masked_fill(lowest == torch.inf, torch.nan)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sums tensors of any shape over the ranks, in place."""
        self._run_in_buckets(tensors, dist.all_reduce)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrites tensors of any shape with rank 0's."""
        self._run_in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))

    def partition(self, costs: Sequence[int]) -> list[int]:
        """Returns the indices of this rank's items. Each, from the costliest down, goes to the least loaded rank."""
        loads, chosen = [0] * self.size, []
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            lightest = loads.index(min(loads))
            loads[lightest] += max(costs[index], 1)
            if lightest == self.rank:
                chosen.append(index)
        return sorted(chosen)

    @property
    def host_group(self) -> Any:
        """The process group for host objects, which uses gloo whatever the devices use."""
        return _get_host_group() if self.size > 1 else None

    @torch.no_grad()
    def _run_in_buckets(self, tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
        pieces = [piece for tensor in tensors for piece in tensor.view(-1).split(_BUCKET_SIZE)] if self.size > 1 else []
        while pieces:
            bucket, size = [], 0
            while pieces and size + len(pieces[-1]) <= _BUCKET_SIZE:
                size += len(pieces[-1])
                bucket.append(pieces.pop())
            flat = torch.cat(bucket)
            collective(
                flat := flat.float() if flat.itemsize < 4 else flat
            )  # NCCL lacks int16, and would round each sum
            torch._foreach_copy_(bucket, flat.split([len(piece) for piece in bucket]))


@cache
def _get_host_group() -> Any:
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


@contextmanager
def init_distributed(device: str) -> Iterator[Ranks]:
    """Joins the other processes, if torchrun started any. If one of them fails, all end."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(f"WORLD_SIZE is set, but {missing[0]} is not. Start with torchrun, or unset WORLD_SIZE.")
    if on_gpu := device in ("auto", "cuda") and torch.cuda.is_available():
        if (local_rank := int(os.environ.get("LOCAL_RANK", 0))) >= torch.cuda.device_count():
            raise InputError(f"torchrun started more processes here than there are GPUs, {torch.cuda.device_count()}.")
        torch.cuda.set_device(local_rank)  # for this thread only; `background.start_thread` passes it on to others
    elif device == "mps" or (device == "auto" and torch.backends.mps.is_available()):
        raise InputError("Several processes cannot share an MPS device. Run one, or set device: cpu.")
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_TIMEOUT)
    _get_host_group()  # all ranks must create it together
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    with Watchdog(ranks.rank, ranks.size).monitor():
        yield ranks
        sys.stdout.flush()
        ranks.all_gather(None)
