"""Chooses the fastest way of running a model that passes the parity check."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from covey.errors import InputError
from covey.kernels.cpu.library import why_unavailable
from covey.kernels.cuda import checks
from covey.kernels.fusion import Fusion
from covey.kernels.kv_cache import KVCache
from covey.kernels.spans import PrefixTree
from covey.model.decode import has_user_hooks
from covey.model.forward import ForkedForward, Forward, PackedForward, PaddedForward
from covey.model.head import LMHead
from covey.model.parity import ParityCheck
from covey.model.vision import VisionCache
from covey.records import Prompt, Transcript


@dataclass(frozen=True)
class RunnerOptions:
    """A run's requirements for how its model is run."""

    fast_path: bool = True
    fork_cache: bool = True  # false if the update cannot go through the model's cache
    image_prompt: Prompt | None = None  # a prompt with images, if there are any
    vision_cache_size: int = 1
    decodes: bool = True  # false if the built-in engine will not sample from it


@dataclass(frozen=True)
class ModelRunner:
    """A model's forward, with the reason why each faster option is not used."""

    forward: Forward
    why_not_packed: str | None = None
    why_not_cached: str | None = None
    why_not_fused: str | None = None
    why_not_paged: str | None = None  # decoding in fixed shapes, which graphs need
    why_not_graphs: str | None = None
    graphs: bool = False  # whether decode steps are replayed
    multi_step: bool = False  # whether to make several decode steps before the host reads their tokens

    @classmethod
    def build(
        cls,
        model: Any,
        tokenizer: Any,
        device: torch.device,
        dtype: torch.dtype,
        options: RunnerOptions = RunnerOptions(),
    ) -> "ModelRunner":
        """Tries the forwards from the fastest down, and takes the first that matches the stock forward pass."""
        head = LMHead.from_model(model, device)
        special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
        ordinary = [token for token in range(min(len(tokenizer), head.vocab_size, 2000)) if token not in special]
        has_tower = getattr(model.config, "vision_config", None) is not None
        vision_cache = VisionCache(model, options.vision_cache_size) if has_tower else None
        padded = PaddedForward(model, head, device, vision_cache=vision_cache)
        parity = ParityCheck(padded, ordinary if len(ordinary) > 1 else [0, 1], dtype, options.image_prompt)

        stock: list[Forward] = [padded, replace(padded, head=LMHead(None, head.vocab_size))]
        if options.fast_path and options.fork_cache:
            stock.insert(0, ForkedForward(model, head, device, vision_cache=vision_cache))
        # A model's usual attention may leave out something that its eager attention has, such as a soft cap.
        candidates = [replace(forward, attention=name) for forward in stock for name in (None, "eager")]
        why_not_packed = None
        if not options.fast_path:
            why_not_packed = "fast_path is false"
        elif options.image_prompt:
            why_not_packed = "the prompts have images"
        else:
            candidates.insert(0, PackedForward(model, head, device, vision_cache=vision_cache))

        head.check_kernel()
        fusion = Fusion.from_model(model) if options.fast_path else None
        for unfused in candidates:
            if fault := parity.check_forward(unfused):
                why_not_packed = why_not_packed or fault
                continue
            fused = replace(unfused, fusion=fusion)
            why_not_fused = parity.check_forward(fused) if fusion else None
            forward = unfused if why_not_fused else fused
            if not forward.packed:
                return cls(forward, why_not_packed, parity.check_cache(forward), why_not_fused)
            if not options.decodes:
                return cls(forward, why_not_fused=why_not_fused)
            why_not_graphs = "it has forward hooks" if has_user_hooks(model) else None
            why_not_graphs = why_not_graphs or parity.check_decode(forward.packed, graphs=True)
            why_not_paged = why_not_graphs and parity.check_decode(forward.packed, graphs=False)
            decoding = {"why_not_paged": why_not_paged, "why_not_graphs": why_not_graphs}
            multi_step, graphs = device.type == "cuda", why_not_graphs is None
            return cls(forward, why_not_fused=why_not_fused, **decoding, graphs=graphs, multi_step=multi_step)
        raise InputError(f"model: {type(model).__name__} is not causal: when later tokens are added, {fault}.")

    @property
    def model(self) -> Any:
        return self.forward.model

    @property
    def device(self) -> torch.device:
        return self.forward.device

    def describe(self) -> str:
        """Says in one line which forward is used, and why any faster option is not."""
        graphs = "CUDA graphs" if self.device.type == "cuda" else "replayed decode steps"
        features = "shared prefixes, no padding" + (f", {graphs}" if self.graphs else "")
        text = f"fast: {features}; matches the stock forward pass"
        if self.why_not_packed:
            shared = " with each prompt once" if isinstance(self.forward, ForkedForward) else ""
            text = f"stock forward pass{shared}, because {self.why_not_packed}"
        reasons = {
            "sampling without a cache": self.why_not_cached,
            "without fused layers": self.why_not_fused,
            f"without {graphs}": self.why_not_graphs,
            **{f"without the Triton kernel for {name}": why for name, why in checks.dropped.items()},
            "without the CPU kernels": self.forward.fusion and self.device.type == "cpu" and why_unavailable(),
        }
        return "; ".join([text, *(f"{what}, because {why}" for what, why in reasons.items() if why)])

    @torch.no_grad()
    def check_routers(self) -> None:
        """Raises `InputError` if the model reports no router logits."""
        with self.forward.activate():
            self.forward.compute_logprobs([Transcript.from_completion([0], [0], [0.0])], temperature=1, routing=True)

    def cache_bytes_per_token(self) -> int:
        """Measures the KV cache of one token. Latent attention and mixed layers rule out a formula."""
        assert self.forward.packed
        cache = KVCache(1)
        with torch.no_grad(), self.forward.activate():
            self.forward.packed.run_spans([0], PrefixTree.build([(0,)]).spans, cache)
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)

    def activation_bytes_per_token(self) -> int:
        """Measures what a token saves for the backward pass. Subtracting two lengths leaves the weights out."""
        return (self._measure_saved_bytes(24) - self._measure_saved_bytes(8)) // 16

    def _measure_saved_bytes(self, length: int) -> int:
        saved = {}

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), self.forward.activate(), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            self.forward.run([Transcript.from_completion([0], [0] * length, [0.0] * length)])
        return sum(saved.values())
