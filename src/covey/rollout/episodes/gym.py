"""Episodes in Gym-style environments, which have `reset`, `step` and optionally `close`."""

import asyncio
import inspect
from typing import Any

from covey import plugins
from covey.chat.messages import content_parts
from covey.data.arguments import matching_columns, read_argument
from covey.errors import InputError, first_line, short_repr, suggest
from covey.plugins import callable_name
from covey.records import Message, Row
from covey.rollout.conversation.images import as_content
from covey.rollout.conversation.request import parse_messages
from covey.rollout.episodes.episode_fn import Episode, EpisodeContext, EpisodeFn
from covey.rollout.episodes.tools import ToolLoop


class GymLoop(EpisodeFn):
    """Alternates the model's replies, in which it may use tools, with steps of the user's environment."""

    def __init__(self, settings: Episode, tools: ToolLoop) -> None:
        factory = self._factory = plugins.load_callable(settings.use, "environment")
        name = self._name = settings.name or callable_name(factory)
        for method in ("reset", "step") if isinstance(factory, type) else ():
            if not hasattr(factory, method):
                raise InputError(f"environment: {name} needs a method `{method}`.")
        try:
            inspect.signature(factory).bind(**settings.arguments)
        except TypeError as error:
            raise InputError(f"environment: {name} cannot be made from these keys: {first_line(error)}") from None
        self._arguments, self._tools, self.children = settings.arguments, tools, [tools]
        self.reward_weights = {name: settings.weight} | tools.reward_weights
        self.user_code = [factory, *tools.user_code]

    def check(self, row: Row) -> None:
        self._tools.check(row)
        if isinstance(self._factory, type):
            _reset_arguments(self._factory.reset, row, 0, skip=1)  # type: ignore[attr-defined]

    async def run(self, context: EpisodeContext) -> None:
        row, call = context.row, context.thread.call
        env = await call(self._factory, **self._arguments)
        try:
            observation = await call(env.reset, **_reset_arguments(env.reset, row, context.policy.seed))
            context.recording.messages = messages = parse_messages(row["prompt"]) if row["prompt"] else []
            add_observation(messages, observation[0] if isinstance(observation, tuple) else observation)
            context.rewards[self._name], is_done = 0.0, False
            while not is_done:
                action = await self._tools.reply(context, messages)
                observation, reward, is_done = _parse_step(await call(env.step, action))
                context.recording.reward_turn(self._name, reward)
                if not is_done:
                    add_observation(messages, observation)
        finally:
            if hasattr(env, "close"):
                await asyncio.shield(call(env.close))


def _reset_arguments(reset: Any, row: Row, seed: int, skip: int = 0) -> dict[str, Any]:
    """Fills the parameters of `reset`, after the first `skip`, by name from the row, as a reward's are filled."""
    cells = {"seed": seed} | row | {"row": row}
    parameters = list(inspect.signature(reset).parameters.values())[skip:]
    arguments = dict(row) if any(p.kind is p.VAR_KEYWORD for p in parameters) else {}
    for p in (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)):
        if matching_columns(p.name, cells):
            arguments[p.name] = read_argument(p, cells)
        elif p.default is p.empty:
            raise InputError(f"the environment's reset takes '{p.name}', which is no column. {suggest(p.name, cells)}")
    return arguments


def _parse_step(returned: Any) -> tuple[Any, Any, bool]:
    """Reads (observation, reward, done) from three values, or from Gym's four or five."""
    if not isinstance(returned, tuple | list) or not 3 <= len(returned) <= 5:
        raise InputError(f"an environment's step must return (observation, reward, done), not {short_repr(returned)}.")
    return returned[0], returned[1], bool(returned[2] or (len(returned) == 5 and returned[3]))


def add_observation(messages: list[Message], observation: Any) -> None:
    """Appends an observation, which is text, images or messages, to the conversation."""
    if observation is None:
        return
    if isinstance(observation, list) and observation and isinstance(observation[0], dict):
        messages += parse_messages(observation)
        return
    content = as_content(observation) or str(observation)
    if not messages or messages[-1]["role"] != "user":
        messages.append({"role": "user", "content": content})
        return
    earlier = messages[-1]["content"]  # some templates refuse two user messages in a row
    if isinstance(earlier, str) and isinstance(content, str):
        messages[-1]["content"] = f"{earlier}\n\n{content}"
    else:
        messages[-1]["content"] = [*content_parts(earlier), *content_parts("\n\n"), *content_parts(content)]
