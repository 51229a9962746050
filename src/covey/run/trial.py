"""Trying a run on a few groups before it starts, and telling a diagnosis how it is set up."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

import torch

from covey.data.feed import Place
from covey.engines.vllm.sampling import usual_gap
from covey.model.hardware import wait_for
from covey.objectives.advantages import Gdpo
from covey.observe.console import Console
from covey.observe.findings.case import Setting
from covey.observe.findings.doctor import Doctor
from covey.observe.findings.faults import reward_faults
from covey.observe.metrics import describe
from covey.observe.terminal import duration, one_line
from covey.records import Group
from covey.run.plan import Plan
from covey.run.wiring import Wiring
from covey.training.update import Learner

_GROUPS = 4  # for each process
_SHOWN = 4


def setting_of(plan: Plan, weights: Mapping[str, float]) -> Setting:
    run, objective = plan.run, plan.run.objective
    is_corrected = objective.correction or (objective.old_logprobs == "sampler" and not run.lag)
    dtypes = {plan.dtype, *([torch.bfloat16] if run.lora and not run.engine.runs_the_model else [])}
    return Setting(
        weights,
        deciding=run.eval_pass.reward or next(iter(weights), None),
        solved_at=run.eval_pass.at_least,
        usual_gap=None if is_corrected else usual_gap(dtypes, False) / min(run.sampling.temperature or 1, 1),
        groups=run.prompts_per_step,
        compares=bool(weights) and objective.advantage.compares and not (run.teacher or run.demonstrations),
        scales_apart=isinstance(objective.advantage, Gdpo),
        means_to_stop=not run.sampling.ignore_eos,
        kl_per_row=objective.kl_in == "reward",
        held_out=len(plan.eval_prompts) * run.eval_group_size if plan.eval_prompts else 0,
    )


def try_out(wiring: Wiring, steps: int, console: Console) -> bool:
    """Samples, scores and takes a gradient, but moves no weight. Returns whether all looks well."""
    plan, run, loop = wiring.plan, wiring.plan.run, wiring.loop(Place(), 0, ())
    prompts = list(
        islice(plan.prompts, 0 if run.only_imitates else min(run.prompts_per_step, _GROUPS * plan.ranks.size))
    )
    started, groups, warnings = time.perf_counter(), list[Group](), list[str]()
    if prompts:
        groups, tally = loop.supply.collector.collect(prompts, 1, 0)
        warnings = _show(groups, tally.metrics, setting_of(plan, loop.learner.weights), console)
    drawing, scale = (
        time.perf_counter() - started,
        run.prompts_per_step / len(prompts) if prompts else run.updates_per_step,
    )
    step = (drawing + _seconds_to_learn(loop.learner, groups, plan) * run.passes) * scale
    each = duration(step) if step >= 60 else f"{step:.1f}s"
    console.say(f"A step will take about {each}, and the run {duration(step * steps)}.")
    for warning in warnings:
        console.warned(warning)
    return not warnings


def _show(groups: Sequence[Group], logged: dict[str, float], setting: Setting, console: Console) -> list[str]:
    """Gives the warnings."""
    console.say(f"Tried {len(groups)} group(s). From {groups[0].prompt.where}:")
    for trajectory in groups[0].trajectories[:_SHOWN]:
        said = [f"{name} {'None' if value is None else f'{value:g}'}" for name, value in trajectory.rewards.items()]
        if trajectory.counts:
            said.append(f"{trajectory.counts['turns']} turn(s), ended by '{trajectory.finish}'")
        console.say(f"  {', '.join(said)}  <-  {one_line(trajectory.completion, 100)}")
    line = {"step": 1.0} | logged | describe(groups, setting.weights)
    if setting.weights:
        differing = sum(group.has_signal(setting.weights) for group in groups)
        console.say(f"Signal: rewards differ within {differing} of {len(groups)} group(s).")
    if cut := line["completions/clipped_ratio"] * setting.means_to_stop:
        console.say(f"{cut:.0%} of the completions were cut off by the limit on tokens.")
    unscored = [name for name in setting.weights if f"rewards/{name}/mean" not in line and not reward_faults(line)]
    return [
        *(f"Reward '{name}' gave no score here. If it should apply, does it lack a `return`?" for name in unscored),
        *map(str, Doctor(setting).examine(line, groups)),
    ]


def _seconds_to_learn(learner: Learner, groups: Sequence[Group], plan: Plan) -> float:
    """As if every row had an advantage, so that none is skipped."""
    started, batch = time.perf_counter(), learner.prepare(groups)
    ones = torch.ones_like(batch.row_advantage)
    learner.accumulate(replace(batch, row_advantage=ones, advantage=batch.spread(ones)))
    learner.stepper.discard()
    wait_for(plan.device)
    return time.perf_counter() - started
