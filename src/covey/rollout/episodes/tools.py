"""Episodes in which the model calls the run's `tools`."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from covey import parts, plugins
from covey.chat.tool_schemas import tool_schema, validate_arguments
from covey.errors import InputError, first_line, short_repr
from covey.records import Message, Row
from covey.rollout.conversation.base import MAX_CHARS_PER_TOKEN
from covey.rollout.conversation.images import as_content
from covey.rollout.conversation.request import parse_messages
from covey.rollout.episodes.episode_fn import EpisodeContext, EpisodeDone, EpisodeFn, Tool
from covey.rollout.integrations.mcp_client import McpServer
from covey.rollout.integrations.mcp_tools import McpTools, build_server, is_mcp_entry
from covey.rollout.integrations.servers import ServerError
from covey.rollout.policy import sample_turn

_REWARD = "tools"


@dataclass(frozen=True)
class ToolResult:
    """What a tool returns to reward the turn that called it. The tool's return annotation must name this class."""

    content: Any  # for the model, as any tool's result
    reward: float | None = None  # added to the episode's reward `tools`


@dataclass(frozen=True)
class ToolField(parts.PathField):
    """Marks an entry of `tools`: the user's function, or an MCP server, which is saved with its folder."""

    or_plain: bool = True

    def resolve(self, value: Any) -> Any:
        if is_mcp_entry(value):
            return {"use": "mcp", **parts.dump(build_server(value), McpServer)}
        return super().resolve(value)


class ToolLoop(EpisodeFn):
    """Samples turns, and runs their tool calls, until the model replies without one."""

    def __init__(self, tools: Sequence[Any]) -> None:
        self.user_code = [plugins.load_callable(tool, "tools") for tool in tools if not is_mcp_entry(tool)]
        self._servers = [McpTools(build_server(tool)) for tool in tools if is_mcp_entry(tool)]
        own = (Tool(tool_schema(function), partial(_call_function, function)) for function in self.user_code)
        self._tools = _by_name([*own, *(tool for server in self._servers for tool in server.tools)])
        self.schemas = [tool.schema for tool in self._tools.values()]
        returns = (str(inspect.signature(function).return_annotation) for function in self.user_code)
        self.reward_weights = {_REWARD: 1.0} if any(ToolResult.__name__ in each for each in returns) else {}

    def check(self, row: Row) -> None:
        if (row.get("tools") or []) != self.schemas:
            raise InputError(
                "the row has `tools` of its own, which could not be run. Rename that column with `columns`."
            )

    async def run(self, context: EpisodeContext) -> None:
        context.recording.messages = parse_messages(context.row["prompt"])
        await self.reply(context, context.recording.messages)

    async def close(self) -> None:
        for server in self._servers:
            await server.close()

    async def reply(self, context: EpisodeContext, messages: list[Message], more: Sequence[Tool] = ()) -> str:
        """Appends turns and tool results to `messages` until a turn calls no tool, and returns that turn's text.

        The model is offered `more` tools besides the run's.
        """
        tools = _by_name([*self._tools.values(), *more])
        context.rewards.update(dict.fromkeys(self.reward_weights, 0.0))
        while True:
            turn = await sample_turn(context.recording, messages, [tool.schema for tool in tools.values()], {})
            messages.append(turn.message)
            if fault := turn.reply.call_fault:  # many templates allow a tool's message only after a call
                messages.append({"role": "user", "content": f"Error: {fault}"})
            elif "tool_calls" not in turn.message:
                return turn.reply.text
            for call in turn.message.get("tool_calls", ()):
                name = call["function"]["name"]
                result = await self._call_tool(context, tools, **call["function"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result})

    async def _call_tool(
        self, context: EpisodeContext, tools: dict[str, Tool], name: str, arguments: dict[str, Any]
    ) -> Any:
        """Returns the content of the tool's message: text, or parts if it has an image."""
        reward = None
        try:
            if name not in tools:
                raise LookupError(f"there is no tool {short_repr(name)}. Use one of: {', '.join(tools)}")
            result = await tools[name].call(context, arguments)
            if isinstance(result, ToolResult):
                result, reward = result.content, result.reward
            content: str | list[Message] | None = result if isinstance(result, str) else as_content(result)
            if content is None:
                content = json.dumps(result, ensure_ascii=False, default=str)
        except (EpisodeDone, ServerError):
            raise
        except Exception as error:  # the model's arguments may be the cause
            context.recording.counts["tool_failures"] += 1
            content = f"Error: {first_line(error)}"
        if reward is not None:
            if not self.reward_weights:
                raise InputError(f"the tool {name} gives a reward, so it must be annotated `-> covey.ToolResult`.")
            context.recording.reward_turn(_REWARD, reward)
        if not isinstance(content, str):
            return content
        # A huge result is cut for the logs, but stays too long for the context, so that the episode still ends.
        max_chars = MAX_CHARS_PER_TOKEN * context.recording.chat_context.max_model_len + 1
        return content[:max_chars].encode(errors="replace").decode()


async def _call_function(function: Callable[..., Any], context: EpisodeContext, arguments: dict[str, Any]) -> Any:
    return await context.thread.call(function, **validate_arguments(function, arguments))


def _by_name(tools: list[Tool]) -> dict[str, Tool]:
    names = [tool.name for tool in tools]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"tools: two have the same name, '{repeated}', so the model could not tell them apart.")
    return dict(zip(names, tools, strict=True))
