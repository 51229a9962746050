"""A run's report, and the trackers and callbacks that its settings ask for."""

import os
from collections.abc import Callable
from functools import partial

from covey.errors import InputError
from covey.observe.callbacks import Callback
from covey.observe.folder import rollout_lines
from covey.observe.report import Reporter
from covey.observe.trackers.base import Tracking
from covey.observe.watch import Observer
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
