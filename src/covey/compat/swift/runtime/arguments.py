"""What ms-swift passes to a reward."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from covey.chat.messages import content_text
from covey.errors import InputError, suggest
from covey.records import Prompt, Row, Trajectory
from covey.rewards.replies import attach_reply, last_reply, messages_carrying_replies
from covey.rewards.scorer import BATCH_NAMES, Scorer, scorer_of

_GIVEN = (
    *("messages", "response_token_ids", "finish_reason", "is_truncated", "prompt_id", "request_id"),
    *("rollout_infos", "trajectory_inputs", "trainer_state"),
)


def scorer_for(function: Callable[..., Any], name: str, method: Callable[..., Any], skip: int = 1) -> Scorer:
    """`function` takes all that `gather` makes. After `skip` parameters, `method` names the columns that it needs."""
    parameters = list(inspect.signature(method).parameters.values())[skip:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    columns = [p.name for p in named if p.default is p.empty and p.name not in _GIVEN]
    for column in (column for column in columns if column in BATCH_NAMES):
        raise InputError(f"Reward '{name}' takes '{column}', which ms-swift does not pass. {suggest(column, _GIVEN)}")
    return replace(scorer_of(function, name, {}), wanted=("completions", *columns), gather=_gather)


def call(method: Callable[..., Any], first: Any, keywords: dict[str, Any]) -> Any:
    """Without `**kwargs`, the method gets only what it names."""
    parameters = inspect.signature(method).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    taken = next(iter(parameters), None)  # by `first`, though a column may have that name
    return method(first, **{k: v for k, v in keywords.items() if k != taken and (takes_all or k in parameters)})


def rows_of(keywords: dict[str, Any]) -> list[Row]:
    columns = {name: values for name, values in keywords.items() if isinstance(values, list)}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _gather(attempts: Sequence[tuple[Prompt, Trajectory]], step: int, steps: int) -> dict[str, Any]:
    samples = [_samples(prompt, trajectory, at) for at, (prompt, trajectory) in enumerate(attempts)]
    rows = [each[-1] for each in samples]
    names = dict.fromkeys(name for row in rows for name in row)
    keywords: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
    keywords["completions"] = [attach_reply(content_text(each.completion), last_reply(each)) for _, each in attempts]
    keywords["trainer_state"] = SimpleNamespace(global_step=max(step - 1, 0), max_steps=steps)
    if any(trajectory.notes for _, trajectory in attempts):
        keywords["trajectory_inputs"] = {each[-1]["request_id"]: each for each in samples}
    return keywords


def _samples(prompt: Prompt, trajectory: Trajectory, place: int) -> list[Row]:
    """One row for each output of a scheduler, and otherwise just one."""
    usual: Row = prompt.row | {
        "messages": messages_carrying_replies(trajectory),
        "response_token_ids": trajectory.tokens,
        "finish_reason": "length" if trajectory.truncated else "stop",
        "prompt_id": f"prompt_{prompt.serial}",
        "request_id": f"request_{prompt.serial}_{place}",
        "rollout_infos": {},
    }
    rows = [usual | output for output in trajectory.notes.get("outputs") or [{}]]
    return [copy.deepcopy(row) | {"is_truncated": row["finish_reason"] == "length"} for row in rows]
