"""Estimating a run's memory at its worst, and choosing the sizes that make it fit."""

from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import torch

from covey.config.distillation import TeacherSpec
from covey.config.plan import Plan
from covey.engines.builtin.engine import Builtin, default_width
from covey.engines.vllm.colocated import Vllm
from covey.errors import InputError
from covey.model.forward import PackedForward
from covey.model.hardware import free_memory
from covey.model.runner import ModelRunner

# Past this many tokens, larger matrix products are no faster.
_ENOUGH_TOKENS = {"cuda": 16384, "mps": 2048, "cpu": 864}
_SLACK = 1.4  # on activations, for the backward pass's own tensors and the gaps between blocks
_OVERHEAD = {"cuda": 1.0e9, "mps": 0.5e9, "cpu": 0.5e9}  # torch, transformers and their workspaces


@dataclass(frozen=True)
class Footprint:
    """A run's memory on one device, in bytes."""

    lasting: int  # weights, master weights, optimiser state, reference and teachers
    gradients: int
    gathered: int  # under FSDP, the whole model while it samples
    offloaded: int  # what leaves the device while it samples
    engine: int  # what an engine with weights of its own adds while it samples

    @classmethod
    def of(cls, plan: Plan, total: int, trained: int, weights: int) -> "Footprint":
        """`weights` is the bytes of all `total` parameters, as the model computes with them."""
        run, size = plan.run, plan.dtype.itemsize
        has_copy = bool(run.objective.kl) and (run.lora is None or run.lora.reference == "start")
        state = run.optimizer.state_bytes * trained
        (awake, asleep), in_use = (
            run.engine.estimate_memory(plan.device, total * size),
            weights * run.engine.shares_model,
        )
        teachers = sum(_teacher_bytes(post, plan.dtype) for post in plan.distillation.teachers)
        if plan.is_sharded:
            shard = (4 * total + state + 4 * trained * has_copy + teachers) // plan.ranks.size
            return cls(shard + asleep, 4 * trained // plan.ranks.size, in_use, 0, awake - asleep)
        own = weights + state + 4 * trained * (size != 4) + size * trained * has_copy
        return cls(own + teachers + asleep, 4 * trained, 0, (own - in_use) * plan.offloads, awake - asleep)

    @property
    def sampling(self) -> int:
        return self.lasting + self.gathered + self.engine - self.offloaded

    @property
    def least(self) -> int:
        return max(self.lasting + self.gradients, self.sampling)


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    width: int  # of the built-in engine
    needed: int
    available: int

    @classmethod
    def estimate(
        cls,
        plan: Plan,
        runner: ModelRunner,
        recomputed_layers: int,
        available: int,
        chosen: Mapping[str, int],
    ) -> "MemoryPlan":
        """`chosen` has the sizes of the run that this one resumes, which are kept if they still fit."""
        run, parameters, kind = plan.run, list(runner.model.parameters()), plan.device.type
        total, trained = (sum(p.numel() for p in parameters if p.requires_grad or every) for every in (True, False))
        stored = total * plan.dtype.itemsize if plan.is_sharded else sum(parameter.nbytes for parameter in parameters)
        footprint = Footprint.of(plan, total, trained, stored)
        lasting = int(_OVERHEAD[kind]) + footprint.lasting
        per_token = max(runner.activation_bytes_per_token(), 1024)  # nothing is kept if only the head is trained
        if recomputed_layers:  # one layer's activations, and each layer's input
            per_token = per_token // recomputed_layers + per_token // 16
        prompt = plan.prompts.longest
        length = min(run.longest_completion(run.sampling), plan.longest - prompt)
        rows = -(-run.prompts_per_step // plan.ranks.size) * run.group_size
        unit = prompt + length * (run.group_size if run.objective.whole_groups else 1)
        unit = max(unit, plan.distillation.longest_demonstration)
        everything = max(
            rows * (prompt + length), plan.distillation.longest_demonstration * run.demonstrations_per_update
        )

        def updating(tokens: int) -> int:
            tokens = min(max(tokens, unit), everything)
            logits = runner.forward.head.working_bytes(plan.device, tokens)
            return lasting + footprint.gradients + int(_SLACK * per_token * tokens) + logits

        tokens = run.micro_batch_tokens
        if tokens == "auto" and "tokens" in chosen and updating(chosen["tokens"]) <= available:
            tokens = chosen["tokens"]
        if tokens == "auto":
            # A prompt is held beside its completions, or else computed again with each few. Long ones want room.
            is_held = isinstance(runner.forward, PackedForward) and run.splits_sequences
            tokens = max(
                _ENOUGH_TOKENS[kind], prompt * 3 // 2 + _ENOUGH_TOKENS[kind] * 2 // 3 if is_held else 3 * prompt
            )
            while tokens > unit and updating(tokens) > 0.9 * available:
                tokens = tokens * 3 // 4
        resident = int(_OVERHEAD[kind]) + footprint.sampling
        if not isinstance(run.engine, Builtin):
            return cls(tokens, 0, max(updating(tokens), resident), available)
        if plan.eval_prompts:
            rows = max(rows, -(-len(plan.eval_prompts) // plan.ranks.size) * run.eval_group_size)
        cached = (
            runner.cache_bytes_per_token() if isinstance(runner.forward, PackedForward) else _stock_cache_bytes(plan)
        )
        sequence = cached * plan.longest + 12 * runner.forward.head.vocab_size
        width = run.engine.width or max(
            1, min(default_width(plan.device), int(0.9 * (available - resident)) // sequence)
        )
        if not run.engine.width and 0 < chosen.get("width", 0) * sequence <= available - resident:
            width = chosen["width"]
        return cls(tokens, width, max(updating(tokens), resident + sequence * min(rows, width)), available)

    def describe(self) -> str:
        return (
            f"about {self.needed / 1e9:.1f} GB of {self.available / 1e9:.1f} GB available, "
            f"in micro-batches of {self.micro_batch_tokens:,} tokens"
        )


def _teacher_bytes(post: TeacherSpec, dtype: torch.dtype) -> int:
    total = (post.spec and post.spec.count_parameters()) or 0
    return total // 2 if post.teacher.quantize or (post.spec and post.spec.is_quantized) else total * dtype.itemsize


def _stock_cache_bytes(plan: Plan) -> int:
    """For a token, if every layer has attention."""
    config = plan.spec.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
    return int(
        2 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) * shared * plan.dtype.itemsize
    )


def available_memory(plan: Plan) -> int:
    """All that this process could hold, before it loads its model."""
    if plan.run.max_memory is not None:
        return int(plan.run.max_memory * 1e9)
    if plan.device.type == "cuda":
        return free_memory(plan.device) + torch.cuda.memory_allocated(plan.device) + int(_OVERHEAD["cuda"]) // 2
    return free_memory(plan.device) // plan.ranks.local_size + psutil.Process().memory_info().rss


def check_weights_fit(plan: Plan, available: int) -> None:
    """From the model's shape alone, so that a hopeless run is refused before anything is downloaded."""
    run, total = plan.run, plan.spec.count_parameters()
    is_whole = run.lora is None and not plan.spec.has_adapter and not plan.spec.has_vision
    if total and isinstance(run.model, str):
        weights = total // 2 if run.quantize or plan.spec.is_quantized else total * plan.dtype.itemsize
        check_fits(plan, Footprint.of(plan, total, total * is_whole, weights).least, available, "at least")


def check_fits(plan: Plan, needed: int, available: int, bound: str = "about") -> None:
    if needed <= available:
        return
    run, is_adapted = plan.run, plan.run.lora is not None or plan.spec.has_adapter
    on_gpu = plan.device.type == "cuda"
    remedies = {
        "lower micro_batch_tokens": bound == "about" and run.micro_batch_tokens != "auto",
        "lower engine.width": bound == "about" and isinstance(run.engine, Builtin) and run.engine.width is not None,
        "lower engine.gpu_memory_utilization, or set engine.sleep: 1": isinstance(run.engine, Vllm) and on_gpu,
        "sample on a server (engine: URL)": plan.is_sharded and run.engine.is_local,
        "set gradient_checkpointing: true": bound == "about" and run.gradient_checkpointing is not True,
        "lower limits.tokens": bound == "about" and run.has_episodes,
        "lower sampling.max_tokens or data.max_prompt_tokens": bound == "about",
        "serve the teacher elsewhere (teacher.url)": any(post.spec for post in plan.distillation.teachers),
        "lower demonstrations.max_tokens": bound == "about" and plan.distillation.longest_demonstration > plan.longest,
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
