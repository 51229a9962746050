"""Trying a run on a few groups before it starts."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from covey.data import columns
from covey.data.feed import Feed, Place
from covey.errors import brief
from covey.model.hardware import wait_for
from covey.objectives.control import Resample
from covey.observe.console import Console
from covey.observe.findings.case import Setting
from covey.observe.findings.doctor import Doctor
from covey.observe.findings.faults import reward_faults
from covey.observe.metrics import UNCLOSED, describe
from covey.observe.report.turns import turns_of
from covey.observe.terminal import duration, labelled, one_line
from covey.records import Group, Metrics
from covey.run.observers import setting_of
from covey.run.plan import Plan
from covey.run.wiring import Wiring
from covey.training.update import Learner

_GROUPS = 4  # for each process
_SHOWN = 4
_CUT = "{:.0%} of the completions were cut off by the limit on tokens."


def try_out(wiring: Wiring, steps: int, console: Console) -> bool:
    """Samples, scores and takes a gradient, but moves no weight. Returns whether all looks well."""
    plan, run, loop = wiring.plan, wiring.plan.run, wiring.loop(Place(), 0, ())
    size = 0 if run.only_imitates else min(run.prompts_per_step, _GROUPS * plan.ranks.size)
    prompts = Feed(plan.prompts, run.seed, run.shuffle, size, None, Place()).take() if size else []
    setting, groups, line = setting_of(plan, loop.learner.weights), list[Group](), {"step": 1.0}
    started = time.perf_counter()
    if prompts:
        groups, tally = loop.supply.collector.collect(prompts, 1, 0)
        line |= tally.metrics | describe(groups, setting.weights)
        _show(groups, setting, console)
    drawn = time.perf_counter()
    line |= _try_gradient(loop.learner, groups, plan)
    rounds = _rounds(run.objective.resample, groups, setting.weights)
    scale = run.prompts_per_step / len(prompts) if prompts else run.updates_per_step
    step = ((drawn - started) * rounds + (time.perf_counter() - drawn) * run.passes) * scale
    cut = line.get("completions/clipped_ratio", 0) * setting.means_to_stop
    if line.get(UNCLOSED, 0) > 0.5:
        cut = 0  # the finding about unclosed reasoning says it better
    if 0 < cut <= 0.5:
        console.say(_CUT.format(cut))
    each = duration(step) if step >= 60 else f"{step:.1f}s"
    resampling = f", with {rounds} rounds of sampling" * (rounds > 1)
    console.say(f"A step will take about {each}{resampling}, and the run {duration(step * steps)}.")
    warnings = list(_warnings(line, groups, setting, cut))
    for warning in warnings:
        console.warned(warning)
    return not warnings


def _show(groups: Sequence[Group], setting: Setting, console: Console) -> None:
    prompt = groups[0].prompt
    console.say(f"Tried {len(groups)} group(s). From {prompt.where}:")
    asked = "".join(text for message in prompt.messages[-1:] for _, text in turns_of(message))
    cells = ", ".join(f"{name}={brief(cell, 60)}" for name, cell in prompt.row.items() if name not in columns.PROMPTS)
    for line in filter(None, (asked, cells)):
        console.say(f"  {one_line(line, 200)}", "dim")
    for trajectory in groups[0].trajectories[:_SHOWN]:
        values = {name: "None" if value is None else f"{value:g}" for name, value in trajectory.rewards.items()}
        said = [f"{name} {value}" for name, value in (values | dict.fromkeys(trajectory.failures, "failed")).items()]
        if trajectory.counts:
            said.append(f"{trajectory.counts['turns']} turn(s), ended by '{trajectory.finish}'")
        console.say(f"  {', '.join(said)}  <-  {one_line(labelled(trajectory, 40), 100)}")
    if setting.weights:
        differing = sum(group.has_signal(setting.weights) for group in groups)
        each = [f"{name} in {sum(group.has_signal({name: 1}) for group in groups)}" for name in setting.weights]
        apart = f": {', '.join(each)}" * (len(each) > 1)
        console.say(f"Signal: rewards differ within {differing} of {len(groups)} group(s){apart}.")


def _try_gradient(learner: Learner, groups: Sequence[Group], plan: Plan) -> Metrics:
    """As if every row had an advantage, so that none is skipped."""
    batch = learner.prepare(groups)
    ones = torch.ones_like(batch.row_advantage)
    metrics, current = learner.accumulate(replace(batch, row_advantage=ones, advantage=batch.spread(ones)))
    learner.stepper.discard()
    wait_for(plan.device)
    return {"loss": metrics["loss"], "sampler_gap": (current - batch.sampler).abs().nanmean().item()}


def _rounds(resample: Resample | None, groups: Sequence[Group], weights: Mapping[str, float]) -> int:
    """How often a step would sample, if later groups tie as often as these."""
    if resample is None or not groups:
        return 1
    kept = len(resample.kept(groups, weights))
    return min(1 + resample.rounds, math.ceil(len(groups) / kept)) if kept else 1 + resample.rounds


def _warnings(line: Metrics, groups: Sequence[Group], setting: Setting, cut: float) -> Iterator[str]:
    if cut > 0.5:
        yield f"{_CUT.format(cut)} Raise sampling.max_tokens, or add a sampling.stop string."
    for name in setting.weights if groups and not reward_faults(line) else ():
        if f"rewards/{name}/mean" not in line:
            yield f"Reward '{name}' gave no score here. If it should apply, does it lack a `return`?"
    yield from map(str, Doctor(setting).examine(line, groups))
    if not math.isfinite(line["loss"]):
        yield "The loss is not finite, so updates would be skipped. Try `dtype: float32`."
