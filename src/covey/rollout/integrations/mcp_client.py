"""A connection to an MCP server, through version 1 or 2 of the `mcp` library."""

import asyncio
import json
import os
import re
import shlex
import sys
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from covey import plugins
from covey.errors import InputError
from covey.parts import PathField
from covey.redaction import register_secrets, scrubbed
from covey.rollout.integrations.servers import START_SECONDS, ServerError, ServerLog, describe_cause

_PING_SECONDS, _WATCH_SECONDS = 30.0, 5.0  # the wait for a ping's answer; between pings during a request

Json = dict[str, Any]


@dataclass(frozen=True)
class McpServer:
    """An entry `{use: mcp}` of the run file's `tools`. Its keys are those of an MCP client's usual config."""

    command: str | None = None  # starts a server that speaks on its standard input and output
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # besides PATH, HOME and a few more
    cwd: Annotated[str | None, PathField(or_name=False)] = None  # None: the run file's folder
    url: str | None = None  # of a running server, over streamable HTTP
    headers: dict[str, str] = field(default_factory=dict)
    only: tuple[str, ...] = ()  # the tools to offer, if not all
    per_episode: bool = False  # each episode gets a server, or at a `url` a session, of its own
    type: Literal["stdio", "http", "streamable-http"] | None = None  # which `command` or `url` already tells

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise InputError("an MCP server needs either a `command` that starts it or a `url`.")
        if self.type and (self.type == "stdio") != bool(self.command):
            raise InputError(f"an MCP server of the type {self.type} needs a `{'url' if self.command else 'command'}`.")
        for key in ("args", "env", "cwd") if self.url else ("headers",):
            if getattr(self, key):
                raise InputError(f"{key} has no effect on an MCP server with a `{'url' if self.url else 'command'}`.")

    @property
    def label(self) -> str:
        """What messages call it."""
        return str(scrubbed(f"the MCP server `{self.url or shlex.join([self.command or '', *self.args])}`"))


class McpConnection:
    """One session with a server, which it starts if that is a command. A task of its own holds it open."""

    def __init__(self, server: McpServer) -> None:
        self._server, self._log, self._mcp = server, ServerLog(), plugins.import_extra("mcp", "mcp")
        self._session: Any = None
        self._env, self._headers = _with_variables(server.env), _with_variables(server.headers)
        self._is_open, self._should_close = asyncio.Event(), asyncio.Event()
        self._holder = asyncio.create_task(self._hold())

    @property
    def is_dead(self) -> bool:
        return self._holder.done() or self._should_close.is_set()

    async def list_tools(self) -> list[Json]:
        """Returns the server's tools, as schemas for a chat template."""
        await self._wait_until_open()
        tools, page = list[Json](), None
        while page is None or page.get("nextCursor"):
            params = page and self._mcp.types.PaginatedRequestParams(cursor=page["nextCursor"])
            page = await self._request(self._session.list_tools(params=params))
            tools += page["tools"]
        return [tool_schema(each["name"], each.get("description"), each["inputSchema"]) for each in tools]

    async def call_tool(self, name: str, arguments: Json) -> Json:
        """Returns a tool's result. Raises `ServerError` if the server has died, and other errors if it refuses."""
        await self._wait_until_open()
        return await self._request(self._session.call_tool(name, arguments))

    async def close(self) -> None:
        """Ends the session, and stops the server if it started one."""
        self._should_close.set()
        if not self._is_open.is_set():
            self._holder.cancel()
        await asyncio.wait([self._holder])

    async def _hold(self) -> Exception | None:
        try:
            async with AsyncExitStack() as stack:
                streams = await self._open_transport(stack)
                self._session = await stack.enter_async_context(self._mcp.ClientSession(*streams[:2]))
                await asyncio.wait_for(self._session.initialize(), START_SECONDS)
                self._is_open.set()
                await self._should_close.wait()
        except Exception as error:
            return error
        return None

    async def _open_transport(self, stack: AsyncExitStack) -> Any:
        from mcp.client.streamable_http import streamable_http_client
        from mcp.shared._httpx_utils import create_mcp_http_client

        server = self._server
        if server.url:
            http = await stack.enter_async_context(create_mcp_http_client(self._headers))
            return await stack.enter_async_context(streamable_http_client(server.url, http_client=http))
        command = sys.executable if server.command == "python" else server.command
        start = self._mcp.StdioServerParameters(command=command, args=list(server.args), env=self._env, cwd=server.cwd)
        return await stack.enter_async_context(self._mcp.stdio_client(start, self._log.file))

    async def _wait_until_open(self) -> None:
        if not self._is_open.is_set():
            await self._while_alive(self._is_open.wait())

    async def _request(self, request: Coroutine[Any, Any, Any]) -> Json:
        try:
            return dict((await self._while_alive(request)).model_dump(mode="json", by_alias=True))
        except ServerError:
            raise
        except Exception as error:
            try:  # only a ping tells a refused request from a lost connection, in every version and transport
                await asyncio.wait_for(self._while_alive(self._session.send_ping()), _PING_SECONDS)
            except Exception:
                self._should_close.set()
                raise self._died(error) from None
            raise

    async def _while_alive(self, work: Coroutine[Any, Any, Any]) -> Any:
        task, watcher = asyncio.create_task(work), asyncio.create_task(self._ping_until_error())
        try:
            await asyncio.wait([task, self._holder, watcher], return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_unfinished, is_watching = task.cancel(), watcher.cancel()
        if is_unfinished and not is_watching:
            self._should_close.set()
            raise self._died(watcher.result())
        if is_unfinished:
            raise self._died(None if self._holder.cancelled() else self._holder.result())
        return task.result()

    async def _ping_until_error(self) -> Exception:
        """Notices a server that dies while it streams a reply over HTTP, for which the library would wait for ever."""
        await self._is_open.wait()
        try:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                if self._server.url:
                    await self._session.send_ping()
        except Exception as error:
            return error

    def _died(self, error: BaseException | None) -> ServerError:
        what = "stopped answering" if self._is_open.is_set() else "did not start" if self._server.command else "is down"
        cause = f" ({describe_cause(error)})" if error else ""
        return ServerError(f"{self._server.label} {what}{cause}.{self._log.tail()}")


def _with_variables(values: dict[str, str]) -> dict[str, str]:
    """Replaces each `${NAME}` by that environment variable, which keeps a key out of the run file."""

    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"tools: an MCP server needs the environment variable {match[1]}, which is not set.")
        return os.environ[match[1]]

    expanded = {name: re.sub(r"\$\{(\w+)\}", look_up, value) for name, value in values.items()}
    register_secrets(expanded)
    return expanded


def tool_schema(name: str, description: str | None, parameters: Json) -> Json:
    """Writes a server's tool as a chat template takes it."""
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def result_parts(result: Json) -> list[Json]:
    """Converts a tool's result to a message's parts: text, and images as `data:` URLs."""
    parts: list[Json] = []
    for block in result.get("content") or ():
        if block.get("type") == "image":
            parts.append({"type": "image_url", "image_url": f"data:{block['mimeType']};base64,{block['data']}"})
            continue
        text = block.get("text", (block.get("resource") or {}).get("text"))
        text = f"[{block.get('type')} {block.get('uri') or ''}".strip() + "]" if text is None else text
        parts.append({"type": "text", "text": f"\n{text}" if parts else text})
    if not parts and result.get("structuredContent") is not None:
        return [{"type": "text", "text": json.dumps(result["structuredContent"], ensure_ascii=False)}]
    return parts


def result_text(result: Json) -> str:
    """Returns the text of a tool's result."""
    return "".join(part.get("text", "") for part in result_parts(result))
