"""The settings of a run whose prompts come from outside: a loop of the user's own, or a server's clients."""

from collections.abc import Mapping
from typing import Any

from covey import parts
from covey.errors import InputError
from covey.run import settings

REWARD = "reward"
_ENDLESS = 10**9  # steps
_OF_THE_LOOP = (
    *("data", "eval_data", "rewards", "reward_timeout", "reward_workers", "episode", "tools", "environment", "epochs"),
    *("lag", "parallel", "shuffle", "eval_every", "eval_group_size", "eval_sampling", "eval_pass"),
    *("print_completions", "label", "callbacks"),
)
OF_THE_TEMPLATE = {"chat_template", "template_args"}


def run_without_data(given: Mapping[str, Any]) -> settings.Run:
    """The settings of a run of episodes that covey does not play, on one row that holds nothing."""
    template = parts.keyed(given.get("data"), "path")
    for key in (key for key in _OF_THE_LOOP if given.get(key) is not None):
        if key != "data" or template.keys() - OF_THE_TEMPLATE:
            raise InputError(f"`{key}` has no effect when the loop is yours. Leave it out.")
    stand_ins = {"data": {"path": [{"row": 0}], **template}, "episode": {"use": _by_the_user, "name": REWARD}}
    run = settings.load(None, {"steps": _ENDLESS, "reward_workers": 0, **given} | stand_ins)
    if run.objective.resample:
        raise InputError("objective.resample draws prompts, which is your loop's work. Set it to null.")
    if run.steps == _ENDLESS and (run.optimizer.schedule != "constant" or 0 < run.optimizer.warmup < 1):
        raise InputError("The optimizer's schedule needs the length of the run. Set `steps`.")
    return run


def _by_the_user(row: Any, policy: Any) -> None:
    """Stands for the episodes that the user plays, so that the run is planned for them. Nothing calls it."""
