"""Estimates a run's peak memory, and chooses the batch sizes that make it fit."""

from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import torch

from covey.config.plan import Plan
from covey.errors import InputError
from covey.model.hardware import free_memory
from covey.model.runner import ModelRunner
from covey.training.distillation import TeacherSpec

# Past this many tokens, larger matrix products are no faster.
_ENOUGH_TOKENS = {"cuda": 16384, "mps": 2048, "cpu": 864}
_SLACK = 1.4  # on activations, for the backward pass's own tensors and the gaps between blocks
_OVERHEAD = {"cuda": 10**9, "mps": 5 * 10**8, "cpu": 5 * 10**8}  # bytes of torch, transformers and their workspaces


@dataclass(frozen=True)
class Footprint:
    """A run's bytes on one device, apart from activations and the KV cache."""

    updating: int  # weights, master weights, optimiser state, gradients, reference, teachers and the sleeping engine
    sampling: int  # without gradients or what is offloaded; with the engine awake, and under FSDP the gathered model

    @classmethod
    def estimate(cls, plan: Plan, total: int, trained: int, weight_bytes: int) -> "Footprint":
        """Estimates it for a model of `total` parameters, of which `trained` are trained."""
        run, size = plan.run, plan.dtype.itemsize
        has_reference = run.objective.kl and (run.lora is None or run.lora.reference == "start")
        copied = trained if has_reference else 0
        state = run.optimizer.state_bytes * trained
        awake, asleep = run.engine.estimate_memory(plan.device, total * size)
        in_use = weight_bytes if run.engine.shares_model else 0
        teachers = sum(_teacher_bytes(teacher, plan.dtype) for teacher in plan.distillation.teachers)
        if plan.is_sharded:
            shard = (4 * total + state + 4 * copied + teachers) // plan.ranks.size
            return cls(updating=shard + asleep + 4 * trained // plan.ranks.size, sampling=shard + awake + in_use)
        masters = 0 if size == 4 else 4 * trained
        own = weight_bytes + state + masters + size * copied
        kept = in_use if plan.offloads else own
        return cls(updating=own + teachers + asleep + 4 * trained, sampling=kept + teachers + awake)


@dataclass(frozen=True)
class MemoryPlan:
    """The batch sizes chosen for a run, and the bytes that it needs and has on one device."""

    micro_batch_tokens: int
    width: int  # sequences that the built-in engine decodes at once
    needed: int
    available: int

    @classmethod
    def estimate(
        cls, plan: Plan, runner: ModelRunner, recomputed_layers: int, available: int, chosen: Mapping[str, int]
    ) -> "MemoryPlan":
        """Chooses the sizes for a loaded model. Those `chosen` before a resume are kept if they still fit."""
        run, parameters, kind = plan.run, list(runner.model.parameters()), plan.device.type
        total = sum(parameter.numel() for parameter in parameters)
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        stored = total * plan.dtype.itemsize if plan.is_sharded else sum(parameter.nbytes for parameter in parameters)
        footprint = Footprint.estimate(plan, total, trained, weight_bytes=stored)
        per_token = max(runner.activation_bytes_per_token(), 1024)  # nothing is kept if only the head is trained
        if recomputed_layers:  # one layer's activations, and each layer's input
            per_token = per_token // recomputed_layers + per_token // 16
        prompt, demonstration = plan.prompts.longest, plan.distillation.longest_demonstration
        length = min(run.longest_completion(run.sampling), plan.longest - prompt)
        sequences = -(-run.prompts_per_step // plan.ranks.size) * run.group_size
        # The fewest tokens that a micro-batch must be able to hold, and the most that an update has.
        fewest = max(prompt + length * (run.group_size if run.objective.whole_groups else 1), demonstration)
        most = max(sequences * (prompt + length), demonstration * run.demonstrations_per_update)

        def update_bytes(tokens: int) -> int:
            tokens = min(max(tokens, fewest), most)
            logits = runner.forward.head.working_bytes(plan.device, tokens)
            return _OVERHEAD[kind] + footprint.updating + int(_SLACK * per_token * tokens) + logits

        tokens = run.micro_batch_tokens
        if tokens == "auto" and "tokens" in chosen and update_bytes(chosen["tokens"]) <= available:
            tokens = chosen["tokens"]
        if tokens == "auto":
            # A prompt is held beside its completions, or else computed again in each micro-batch. Long ones need room.
            is_held, enough = runner.forward.packed and run.splits_sequences, _ENOUGH_TOKENS[kind]
            tokens = max(enough, prompt * 3 // 2 + enough * 2 // 3 if is_held else 3 * prompt)
            while tokens > fewest and update_bytes(tokens) > 0.9 * available:
                tokens = tokens * 3 // 4
        resident = _OVERHEAD[kind] + footprint.sampling
        if not run.engine.shares_model:
            return cls(tokens, 0, max(update_bytes(tokens), resident), available)
        if plan.eval_prompts:
            sequences = max(sequences, -(-len(plan.eval_prompts) // plan.ranks.size) * run.eval_group_size)
        cached = runner.cache_bytes_per_token() if runner.forward.packed else _full_cache_bytes(plan)
        per_sequence, room = cached * plan.longest + 12 * runner.forward.head.vocab_size, available - resident
        earlier = chosen.get("width", 0) if chosen.get("width", 0) * per_sequence <= room else 0
        width = run.engine.choose_width(plan.device, fitting=int(0.9 * room) // per_sequence, earlier=earlier)
        return cls(tokens, width, max(update_bytes(tokens), resident + per_sequence * min(sequences, width)), available)

    def describe(self) -> str:
        """Returns its line of the run's summary."""
        return (
            f"about {self.needed / 1e9:.1f} GB of {self.available / 1e9:.1f} GB available, "
            f"in micro-batches of {self.micro_batch_tokens:,} tokens"
        )


def _teacher_bytes(each: TeacherSpec, dtype: torch.dtype) -> int:
    total = (each.spec and each.spec.count_parameters()) or 0
    return total // 2 if each.teacher.quantize or (each.spec and each.spec.is_quantized) else total * dtype.itemsize


def _full_cache_bytes(plan: Plan) -> int:
    """The KV cache's bytes for a token, if every layer has attention."""
    config = plan.spec.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    kv_share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    values = 2 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) * kv_share
    return int(values * plan.dtype.itemsize)


def available_memory(plan: Plan) -> int:
    """Returns the bytes that this process could hold in all. Call it before the model loads."""
    if plan.run.max_memory is not None:
        return int(plan.run.max_memory * 1e9)
    if plan.device.type == "cuda":
        return free_memory(plan.device) + torch.cuda.memory_allocated(plan.device) + _OVERHEAD["cuda"] // 2
    return free_memory(plan.device) // plan.ranks.local_size + psutil.Process().memory_info().rss


def check_weights_fit(plan: Plan, available: int) -> None:
    """Refuses a run that cannot fit, from the model's config alone and so before any weights are downloaded."""
    run, total = plan.run, plan.spec.count_parameters()
    trains_all = run.lora is None and not plan.spec.has_adapter and not plan.spec.has_vision
    if total and isinstance(run.model, str):
        weight_bytes = total // 2 if run.quantize or plan.spec.is_quantized else total * plan.dtype.itemsize
        footprint = Footprint.estimate(plan, total, total if trains_all else 0, weight_bytes)
        check_fits(plan, max(footprint.updating, footprint.sampling), available, is_measured=False)


def check_fits(plan: Plan, needed: int, available: int, is_measured: bool = True) -> None:
    """Refuses a run that needs too much, with remedies. Unless `is_measured`, `needed` is only a lower bound."""
    if needed <= available:
        return
    run, is_adapted = plan.run, plan.run.lora is not None or plan.spec.has_adapter
    bound = "about" if is_measured else "at least"
    remedies = {
        "lower micro_batch_tokens": is_measured and run.micro_batch_tokens != "auto",
        **run.engine.memory_remedies(plan.device, is_measured),
        "sample on a server (engine: URL)": plan.is_sharded and run.engine.is_local,
        "set gradient_checkpointing: true": is_measured and run.gradient_checkpointing is not True,
        "lower limits.tokens": is_measured and run.has_episodes,
        "lower sampling.max_tokens or data.max_prompt_tokens": is_measured,
        "serve the teacher elsewhere (teacher.url)": any(each.spec for each in plan.distillation.teachers),
        "lower demonstrations.max_tokens": is_measured and plan.distillation.longest_demonstration > plan.longest,
        "train an adapter (lora: {rank: 16})": not is_adapted,
        "set quantize: nf4": is_adapted and not run.quantize,
        "set optimizer.name: adamw_8bit": not is_adapted and run.optimizer.state_bytes > 2,
        "shard it over several devices (parallel: fsdp)": run.parallel != "fsdp",
        "start this command with torchrun, so that fsdp acts": run.parallel == "fsdp" and not plan.is_sharded,
        "use more devices": plan.is_sharded,
    }
    raise InputError(
        f"This run needs {bound} {needed / 1e9:.1f} GB on each device, and {available / 1e9:.1f} GB is available. "
        f"To make it fit: {'; '.join(text for text, helps in remedies.items() if helps)}. "
        "To try anyway, raise max_memory."
    )
