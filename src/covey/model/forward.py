"""The ways of running a model over transcripts: the fast one, and the stock ones to fall back on."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from covey.kernels.fusion import Fusion
from covey.kernels.patching import MODEL_LOCK, attention_named
from covey.kernels.spans import Indices, PrefixTree, Span, count_tree_tokens
from covey.model import attention, routers
from covey.model.head import LMHead, LogprobOutput
from covey.model.shared_prefix import SharedPrefixKV, shared_prefix
from covey.model.teacher_logits import TeacherTargets
from covey.model.vision import VisionCache
from covey.records import Media, Transcript

Tokens = tuple[int, ...]


class ForwardOutput(NamedTuple):
    """What a forward pass gives, a row per position."""

    hidden: Tensor  # the head's inputs
    indices: list[Indices]  # for each transcript, the row of each token that it reads
    router_logits: Tensor | None = None  # [rows, layers, experts], if asked for


@dataclass(frozen=True)
class Forward(ABC):
    model: Any
    head: LMHead
    device: torch.device
    vision_cache: VisionCache | None = field(default=None, kw_only=True)
    fusion: Fusion | None = field(default=None, kw_only=True)  # None: no kernel of covey's own is used
    is_eager: bool = field(default=False, kw_only=True)  # for a model whose usual attention leaves something out

    @property
    def packed(self) -> "PackedForward | None":
        """This forward if it packs sequences, and so can use a `KVCache` and share prefixes. Otherwise None."""
        return None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Must be held around a forward pass and its backward pass."""
        eagerly = attention_named(self.model.config.get_text_config(), "eager") if self.is_eager else nullcontext()
        # CUDA's current device is a thread's own and starts at 0. Streams, graphs and Triton kernels follow it.
        current = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with MODEL_LOCK, current, self.fusion.applied() if self.fusion else nullcontext(), eagerly:
            yield

    def compute_logprobs(
        self,
        transcripts: Sequence[Transcript],
        temperature: float,
        entropy: bool = False,
        routing: bool = False,
        states: bool = False,
        against: TeacherTargets | None = None,
    ) -> LogprobOutput:
        """The log-probs of the sampled tokens, transcript after transcript."""
        hidden, paths, routed = self.run(transcripts, routing)
        sampled = [np.array(transcript.sampled, np.int64) for transcript in transcripts]
        sources = np.concatenate([path[at - 1] for path, at in zip(paths, sampled, strict=True)])
        targets = np.concatenate([np.array(t.tokens)[at] for t, at in zip(transcripts, sampled, strict=True)])
        own = [t.temperatures or [temperature] * len(at) for t, at in zip(transcripts, sampled, strict=True)]
        if against:
            columns = sources, targets, np.concatenate(own, dtype=np.float32)
            rows, ids, heats = (torch.from_numpy(column).to(self.device) for column in columns)
            scores = against.compute_logprobs(self.head, hidden.index_select(0, rows), ids, heats, temperature)
        elif any(transcript.temperatures for transcript in transcripts):
            scores = self.head.score_mixed(hidden, sources, targets, np.concatenate(own), entropy)
        else:
            scores = self.head.compute_logprobs(hidden, sources, targets, temperature, entropy)
        if states:
            scores = scores._replace(hidden=hidden[torch.from_numpy(sources).to(self.device)])
        return scores if routed is None else scores._replace(router_loss=routers.imbalance(self.model, routed, paths))

    @abstractmethod
    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput: ...

    @abstractmethod
    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        """How many positions `run` would compute."""

    def image_inputs(self, media: Media | None, length: int) -> AbstractContextManager[dict[str, Any]]:
        return nullcontext({}) if self.vision_cache is None else self.vision_cache.on(media, length)

    def _up_to_head(self, routing: bool, **inputs: Any) -> tuple[Tensor, Tensor | None]:
        hidden, outputs = self.head.run_up_to(self.model, **inputs, **routers.request(routing))
        return hidden.flatten(0, 1), routers.logits(outputs, hidden.shape[:2].numel()) if routing else None


class PackedForward(Forward):
    """Sequences end to end, with no padding and each distinct prefix once."""

    @property
    def packed(self) -> "PackedForward":
        return self

    @contextmanager
    def activate(self) -> Iterator[None]:
        with super().activate(), attention_named(self.model.config.get_text_config(), attention.NAME):
            yield

    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        tree = PrefixTree.build([transcript.inputs for transcript in transcripts])
        hidden, routed = self._forward(self._ids(tree.tokens), self._layout(tree.spans, None), routing)
        return ForwardOutput(hidden, tree.indices, routed)

    def run_spans(self, tokens: Sequence[int], spans: Sequence[Span], store: attention.KVCache) -> Tensor:
        slots = torch.from_numpy(np.concatenate([span.own_slots for span in spans])).to(self.device)
        return self.run_layout(self._ids(tokens), self._layout(spans, partial(store.write, slots)))

    def run_layout(self, ids: Tensor, layout: attention.Layout) -> Tensor:
        return self._forward(ids, layout, routing=False)[0]

    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        return count_tree_tokens(transcript.inputs for transcript in transcripts)

    @contextmanager
    def share_prefixes(self, transcripts: Sequence[Transcript]) -> Iterator["SuffixForward"]:
        """A path for any of these transcripts that does not compute their prompts again."""
        trunk = SharedPrefixKV(transcripts)
        self.run_layout(self._ids(trunk.tree.tokens), self._layout(trunk.tree.spans, trunk.record))
        yield SuffixForward(self.model, self.head, self.device, trunk, fusion=self.fusion)
        trunk.backward()

    def _ids(self, tokens: Sequence[int]) -> Tensor:
        return torch.tensor(tokens, device=self.device)

    def _layout(self, spans: Sequence[Span], keeper: attention.Keeper | None) -> attention.Layout:
        return attention.SpanLayout(spans, self.device, keeper, kernels=self.fusion is not None)

    def _forward(self, ids: Tensor, layout: attention.Layout, routing: bool) -> tuple[Tensor, Tensor | None]:
        ids = ids[None]
        result = self._up_to_head(
            routing,
            input_ids=ids,
            position_ids=layout.positions[None],
            attention_mask=torch.ones_like(ids, dtype=torch.bool),  # or transformers guesses a packing of its own
            use_cache=False,
            layout=layout,
        )
        if not layout.calls:
            raise attention.Unsupported("it does not use transformers' attention interface")
        return result


@dataclass(frozen=True)
class SuffixForward(PackedForward):
    trunk: SharedPrefixKV

    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        assert not routing
        tokens, spans, rows = self.trunk.branches(transcripts)
        return ForwardOutput(self.run_layout(self._ids(tokens), self._layout(spans, self.trunk.prepend)), rows)

    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        return count_tree_tokens(t.inputs for t in transcripts) - count_tree_tokens(map(shared_prefix, transcripts))


class PaddedForward(Forward):
    """The model's own forward pass, on whole sequences. One with images goes through alone."""

    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        parts, rows, start = [], {}, 0
        for media, indices in self._batches(transcripts):
            ids = _padded([transcripts[index].inputs for index in indices], self.device)
            with self.image_inputs(media, ids.shape[1]) as seen:
                mask = torch.ones_like(ids)
                parts.append(self._up_to_head(routing, input_ids=ids, attention_mask=mask, use_cache=False, **seen))
            for index in indices:
                rows[index], start = start + np.arange(len(transcripts[index].inputs)), start + ids.shape[1]
        if self.vision_cache:
            self.vision_cache.forget_if_trained()
        hidden, routed = zip(*parts, strict=True)
        return ForwardOutput(torch.cat(hidden), [rows[i] for i in sorted(rows)], torch.cat(routed) if routing else None)

    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        return sum(len(at) * max(len(transcripts[i].inputs) for i in at) for _, at in self._batches(transcripts))

    @staticmethod
    def _batches(transcripts: Sequence[Transcript]) -> Iterator[tuple[Media | None, list[int]]]:
        if texts := [index for index, transcript in enumerate(transcripts) if transcript.media is None]:
            yield None, texts
        yield from ((t.media, [index]) for index, t in enumerate(transcripts) if t.media is not None)


class ForkedForward(Forward):
    """The model's own forward pass, with each prompt computed once and its cache handed to all that follows it."""

    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        assert not routing
        parts, rows, start = [], {}, 0
        for (prompt, media), indices in _by_prompt(transcripts).items():
            continuation = Continuation(self, prompt, media, cached=True)
            if not all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in continuation.cache.layers):
                raise attention.Unsupported("its cache holds more than keys and values")
            parts.append(continuation.hidden[0])
            shared, start = start + np.arange(len(prompt)), start + len(prompt)
            tails = [transcripts[index].inputs[len(prompt) :] for index in indices]
            width = max(map(len, tails))
            if width:
                continuation.extend([0] * len(tails), _padded(tails, self.device))
                parts.append(continuation.hidden.flatten(0, 1))
            for index, tail in zip(indices, tails, strict=True):
                rows[index], start = np.concatenate([shared, start + np.arange(len(tail))]), start + width
        return ForwardOutput(torch.cat(parts), [rows[index] for index in sorted(rows)])

    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        return sum(
            len(prompt) + len(indices) * (max(len(transcripts[index].inputs) for index in indices) - len(prompt))
            for (prompt, _), indices in _by_prompt(transcripts).items()
        )


class Continuation:
    """Several continuations of one prompt under the model's own forward pass. The prompt is computed once.

    With `cached` false, for a model whose cache cannot be copied, every token computes its whole sequence again.
    """

    def __init__(self, path: Forward, prompt: Tokens, media: Media | None, cached: bool) -> None:
        self._path, self._media, self._cached = path, media, cached
        accepted = inspect.signature(path.model.forward).parameters
        self._keyword = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        self.cache: Any = None
        self._ids = torch.tensor([prompt], device=path.device)
        self.hidden = self._from_the_start(self._ids)  # [rows, the positions last added, width]

    def extend(self, parents: Sequence[int], tokens: Tensor) -> None:
        """Row i becomes the former row `parents[i]` followed by `tokens[i]`. Rows not named are dropped."""
        rows = self._ids.new_tensor(parents)
        if self._cached and list(parents) != list(range(len(self._ids))):
            self.cache.reorder_cache(rows)
        self._ids = torch.cat([self._ids[rows], tokens], 1)
        self.hidden = self._forward(tokens) if self._cached else self._from_the_start(self._ids)[:, -tokens.shape[1] :]

    def _from_the_start(self, ids: Tensor) -> Tensor:
        parts = []
        for batch in [ids] if self._media is None else ids.split(1):
            with self._path.image_inputs(self._media, ids.shape[1]) as seen:
                parts.append(self._forward(batch, **seen))
        if self._path.vision_cache:
            self._path.vision_cache.forget_if_trained()
        return torch.cat(parts)

    def _forward(self, ids: Tensor, **inputs: Any) -> Tensor:
        if self.cache is not None:
            inputs[self._keyword] = self.cache
        hidden, outputs = self._path.head.run_up_to(self._path.model, input_ids=ids, use_cache=self._cached, **inputs)
        if self._cached:
            self.cache = outputs[self._keyword]
        return hidden


def _padded(sequences: Sequence[Tokens], device: torch.device) -> Tensor:
    """Padding comes last, where a causal model's earlier positions cannot see it."""
    longest = max(sequences, key=len)
    return torch.tensor([s + longest[-1:] * (len(longest) - len(s)) for s in sequences], device=device)


def _by_prompt(transcripts: Sequence[Transcript]) -> dict[tuple[Tokens, Media | None], list[int]]:
    groups: dict[tuple[Tokens, Media | None], list[int]] = {}
    for index, transcript in enumerate(transcripts):
        groups.setdefault((transcript.prompt, transcript.media), []).append(index)
    return groups
