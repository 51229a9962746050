"""One call of a reward: the arguments that it names, and a check of what it returns."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from covey.data.arguments import matching_columns
from covey.errors import InputError, short_repr
from covey.records import FailedZero, Prompt, RewardResult, Trajectory, parse_reward
from covey.rewards.replies import attach_reply, final_messages, last_reply, messages_carrying_replies
from covey.rewards.scorer import Scorer
from covey.rewards.worker import LOGGER

Attempt = tuple[Prompt, Trajectory]


@dataclass(frozen=True)
class Call:
    scorer: Scorer
    attempts: Sequence[Attempt]

    def __str__(self) -> str:
        places = list(dict.fromkeys(prompt.where for prompt, _ in self.attempts))
        if len(places) > 1:
            return f"Reward '{self.scorer.name}', on a batch of {len(places)} rows that starts with {places[0]},"
        return f"Reward '{self.scorer.name}', on {places[0]} {short_repr(self.attempts[0][0].row, 300)},"

    def arguments(self, step: int, steps: int) -> dict[str, Any]:
        scorer, attempts = self.scorer, self.attempts
        if scorer.gather:
            return scorer.gather(attempts, step, steps)
        columns = dict.fromkeys(name for prompt, _ in attempts for name in prompt.row)
        filled = [*columns, *(name for name in scorer.adapted if matching_columns(name, columns))]
        getters = {name: partial(self._cell, name) for name in filled} | _GETTERS
        # These go only to a function that names them, since one with **kwargs may take every keyword for a column.
        for name in scorer.wanted:
            if name in _REPLY_GETTERS and name not in (*filled, *scorer.shadowed):
                getters[name] = _REPLY_GETTERS[name]
            elif name in _BUILTIN_GETTERS:
                getters[name] = _BUILTIN_GETTERS[name]
        whole: dict[str, Any] = {"step": step}
        if scorer.batched:
            getters |= _BATCH_GETTERS
            state = SimpleNamespace(global_step=step - 1, max_steps=steps)
            whole |= {"trainer_state": state, "log_metric": LOGGER, "log_extra": LOGGER}
        # A column that only other rows have is None here, unless the function has a default for it.
        names = [name for name in scorer.wanted if name in getters or name in whole or name not in scorer.optional]
        if scorer.takes_all:
            fixed = getattr(scorer.function, "keywords", {})
            names += [name for name in (*getters, *whole) if name not in fixed]
        arguments = {}
        for name in names:
            values = [getters.get(name, partial(self._cell, name))(*attempt) for attempt in attempts]
            arguments[name] = whole[name] if name in whole else values if scorer.batched else values[0]
        return arguments

    def results(self, result: Any) -> list[RewardResult]:
        if not self.scorer.batched:
            return [_result(self, result)]
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            raise InputError(f"{self} returned {short_repr(values)}. It takes `completions`, so it must return a list.")
        if len(values) != len(self.attempts):
            raise InputError(f"{self} returned {len(values)} values for {len(self.attempts)} completions.")
        return [_result(self, value) for value in values]

    def _cell(self, name: str, prompt: Prompt, _: Trajectory) -> Any:
        return copy.deepcopy(self.scorer.cell(name, prompt.row, prompt.where))


def _as_trl_completion(prompt: Prompt, trajectory: Trajectory) -> Any:
    opening = prompt.row["prompt"]
    if trajectory.opening is not None:
        return messages_carrying_replies(trajectory)[trajectory.opening :]
    if isinstance(opening, str):
        return attach_reply(trajectory.completion, last_reply(trajectory))
    return messages_carrying_replies(trajectory)[len(opening) :]


_GETTERS: dict[str, Callable[[Prompt, Trajectory], Any]] = {
    "completion": lambda _, trajectory: trajectory.completion,
    "prompt": lambda prompt, _: copy.deepcopy(prompt.row["prompt"]),
    "messages": lambda _, trajectory: copy.deepcopy(trajectory.messages),
    "tokens": lambda _, trajectory: trajectory.tokens,
    "truncated": lambda _, trajectory: trajectory.truncated,
    "row": lambda prompt, _: copy.deepcopy(prompt.row),
}
_REPLY_GETTERS: dict[str, Callable[[Prompt, Trajectory], Any]] = {
    "reasoning": lambda _, trajectory: last_reply(trajectory).reasoning or "",
    "final_text": lambda _, trajectory: last_reply(trajectory).text,
}
_BUILTIN_GETTERS: dict[str, Callable[[Prompt, Trajectory], Any]] = {
    "_reply": lambda _, trajectory: last_reply(trajectory),
    "_final_messages": lambda _, trajectory: final_messages(trajectory),
}
_BATCH_GETTERS = {
    "completions": _as_trl_completion,
    "prompts": _GETTERS["prompt"],
    "completion_ids": _GETTERS["tokens"],
}


def _result(call: Call, value: Any) -> RewardResult:
    if isinstance(value, RewardResult):
        return value
    if isinstance(value, FailedZero):
        return RewardResult(failure=value.failure)
    try:
        return RewardResult(parse_reward(value))
    except InputError:
        given = "the text " * isinstance(value, str) + short_repr(value)
        raise InputError(
            f"{call} returned {given}. A reward is a finite number, or None if it does not apply."
        ) from None
