"""Who watches a run: its report, the trackers and callbacks that it asks for, and the diagnosis."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from covey.engines.vllm.sampling import usual_gap
from covey.errors import InputError
from covey.model.hardware import wait_for
from covey.objectives.advantages import Gdpo
from covey.observe.callbacks import Callback
from covey.observe.findings.case import Setting
from covey.observe.findings.doctor import Doctor
from covey.observe.report import Reporter
from covey.observe.rollouts import rollout_lines
from covey.observe.trackers.base import Tracking
from covey.observe.watch import Observer, Watch
from covey.records import Metrics
from covey.run.plan import Plan
from covey.training.signals import StopRequest


def observers_of(plan: Plan, stop: StopRequest, warn: Callable[[str], None]) -> list[Observer]:
    """Every rank must call it, and only the first gets any. They write nothing until the run begins."""
    run, out, found = plan.run, plan.folder.path, list[Observer]()
    lines = partial(rollout_lines, detail="tokens" if run.log_rollouts == "tokens" else "text")

    def make() -> None:
        found.append(Reporter(out, warn))
        for tracker in run.track:
            if obstacle := tracker.obstacle(os.environ):
                raise InputError(f"track: {obstacle}.")
            found.append(Tracking(tracker, out, warn))
        found.extend(Callback(given, out, lines, stop.finish) for given in run.callbacks)

    plan.ranks.first_does(make)
    return found


def watch_of(plan: Plan, observers: Sequence[Observer], weights: Mapping[str, float], history: list[Metrics]) -> Watch:
    """Goes on from `history`. The folder is told first, since the report reads it."""
    doctor = Doctor(setting_of(plan, weights), history, plan.folder.kinds_found())
    return Watch([plan.folder, *observers] * plan.ranks.is_first, partial(wait_for, plan.device), doctor, history)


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
