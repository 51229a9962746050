"""What a run tells its user before it starts: warnings, and a table of what it will do."""

import logging

from covey import parts
from covey.builders.model import LoadedModel
from covey.config import cautions
from covey.config.plan import Plan
from covey.config.settings import Run
from covey.model.weights import Weights
from covey.objectives.objective import Objective
from covey.observe.console import Console
from covey.training.loop import TrainLoop

logger = logging.getLogger(__name__)


def warn_before_training(plan: Plan) -> None:
    """Logs what is valid in the run, but may not do what its user expects."""
    for warning in (*cautions.prompt_warnings(plan), *cautions.training_warnings(plan)):
        logger.warning(warning)


def print_summary(console: Console, loop: TrainLoop, model: LoadedModel, out: str) -> None:
    """Prints the table that describes the run."""
    plan, run, memory = model.plan, model.plan.run, model.memory
    assert memory is not None
    size = sum(parameter.numel() for parameter in model.weights.model.parameters())
    processes = f", {plan.ranks.size} processes ({run.parallel})" if plan.ranks.size > 1 else ""
    processes += f", {run.context_parallel} to each micro-batch" if run.context_parallel > 1 else ""
    held_out = f"; {len(plan.eval_prompts):,} held out" if plan.eval_prompts else ""
    drawn = ", selected adaptively" if run.select.by == "adaptive" else ""
    batch = f"{_counted(run.prompts_per_step, 'prompt')} x {_counted(run.group_size, 'completion')}"
    each = "" if run.is_sft_only else f", each {batch} of up to {run.longest_completion(run.sampling)} tokens"
    is_finished = ", its last. To train on, raise `steps`" if loop.done == loop.steps else ""
    state = ", with gradients and moments in 16 bits" if memory.is_compact else ""
    lines = {
        "model": f"{plan.spec.name}, {size / 1e6:,.1f}M parameters, {plan.dtype_name} on {plan.device.type}{processes}",
        "trained": _trained(model.weights),
        "path": model.runner.describe(),
        "engine": loop.weight_sync.engine.describe() + _ahead(run),
        "data": ("a stream" if plan.prompts.size is None else _counted(plan.prompts.size, "prompt")) + drawn + held_out,
        "episodes": _episodes(plan) if plan.episode_fn else "",
        "rewards": ", ".join(n if w == 1 else f"{w:g} x {n}" for n, w in loop.learner.reward_weights.items()) or "none",
        "teacher": _teachers(plan),
        "demonstrations": _demonstrations(plan),
        "objective": "cross-entropy" if run.is_sft_only else _objective(run),
        "steps": f"{loop.steps:,} ({_counted(loop.steps * run.updates_per_step * run.passes, 'update')}){each}",
        "optimizer": f"{type(run.optimizer).__name__}, rate {run.optimizer.lr:g}, {run.optimizer.schedule}{state}",
        "memory": memory.describe(),
        "out": out,
        "resuming": f"after step {loop.done}{is_finished}" if loop.done else "",
    }
    console.table({name: text for name, text in lines.items() if text})
    console.say()


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _ahead(run: Run) -> str:
    if run.partial_rollouts:
        groups = run.partial_rollouts.count_in_flight(run.prompts_per_step, run.lag)
        return f"; {groups:,} groups in flight, each for up to {_counted(run.lag + 1, 'step')}"
    return f"; {_counted(run.lag, 'step')} ahead" if run.lag else ""


def _trained(weights: Weights) -> str:
    size = f"{sum(parameter.numel() for parameter in weights.trained) / 1e6:,.1f}M parameters"
    if weights.peft_model is None:
        return f"the model's own weights, {size}"
    rank = weights.peft_model.active_peft_config.r
    return f"a LoRA adapter of rank {rank}, {size}{f', on a base in {weights.quantize}' if weights.quantize else ''}"


def _episodes(plan: Plan) -> str:
    run, calls = plan.run, plan.prompts.template.call_format
    own = "the model's own format" if calls and calls.is_native else "covey's format, as the template has none"
    turns = _counted(run.limits.turns, "turn") if run.limits.turns else "any number of turns"
    return f"up to {turns} of {run.sampling.max_tokens} tokens; tool calls in {own}"


def _teachers(plan: Plan) -> str:
    teachers, share = plan.distillation.teachers, plan.distillation.student_share
    names = [each.name + (f", shown `{each.privileged.column}`" if each.privileged else "") for each in teachers]
    if share < 1:
        names.append(f"{1 - share:.0%} of steps use the data's responses")
    return "; ".join(names)


def _demonstrations(plan: Plan) -> str:
    run, mixing, prompts = plan.run, plan.run.demonstrations, plan.distillation.demonstrations
    if mixing is None or prompts is None:
        return ""
    weights = dict.fromkeys(mixing.weight_at(update) for update in (0, mixing.warmup, plan.updates - 1))
    schedule = " to ".join(f"{weight:.2g}" for weight in weights)
    text = f"{run.demonstrations_per_update} of {prompts.rows.label} in each update, with a weight of {schedule}"
    return f"{text}; nothing is sampled" if run.is_sft_only else text


def _objective(run: Run) -> str:
    recipe, objective = run.recipe, run.objective
    keys = parts.dump(objective, Objective)
    kl = f"KL {objective.kl:g} in the {objective.kl_in}" if objective.kl else "no KL"
    advantage = f"{keys['advantage']['use']} advantage, " if run.has_rewards and not objective.gkd else ""
    text = f"{advantage}{keys['term']['use']} term, {objective.reduction}, {kl}"
    return f"{recipe}: {text}" if recipe else text
