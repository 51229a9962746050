"""Gym-style environments: reset, step and close."""

import asyncio
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from covey import plugins
from covey.data.arguments import matching_columns, read_argument
from covey.errors import InputError, first_line, short_repr, suggest
from covey.parts import PathOrName
from covey.plugins import callable_name
from covey.records import Message, OnError, Row, parse_reward
from covey.rollout.conversation.request import parse_messages
from covey.rollout.episodes.episode_fn import EpisodeContext, EpisodeFn
from covey.rollout.episodes.tools import ToolLoop

_COLUMN = "environment"


@dataclass(frozen=True)
class Environment:
    use: PathOrName
    weight: float = 1.0
    name: str | None = None  # of its reward, and in a row's `environment`
    on_error: OnError = "auto"
    arguments: dict[str, Any] = field(default_factory=dict)  # any other keys, for its constructor

    shorthand: ClassVar = "use"
    other_keys: ClassVar = "arguments"


class EnvironmentLoop(EpisodeFn):
    def __init__(self, environments: Sequence[Environment], toolbox: ToolLoop) -> None:
        makers = [plugins.load_callable(each.use, "environment") for each in environments]
        self._known = {e.name or callable_name(make): (make, e) for make, e in zip(makers, environments, strict=True)}
        if len(self._known) < len(environments):
            raise InputError("environment: two have the same name. Give each a `name`.")
        for name, (make, environment) in self._known.items():
            for method in ("reset", "step") if isinstance(make, type) else ():
                if not hasattr(make, method):
                    raise InputError(f"environment: {name} needs a method `{method}`.")
            try:
                inspect.signature(make).bind(**environment.arguments)
            except TypeError as error:
                raise InputError(f"environment: {name} cannot be made from these keys: {first_line(error)}") from None
        self._toolbox, self.code = toolbox, makers + toolbox.code
        self.reward_weights = {name: environment.weight for name, (_, environment) in self._known.items()}

    def on_error(self, row: Row) -> OnError:
        return self._known[self._chosen(row)][1].on_error

    def check(self, row: Row) -> None:
        self._toolbox.check(row)
        if isinstance(make := self._known[self._chosen(row)][0], type):
            _wanted(make.reset, row, 0, skip=1)  # type: ignore[attr-defined]

    async def run(self, scene: EpisodeContext) -> None:
        name, call = self._chosen(scene.row), scene.sideline.call
        make, environment = self._known[name]
        game = await call(make, **environment.arguments)
        try:
            seen = await call(game.reset, **_wanted(game.reset, scene.row, scene.policy.seed))
            scene.recording.messages = messages = parse_messages(scene.row["prompt"]) if scene.row["prompt"] else []
            _observe(messages, seen[0] if isinstance(seen, tuple) else seen)
            scene.rewards[name], is_over = 0.0, False
            while not is_over:
                seen, reward, is_over = _outcome(await call(game.step, await self._toolbox.reply(scene, messages)))
                scene.rewards[name] = (scene.rewards[name] or 0) + (parse_reward(reward) or 0)
                if not is_over:
                    _observe(messages, seen)
        finally:
            if hasattr(game, "close"):
                await asyncio.shield(call(game.close))

    def _chosen(self, row: Row) -> str:
        if len(self._known) == 1:
            return next(iter(self._known))
        if (name := str(row.get(_COLUMN))) not in self._known:
            raise InputError(f"the row's `{_COLUMN}` is {short_repr(row.get(_COLUMN))}. {suggest(name, self._known)}")
        return name


def _wanted(reset: Any, row: Row, seed: int, skip: int = 0) -> dict[str, Any]:
    """Parameters are filled by name, as a reward's are."""
    offered, parameters = {"seed": seed} | row | {"row": row}, list(inspect.signature(reset).parameters.values())[skip:]
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    filled = {p.name: read_argument(p, offered) for p in named if matching_columns(p.name, offered)}
    for name in (p.name for p in named if p.name not in filled and p.default is p.empty):
        raise InputError(f"the environment's reset takes '{name}', which is no column. {suggest(name, offered)}")
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return (row if takes_all else {}) | filled


def _outcome(returned: Any) -> tuple[Any, Any, bool]:
    if not isinstance(returned, tuple | list) or not 3 <= len(returned) <= 5:
        raise InputError(f"an environment's step must return (observation, reward, done), not {short_repr(returned)}.")
    return returned[0], returned[1], bool(returned[2] or (len(returned) == 5 and returned[3]))


def _observe(messages: list[Message], seen: Any) -> None:
    if isinstance(seen, list) and seen and isinstance(seen[0], dict):
        messages += parse_messages(seen)
    elif seen is not None and messages and messages[-1]["role"] == "user" and isinstance(messages[-1]["content"], str):
        messages[-1]["content"] += f"\n\n{seen}"  # some templates refuse two in a row
    elif seen is not None:
        messages.append({"role": "user", "content": str(seen)})
