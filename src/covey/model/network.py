"""A loaded model together with the fastest way of running it that proved right."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from covey.errors import InputError
from covey.model.attention import KeyValueStore, Layout
from covey.model.head import Head
from covey.model.layout import Tree
from covey.model.paths import Forked, Packed, Path, Stock
from covey.model.probe import Probe
from covey.model.vision import Eyes, is_multimodal
from covey.records import Prompt, Transcript


@dataclass(frozen=True)
class Needs:
    """What a run asks of the way its model is run."""

    fast: bool = True
    forks: bool = True  # false if the update cannot go through the model's cache
    pictured: Prompt | None = None  # a prompt with images, if there are any
    pictures_kept: int = 1


@dataclass(frozen=True)
class Network:
    path: Path
    dtype: torch.dtype
    why_not_packed: str | None = None
    why_not_cached: str | None = None

    @classmethod
    def of(
        cls, model: Any, tokenizer: Any, device: torch.device, dtype: torch.dtype, needs: Needs = Needs()
    ) -> "Network":
        head = Head.of(model, device)
        special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
        ordinary = [token for token in range(min(len(tokenizer), head.vocabulary, 2000)) if token not in special]
        eyes = Eyes(model, needs.pictures_kept) if is_multimodal(model) else None
        stock = Stock(model, head, device, eyes=eyes)
        probe = Probe(stock, ordinary if len(ordinary) > 1 else [0, 1], dtype, needs.pictured)
        packed = Packed(model, head, device)
        fault: str | None
        if not needs.fast:
            fault = "fast_path is false"
        elif needs.pictured:
            fault = "the prompts have images"
        elif (fault := probe.fault_in_path(packed)) is None:
            return cls(packed, dtype)
        candidates = [stock, replace(stock, head=Head(None, head.vocabulary))]
        for path in [Forked(model, head, device, eyes=eyes)] * (needs.fast and needs.forks) + candidates:
            if (last_fault := probe.fault_in_path(path)) is None:
                return cls(path, dtype, fault, probe.fault_in_cache(path))
        raise InputError(f"model: {type(model).__name__} is not causal: when later tokens are added, {last_fault}.")

    @property
    def model(self) -> Any:
        return self.path.model

    @property
    def device(self) -> torch.device:
        return self.path.device

    def describe(self) -> str:
        if self.why_not_packed is None:
            return "fast: shared prefixes, no padding; matches the stock forward pass"
        shared = " with each prompt once" if isinstance(self.path, Forked) else ""
        text = f"stock forward pass{shared}, because {self.why_not_packed}"
        return f"{text}; sampling without a cache, because {self.why_not_cached}" if self.why_not_cached else text

    @torch.no_grad()
    def check_routers(self) -> None:
        with self.path.running():
            self.path.score([Transcript.of([0], [0], [0.0])], temperature=1, routing=True)

    def cache_bytes_per_token(self) -> int:
        """Measured on one token, since latent attention and mixed layers defeat any formula."""
        assert isinstance(self.path, Packed)
        store = KeyValueStore(1)
        with torch.no_grad(), self.path.running():
            self.path.forward([0], Layout(Tree.of([(0,)]).spans, self.device, store))
        return sum(tensor.nbytes for layer in store.layers for tensor in layer)

    def activation_bytes_per_token(self) -> int:
        """What the backward pass keeps for each token, measured on a short sequence."""
        count, saved = 16, {}
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), self.path.running(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            self.path.run([Transcript.of([0], [0] * count, [0.0] * count)])
        return sum(size for address, size in saved.items() if address not in weights) // count
