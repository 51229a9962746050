"""Which trackers a config asks for. One that cannot run here is reported, and never stops the run."""

import os
from typing import Any

from covey.compat.reader import OptionReader, changed_variables, present

_KNOWN = ("tensorboard", "wandb")
_OF_WANDB = ("run_name", "wandb_project", "wandb_entity", "wandb_run_group", "wandb_kwargs", "log_unique_prompts")
_ARGUMENTS = ("project", "entity", "name", "group", "tags", "mode")


def tracking(sheet: OptionReader, completions: str = "log_completions", project_asks: bool = False) -> dict[str, Any]:
    """`completions` is the role that turns tables on. With `project_asks`, naming a project turns wandb on."""
    asked = _asked(sheet, project_asks)
    if "track" in sheet.overrides:
        sheet.mark_no_effect("--track replaces them", *asked.values(), *_OF_WANDB, "wandb_mode")
        return {}
    obstacles = {name: _obstacle(sheet, name) for name in asked}
    working = [name for name in asked if not obstacles[name]]
    for name, role in asked.items():
        if name in working:
            sheet.given(role)
        elif role in sheet:
            is_one_of_several = list(asked.values()).count(role) > 1
            sheet.idle[sheet.name(role) + f".{name}" * is_one_of_several] = str(obstacles[name])
    if list(asked.values()).count("report_to") > 1:  # those without effect are then named one by one
        sheet.given("report_to")
    if "wandb" not in working:
        sheet.mark_no_effect(obstacles.get("wandb") or "nothing is sent to wandb", *_OF_WANDB, "wandb_mode")
    return present(track=[_wandb(sheet, completions) if name == "wandb" else name for name in working] or None)


def _asked(sheet: OptionReader, project_asks: bool) -> dict[str, str]:
    """Each tracker's name, with the role that asks for it."""
    listed = sheet.peek("report_to") or ()
    names = [name.lower() for name in ([listed] if isinstance(listed, str) else listed)]
    asked = {each: "report_to" for name in names for each in {"all": _KNOWN, "none": ()}.get(name, [name])}
    if project_asks and sheet.peek("wandb_project") and "use_wandb" not in sheet:
        asked["wandb"] = "wandb_project"
    asked |= {name: f"use_{name}" for name in _KNOWN if sheet.peek(f"use_{name}")}
    for role in {"report_to", "use_wandb", "use_tensorboard"} - {*asked.values()}:
        sheet.given(role)  # it says no
    # A converted file must not need a package or a login that its config never named.
    return {name: role for name, role in asked.items() if sheet.is_live or role in sheet}


def _obstacle(sheet: OptionReader, name: str) -> str | None:
    if name not in _KNOWN:
        return f"covey reports to TensorBoard and wandb, and not to {name}"
    variables = os.environ | changed_variables(sheet.peek("environment") or {}) if sheet.is_live else {}
    environment = {key: value for key, value in variables.items() if value is not None}
    if mode := _mode(sheet):
        environment["WANDB_MODE"] = mode
    if name == "wandb" and environment.get("WANDB_MODE") == "disabled":
        return "wandb's mode is `disabled`"
    if not sheet.is_live:
        return None
    from covey.observe.trackers.choice import TRACKERS  # converting needs no torch

    return TRACKERS[name]().why_unavailable(environment)


def _mode(sheet: OptionReader) -> str:
    return str(sheet.peek("wandb_mode") or (sheet.peek("wandb_kwargs") or {}).get("mode") or "")


def _wandb(sheet: OptionReader, completions: str) -> dict[str, Any]:
    arguments, has_tables = sheet["wandb_kwargs"] or {}, bool(sheet[completions])
    sheet.within("wandb_kwargs", arguments, _ARGUMENTS, **dict.fromkeys(arguments, "covey starts wandb itself"))
    sheet.given("wandb_mode")
    sheet.mark_no_effect("there is no table without log_completions", "log_unique_prompts")
    return present(
        use="wandb",
        project=sheet["wandb_project"] or arguments.get("project"),
        entity=sheet["wandb_entity"] or arguments.get("entity"),
        name=sheet["run_name"] or arguments.get("name"),
        group=sheet["wandb_run_group"] or arguments.get("group"),
        tags=arguments.get("tags"),
        offline=_mode(sheet) in ("offline", "dryrun") or None,
        completions=has_tables or None,
        unique_prompts=(has_tables and sheet["log_unique_prompts"]) or None,
    )
