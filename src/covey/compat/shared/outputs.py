"""Translates what a run puts out: checkpoints, evaluations, printed completions and trackers."""

import math
import os
import re
from pathlib import Path

from covey.compat.reader import Keys, OptionReader, changed_variables, present
from covey.compat.shared.batches import Batches, check_eval_batch
from covey.relocation import MARKER

_KEEP_ALL = 1_000_000
_STRATEGIES = {"no": "no", "false": "no", "steps": "steps", "true": "steps", "epoch": "epoch", "best": "best"}
_HELD_OUT_METRIC = re.compile(r"reward(_std)?|rewards/.+/(mean|std)|entropy|completions/(m\w+_length|clipped_ratio)")
_TRACKERS = ("tensorboard", "wandb")
_WANDB_ROLES = ("run_name", "wandb_project", "wandb_entity", "wandb_run_group", "wandb_kwargs", "log_unique_prompts")
_WANDB_KWARGS = ("project", "entity", "name", "group", "tags", "mode")


def strategy(opts: OptionReader, role: str, otherwise: str) -> str:
    """Reads `save_strategy` or `eval_strategy` as `no`, `steps`, `epoch` or `best`."""
    return str(opts.choice(role, _STRATEGIES, otherwise))


def save_keys(opts: OptionReader, batches: Batches, default: str = "steps") -> Keys:
    """Translates how often checkpoints are saved, and how many are kept."""
    if (when := strategy(opts, "save_strategy", default)) == "no":
        return {"keep_checkpoints": 0}
    every = _interval(opts, batches, when, "save_steps", "saves_per_epoch")
    return present(save_every=every, keep_checkpoints=max(opts["save_total_limit"] or 0, 0) or _KEEP_ALL)


def eval_keys(opts: OptionReader, batches: Batches, when: str, default_steps: float | None = None) -> Keys:
    """Translates the interval and the group size of evaluation. `when` is a `strategy`."""
    every = _interval(opts, batches, when, "eval_steps", "evals_per_epoch", default_steps)
    group_size = opts["num_generations_eval"] or batches.group_size
    if opts.peek("per_device_train_batch_size"):  # EasyDeL has no such batches
        check_eval_batch(opts, group_size)
    return present(eval_every=every, eval_group_size=group_size)


def best_keys(opts: OptionReader, keys: Keys) -> Keys:
    """Translates `keep_best`. `keys` are those so far, with the intervals of evaluating and saving."""
    roles = ("metric_for_best_model", "greater_is_better", "early_stopping_patience", "early_stop_interval")
    planned = {**keys, **opts.overrides}
    if not planned.get("eval_every") or planned.get("keep_checkpoints") == 0:
        opts.mark_no_effect("this run does not both evaluate at intervals and save", *roles)
        return {}
    best = present(patience=opts["early_stopping_patience"] or _saves_as_evaluations(opts, planned) or None)
    metric = (opts.peek("metric_for_best_model") or "reward").removeprefix("eval_")
    if _HELD_OUT_METRIC.fullmatch(metric):
        opts.mark_translated("metric_for_best_model")
        best |= present(metric=None if metric == "reward" else f"eval_{metric}")
        best |= present(mode="min" if opts["greater_is_better"] is False else None)
    elif best:
        opts.refuse("metric_for_best_model", f"an evaluation has no {metric} to stop by. It has `reward`.")
    else:
        opts.mark_no_effect(f"an evaluation has no {metric}, so the best reward's checkpoint is kept", *roles[:2])
    return present(keep_best=best)


def _saves_as_evaluations(opts: OptionReader, keys: Keys) -> int | None:
    """Converts ms-swift's `early_stop_interval`, which counts saves."""
    if not (saves := opts["early_stop_interval"]):
        return None
    saving, evaluating = keys.get("save_every"), keys["eval_every"]
    if saving == evaluating:
        return int(saves)
    if isinstance(saving, int | float) and isinstance(evaluating, int | float) and (saving < 1) == (evaluating < 1):
        return math.ceil(round(float(saves * saving / evaluating), 6))
    opts.refuse("early_stop_interval", "saves and evaluations must both be counted in steps, or both in epochs.")
    return None


def _interval(
    opts: OptionReader, batches: Batches, when: str, steps: str, per_epoch: str, default: float | None = None
) -> float | str | None:
    if when == "steps" and (updates := opts[steps] or default):
        return updates if updates < 1 else batches.steps(updates)
    if when != "epoch":
        return None
    return f"epoch/{times}" if (times := opts[per_epoch] or 1) > 1 else "epoch"


def resume_keys(opts: OptionReader) -> Keys:
    """Returns `out` for the run whose checkpoint `resume_from_checkpoint` names, if it names one."""
    if not isinstance(named := opts["resume_from_checkpoint"], str):
        return {}
    path = Path(named).absolute()
    if folder := next((each for each in (path, path.parent.parent) if (each / MARKER).exists()), None):
        newest = max(folder.glob("checkpoints/step-*[0-9]"), default=path)
        if path not in (folder, newest):
            opts.refuse("resume_from_checkpoint", f"a run resumes from its newest checkpoint, {newest.name}.")
        return {"out": str(folder)}
    opts.refuse("resume_from_checkpoint", "it is no run of covey's. To start from its weights, name it as the model.")
    return {}


def print_keys(opts: OptionReader, batches: Batches) -> Keys:
    """Translates how many completions are printed."""
    if not opts["log_completions"]:
        return {}
    count = opts["num_completions_to_print"]
    return {"print_completions": batches.prompts * batches.group_size if count is None else count}


def track_keys(opts: OptionReader, completions: str = "log_completions", project_enables: bool = False) -> Keys:
    """Translates `track`. A tracker that cannot run here is reported and left out.

    `completions` is the role that turns tables on. With `project_enables`, naming a project turns wandb on.
    """
    asked = _requested_trackers(opts, project_enables)
    if "track" in opts.overrides:
        opts.mark_no_effect("--track replaces them", *asked.values(), *_WANDB_ROLES, "wandb_mode")
        return {}
    reasons = {name: _why_unavailable(opts, name) for name in asked}
    working = [name for name in asked if not reasons[name]]
    for name, role in asked.items():
        if name in working:
            opts.mark_translated(role)
        elif list(asked.values()).count(role) > 1 and role in opts:  # one of several in `report_to`
            opts.mark_translated(role)
            opts.no_effect[f"{opts.name(role)}.{name}"] = str(reasons[name])
        else:
            opts.mark_no_effect(str(reasons[name]), role)
    if "wandb" not in working:
        opts.mark_no_effect(reasons.get("wandb") or "nothing is sent to wandb", *_WANDB_ROLES, "wandb_mode")
    return present(track=[_wandb(opts, completions) if name == "wandb" else name for name in working] or None)


def _requested_trackers(opts: OptionReader, project_enables: bool) -> dict[str, str]:
    """Returns the name of each tracker that the config asks for, with the role that asks."""
    listed = opts.peek("report_to") or ()
    names = [name.lower() for name in ([listed] if isinstance(listed, str) else listed)]
    asked = {each: "report_to" for name in names for each in {"all": _TRACKERS, "none": ()}.get(name, [name])}
    if project_enables and opts.peek("wandb_project") and "use_wandb" not in opts:
        asked["wandb"] = "wandb_project"
    asked |= {name: f"use_{name}" for name in _TRACKERS if opts.peek(f"use_{name}")}
    for role in {"report_to", "use_wandb", "use_tensorboard"} - {*asked.values()}:
        opts.mark_translated(role)  # it turns trackers off
    # A converted file must not need a package or a login that its config never named.
    return {name: role for name, role in asked.items() if opts.is_live or role in opts}


def _why_unavailable(opts: OptionReader, name: str) -> str | None:
    if name not in _TRACKERS:
        return f"covey reports to TensorBoard and wandb, and not to {name}"
    variables = os.environ | changed_variables(opts.peek("environment") or {}) if opts.is_live else {}
    environment = {key: value for key, value in variables.items() if value is not None}
    if mode := _wandb_mode(opts):
        environment["WANDB_MODE"] = mode
    if name == "wandb" and environment.get("WANDB_MODE") == "disabled":
        return "wandb's mode is `disabled`"
    if not opts.is_live:
        return None
    from covey.observe.tracking import TRACKERS  # converting needs no torch

    return TRACKERS[name]().why_unavailable(environment)


def _wandb_mode(opts: OptionReader) -> str:
    return str(opts.peek("wandb_mode") or (opts.peek("wandb_kwargs") or {}).get("mode") or "")


def _wandb(opts: OptionReader, completions: str) -> Keys:
    arguments = opts["wandb_kwargs"] or {}
    has_tables = bool(opts[completions])
    opts.check_keys("wandb_kwargs", arguments, _WANDB_KWARGS, **dict.fromkeys(arguments, "covey starts wandb itself"))
    opts.mark_translated("wandb_mode")
    opts.mark_no_effect("there is no table without log_completions", "log_unique_prompts")
    return present(
        use="wandb",
        project=opts["wandb_project"] or arguments.get("project"),
        entity=opts["wandb_entity"] or arguments.get("entity"),
        name=opts["run_name"] or arguments.get("name"),
        group=opts["wandb_run_group"] or arguments.get("group"),
        tags=arguments.get("tags"),
        offline=_wandb_mode(opts) in ("offline", "dryrun") or None,
        completions=has_tables or None,
        unique_prompts=(has_tables and opts["log_unique_prompts"]) or None,
    )
