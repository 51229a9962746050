"""`covey eval` and `covey.evaluate`: evaluating a model without training it."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from covey import parts
from covey.builders.model import build_engine, build_model
from covey.builders.rollout import build_collector, build_evaluator, build_rewards
from covey.config import cautions, settings
from covey.config.plan import Plan
from covey.config.unpacking import with_trained_weights
from covey.errors import InputError, short_repr
from covey.model.hardware import synchronize
from covey.observe import evaluation_files
from covey.observe.console import Console
from covey.observe.diagnostics import reward_faults
from covey.observe.observers import Observer, Observers
from covey.observe.row_scores import merge_repeats
from covey.parallel.ranks import init_distributed
from covey.records import Group, Metrics, Row
from covey.training.signals import StopRequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """An evaluation's metrics, and its rows with their results, as `metrics.json` and `rows.jsonl` have them."""

    metrics: Metrics  # by name, such as `eval_reward` and `eval_pass@1`
    rows: list[Row] = field(repr=False)  # each with its `pass_rate`, `reward`, `rewards` and `completions`
    out: Path | None = None  # the folder that they were written to, if any


class _RowCollector(Observer):
    """Keeps the results of each evaluated row."""

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def on_eval(self, step: int, groups: Sequence[Group]) -> None:
        self.rows += map(evaluation_files.build_row, merge_repeats(groups))


def evaluate(file: str | os.PathLike[str] | None = None, /, **keys: Any) -> Evaluation:
    """Score a model on `eval_data`, or without it on `data`. With `out`, write the results into that folder too.

    `file` is a run file, or the folder of a run or a checkpoint, which stands for its weights and held-out rows.
    Keywords are the keys of a run file, where `data`, `sampling` and `group_size` mean those of the evaluation.
    """
    file, folder = None if file is None else Path(file), parts.PathField(or_name=False).resolve(keys.pop("out", None))
    if not isinstance(folder, str | None):
        raise InputError(f"out: name one folder, not {short_repr(folder)}.")
    if out := Path(folder) if folder else None:
        evaluation_files.check_folder(out)
    with with_trained_weights(file, keys) as (file, keys):
        return evaluate_run(settings.for_evaluation(file, keys), file.parent if file else None, out)


def evaluate_run(run: settings.Run, settings_folder: Path | None = None, out: Path | None = None) -> Evaluation:
    """Evaluates a run whose settings have been read. Under torchrun every rank gets the result, and rank 0 writes it.

    If the settings or the model come from a run's folder, the rows are those that the run held out.
    """
    with init_distributed(run.device) as ranks, ExitStack() as stack:
        console, collected = Console(stderr=True, quiet=not ranks.is_rank0), _RowCollector()
        stack.enter_context(console.showing_warnings())
        plan = Plan.create(run, ranks, training=False, settings_folder=settings_folder)
        assert plan.eval_prompts is not None
        for warning in dict.fromkeys(cautions.prompt_warnings(plan)):
            logger.warning(warning)
        rewards, model = build_rewards(plan, stack), build_model(plan, stack, trainable=False)
        engine = build_engine(model, stack)
        evaluator = build_evaluator(plan, plan.eval_prompts, engine, build_collector(model, engine, rewards, stack))
        with console.live_panel(steps=0):
            observers = Observers([console, collected], partial(synchronize, plan.device))
            metrics = evaluator.run(0, observers, StopRequest())
        for fault in reward_faults(metrics).values():
            logger.warning(fault)
        if out:
            ranks.on_rank0(lambda: evaluation_files.write(out, collected.rows, metrics))
    return Evaluation(metrics, collected.rows, out)
