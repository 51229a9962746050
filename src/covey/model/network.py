"""A loaded model together with the fastest way of running it that proved right."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from covey.errors import InputError
from covey.model.attention import KeyValueStore
from covey.model.fusion import Fusion
from covey.model.head import Head
from covey.model.layout import Tree
from covey.model.native.library import why_absent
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
    why_not_fused: str | None = None
    why_not_bursts: str | None = None
    bursts: bool = False  # whether to decode in fixed shapes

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
        return cls._fastest(probe, stock, dtype, needs)

    @classmethod
    def _fastest(cls, probe: Probe, stock: Stock, dtype: torch.dtype, needs: Needs) -> "Network":
        shared = {"model": stock.model, "head": stock.head, "device": stock.device, "eyes": stock.eyes}
        fusion = Fusion.of(stock.model) if needs.fast else None
        why_not_packed = (
            "fast_path is false" if not needs.fast else "the prompts have images" if needs.pictured else None
        )
        fallbacks: list[Path] = [Forked(**shared)] if needs.fast and needs.forks else []
        fallbacks += [stock, replace(stock, head=Head(None, stock.head.vocabulary))]
        candidates: list[Path] = [] if why_not_packed else [Packed(**shared)]
        candidates += [replace(path, is_eager=is_eager) for path in fallbacks for is_eager in (False, True)]
        for plain in candidates:
            if fault := probe.fault_in_path(plain):
                why_not_packed = why_not_packed or fault
                continue
            fused = replace(plain, fusion=fusion)
            why_not_fused = probe.fault_in_path(fused) if fusion else None
            path = plain if why_not_fused else fused
            if not isinstance(path, Packed):
                return cls(path, dtype, why_not_packed, probe.fault_in_cache(path), why_not_fused)
            why_not_bursts = probe.fault_in_table(path) if path.device.type == "cuda" else None
            bursts = path.device.type == "cuda" and why_not_bursts is None
            return cls(path, dtype, why_not_fused=why_not_fused, why_not_bursts=why_not_bursts, bursts=bursts)
        raise InputError(f"model: {type(stock.model).__name__} is not causal: when later tokens are added, {fault}.")

    @property
    def model(self) -> Any:
        return self.path.model

    @property
    def device(self) -> torch.device:
        return self.path.device

    def describe(self) -> str:
        text = "fast: shared prefixes, no padding; matches the stock forward pass"
        if self.why_not_packed:
            shared = " with each prompt once" if isinstance(self.path, Forked) else ""
            text = f"stock forward pass{shared}, because {self.why_not_packed}"
        lacking = {
            "sampling without a cache": self.why_not_cached,
            "without fused layers": self.why_not_fused,
            "without CUDA graphs": self.why_not_bursts,
            "without the CPU kernels": self.path.fusion and self.device.type == "cpu" and why_absent(),
        }
        return "; ".join([text, *(f"{what}, because {why}" for what, why in lacking.items() if why)])

    @torch.no_grad()
    def check_routers(self) -> None:
        with self.path.running():
            self.path.score([Transcript.of([0], [0], [0.0])], temperature=1, routing=True)

    def cache_bytes_per_token(self) -> int:
        """Measured on one token, since latent attention and mixed layers defeat any formula."""
        assert isinstance(self.path, Packed)
        store = KeyValueStore(1)
        with torch.no_grad(), self.path.running():
            self.path.feed([0], Tree.of([(0,)]).spans, store)
        return sum(tensor.nbytes for layer in store.layers for tensor in layer)

    def activation_bytes_per_token(self) -> int:
        """What the backward pass keeps for each token. Comparing two short sequences leaves the weights out."""
        return (self._kept_bytes(24) - self._kept_bytes(8)) // 16

    def _kept_bytes(self, count: int) -> int:
        saved = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), self.path.running(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            self.path.run([Transcript.of([0], [0] * count, [0.0] * count)])
        return sum(saved.values())
