"""What `episode`, `tools` and `environment` come to."""

from dataclasses import replace

from covey.data.rows import Rows
from covey.data.started import CONTINUE, started_turn
from covey.errors import InputError
from covey.rollout.episodes.environments import Gym
from covey.rollout.episodes.script import OwnCode, Script
from covey.rollout.episodes.tools import Toolbox
from covey.run.settings import Run

_ROWS_CHECKED = 10_000
_NOT_CONTINUED = f"{CONTINUE} is for single turns, and not for `episode`, `tools` or `environment`. Leave it out."


def script_of(run: Run) -> tuple[Script | None, Run]:
    """Also gives the run with its data as the script needs it: as messages, beside the tools' schemas."""
    if run.has_episodes and (run.data.continue_final_message or run.data.template_args.get(CONTINUE)):
        raise InputError(f"data.{_NOT_CONTINUED}")
    if run.has_episodes and run.data.response_prefix:
        raise InputError(f"data.{_NOT_CONTINUED.replace(CONTINUE, 'response_prefix')}")
    if run.episode or not run.has_episodes:
        return OwnCode(run.episode) if run.episode else None, run
    if run.data.chat is False or run.data.tools:
        raise InputError("`tools` and `environment` decide data.chat and data.tools. Leave those out.")
    toolbox = Toolbox(run.tools)
    data = replace(run.data, chat=True, tools=toolbox.schemas or None)
    return Gym(run.environment, toolbox) if run.environment else toolbox, replace(run, data=data)


def check_rows(script: Script, rows: Rows) -> None:
    for where, row in map(rows.__getitem__, range(min(len(rows), _ROWS_CHECKED))):
        try:
            if started_turn(row):
                raise InputError(_NOT_CONTINUED)
            script.check(row)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
