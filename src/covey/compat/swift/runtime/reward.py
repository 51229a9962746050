"""A class in `orms`, as one of a run's rewards."""

import inspect
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from covey.compat.swift.options import OPTIONS
from covey.compat.swift.runtime import arguments
from covey.compat.swift.runtime.inference import TransformersEngine, tokenizer_of
from covey.compat.swift.runtime.loading import Plugins, construct
from covey.errors import InputError
from covey.rewards.builtin import Builtin
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer

_DEFAULTS = {name: each.default for name, each in OPTIONS.items() if each.role and name.isidentifier()}


@dataclass(frozen=True)
class Reward(Builtin):
    key: str
    plugins: tuple[str, ...] = ()
    args: dict[str, Any] = field(default_factory=dict)  # the run's options, under ms-swift's names

    def scorer(self, context: RewardContext) -> Scorer:
        caller = _Caller(Plugins.at(self.plugins), self.key, _DEFAULTS | self.args)
        reward = caller.reward
        name = getattr(reward, "__name__", type(reward).__name__)
        return replace(arguments.scorer_for(caller, name, reward), in_process=_holds_a_model(reward))


class _Caller:
    """A worker makes the reward anew, since its object may hold what cannot be pickled."""

    def __init__(self, plugins: Plugins, key: str, args: dict[str, Any]) -> None:
        self._recipe = plugins, key, args
        self.reward = found = plugins.find("orms", key)
        if isinstance(found, type) or (callable(found) and "completions" not in inspect.signature(found).parameters):
            options: dict[str, Any] = {name: partial(args.get, name) for name in args}
            options["tokenizer"] = lambda: tokenizer_of(args["model"], bool(args.get("trust_remote_code")))
            self.reward = construct(found, {"args": SimpleNamespace(**args)}, options)
        if not callable(self.reward):
            raise InputError(f"orms['{key}'] needs a method `__call__(self, completions, **kwargs)`.")
        self.__module__ = self.reward.__module__  # so that a resumed run notices an edit to the plugin

    def __reduce__(self) -> tuple[Any, ...]:
        return _Caller, self._recipe

    def __call__(self, completions: list[str], **keywords: Any) -> Any:
        return arguments.call(self.reward, completions, keywords)


def _holds_a_model(reward: Any) -> bool:
    """Every worker would load a copy of it."""
    from torch.nn import Module

    holders = reward, type(reward), sys.modules.get(reward.__module__)
    held = [thing for holder in holders for thing in getattr(holder, "__dict__", {}).values()]
    held += [vars(thing).get("model") for thing in held if hasattr(thing, "__dict__")]  # as in a pipeline
    return any(isinstance(thing, Module | TransformersEngine) for thing in held)
