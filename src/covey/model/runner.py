"""A loaded model together with the fastest way of running it that proved right."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from covey.errors import InputError
from covey.kernels.cpu.library import why_absent
from covey.kernels.fusion import Fusion
from covey.kernels.spans import PrefixTree
from covey.model.attention import KVCache
from covey.model.forward import ForkedForward, Forward, PackedForward, PaddedForward
from covey.model.head import LMHead
from covey.model.parity import ParityCheck
from covey.model.vision import VisionCache, is_multimodal
from covey.records import Prompt, Transcript


@dataclass(frozen=True)
class RunnerOptions:
    """What a run asks of the way its model is run."""

    fast_path: bool = True
    fork_cache: bool = True  # false if the update cannot go through the model's cache
    image_prompt: Prompt | None = None  # a prompt with images, if there are any
    vision_cache_size: int = 1


@dataclass(frozen=True)
class ModelRunner:
    forward: Forward
    dtype: torch.dtype
    why_not_packed: str | None = None
    why_not_cached: str | None = None
    why_not_fused: str | None = None
    why_not_graphs: str | None = None
    cuda_graphs: bool = False  # whether to decode in fixed shapes

    @classmethod
    def build(
        cls,
        model: Any,
        tokenizer: Any,
        device: torch.device,
        dtype: torch.dtype,
        needs: RunnerOptions = RunnerOptions(),
    ) -> "ModelRunner":
        head = LMHead.from_model(model, device)
        special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
        ordinary = [token for token in range(min(len(tokenizer), head.vocab_size, 2000)) if token not in special]
        eyes = VisionCache(model, needs.vision_cache_size) if is_multimodal(model) else None
        stock = PaddedForward(model, head, device, vision_cache=eyes)
        probe = ParityCheck(stock, ordinary if len(ordinary) > 1 else [0, 1], dtype, needs.image_prompt)
        return cls._fastest(probe, stock, dtype, needs)

    @classmethod
    def _fastest(
        cls, probe: ParityCheck, stock: PaddedForward, dtype: torch.dtype, needs: RunnerOptions
    ) -> "ModelRunner":
        shared = {"model": stock.model, "head": stock.head, "device": stock.device, "vision_cache": stock.vision_cache}
        fusion = Fusion.from_model(stock.model) if needs.fast_path else None
        why_not_packed = (
            "fast_path is false" if not needs.fast_path else "the prompts have images" if needs.image_prompt else None
        )
        fallbacks: list[Forward] = [ForkedForward(**shared)] if needs.fast_path and needs.fork_cache else []
        fallbacks += [stock, replace(stock, head=LMHead(None, stock.head.vocab_size))]
        candidates: list[Forward] = [] if why_not_packed else [PackedForward(**shared)]
        candidates += [replace(path, is_eager=is_eager) for path in fallbacks for is_eager in (False, True)]
        for plain in candidates:
            if fault := probe.check_forward(plain):
                why_not_packed = why_not_packed or fault
                continue
            fused = replace(plain, fusion=fusion)
            why_not_fused = probe.check_forward(fused) if fusion else None
            path = plain if why_not_fused else fused
            if not isinstance(path, PackedForward):
                return cls(path, dtype, why_not_packed, probe.check_cache(path), why_not_fused)
            why_not_bursts = probe.check_paged_decode(path) if path.device.type == "cuda" else None
            bursts = path.device.type == "cuda" and why_not_bursts is None
            return cls(path, dtype, why_not_fused=why_not_fused, why_not_graphs=why_not_bursts, cuda_graphs=bursts)
        raise InputError(f"model: {type(stock.model).__name__} is not causal: when later tokens are added, {fault}.")

    @property
    def model(self) -> Any:
        return self.forward.model

    @property
    def device(self) -> torch.device:
        return self.forward.device

    def describe(self) -> str:
        text = "fast: shared prefixes, no padding; matches the stock forward pass"
        if self.why_not_packed:
            shared = " with each prompt once" if isinstance(self.forward, ForkedForward) else ""
            text = f"stock forward pass{shared}, because {self.why_not_packed}"
        lacking = {
            "sampling without a cache": self.why_not_cached,
            "without fused layers": self.why_not_fused,
            "without CUDA graphs": self.why_not_graphs,
            "without the CPU kernels": self.forward.fusion and self.device.type == "cpu" and why_absent(),
        }
        return "; ".join([text, *(f"{what}, because {why}" for what, why in lacking.items() if why)])

    @torch.no_grad()
    def check_routers(self) -> None:
        with self.forward.activate():
            self.forward.compute_logprobs([Transcript.from_completion([0], [0], [0.0])], temperature=1, routing=True)

    def cache_bytes_per_token(self) -> int:
        """Measured on one token, since latent attention and mixed layers defeat any formula."""
        assert isinstance(self.forward, PackedForward)
        store = KVCache(1)
        with torch.no_grad(), self.forward.activate():
            self.forward.run_spans([0], PrefixTree.build([(0,)]).spans, store)
        return sum(tensor.nbytes for layer in store.layers for tensor in layer)

    def activation_bytes_per_token(self) -> int:
        """What the backward pass keeps for each token. Comparing two short sequences leaves the weights out."""
        return (self._kept_bytes(24) - self._kept_bytes(8)) // 16

    def _kept_bytes(self, count: int) -> int:
        saved = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), self.forward.activate(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            self.forward.run([Transcript.from_completion([0], [0] * count, [0.0] * count)])
        return sum(saved.values())
