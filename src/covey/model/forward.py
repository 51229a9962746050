"""The ways of running a model over transcripts: the packed forward, and the stock ones that it falls back on."""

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

from covey.errors import InputError
from covey.kernels.fusion import Fusion
from covey.kernels.kv_cache import KVCache
from covey.kernels.patching import MODEL_LOCK, patch_attention
from covey.kernels.spans import Indices, PrefixTree, Span, Tokens, count_tree_tokens
from covey.model.attention import ATTENTION_NAME, KVHook, Layout, SpanLayout, Unsupported
from covey.model.checkpointing import Checkpointing
from covey.model.head import LMHead, LogprobOutput
from covey.model.shared_prefix import SharedPrefixKV, group_indices, shared_prefix
from covey.model.teacher_logits import TeacherTargets
from covey.model.vision import VisionCache
from covey.records import Media, Transcript


class ForwardOutput(NamedTuple):
    """The result of running a model up to its output layer."""

    hidden: Tensor  # [tokens, hidden], the output layer's inputs
    indices: list[Indices]  # for each transcript, the index in `hidden` of each of its input tokens
    router_logits: Tensor | None = None  # [tokens, layers, experts], if asked for


@dataclass(frozen=True)
class Forward(ABC):
    """A way of running a model over transcripts. Subclasses differ in how they lay the tokens out."""

    model: Any
    head: LMHead
    device: torch.device
    vision_cache: VisionCache | None = field(default=None, kw_only=True)
    fusion: Fusion | None = field(default=None, kw_only=True)  # None: no kernel of covey's own is used
    attention: str | None = field(default=None, kw_only=True)  # replaces the model's own attention function
    checkpointing: Checkpointing | None = field(default=None, kw_only=True)

    @property
    def packed(self) -> "PackedForward | None":
        """This forward if it packs sequences, and so can use a `KVCache` and share prefixes. Otherwise None."""
        return self if isinstance(self, PackedForward) else None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Takes the model lock and applies this forward's patches. Hold it around a forward and its backward pass."""
        attention = patch_attention(self.model, self.attention) if self.attention else nullcontext()
        # CUDA's current device is a thread's own and starts at 0. Streams, graphs and Triton kernels follow it.
        device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with MODEL_LOCK, device, self.fusion.applied() if self.fusion else nullcontext(), attention:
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
        """Computes the log-probs [sampled tokens] of all transcripts in order. Each option fills one more field."""
        with self.checkpointing.applied(self.count_tokens(transcripts)) if self.checkpointing else nullcontext():
            hidden, indices, router_logits = self.run(transcripts, routing)
        sampled = [np.array(transcript.sampled, np.int64) for transcript in transcripts]
        sources = np.concatenate([index[at - 1] for index, at in zip(indices, sampled, strict=True)])
        targets = np.concatenate([np.array(t.tokens)[at] for t, at in zip(transcripts, sampled, strict=True)])
        per_token = [t.temperatures or [temperature] * len(at) for t, at in zip(transcripts, sampled, strict=True)]
        if against:
            columns = sources, targets, np.concatenate(per_token, dtype=np.float32)
            rows, ids, temperatures = (torch.from_numpy(column).to(self.device) for column in columns)
            output = against.compute_logprobs(self.head, hidden.index_select(0, rows), ids, temperatures, temperature)
        elif any(transcript.temperatures for transcript in transcripts):
            output = self.head.compute_mixed_logprobs(hidden, sources, targets, np.concatenate(per_token), entropy)
        else:
            output = self.head.compute_logprobs(hidden, sources, targets, temperature, entropy)
        if states:
            output = output._replace(hidden=hidden[torch.from_numpy(sources).to(self.device)])
        if router_logits is not None:
            output = output._replace(router_loss=self._compute_router_loss(router_logits, indices))
        return output

    @abstractmethod
    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        """Runs the model up to its output layer. With `routing`, it also returns the routers' logits."""

    @abstractmethod
    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        """Counts the tokens that `run` would compute, padding included."""

    def image_inputs(self, media: Media | None, length: int) -> AbstractContextManager[dict[str, Any]]:
        """Yields the model's keyword arguments for the images that open one sequence of `length` tokens."""
        return nullcontext({}) if self.vision_cache is None else self.vision_cache.inputs(media, length)

    def _run_model(self, routing: bool, **inputs: Any) -> tuple[Tensor, Tensor | None]:
        """Returns hidden states [tokens, hidden] and, with `routing`, router logits [tokens, layers, experts]."""
        if not routing:
            return self.head.run_backbone(self.model, **inputs)[0].flatten(0, 1), None
        hidden, outputs = self.head.run_backbone(self.model, **inputs, output_router_logits=True)
        if not (layers := [layer for layer in outputs.get("router_logits") or () if isinstance(layer, Tensor)]):
            raise InputError("objective.router_loss: this model reports no router logits. Leave the setting out.")
        return hidden.flatten(0, 1), torch.stack([layer.reshape(hidden.shape[:2].numel(), -1) for layer in layers], 1)

    def _compute_router_loss(self, logits: Tensor, indices: Sequence[Indices]) -> Tensor:
        """Computes transformers' load-balancing loss [transcripts] from `logits` [tokens, layers, experts]."""
        probs = logits.float().softmax(-1)
        chosen = probs.topk(self.model.config.get_text_config().num_experts_per_tok).indices
        load, mean_probs = torch.zeros_like(probs).scatter_(-1, chosen, 1).mean(1), probs.mean(1)
        rows = [torch.from_numpy(index).to(logits.device) for index in indices]
        return torch.stack([load[at].mean(0) @ mean_probs[at].mean(0) for at in rows]) * logits.shape[-1]


@dataclass(frozen=True)
class PackedForward(Forward):
    """The fast path: it packs sequences end to end, with no padding and each distinct prefix once."""

    attention: str | None = field(default=ATTENTION_NAME, kw_only=True)

    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        tree = PrefixTree.build([transcript.inputs for transcript in transcripts])
        hidden, router_logits = self._forward(*self._prepare(tree.tokens, tree.spans, None), routing)
        return ForwardOutput(hidden, tree.indices, router_logits)

    def run_spans(self, tokens: Sequence[int], spans: Sequence[Span], cache: KVCache) -> Tensor:
        """Runs a prefill or a decode step, and writes its keys and values to `cache`. Returns [tokens, hidden]."""
        slots = torch.from_numpy(np.concatenate([span.own_slots for span in spans])).to(self.device)
        return self.run_layout(*self._prepare(tokens, spans, partial(cache.write, slots)))

    def run_layout(self, ids: Tensor, layout: Layout) -> Tensor:
        """Runs `ids` [tokens], which attend as `layout` says. Returns [tokens, hidden]."""
        return self._forward(ids, layout, routing=False)[0]

    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        return count_tree_tokens(transcript.inputs for transcript in transcripts)

    @contextmanager
    def share_prefixes(self, transcripts: Sequence[Transcript]) -> Iterator["SuffixForward"]:
        """Runs the prompts once, and yields a forward that reuses them. Their backward pass runs on leaving."""
        prefixes = SharedPrefixKV(transcripts)
        self.run_layout(*self._prepare(prefixes.tree.tokens, prefixes.tree.spans, prefixes.record))
        yield SuffixForward(self.model, self.head, self.device, prefixes, fusion=self.fusion)
        prefixes.backward()

    def _prepare(self, tokens: Sequence[int], spans: Sequence[Span], kv_hook: KVHook | None) -> tuple[Tensor, Layout]:
        ids = torch.tensor(tokens, device=self.device)
        return ids, SpanLayout(spans, self.device, kv_hook, use_kernels=self.fusion is not None)

    def _forward(self, ids: Tensor, layout: Layout, routing: bool) -> tuple[Tensor, Tensor | None]:
        """Calls `_run_model` on `ids` [tokens] as a batch of one."""
        ids, positions = ids[None], layout.positions[None]
        mask = torch.ones_like(ids, dtype=torch.bool)  # without one, transformers guesses a packing of its own
        output = self._run_model(
            routing, input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False, layout=layout
        )
        if not layout.calls:
            raise Unsupported("it does not use transformers' attention interface")
        return output


@dataclass(frozen=True)
class SuffixForward(PackedForward):
    """A packed forward that computes only what follows the prompts in `prefixes`."""

    prefixes: SharedPrefixKV

    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        assert not routing
        tree = self.prefixes.pack_suffixes(transcripts)
        hidden = self.run_layout(*self._prepare(tree.tokens, tree.spans, self.prefixes.prepend))
        return ForwardOutput(hidden, tree.indices)

    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        return super().count_tokens(transcripts) - count_tree_tokens(map(shared_prefix, transcripts))


class PaddedForward(Forward):
    """The model's stock forward pass on whole, right-padded sequences. A sequence with images runs alone."""

    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        parts, indices, start = [], {}, 0
        for media, members in self._split_batches(transcripts):
            ids = _pad([transcripts[member].inputs for member in members], self.device)
            with self.image_inputs(media, ids.shape[1]) as images:
                mask = torch.ones_like(ids)
                parts.append(self._run_model(routing, input_ids=ids, attention_mask=mask, use_cache=False, **images))
            for member in members:
                indices[member] = start + np.arange(len(transcripts[member].inputs))
                start += ids.shape[1]
        if self.vision_cache:
            self.vision_cache.clear_if_trained()
        hidden, logits = zip(*parts, strict=True)
        router_logits = torch.cat(logits) if routing else None
        return ForwardOutput(torch.cat(hidden), [indices[member] for member in sorted(indices)], router_logits)

    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        return sum(len(at) * max(len(transcripts[i].inputs) for i in at) for _, at in self._split_batches(transcripts))

    @staticmethod
    def _split_batches(transcripts: Sequence[Transcript]) -> Iterator[tuple[Media | None, list[int]]]:
        if texts := [index for index, transcript in enumerate(transcripts) if transcript.media is None]:
            yield None, texts
        yield from ((t.media, [index]) for index, t in enumerate(transcripts) if t.media is not None)


class ForkedForward(Forward):
    """The model's stock forward pass, with each prompt computed once and its cache copied for each completion."""

    def run(self, transcripts: Sequence[Transcript], routing: bool = False) -> ForwardOutput:
        assert not routing
        parts, indices, start = [], {}, 0
        for (prompt, media), members in group_indices((t.prompt, t.media) for t in transcripts).items():
            continuation = Continuation(self, prompt, media, cached=True)
            if not all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in continuation.cache.layers):
                raise Unsupported("its cache holds more than keys and values")
            parts.append(continuation.hidden[0])
            prompt_indices = start + np.arange(len(prompt))
            start += len(prompt)
            suffixes = [transcripts[member].inputs[len(prompt) :] for member in members]
            if longest := max(map(len, suffixes)):
                continuation.extend([0] * len(suffixes), _pad(suffixes, self.device))
                parts.append(continuation.hidden.flatten(0, 1))
            for member, suffix in zip(members, suffixes, strict=True):
                indices[member] = np.concatenate([prompt_indices, start + np.arange(len(suffix))])
                start += longest
        return ForwardOutput(torch.cat(parts), [indices[member] for member in sorted(indices)])

    def count_tokens(self, transcripts: Sequence[Transcript]) -> int:
        return sum(
            len(prompt) + len(members) * (max(len(transcripts[member].inputs) for member in members) - len(prompt))
            for (prompt, _), members in group_indices((t.prompt, t.media) for t in transcripts).items()
        )


class Continuation:
    """A batch of sequences that continue one prompt, under the model's stock forward pass and its own cache.

    With `cached` false, for a model whose cache cannot be copied, every token computes its whole sequence again.
    """

    def __init__(self, forward: Forward, prompt: Tokens, media: Media | None, cached: bool) -> None:
        self._forward, self._media, self._cached = forward, media, cached
        accepted = inspect.signature(forward.model.forward).parameters
        self._cache_key = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        self.cache: Any = None
        self._ids = torch.tensor([prompt], device=forward.device)
        self.hidden = self._run_whole()  # [batch, the tokens last added, hidden]

    def extend(self, parents: Sequence[int], tokens: Tensor) -> None:
        """Makes sequence i the former `parents[i]` followed by row i of `tokens` [batch, new]. Others are dropped."""
        order = self._ids.new_tensor(parents)
        if self._cached and list(parents) != list(range(len(self._ids))):
            self.cache.reorder_cache(order)
        self._ids = torch.cat([self._ids[order], tokens], 1)
        self.hidden = self._run(tokens) if self._cached else self._run_whole()[:, -tokens.shape[1] :]

    def _run_whole(self) -> Tensor:
        """Runs every sequence from its first token. Returns [batch, length, hidden]."""
        parts = []
        for ids in [self._ids] if self._media is None else self._ids.split(1):
            with self._forward.image_inputs(self._media, ids.shape[1]) as images:
                parts.append(self._run(ids, **images))
        if self._forward.vision_cache:
            self._forward.vision_cache.clear_if_trained()
        return torch.cat(parts)

    def _run(self, ids: Tensor, **inputs: Any) -> Tensor:
        """Runs `ids` [batch, new] after those in the cache. Returns [batch, new, hidden]."""
        if self.cache is not None:
            inputs[self._cache_key] = self.cache
        forward = self._forward
        hidden, outputs = forward.head.run_backbone(forward.model, input_ids=ids, use_cache=self._cached, **inputs)
        if self._cached:
            self.cache = outputs[self._cache_key]
        return hidden


def _pad(sequences: Sequence[Tokens], device: torch.device) -> Tensor:
    """Pads on the right, where a causal model's earlier tokens cannot see it. Returns [sequences, longest]."""
    longest = max(sequences, key=len)
    return torch.tensor([s + longest[-1:] * (len(longest) - len(s)) for s in sequences], device=device)
