"""Weights and adapters as safetensors files, for an engine in another process to read."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from covey.errors import SamplerError
from covey.model import shipping
from covey.model.weights import Weights
from covey.parallel.ranks import Ranks


def write_whole(weights: Weights, dtype: torch.dtype, folder: Path, bucket: int, ranks: Ranks) -> None:
    """In files of about `bucket` bytes, of which the first rank holds one at a time."""
    named = shipping.whole(weights, dtype) if ranks.is_first or weights.sharding else iter(())

    def write() -> None:
        try:
            with _writing(folder):
                for index, tensors in enumerate(_buckets(named, bucket) if ranks.is_first else ()):
                    folder.mkdir(parents=True, exist_ok=True)
                    save_file(tensors, folder / f"part-{index:05d}.safetensors")
        finally:
            for _ in named:  # the other ranks are gathering the rest
                pass

    ranks.first_does(lambda: shutil.rmtree(folder, ignore_errors=True))
    ranks.together(write)


def write_adapter(weights: Weights, folder: Path, ranks: Ranks) -> None:
    tensors = {name: _on_host(tensor) for name, tensor in shipping.adapter(weights).items()}
    adapted: Any = weights.adapted

    def write() -> None:
        with _writing(folder):
            adapted.active_peft_config.save_pretrained(folder)
            save_file(tensors, folder / "adapter_model.safetensors")

    ranks.first_does(write)


def _buckets(named: shipping.Named, size: int) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    held = 0
    for name, tensor in named:
        if bucket and held + tensor.nbytes > size:
            yield bucket
            bucket, held = {}, 0
        bucket[name], held = _on_host(tensor), held + tensor.nbytes
    yield bucket


def _on_host(tensor: Tensor) -> Tensor:
    """A copy, since safetensors refuses tensors that share memory."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        cause = getattr(error, "strerror", None) or error
        raise SamplerError(f"Cannot write the weights for vLLM to {folder}: {cause}.") from None
