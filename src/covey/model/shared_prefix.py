"""Prompts computed once for all the micro-batches that hold their completions.

Completions read the prompts' keys and values as leaves of the graph. What gathers on those leaves goes back through
the prompts in one last pass.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from covey.kernels.spans import Indices, PrefixTree, Span
from covey.records import Transcript

Tokens = tuple[int, ...]


def shared_prefix(transcript: Transcript) -> Tokens:
    """The part of the prompt that predicts no sampled token."""
    return transcript.prompt[:-1]


class SharedPrefixKV:
    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        stems = list(dict.fromkeys(map(shared_prefix, transcripts)))
        self.tree = PrefixTree.build(stems)
        self._paths = dict(zip(stems, self.tree.indices, strict=True))
        self._computed: list[Tensor] = []
        self._leaves: list[Tensor] = []

    def record(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        for tensor in (key, value):
            self._computed.append(tensor)
            # In float32, so that the number of micro-batches adds no rounding.
            self._leaves.append(tensor.detach().float().requires_grad_(tensor.requires_grad))
        return key, value

    def prepend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._leaves[2 * layer : 2 * layer + 2]
        return torch.cat([keys.to(key.dtype), key]), torch.cat([values.to(value.dtype), value])

    def branches(self, transcripts: Sequence[Transcript]) -> tuple[list[int], list[Span], list[Indices]]:
        """The tokens after the stems, their spans, and where each transcript's tokens are among them (stems: -1)."""
        by_stem: dict[Tokens, list[int]] = {}
        for index, transcript in enumerate(transcripts):
            by_stem.setdefault(shared_prefix(transcript), []).append(index)
        tokens: list[int] = []
        spans, rows = [], {}
        for shared, indices in by_stem.items():
            tree = PrefixTree.build([transcripts[index].inputs[len(shared) :] for index in indices])
            start = len(self.tree.tokens) + len(tokens)
            spans += [
                Span(np.concatenate([self._paths[shared], start + span.slots]), span.count) for span in tree.spans
            ]
            for index, path in zip(indices, tree.indices, strict=True):
                rows[index] = np.concatenate([np.full(len(shared), -1), len(tokens) + path])
            tokens += tree.tokens
        return tokens, spans, [rows[index] for index in sorted(rows)]

    def backward(self) -> None:
        pairs = [
            (x, leaf.grad.to(x.dtype))
            for x, leaf in zip(self._computed, self._leaves, strict=True)
            if leaf.grad is not None
        ]
        self._computed, self._leaves = [], []
        if pairs:
            torch.autograd.backward([x for x, _ in pairs], [gradient for _, gradient in pairs])
