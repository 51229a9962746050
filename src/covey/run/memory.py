"""Sizing micro-batches, and estimating the memory that a run's tensors need."""

from dataclasses import dataclass

import torch

from covey.engines.builtin import BuiltinEngine
from covey.model.hardware import free_memory
from covey.model.network import Network
from covey.model.paths import Packed
from covey.run.plan import Plan

# Past this many tokens, larger matrix products are no faster.
_ENOUGH_TOKENS = {"cuda": 16384, "mps": 2048, "cpu": 640}


@dataclass(frozen=True)
class Memory:
    micro_batch_tokens: int
    needed: int
    available: int

    @classmethod
    def of(cls, plan: Plan, network: Network, engine: BuiltinEngine, recomputed_layers: int) -> "Memory":
        run, parameters = plan.run, list(network.model.parameters())
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        loaded = sum(parameter.nbytes for parameter in parameters)
        held = loaded + (0 if network.dtype == torch.float32 else 4 * trained)
        lasting = (
            held + run.optimizer.state_bytes * trained + (network.dtype.itemsize * trained if run.objective.kl else 0)
        )
        available = free_memory(network.device) + held

        per_token = max(network.activation_bytes_per_token(), 1024)  # nothing is kept if only the head is trained
        if recomputed_layers:  # one layer's activations, and each layer's input
            per_token = per_token // recomputed_layers + per_token // 16
        longest = plan.prompts.longest + run.sampling.max_tokens
        tokens = run.micro_batch_tokens
        if tokens == "auto":
            # A prompt is held beside its completions, or else computed again with each few. Long ones want room.
            enough, prompt = _ENOUGH_TOKENS[network.device.type], plan.prompts.longest
            is_held = isinstance(network.path, Packed) and run.splits_sequences
            wanted = max(enough, prompt * 3 // 2 + enough * 2 // 3 if is_held else 3 * prompt)
            affordable = (available - lasting - 4 * trained) // 2 // per_token
            tokens = max(min(wanted, affordable), 1)
        step = run.prompts_per_step * run.group_size
        update = (
            4 * trained
            + per_token * min(max(tokens, longest), step * longest)
            + network.path.head.working_bytes(network.device)
        )
        sampling = engine.bytes_per_token * min(step, engine.width) * longest
        return cls(tokens, lasting + max(update, sampling), available)

    def describe(self) -> str:
        return (
            f"about {self.needed / 1e9:.1f} GB of {self.available / 1e9:.1f} GB available, "
            f"in micro-batches of {self.micro_batch_tokens:,} tokens"
        )
