"""The output layer, run apart from the rest of the model and a few positions at a time."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from covey.kernels.patching import ForwardPatches, patch_forwards
from covey.kernels.softmax import pick
from covey.kernels.spans import Indices
from covey.model.hardware import bfloat16_is_fast

_LOGITS_PER_CHUNK = {"cuda": 2**27, "mps": 2**24, "cpu": 2**24}
KEPT_CHUNKS = 4  # later chunks are computed again in the backward pass, so that memory stops growing
_VOCABULARY_BLOCK = 2048  # rows of the weight that are multiplied at a time, so that temporaries stay in the cache


class LogprobOutput(NamedTuple):
    logprobs: Tensor  # per sampled token
    entropies: Tensor | None = None
    router_loss: Tensor | None = None  # of the routers, per transcript
    hidden: Tensor | None = None  # the output layer's inputs
    divergence: Tensor | None = None  # from a teacher


@dataclass(frozen=True)
class LMHead:
    """A model's output layer. Its logits are float32, and are never rounded to bfloat16 on the way.

    They are `cap * tanh(scale * layer(hidden) / cap)`. Without a layer, the model's whole logits stand in.
    """

    layer: nn.Module | None
    vocab_size: int
    scale: float = 1.0
    cap: float | None = None
    chunk_size: int | None = None  # positions whose logits are held at once; None suits the device

    @classmethod
    def from_model(cls, model: Any, device: torch.device) -> "LMHead":
        """Finds what the model does after its output layer, by putting known values in that layer's place."""
        inputs = {"input_ids": torch.zeros(1, 1, dtype=torch.long, device=device), "use_cache": False}
        with torch.no_grad():
            vocabulary = model(**inputs).logits.shape[-1]
            layer = model.get_output_embeddings()
            if layer is None:
                return cls(None, vocabulary)
            tiny, huge = 2.0**-12, 2.0**24
            known = torch.linspace(-200, 200, vocabulary, device=device)
            known[:2] = known.new_tensor([tiny, huge])
            with patch_forwards({layer: lambda _: known.clone().view(1, 1, -1)}):
                seen = model(**inputs).logits.flatten().float()
        scale, top = seen[0].item() / tiny, seen[1].item()
        head = cls(layer, vocabulary, scale, top if top < scale * huge / 2 else None)
        fits = seen.shape == known.shape and torch.allclose(head._after_layer(known), seen, rtol=1e-5, atol=1e-6)
        return head if fits else cls(None, vocabulary)

    def run_up_to(self, model: Any, **inputs: Any) -> tuple[Tensor, Any]:
        """Runs the model without its output layer. Gives that layer's input, and the model's other outputs."""
        if self.layer is None:
            with patch_forwards(self._float32_forwards(model.get_output_embeddings())):
                outputs = model(**inputs)
            return outputs.logits, outputs
        taken: list[Tensor] = []

        def take(hidden: Tensor) -> Tensor:
            taken.append(hidden)
            return hidden.detach()[..., :1].clone()

        with patch_forwards({self.layer: take}):
            outputs = model(**inputs)
        return taken[0], outputs

    def logits(self, hidden: Tensor) -> Tensor:
        if self.layer is None:
            return hidden.float()
        with patch_forwards(self._float32_forwards(self.layer)):
            return self._after_layer(self.layer(hidden).float())

    def score_mixed(
        self, hidden: Tensor, sources: Indices, targets: Indices, each: np.ndarray, entropy: bool
    ) -> LogprobOutput:
        """As `score`, with a temperature for each target."""
        places = {float(temperature): np.flatnonzero(each == temperature) for temperature in np.unique(each)}
        parts = [self.compute_logprobs(hidden, sources[at], targets[at], heat, entropy) for heat, at in places.items()]
        order = _on(hidden, np.concatenate(list(places.values())).argsort())
        logprobs, entropies, *_ = zip(*parts, strict=True)
        return LogprobOutput(torch.cat(logprobs)[order], torch.cat(entropies)[order] if entropy else None)

    def compute_logprobs(
        self, hidden: Tensor, sources: Indices, targets: Indices, temperature: float, entropy: bool
    ) -> LogprobOutput:
        """The log-prob of each target token, as predicted from its source row of `hidden`."""
        pairs, pair = np.unique(sources * self.vocab_size + targets, return_inverse=True)
        rows, source = np.unique(pairs // self.vocab_size, return_inverse=True)
        height, kept = self.chunk_size_on(hidden.device), 0 if self.chunk_size else KEPT_CHUNKS
        counts = np.bincount(source // height).tolist()
        chunks = zip(
            hidden.index_select(0, _on(hidden, rows)).split(height),
            _on(hidden, source % height).split(counts),
            _on(hidden, pairs % self.vocab_size).split(counts),
            strict=True,
        )
        back = _on(hidden, pair)  # before the work is queued: a copy to the device waits for all that went before
        scores = [
            self._score_chunk(*chunk, temperature, entropy)
            if index < kept or not torch.is_grad_enabled()
            else checkpoint(self._score_chunk, *chunk, temperature, entropy, use_reentrant=False)
            for index, chunk in enumerate(chunks)
        ]
        logprobs, entropies, *_ = zip(*scores, strict=True)
        return LogprobOutput(torch.cat(logprobs).index_select(0, back), torch.cat(entropies)[back] if entropy else None)

    def chunk_size_on(self, device: torch.device) -> int:
        return self.chunk_size or max(1, _LOGITS_PER_CHUNK[device.type] // self.vocab_size)

    def working_bytes(self, device: torch.device, positions: int) -> int:
        """The most that `score` and its backward pass hold at once."""
        logits = positions * self.vocab_size
        chunked = min(logits, _LOGITS_PER_CHUNK[device.type] * (KEPT_CHUNKS + 1))
        rounded_gradient = 2 * min(logits, _LOGITS_PER_CHUNK[device.type])  # of one chunk, for a bfloat16 model
        return 4 * (chunked + 2 * logits * (self.layer is None)) + rounded_gradient

    def _score_chunk(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> LogprobOutput:
        logits = self.logits(hidden)
        is_ours = type(self.layer) is nn.Linear and not self.layer._forward_hooks  # or something else may keep them
        return LogprobOutput(*pick(logits if is_ours else logits.clone(), rows, targets, temperature, entropy))

    def _after_layer(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def _float32_forwards(self, layer: nn.Module | None) -> ForwardPatches:
        """Forward functions that make `layer` give float32. peft may have wrapped it, or put an adapter beside it."""
        if layer is None:
            return {}
        forwards: dict[nn.Module, partial[Any]] = {
            module: partial(_float32_linear, module)
            for module in layer.modules()
            if type(module) is nn.Linear
            and module.out_features >= self.vocab_size
            and module.weight.dtype == torch.bfloat16
        }
        if forwards and layer not in forwards:  # a fused LoRA layer would bypass the linear layers inside it
            forwards[layer] = partial(type(layer).forward, layer)
        return forwards


def _float32_linear(layer: nn.Linear, hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, layer.in_features).to(layer.weight.dtype)
    logits: Tensor = _Float32Product.apply(rows, layer.weight)
    if layer.bias is not None:
        logits = logits.add_(layer.bias)
    return logits.view(*hidden.shape[:-1], layer.out_features)


class _Float32Product(torch.autograd.Function):
    """`hidden @ weight.T`, from bfloat16 operands to float32. The backward pass is in bfloat16, as for any layer."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        has_instructions = bfloat16_is_fast(hidden.device)
        if has_instructions and hidden.is_cuda:
            return torch.mm(hidden, weight.T, out_dtype=torch.float32)
        logits = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
        for block, out in zip(weight.split(_VOCABULARY_BLOCK), logits.split(_VOCABULARY_BLOCK, dim=1), strict=True):
            if has_instructions:
                # torch has no `out_dtype` on a CPU. addmm rounds only once, at the end, so a second product gives what
                # the first one rounded away. Their sum has 16 bits of precision, at half the cost of a float32 product.
                rounded = hidden @ block.T
                out.copy_(rounded).add_(rounded.addmm_(hidden, block.T, beta=-1))
            else:
                out.copy_(hidden.float() @ block.float().T)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        wants_hidden, wants_weight = ctx.needs_input_grad
        gradient = gradient.to(weight.dtype)
        return gradient @ weight if wants_hidden else None, gradient.T @ hidden if wants_weight else None


def _on(like: Tensor, values: Indices) -> Tensor:
    return torch.from_numpy(values).to(like.device)
