"""The KV cache's tensors, and the inputs with which a decode step reads them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey.kernels.spans import Indices, count_shared_slots

MAX_SHARING_ROWS = 8  # that attend to a common prefix together
MIN_SHARED = 256  # tokens; a shorter prefix stays in the processor's cache from one row to the next


class LayerKV:
    """One layer's keys and values, each [slots, kv_heads, head_dim].

    Decode kernels find them through `addresses` [2], so a captured graph stays valid when they are freed or moved.
    """

    def __init__(self, key: Tensor, value: Tensor, capacity: int) -> None:
        self.keys, self.values = key[:0], value[:0]
        self.addresses = torch.zeros(2, dtype=torch.long, device=key.device)
        self.resize(capacity, used=0)

    def resize(self, capacity: int, used: int) -> None:
        """Reallocates the tensors. It copies only the first `used` slots, since unwritten pages take no host memory."""
        keys, values = (x.new_empty(capacity, *x.shape[1:]) for x in (self.keys, self.values))
        keys[:used], values[:used] = self.keys[:used], self.values[:used]
        self.keys, self.values = keys, values
        self.addresses.copy_(torch.tensor([keys.data_ptr(), values.data_ptr()]))


class KVCache:
    """Every attention layer's keys and values. A layer's are allocated when it first runs."""

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self.layers: list[LayerKV] = []

    def resize(self, capacity: int, used: int) -> None:
        """Changes the number of slots, and keeps the first `used`."""
        for layer in self.layers:
            layer.resize(capacity, used)
        self.capacity = capacity

    def layer(self, index: int, key: Tensor, value: Tensor) -> LayerKV:
        """Returns a layer's cache, which is for the like of `key` and `value` [tokens, kv_heads, head_dim]."""
        if index == len(self.layers):
            self.layers.append(LayerKV(key, value, self.capacity))
        return self.layers[index]

    def write(self, slots: Tensor, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores `key` and `value` [tokens, kv_heads, head_dim] at `slots` [tokens]. Returns those of every slot."""
        layer = self.layer(index, key, value)
        return layer.keys.index_copy_(0, slots, key), layer.values.index_copy_(0, slots, value)


class PagedBatch(NamedTuple):
    """A decode step of one token for each row. Row i attends to `slots[starts[i] : starts[i] + positions[i] + 1]`."""

    slots: Tensor  # [any], the rows' slot tables end to end
    starts: Tensor  # [rows]
    positions: Tensor  # [rows]
    targets: Tensor  # [rows], the slot for each row's new key and value
    shared: Tensor  # [rows], how many of its first slots a row has in common with some neighbours, or 0
    sharing_rows: Tensor  # [rows], at the first of such neighbours their number, and elsewhere 0
    shares_prefixes: bool  # whether any of `shared` may be above 0


def find_shared_prefixes(tables: Sequence[Indices]) -> Indices:
    """Groups neighbouring rows that share a long prefix. Returns `shared` and `sharing_rows`, as [2, rows]."""
    found, first, length = np.zeros((2, len(tables)), np.int64), 0, 0
    for row, (previous, table) in enumerate(pairwise(tables), start=1):
        is_long = min(len(previous), len(table)) >= MIN_SHARED and previous[MIN_SHARED - 1] == table[MIN_SHARED - 1]
        common, others = count_shared_slots(previous, table) if is_long else 0, row - first
        common = min(common, length) if others > 1 else common
        # A row joins unless the shorter prefix would save fewer reads than the rows before it do alone.
        if common >= MIN_SHARED and others < MAX_SHARING_ROWS and common * others >= length * (others - 1):
            length = found[0, first : row + 1] = common
            found[1, first] = others + 1
        else:
            first, length = row, 0
    return found
