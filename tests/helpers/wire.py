"""Files in place of NCCL, under vLLM's own sender and receiver, so that all else in its protocol runs on a CPU."""

import os
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.distributed.weight_transfer import nccl_engine

opened = []


def lay(put):
    for name in ("open_trainer_endpoint", "worker_init_process_group"):
        put(nccl_engine, name, _open)
    put(nccl_engine, "packed_nccl_broadcast_producer", _produce)
    put(nccl_engine, "packed_nccl_broadcast_consumer", _consume)


def _open(address, *_):
    opened.append(address)
    return SimpleNamespace(sent=count(), destroy=lambda: None)


def _file(group):
    return Path(os.environ["COVEY_TEST_WIRE"], f"{next(group.sent)}.pt")


def _produce(iterator, group, **_):
    for _, tensor in iterator:
        torch.save(tensor.cpu().clone(), (file := _file(group)).with_suffix(".part"))
        file.with_suffix(".part").rename(file)


def _consume(iterator, group, post_unpack_func, **_):
    for name, announced in iterator:
        file = _file(group)
        while not file.exists():
            time.sleep(0.01)
        tensor = torch.load(file)
        assert (list(tensor.shape), tensor.dtype) == announced
        post_unpack_func([(name, tensor)])


class Worker:
    """The server's workers import this class, and with it lay their end."""


if "pytest" not in sys.modules:
    lay(setattr)
