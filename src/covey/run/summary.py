"""The table that a run shows before it starts."""

from covey import parts
from covey.model.weights import Weights
from covey.objectives.objective import Objective
from covey.run.plan import Plan
from covey.run.settings import Run
from covey.run.tutors import syllabus_of
from covey.run.wiring import Wiring


def summary(wiring: Wiring) -> dict[str, str]:
    plan, run = wiring.plan, wiring.plan.run
    size = sum(parameter.numel() for parameter in wiring.weights.model.parameters())
    where = plan.device.type + f", {plan.ranks.size} processes ({run.parallel})" * (plan.ranks.size > 1)
    held_out = f"; {len(plan.eval_prompts):,} held out" if plan.eval_prompts else ""
    batch = f"{_counted(run.prompts_per_step, 'prompt')} x {_counted(run.group_size, 'completion')}"
    each = "" if run.only_imitates else f", each {batch} of up to {run.longest_completion(run.sampling)} tokens"
    lines = {
        "model": f"{plan.blueprint.name}, {size / 1e6:,.1f}M parameters, {plan.dtype_name} on {where}",
        "trained": _trained(wiring.weights),
        "path": wiring.network.describe(),
        "engine": wiring.engine.describe() + (f"; {_counted(run.lag, 'step')} ahead" if run.lag else ""),
        "data": ("a stream" if plan.prompts.size is None else _counted(plan.prompts.size, "prompt")) + held_out,
        "episodes": _episodes(plan) if plan.script else "",
        "rewards": ", ".join(n if w == 1 else f"{w:g} x {n}" for n, w in wiring.panel.weights.items()) or "none",
        "teacher": _teachers(plan),
        "demonstrations": _demonstrations(plan),
        "objective": "cross-entropy" if run.only_imitates else _objective(run),
        "steps": f"{wiring.steps:,} ({_counted(wiring.updates, 'update')}){each}",
        "optimizer": f"{type(run.optimizer).__name__}, rate {run.optimizer.lr:g}, {run.optimizer.schedule}",
        "memory": wiring.memory.describe() + ", recomputing each layer" * bool(wiring.recomputed),
    }
    return {name: text for name, text in lines.items() if text}


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _trained(weights: Weights) -> str:
    size = f"{sum(parameter.numel() for parameter in weights.trained) / 1e6:,.1f}M parameters"
    if weights.adapted is None:
        return f"the model's own weights, {size}"
    rank = weights.adapted.active_peft_config.r
    return f"a LoRA adapter of rank {rank}, {size}{f', on a base in {weights.quantize}' if weights.quantize else ''}"


def _episodes(plan: Plan) -> str:
    run, calls = plan.run, plan.prompts.template.calls
    own = "the model's own format" if calls and calls.is_native else "covey's format, as the template has none"
    turns = _counted(run.limits.turns, "turn") if run.limits.turns else "any number of turns"
    return f"up to {turns} of {run.sampling.max_tokens} tokens; tool calls in {own}"


def _teachers(plan: Plan) -> str:
    names = [post.name + (f", shown `{post.view.column}`" if post.view else "") for post in plan.teaching.posts]
    share = plan.teaching.student_share
    return "; ".join(names + [f"{1 - share:.0%} of steps use the data's responses"] * (share < 1))


def _demonstrations(plan: Plan) -> str:
    if (syllabus := syllabus_of(plan)) is None:
        return ""
    weights = dict.fromkeys(syllabus.mixing.weight_at(n) for n in (0, syllabus.mixing.warmup, plan.updates - 1))
    course, alone = " to ".join(f"{weight:.2g}" for weight in weights), "; nothing is sampled" * plan.run.only_imitates
    return f"{syllabus.size} of {syllabus.prompts.rows.name} in each update, with a weight of {course}{alone}"


def _objective(run: Run) -> str:
    recipe, objective = run.recipe, run.objective
    keys = parts.dump(objective, Objective)
    kl = f"KL {objective.kl:g} in the {objective.kl_in}" if objective.kl else "no KL"
    advantage = f"{keys['advantage']['use']} advantage, " * (run.has_rewards and not objective.distillation)
    text = f"{advantage}{keys['term']['use']} term, {objective.reduction}, {kl}"
    return f"{recipe}: {text}" if recipe else text
