"""Letting the model call functions until it answers in words."""

import json
from collections.abc import Sequence
from typing import Any

from covey import plugins
from covey.chat.tool_schemas import tool_schema, validate_arguments
from covey.errors import InputError, first_line, short_repr
from covey.plugins import callable_name
from covey.records import Message, Row
from covey.rollout.conversation.base import MAX_CHARS_PER_TOKEN
from covey.rollout.conversation.request import parse_messages
from covey.rollout.episodes.episode_fn import EpisodeContext, EpisodeFn
from covey.rollout.policy import answer


class ToolLoop(EpisodeFn):
    def __init__(self, tools: Sequence[Any]) -> None:
        self.reward_weights, self.code = {}, [plugins.load_callable(tool, "tools") for tool in tools]
        self._functions = {callable_name(function): function for function in self.code}
        if len(self._functions) < len(tools):
            raise InputError("tools: two have the same name, so the model could not tell them apart.")
        self.schemas = list(map(tool_schema, self.code))

    def check(self, row: Row) -> None:
        if (row.get("tools") or []) != self.schemas:
            raise InputError(
                "the row has `tools` of its own, which could not be run. Rename that column with `columns`."
            )

    async def run(self, scene: EpisodeContext) -> None:
        scene.recording.messages = parse_messages(scene.row["prompt"])
        await self.reply(scene, scene.recording.messages)

    async def reply(self, scene: EpisodeContext, messages: list[Message]) -> str:
        """Adds turns, and the results of their calls, until one calls nothing. Gives that turn's final text."""
        while True:
            turn = await answer(scene.recording, messages, self.schemas, {})
            messages.append(turn.message)
            if fault := turn.reply.call_fault:  # many templates allow a tool's message only after a call
                messages.append({"role": "user", "content": f"Error: {fault}"})
            elif "tool_calls" not in turn.message:
                return turn.reply.text
            for call in turn.message.get("tool_calls", ()):
                name, result = call["function"]["name"], await self._result(scene, **call["function"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result})

    async def _result(self, scene: EpisodeContext, name: str, arguments: dict[str, Any]) -> str:
        try:
            if name not in self._functions:
                raise LookupError(f"there is no tool {short_repr(name)}. Use one of: {', '.join(self._functions)}")
            result = await scene.sideline.call(
                self._functions[name], **validate_arguments(self._functions[name], arguments)
            )
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:  # the model's arguments may be the cause
            scene.recording.counts["tool_failures"] += 1
            text = f"Error: {first_line(error)}"
        most = (
            MAX_CHARS_PER_TOKEN * scene.recording.chat_context.max_model_len + 1
        )  # still too long to be read, but not logged whole
        return text[:most].encode(errors="replace").decode()
