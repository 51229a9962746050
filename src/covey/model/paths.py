"""The ways of running a model over transcripts: the fast one, and the stock one to fall back on."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.model import attention
from covey.model.head import Head, Scores
from covey.model.layout import Indices, Tree, common_prefix
from covey.model.patching import attention_named
from covey.records import Transcript

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Path(ABC):
    model: Any
    head: Head
    device: torch.device

    def running(self) -> AbstractContextManager[None]:
        """Must be held around a forward pass and its backward pass."""
        return nullcontext()

    def score(self, transcripts: Sequence[Transcript], temperature: float, entropy: bool = False) -> Scores:
        """The log-probs of the sampled tokens, transcript after transcript."""
        hidden, paths = self.hidden([inputs_of(transcript) for transcript in transcripts])
        sampled = [np.array(transcript.sampled, np.int64) for transcript in transcripts]
        sources = np.concatenate([path[at - 1] for path, at in zip(paths, sampled, strict=True)])
        targets = np.concatenate([np.array(t.tokens)[at] for t, at in zip(transcripts, sampled, strict=True)])
        return self.head.score(hidden, sources, targets, temperature, entropy)

    @abstractmethod
    def hidden(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[Indices]]:
        """The head's inputs, one per row, and for each sequence the row of each of its tokens."""

    @abstractmethod
    def cost(self, sequences: Sequence[Tokens]) -> int:
        """How many positions `hidden` would compute."""


class Packed(Path):
    """Sequences end to end, with no padding and each distinct prefix once."""

    def running(self) -> AbstractContextManager[None]:
        return attention_named(self.model.config.get_text_config(), attention.NAME)

    def hidden(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[Indices]]:
        tree = Tree.of(sequences)
        return self.forward(tree.tokens, attention.Layout(tree.spans, self.device)), tree.paths

    def forward(self, tokens: Sequence[int], layout: attention.Layout) -> Tensor:
        ids = torch.tensor([tokens], device=self.device)
        hidden, _ = self.head.run_up_to(
            self.model,
            input_ids=ids,
            position_ids=layout.positions[None],
            attention_mask=torch.ones_like(ids, dtype=torch.bool),  # or transformers guesses a packing of its own
            use_cache=False,
            layout=layout,
        )
        if not layout.calls:
            raise attention.Unsupported("it does not use transformers' attention interface")
        return hidden.squeeze(0)

    def cost(self, sequences: Sequence[Tokens]) -> int:
        return sum(len(this) - common_prefix(last, this) for last, this in pairwise([(), *sorted(sequences)]))


class Stock(Path):
    """The model's own forward pass, on whole sequences."""

    def hidden(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[Indices]]:
        width = max(map(len, sequences))
        # Padding comes last, where a causal model's earlier positions cannot see it.
        ids = torch.tensor([sequence + sequence[-1:] * (width - len(sequence)) for sequence in sequences])
        ids = ids.to(self.device)
        hidden, _ = self.head.run_up_to(self.model, input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return hidden.flatten(0, 1), [row * width + np.arange(len(s)) for row, s in enumerate(sequences)]

    def cost(self, sequences: Sequence[Tokens]) -> int:
        return len(sequences) * max(map(len, sequences))


class Continuation:
    """Several continuations of one prompt under the model's own forward pass. The prompt is computed once.

    With `cached` false, for a model whose cache cannot be copied, every token computes its whole sequence again.
    """

    def __init__(self, path: Path, prompt: Tokens, cached: bool) -> None:
        self._path, self._cached = path, cached
        accepted = inspect.signature(path.model.forward).parameters
        self._keyword = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        self._cache: Any = None
        self._ids = torch.tensor([prompt], device=path.device)
        self.hidden = self._forward(self._ids)

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """Row i becomes the former row `parents[i]` followed by `tokens[i]`. Rows not named are dropped."""
        rows, new = self._ids.new_tensor(parents), self._ids.new_tensor(tokens)[:, None]
        if self._cached and list(parents) != list(range(len(self._ids))):
            self._cache.reorder_cache(rows)
        self._ids = torch.cat([self._ids[rows], new], 1)
        self.hidden = self._forward(new if self._cached else self._ids)

    def _forward(self, ids: Tensor) -> Tensor:
        past = {} if self._cache is None else {self._keyword: self._cache}
        hidden, outputs = self._path.head.run_up_to(self._path.model, input_ids=ids, use_cache=self._cached, **past)
        if self._cached:
            self._cache = outputs[self._keyword]
        return hidden[:, -1]


def inputs_of(transcript: Transcript) -> Tokens:
    """The last token predicts nothing, so the model never reads it."""
    return transcript.tokens[:-1]
