"""Trying a run on a few groups before it starts."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from covey.data.feed import Feed, Place
from covey.model.hardware import wait_for
from covey.observe.console import Console
from covey.observe.findings.case import Setting
from covey.observe.findings.doctor import Doctor
from covey.observe.findings.faults import reward_faults
from covey.observe.metrics import describe
from covey.observe.terminal import duration, one_line
from covey.records import Group
from covey.run.observers import setting_of
from covey.run.plan import Plan
from covey.run.wiring import Wiring
from covey.training.update import Learner

_GROUPS = 4  # for each process
_SHOWN = 4


def try_out(wiring: Wiring, steps: int, console: Console) -> bool:
    """Samples, scores and takes a gradient, but moves no weight. Returns whether all looks well."""
    plan, run, loop = wiring.plan, wiring.plan.run, wiring.loop(Place(), 0, ())
    size = 0 if run.only_imitates else min(run.prompts_per_step, _GROUPS * plan.ranks.size)
    prompts = Feed(plan.prompts, run.seed, run.shuffle, size, None, Place()).take() if size else []
    started, groups, warnings = time.perf_counter(), list[Group](), list[str]()
    if prompts:
        groups, tally = loop.supply.collector.collect(prompts, 1, 0)
        warnings = _show(groups, tally.metrics, setting_of(plan, loop.learner.weights), console)
    drawn = time.perf_counter()
    if not math.isfinite(_try_gradient(loop.learner, groups, plan)):
        warnings.append("The loss is not finite, so updates would be skipped. Try `dtype: float32`.")
    scale = run.prompts_per_step / len(prompts) if prompts else run.updates_per_step
    step = (drawn - started + (time.perf_counter() - drawn) * run.passes) * scale
    each = duration(step) if step >= 60 else f"{step:.1f}s"
    more = " Resampling adds to that." * bool(run.objective.resample)
    console.say(f"A step will take about {each}, and the run {duration(step * steps)}.{more}")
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
    cut = line["completions/clipped_ratio"] * setting.means_to_stop
    of_cut = f"{cut:.0%} of the completions were cut off by the limit on tokens."
    if 0 < cut <= 0.5:
        console.say(of_cut)
    unscored = [name for name in setting.weights if f"rewards/{name}/mean" not in line and not reward_faults(line)]
    return [
        *[f"{of_cut} Raise sampling.max_tokens, or add a sampling.stop string."] * (cut > 0.5),
        *(f"Reward '{name}' gave no score here. If it should apply, does it lack a `return`?" for name in unscored),
        *map(str, Doctor(setting).examine(line, groups)),
    ]


def _try_gradient(learner: Learner, groups: Sequence[Group], plan: Plan) -> float:
    """As if every row had an advantage, so that none is skipped. Gives the loss."""
    batch = learner.prepare(groups)
    ones = torch.ones_like(batch.row_advantage)
    metrics, _ = learner.accumulate(replace(batch, row_advantage=ones, advantage=batch.spread(ones)))
    learner.stepper.discard()
    wait_for(plan.device)
    return metrics["loss"]
