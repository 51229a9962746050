"""Translates the number of processes, their sharding, and per-device batches of completions into covey's steps."""

import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from covey.compat.reader import Keys, OptionReader, present
from covey.config import runfile
from covey.errors import InputError


@dataclass(frozen=True)
class Batches:
    """The size of one step, in covey's terms."""

    prompts: int
    group_size: int
    updates: int = 1
    passes: int = 1
    micro_batches: int = 1  # that the other tool puts into an update, over all its processes

    def steps(self, updates: float) -> int:
        """Converts a number of optimiser updates, which other tools call steps, to steps."""
        return math.ceil(updates / (self.updates * self.passes))

    def keys(self, opts: OptionReader) -> Keys:
        """Returns the keys for the size of a step and the length of the run."""
        max_steps = max(opts["max_steps"] or 0, 0)
        opts.mark_no_effect(f"{opts.name('max_steps')} decides", "num_train_epochs")
        return present(
            steps=self.steps(max_steps) or None,
            epochs=None if max_steps else opts["num_train_epochs"],
            prompts_per_step=self.prompts,
            group_size=self.group_size,
            updates_per_step=self.updates if self.updates > 1 else None,
            passes=self.passes if self.passes > 1 else None,
            seed=opts["seed"],
            shuffle=opts["shuffle"],
        )


def _world_size(opts: OptionReader) -> int:
    """Returns the number of processes that the config was written for."""
    if each := opts["num_processes"]:
        return int(each * (opts["num_machines"] or 1))
    found = str(_accelerate_settings(opts).get("num_processes") or os.environ.get("WORLD_SIZE"))
    return max(int(found), 1) if found.isdigit() else 1


def compute_batches(opts: OptionReader, group: int, allow_both: bool = False) -> Batches:
    """Sizes a step from the batch options of ms-swift, TRL or Axolotl, in which a *round* is sampled at once.

    `allow_both` accepts `generation_batch_size` together with `steps_per_generation`, if they agree.
    """
    world = max(_world_size(opts) // (opts["context_parallel_size"] or 1), 1)
    passes = opts["num_iterations"]
    # `unit` is the completions in one micro-batch over all processes, and `units` is how many of those make a round.
    if update_size := opts["global_batch_size"]:
        unit, accumulated = update_size, 1
    else:
        unit, accumulated = opts["per_device_train_batch_size"] * world, opts["gradient_accumulation_steps"]
    total, units = opts["generation_batch_size"], opts["steps_per_generation"]
    if total and units and not (allow_both and total == unit * units):
        valid = f"Set it to {unit * units}, or leave" if allow_both else "Leave"
        opts.refuse("generation_batch_size", f"steps_per_generation also sizes a round. {valid} one of them out.")
    elif total and total % unit:
        near = ", ".join(str(unit * times) for times in range(max(total // unit - 1, 1), total // unit + 3))
        opts.refuse("generation_batch_size", f"it must be a multiple of {unit}, such as {near}.")
    units = units or (total or 0) // unit or accumulated
    total = unit * units
    if total % group and not opts.overrides.keys() & {"prompts_per_step", "group_size"}:
        opts.refuse("num_generations", f"it must divide a round's {total} completions. {_advice(total, world)}")
    prompts = max(total // group, 1)
    if units % accumulated == 0:
        batches = Batches(prompts, group, units // accumulated, passes)
    elif accumulated % (units * passes) == 0:  # several rounds in one update, and so all on the same weights
        batches = Batches(prompts * accumulated // (units * passes), group)
    elif accumulated % units == 0 and units * passes % accumulated == 0:
        batches = Batches(prompts, group, 1, units * passes // accumulated)
    else:
        sized_by = "generation_batch_size" if "generation_batch_size" in opts else "steps_per_generation"
        sizes = [accumulated * times * (unit if "batch" in sized_by else 1) for times in (1, 2, 3)]
        opts.refuse(sized_by, f"an update would straddle two rounds. Valid values: {str(sizes)[1:-1]}, ...")
        batches = Batches(prompts, group)
    opts.remarks.append(
        f"The batch of {world} process(es) is {batches.prompts} prompt(s) x {group} completions, "
        f"in {batches.updates * batches.passes} update(s)."
    )
    return replace(batches, micro_batches=world * accumulated)


def check_eval_batch(opts: OptionReader, group: int) -> None:
    """Refuses an evaluation batch that is not made of whole groups, as the other tools do."""
    total = (opts["per_device_eval_batch_size"] or opts.peek("per_device_train_batch_size")) * _world_size(opts)
    if total % group and not opts.overrides.keys() & {"prompts_per_step", "group_size", "eval_group_size"}:
        sizes = [size for size in range(1, 3 * group + 1) if size * _world_size(opts) % group == 0][:3]
        why = f"an evaluation batch's {total} completions must be groups of {group}."
        opts.refuse("per_device_eval_batch_size", f"{why} Valid values: {str(sizes)[1:-1]}, ...")


def _advice(total: int, world: int) -> str:
    sizes = ", ".join(str(size) for size in range(2, min(total, 4096) + 1) if total % size == 0)
    hint = " If the config was written for several GPUs, give their number with --num_processes." if world == 1 else ""
    return (f"Valid values: {sizes}." if sizes else "No value does, so raise the batch size.") + hint


def _accelerate_settings(opts: OptionReader) -> Keys:
    try:
        return runfile.read(Path(file), repeats=True) if (file := opts["accelerate_config"]) else {}
    except InputError as error:
        opts.refuse("accelerate_config", str(error))
        return {}


def parallel_keys(opts: OptionReader) -> Keys:
    """Translates `context_parallel`, and chooses FSDP if DeepSpeed, FSDP, Megatron or accelerate shard the model."""
    launcher = _accelerate_settings(opts)
    nested = launcher.get("deepspeed_config") or {}
    if isinstance(named := opts["deepspeed"], str) and _zero_stage(named) is None:
        opts.refuse("deepspeed", "it is no preset such as zero2, and no file with a ZeRO stage. Leave it out.")
    signs_of_sharding = [
        _zero_stage(opts["deepspeed"] or nested.get("deepspeed_config_file")) == 3,
        str(nested.get("zero_stage")) == "3",
        launcher.get("distributed_type") == "FSDP",
        opts["fsdp"] and str(opts["fsdp"]).lower() != "false" and "no_shard" not in str(opts["fsdp"]),
        max(opts.every("model_parallel_size"), default=1) > 1,
    ]
    if any(signs_of_sharding) and "parallel" not in opts.overrides:
        _refuse_whole_tensors(opts)
    return present(parallel="fsdp" if any(signs_of_sharding) else None, context_parallel=_context_parallel(opts))


def _refuse_whole_tensors(opts: OptionReader) -> None:
    """Refuses what cannot be sharded, here so that it comes in one message with the other refusals."""
    why = "it needs whole tensors, and this config shards them. --parallel ddp keeps them whole."
    if "quantize" not in opts.overrides and (opts.peek("use_peft") or opts.peek("tuner_type") not in (None, "full")):
        for role in filter(opts.peek, ("load_in_4bit", "quant_method", "quant_bits")):
            opts.refuse(role, why)
    if "optimizer" not in opts.overrides and str(opts.peek("optim")).endswith("8bit"):
        opts.refuse("optim", why)


def _context_parallel(opts: OptionReader) -> int | None:
    """Returns how many processes share a sequence. A config for many processes may run on fewer."""
    size = max([opts["context_parallel_size"] or 1, *opts.every("sequence_parallel_size")])
    if opts.is_live and (running := int(os.environ.get("WORLD_SIZE", 1))) % size:
        opts.remarks.append(f"{running} process(es) cannot share sequences in groups of {size}, so these stay whole.")
        return None
    return size if size > 1 else None


def _zero_stage(deepspeed: Any) -> int | None:
    """Finds the ZeRO stage in a preset, a file or its content. A file that is missing goes by its name."""
    text = str(deepspeed)
    if isinstance(deepspeed, str) and len(text) < 1000 and "{" not in text and Path(text).is_file():
        text = Path(text).read_text(errors="replace")
    found = re.search(r"""["']stage["']\s*:\s*(\d)""", text) or re.search(r"(?i)(?:zero|stage|\bz|_z)[-_]?(\d)", text)
    return int(found[1]) if found else None
