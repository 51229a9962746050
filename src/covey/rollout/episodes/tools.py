"""Letting the model call functions until it answers in words."""

import json
from collections.abc import Sequence
from typing import Any

from covey import plugins
from covey.errors import InputError, brief, first_line
from covey.plugins import name_of
from covey.records import Message, Row
from covey.rollout.chat.conversation import MOST_CHARACTERS
from covey.rollout.chat.question import messages_of
from covey.rollout.chat.signatures import checked, described
from covey.rollout.episodes.script import Scene, Script
from covey.rollout.policy import answer


class Toolbox(Script):
    def __init__(self, tools: Sequence[Any]) -> None:
        self.weights, self.code = {}, [plugins.function(tool, "tools") for tool in tools]
        self._functions = {name_of(function): function for function in self.code}
        if len(self._functions) < len(tools):
            raise InputError("tools: two have the same name, so the model could not tell them apart.")
        self.schemas = list(map(described, self.code))

    def check(self, row: Row) -> None:
        if (row.get("tools") or []) != self.schemas:
            raise InputError(
                "the row has `tools` of its own, which could not be run. Rename that column with `columns`."
            )

    async def play(self, scene: Scene) -> None:
        scene.recording.messages = messages_of(scene.row["prompt"])
        await self.reply(scene, scene.recording.messages)

    async def reply(self, scene: Scene, messages: list[Message]) -> str:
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

    async def _result(self, scene: Scene, name: str, arguments: dict[str, Any]) -> str:
        try:
            if name not in self._functions:
                raise LookupError(f"there is no tool {brief(name)}. Use one of: {', '.join(self._functions)}")
            result = await scene.sideline.call(self._functions[name], **checked(self._functions[name], arguments))
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:  # the model's arguments may be the cause
            scene.recording.counts["tool_failures"] += 1
            text = f"Error: {first_line(error)}"
        most = MOST_CHARACTERS * scene.recording.desk.context + 1  # still too long to be read, but not logged whole
        return text[:most].encode(errors="replace").decode()
