"""`covey eval`: evaluating a model without training it."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from covey.builders.model import build_engine, build_model
from covey.builders.rollout import build_collector, build_evaluator, build_rewards
from covey.config import cautions
from covey.config.plan import Plan
from covey.config.settings import Run
from covey.model.hardware import synchronize
from covey.observe.console import Console
from covey.observe.diagnostics import reward_faults
from covey.observe.observers import Observers
from covey.parallel.ranks import init_distributed
from covey.records import Metrics
from covey.training.signals import StopRequest

logger = logging.getLogger(__name__)


def evaluate(run: Run, settings_folder: Path | None = None) -> Metrics | None:
    """Evaluates the model on `eval_data`, or without it on `data`. Returns the metrics on rank 0, and None elsewhere.

    If the settings or the model come from a run's folder, the rows are those that the run held out.
    """
    with init_distributed(run.device) as ranks, ExitStack() as stack:
        console = Console(stderr=True, quiet=not ranks.is_rank0)
        stack.enter_context(console.showing_warnings())
        plan = Plan.create(run, ranks, training=False, settings_folder=settings_folder)
        assert plan.eval_prompts is not None
        for warning in dict.fromkeys(cautions.prompt_warnings(plan)):
            logger.warning(warning)
        rewards, model = build_rewards(plan, stack), build_model(plan, stack, trainable=False)
        engine = build_engine(model, stack)
        evaluator = build_evaluator(plan, plan.eval_prompts, engine, build_collector(model, engine, rewards, stack))
        with console.live_panel(steps=0):
            metrics = evaluator.run(0, Observers([console], partial(synchronize, plan.device)), StopRequest())
        for fault in reward_faults(metrics).values():
            logger.warning(fault)
    return metrics if ranks.is_rank0 else None
