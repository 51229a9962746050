"""Makes a class in `orms` one of a run's rewards, and calls it with the arguments that ms-swift passes."""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from covey.chat.messages import content_text
from covey.compat.swift.options import OPTIONS
from covey.compat.swift.runtime.inference import TransformersEngine, resolve_spec
from covey.compat.swift.runtime.loading import Plugins, construct
from covey.errors import InputError, suggest
from covey.records import Prompt, Row, Trajectory
from covey.rewards.builtin.base import Builtin
from covey.rewards.context import RewardContext
from covey.rewards.replies import attach_reply, last_reply, messages_carrying_replies
from covey.rewards.scorer import BATCH_NAMES, Sample, Scorer, build_scorer, keyword_parameters, to_columns

_GIVEN = (
    *("messages", "response_token_ids", "finish_reason", "is_truncated", "prompt_id", "request_id"),
    *("rollout_infos", "trajectory_inputs", "trainer_state"),
)
_DEFAULTS = {name: each.default for name, each in OPTIONS.items() if each.role and name.isidentifier()}


@dataclass(frozen=True)
class Reward(Builtin):
    """The reward that the `plugins` files, or ms-swift itself, register in `orms` under `key`."""

    key: str
    plugins: tuple[str, ...] = ()
    args: dict[str, Any] = field(default_factory=dict)  # the run's options, under ms-swift's names

    def scorer(self, context: RewardContext) -> Scorer:
        function = _PicklableReward(Plugins.read(self.plugins), self.key, _DEFAULTS | self.args)
        name = getattr(function.reward, "__name__", type(function.reward).__name__)
        return replace(build_swift_scorer(function, name, function.reward), in_process=_holds_a_model(function.reward))


class _PicklableReward:
    """Calls a plugin's reward. Each worker constructs that anew, since it may hold what cannot be pickled."""

    def __init__(self, plugins: Plugins, key: str, args: dict[str, Any]) -> None:
        self._arguments = plugins, key, args
        self.reward = found = plugins.find("orms", key)
        if isinstance(found, type) or (callable(found) and "completions" not in inspect.signature(found).parameters):
            options: dict[str, Any] = {name: partial(args.get, name) for name in args}
            options["tokenizer"] = lambda: resolve_spec(args["model"], None, args.get("trust_remote_code")).tokenizer
            self.reward = construct(found, {"args": SimpleNamespace(**args)}, options)
        if not callable(self.reward):
            raise InputError(f"orms['{key}'] needs a method `__call__(self, completions, **kwargs)`.")
        self.__module__ = self.reward.__module__  # so that a resumed run notices an edit to the plugin

    def __reduce__(self) -> tuple[Any, ...]:
        return _PicklableReward, self._arguments

    def __call__(self, completions: list[str], **keywords: Any) -> Any:
        return call_plugin(self.reward, completions, keywords)


def _holds_a_model(reward: Any) -> bool:
    """Returns whether the reward, its class or its module holds a model, which every worker would load again."""
    from torch.nn import Module

    holders = reward, type(reward), sys.modules.get(reward.__module__)
    held = [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
    held += [vars(value).get("model") for value in held if hasattr(value, "__dict__")]  # as in a pipeline
    return any(isinstance(value, Module | TransformersEngine) for value in held)


def build_swift_scorer(function: Callable[..., Any], name: str, method: Callable[..., Any], skip: int = 1) -> Scorer:
    """Wraps `function`, which takes all of ms-swift's keywords. After `skip` parameters, `method` names its columns."""
    named, _ = keyword_parameters(method, skip)
    columns = [key for key, parameter in named.items() if parameter.default is parameter.empty and key not in _GIVEN]
    if absent := next((column for column in columns if column in BATCH_NAMES), None):
        raise InputError(f"Reward '{name}' takes '{absent}', which ms-swift does not pass. {suggest(absent, _GIVEN)}")
    scorer = build_scorer(function, name, {})
    return replace(scorer, parameters=("completions", *columns), build_arguments=_build_arguments)


def call_plugin(method: Callable[..., Any], first: Any, keywords: dict[str, Any]) -> Any:
    """Calls the method with `first`, and with those of the keywords that it takes."""
    named, has_kwargs = keyword_parameters(method)
    taken = next(iter(inspect.signature(method).parameters), None)  # by `first`, though a column may have that name
    return method(first, **{k: v for k, v in keywords.items() if k != taken and (has_kwargs or k in named)})


def _build_arguments(samples: Sequence[Sample], step: int, steps: int) -> dict[str, Any]:
    outputs = [_output_rows(prompt, trajectory, index) for index, (prompt, trajectory) in enumerate(samples)]
    keywords: dict[str, Any] = to_columns([rows[-1] for rows in outputs])
    keywords["completions"] = [attach_reply(content_text(each.completion), last_reply(each)) for _, each in samples]
    keywords["trainer_state"] = SimpleNamespace(global_step=max(step - 1, 0), max_steps=steps)
    if any(trajectory.notes for _, trajectory in samples):
        keywords["trajectory_inputs"] = {rows[-1]["request_id"]: rows for rows in outputs}
    return keywords


def _output_rows(prompt: Prompt, trajectory: Trajectory, index: int) -> list[Row]:
    """Returns one row for each output of a scheduler, or a single row if there is no scheduler."""
    defaults: Row = prompt.row | {
        "messages": messages_carrying_replies(trajectory),
        "response_token_ids": trajectory.tokens,
        "finish_reason": "length" if trajectory.truncated else "stop",
        "prompt_id": f"prompt_{prompt.serial}",
        "request_id": f"request_{prompt.serial}_{index}",
        "rollout_infos": {},
    }
    rows = [defaults | output for output in trajectory.notes.get("outputs") or [{}]]
    return [copy.deepcopy(row) | {"is_truncated": row["finish_reason"] == "length"} for row in rows]
