"""Episodes in an OpenEnv environment, each a session with its server."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from covey import plugins
from covey.background import run_to_end
from covey.errors import InputError, suggest
from covey.notices import warn_once
from covey.records import Row
from covey.rollout.conversation.request import parse_messages
from covey.rollout.episodes.episode_fn import EpisodeContext, EpisodeDone, EpisodeFn, Tool
from covey.rollout.episodes.gym import add_observation
from covey.rollout.episodes.tools import ToolLoop
from covey.rollout.integrations.mcp_client import Json, result_text, tool_schema
from covey.rollout.integrations.openenv_server import OpenEnv, OpenEnvServer
from covey.rollout.integrations.servers import START_SECONDS

_NOT_FOR_RESET = ("prompt", "tools", "images", "chat_template_kwargs", "dataset", "environment")  # covey's columns
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_RETRY_SECONDS = 0.05
_FENCED = re.compile(r"```\w*\n(.*?)```", re.DOTALL)


class _Refused(RuntimeError):
    """An error that a live server sent back."""


class OpenEnvLoop(EpisodeFn):
    """Alternates the model's answers with the environment's steps. If it has tools, their calls are its steps."""

    def __init__(self, settings: OpenEnv, name: str, weight: float, tools: ToolLoop) -> None:
        self._settings, self._name, self._tools, self.children = settings, name, tools, [tools]
        self.reward_weights, self.user_code = {name: weight} | tools.reward_weights, tools.user_code
        self._client_class = plugins.import_extra("openenv", "openenv").GenericEnvClient
        self._servers = [OpenEnvServer(settings) for _ in range(settings.servers)]
        self._queues = {server: asyncio.Lock() for server in self._servers}  # of episodes that found it full
        self._assigned = Counter[OpenEnvServer]()
        self._tool_schemas: list[Json] = []
        self._action_schema: Json = {}
        run_to_end(self._inspect(OpenEnvServer(settings)))
        self._field = None if self._tool_schemas else _action_field(self._action_schema, settings.action)
        if self._tool_schemas and settings.action:
            raise InputError("environment: `action` has no effect, since this environment's actions are tool calls.")

    def check(self, row: Row) -> None:
        self._tools.check(row)

    async def run(self, context: EpisodeContext) -> None:
        context.recording.messages = messages = parse_messages(context.row["prompt"]) if context.row["prompt"] else []
        async with self._session(context) as (server, client, first):
            context.rewards[self._name] = 0.0

            async def step(action: Json) -> Any:
                result = await _ask(server, client.step(action))
                context.recording.reward_turn(self._name, result.reward)
                if result.done:
                    raise EpisodeDone
                return result.observation

            async def call_tool(name: str, _: EpisodeContext, arguments: Json) -> str:
                return _tool_text(await step({"type": "call_tool", "tool_name": name, "arguments": arguments}))

            add_observation(messages, self._opening(first.observation))
            if not messages:
                raise InputError("the environment's first observation is empty, so the row needs a prompt.")
            with suppress(EpisodeDone):
                if self._tool_schemas:
                    own = [Tool(each, partial(call_tool, each["function"]["name"])) for each in self._tool_schemas]
                    await self._tools.reply(context, messages, own)
                    return
                while not first.done:
                    answer = await self._tools.reply(context, messages)
                    try:
                        shown = self._show(await step(self._parse_action(answer)))
                    except _Refused as error:
                        if "VALIDATION_ERROR" not in str(error):
                            raise
                        shown = f"Error: that is not a valid action. {self._action_format}"
                    add_observation(messages, shown or "{}")

    async def close(self) -> None:
        await asyncio.gather(super().close(), *(server.stop() for server in self._servers))

    async def _inspect(self, server: OpenEnvServer) -> None:
        """Reads the environment's actions or tools, which also shows, before the model loads, that it starts."""
        try:
            await server.start()
            self._action_schema = await server.action_schema()
            if self._action_schema.get("title") in _MCP_ACTIONS:
                async with self._new_client(server) as client:
                    tools = (await _ask(server, client.step({"type": "list_tools"}))).observation["tools"]
                self._tool_schemas = [tool_schema(t["name"], t["description"], t["input_schema"]) for t in tools]
        except (ConnectionError, _Refused) as error:
            raise InputError(f"environment: {error}") from None
        finally:
            await server.stop()

    def _new_client(self, server: OpenEnvServer) -> Any:
        # No pings and no time limit of its own: a busy server answers late, and `limits.seconds` ends a hung episode.
        waits = {"connect_timeout_s": START_SECONDS, "message_timeout_s": None, "websocket_ping_interval_s": None}
        return self._client_class(server.url, headers=self._settings.headers or None, **waits)

    @asynccontextmanager
    async def _session(self, context: EpisodeContext) -> AsyncIterator[tuple[OpenEnvServer, Any, Any]]:
        """Opens a session with the least busy server. Yields the server, the client and the result of `reset`."""
        server = min(self._servers, key=self._assigned.__getitem__)
        self._assigned[server] += 1
        try:
            client, first = await self._try_reset(server, context) or await self._wait_for_room(server, context)
            server.sessions += 1
            try:
                yield server, client, first
            finally:
                server.sessions -= 1
                await asyncio.shield(client.close())
        except asyncio.CancelledError:
            server.may_hang |= context.recording.limit_reached == "time"
            raise
        finally:
            self._assigned[server] -= 1

    async def _try_reset(self, server: OpenEnvServer, context: EpisodeContext) -> tuple[Any, Any] | None:
        """Returns a new session's client and first result, or None if the server takes no more sessions."""
        await server.start()
        columns = {name: cell for name, cell in context.row.items() if name not in _NOT_FOR_RESET}
        client = self._new_client(server)
        try:
            return client, await _ask(
                server, client.reset(**{"seed": context.policy.seed} | self._settings.reset | columns)
            )
        except BaseException as error:
            await asyncio.shield(client.close())
            if isinstance(error, _Refused) and "CAPACITY_REACHED" in str(error):
                return None
            raise

    async def _wait_for_room(self, server: OpenEnvServer, context: EpisodeContext) -> tuple[Any, Any]:
        """Waits its turn for a session. Waiting for this run's other episodes does not count against its time."""
        warn_once(
            f"{server.label} is full, so episodes wait for each other and sampling is slow. Raise its "
            "max_concurrent_envs, or start copies of an `app` with `servers`."
        )
        with context.recording.queued():
            await self._queues[server].acquire()
        try:
            while (opened := await self._try_reset(server, context)) is None:
                sessions = server.sessions
                with context.recording.queued() if sessions else nullcontext():
                    await asyncio.sleep(_RETRY_SECONDS)
                    while 0 < sessions <= server.sessions:
                        await asyncio.sleep(_RETRY_SECONDS)
            return opened
        finally:
            self._queues[server].release()

    def _opening(self, observation: Json) -> str | None:
        """The first observation, and the form of an action if that is more than plain text."""
        is_free = self._tool_schemas or (self._field and _is_text(self._action_schema["properties"][self._field]))
        return "\n\n".join(filter(None, (self._show(observation), "" if is_free else self._action_format))) or None

    @property
    def _action_format(self) -> str:
        fields = {name: each for name, each in self._action_schema.get("properties", {}).items() if name != "metadata"}
        schema = fields[self._field] if self._field else {"type": "object", "properties": fields}
        definitions = {key: self._action_schema[key] for key in ("$defs",) if key in self._action_schema}
        required = {} if self._field else {"required": self._action_schema.get("required", [])}
        return f"Answer with only JSON of this schema: {json.dumps(schema | required | definitions)}"

    def _show(self, observation: Json) -> str:
        """Writes an observation for the model: a lone text as it is, and anything else as JSON."""
        chosen = self._settings.observation
        if unknown := [name for name in chosen if name not in observation]:
            raise InputError(f"observation: there is no field '{unknown[0]}'. {suggest(unknown[0], observation)}")
        names = chosen or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names if observation[name] not in (None, "", [], {})}
        if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
            return text
        return json.dumps(shown, ensure_ascii=False) if shown else ""

    def _parse_action(self, answer: str) -> Json:
        if self._field and _is_text(self._action_schema["properties"][self._field]):
            return {self._field: answer}
        try:
            value = json.loads(fenced[1] if (fenced := _FENCED.search(answer)) else answer)
        except (ValueError, RecursionError):
            value = answer.strip()
        if self._field and not (isinstance(value, dict) and self._field in value):
            return {self._field: value}
        if not isinstance(value, dict):
            raise _Refused("VALIDATION_ERROR")
        return {name: each for name, each in value.items() if name != "metadata"}


async def _ask(server: OpenEnvServer, request: Awaitable[Any]) -> Any:
    """Awaits a request, and tells a server that refuses it from one that is gone."""
    from websockets import WebSocketException

    try:
        return await request
    except (OSError, WebSocketException) as error:
        await asyncio.sleep(2 * _RETRY_SECONDS)  # for its process to end, so that the message has the status
        raise server.error("stopped answering", error) from None
    except RuntimeError as error:
        raise _Refused(f"{server.label}: {error}") from None


def _action_field(schema: Json, chosen: str | None) -> str | None:
    """Returns the one field that an answer fills, or None if an answer must be a JSON object."""
    fields = [name for name in schema.get("properties", {}) if name != "metadata"]
    if chosen and chosen not in fields:
        raise InputError(f"environment: an action has no field '{chosen}'. {suggest(chosen, fields)}")
    return chosen or (fields[0] if len(fields) == 1 else None)


def _is_text(schema: Json) -> bool:
    return schema.get("type") == "string" and "enum" not in schema


def _tool_text(observation: Json) -> str:
    """Reads the observation after a tool call, which holds an MCP result, any other value, or an error."""
    if error := observation.get("error"):
        raise RuntimeError(error["message"])
    result = observation.get("result", {key: each for key, each in observation.items() if key != "metadata"})
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return result_text(result)
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
