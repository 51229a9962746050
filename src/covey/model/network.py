"""A loaded model together with the fastest way of running it that proved right."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from covey.errors import InputError
from covey.model.attention import KeyValueStore, Layout
from covey.model.head import Head
from covey.model.layout import Tree
from covey.model.paths import Packed, Path, Stock
from covey.model.probe import Probe


@dataclass(frozen=True)
class Network:
    path: Path
    dtype: torch.dtype
    why_not_packed: str | None = None
    why_not_cached: str | None = None

    @classmethod
    def of(cls, model: Any, tokenizer: Any, device: torch.device, dtype: torch.dtype, fast: bool = True) -> "Network":
        head = Head.of(model, device)
        special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
        ordinary = [token for token in range(min(len(tokenizer), head.vocabulary, 2000)) if token not in special]
        probe = Probe(model, ordinary if len(ordinary) > 1 else [0, 1], device, dtype)
        packed = Packed(model, head, device)
        fault = probe.fault_in_path(packed) if fast else "fast_path is false"
        if fault is None:
            return cls(packed, dtype)
        for stock in (Stock(model, head, device), Stock(model, Head(None, head.vocabulary), device)):
            if (stock_fault := probe.fault_in_path(stock)) is None:
                return cls(stock, dtype, fault, probe.fault_in_cache(stock))
        raise InputError(f"model: {type(model).__name__} is not causal: when later tokens are added, {stock_fault}.")

    @property
    def model(self) -> Any:
        return self.path.model

    @property
    def device(self) -> torch.device:
        return self.path.device

    def describe(self) -> str:
        if self.why_not_packed is None:
            return "fast: shared prefixes, no padding; matches the stock forward pass"
        text = f"stock forward pass, because {self.why_not_packed}"
        return f"{text}; sampling without a cache, because {self.why_not_cached}" if self.why_not_cached else text

    def frozen_copy(self) -> "Network":
        model = copy.deepcopy(self.model).requires_grad_(False)
        head = replace(self.path.head, layer=self.path.head.layer and model.get_output_embeddings())
        return replace(self, path=replace(self.path, model=model, head=head))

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
            self.path.hidden([(0,) * count])
        return sum(size for address, size in saved.items() if address not in weights) // count
