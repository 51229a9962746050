"""Keeps the prompts' keys and values for all the micro-batches that hold their completions."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from covey.kernels.spans import PrefixTree, Span, Tokens
from covey.records import Transcript

K = TypeVar("K")


def shared_prefix(transcript: Transcript) -> Tokens:
    """Returns the part of the prompt that predicts no sampled token."""
    return transcript.prompt[:-1]


def group_indices(keys: Iterable[K]) -> dict[K, list[int]]:
    """Maps each distinct key to the indices at which it occurs."""
    groups: dict[K, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


class SharedPrefixKV:
    """The keys and values of some prompts, as autograd leaves on which each micro-batch's gradient accumulates."""

    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        prefixes = list(dict.fromkeys(map(shared_prefix, transcripts)))
        self.tree = PrefixTree.build(prefixes)
        self._slots = dict(zip(prefixes, self.tree.indices, strict=True))
        self._leaves: list[tuple[Tensor, Tensor]] = []  # each layer's keys, then its values: as computed, and as leaf

    def record(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The `KVHook` of the prompts' pass. It keeps `key` and `value` [tokens, kv_heads, head_dim]."""
        # The leaves are float32, so that the number of micro-batches adds no rounding.
        self._leaves += [(x, x.detach().float().requires_grad_(x.requires_grad)) for x in (key, value)]
        return key, value

    def prepend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The `KVHook` of a micro-batch. It puts the prompts' before `key` and `value` [tokens, kv_heads, head_dim]."""
        (_, keys), (_, values) = self._leaves[2 * layer : 2 * layer + 2]
        return torch.cat([keys.to(key.dtype), key]), torch.cat([values.to(value.dtype), value])

    def pack_suffixes(self, transcripts: Sequence[Transcript]) -> PrefixTree:
        """Packs the tokens that follow the shared prefixes. In the result, a prefix's own tokens have the index -1."""
        packed = PrefixTree([], [], [np.empty(0, np.int64)] * len(transcripts))
        for prefix, members in group_indices(map(shared_prefix, transcripts)).items():
            tree = PrefixTree.build([transcripts[member].inputs[len(prefix) :] for member in members])
            start = len(self.tree.tokens) + len(packed.tokens)
            for span in tree.spans:
                packed.spans.append(Span(np.concatenate([self._slots[prefix], start + span.slots]), span.count))
            for member, indices in zip(members, tree.indices, strict=True):
                packed.indices[member] = np.concatenate([np.full(len(prefix), -1), len(packed.tokens) + indices])
            packed.tokens.extend(tree.tokens)
        return packed

    def backward(self) -> None:
        """Backpropagates the leaves' gradients through the prompts, and frees the keys and values."""
        pairs = [(x, leaf.grad.to(x.dtype)) for x, leaf in self._leaves if leaf.grad is not None]
        self._leaves = []
        if pairs:
            torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])
