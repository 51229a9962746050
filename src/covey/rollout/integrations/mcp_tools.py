"""The tools of an MCP server, for the run's `tools`."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from covey import parts
from covey.background import run_to_end
from covey.chat.images import open_images, read_sent_image
from covey.errors import InputError, suggest
from covey.notices import warn_once
from covey.rollout.conversation.recording import Recording
from covey.rollout.episodes.episode_fn import EpisodeContext, Tool
from covey.rollout.integrations.mcp_client import Json, McpConnection, McpServer, result_parts, result_text
from covey.rollout.integrations.servers import ServerError


def is_mcp_entry(entry: Any) -> bool:
    """Whether an entry of `tools` is an MCP server."""
    return isinstance(entry, Mapping) and entry.get("use") == "mcp"


def build_server(entry: Mapping[str, Any]) -> McpServer:
    """Builds the settings of such an entry. A command starts in the folder of the run file that names it."""
    keys = {key: value for key, value in entry.items() if key != "use"}
    if keys.get("command") and not keys.get("cwd"):
        keys["cwd"] = str(getattr(keys["command"], "folder", "."))
    return parts.build(McpServer, keys, "tools")


class McpTools:
    """A server's tools. It is started to list them, and again by the first call, or the first after it has died."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._connections: dict[Recording | None, McpConnection] = {}  # None: the one that episodes share
        self._calls = Counter[McpConnection]()  # that are under way
        schemas = {each["function"]["name"]: each for each in run_to_end(self._list_tools())}
        if unknown := [name for name in server.only if name not in schemas]:
            raise InputError(f"tools: {server.label} has no tool '{unknown[0]}'. {suggest(unknown[0], schemas)}")
        if not schemas:
            raise InputError(f"tools: {server.label} has no tools.")
        self.tools = [Tool(schemas[name], partial(self._call, name)) for name in server.only or schemas]

    async def close(self) -> None:
        """Stops the server that episodes share, if it is running."""
        await self._disconnect(None)

    async def _list_tools(self) -> list[Json]:
        connection = McpConnection(self._server)
        try:
            return await connection.list_tools()
        except ServerError as error:
            raise InputError(f"tools: {error}") from None
        finally:
            await connection.close()

    async def _call(self, name: str, context: EpisodeContext, arguments: Json) -> Any:
        connection = self._connect(context)
        self._calls[connection] += 1
        try:
            result = await connection.call_tool(name, arguments)
        except asyncio.CancelledError:
            if context.recording.limit_reached == "time" and self._connections.get(None) is connection:
                warn_once(f"{self._server.label} did not answer within limits.seconds, so later calls get a new one.")
                del self._connections[None]
            raise
        finally:
            self._calls -= Counter([connection])
            if connection not in self._calls and connection not in self._connections.values():
                await asyncio.shield(connection.close())
        if result.get("isError"):
            raise RuntimeError(" ".join(result_text(result).split()))
        content = result_parts(result)
        if all(part["type"] == "text" for part in content):
            return result_text(result)
        return [part["text"] if part["type"] == "text" else _open_image(part["image_url"]) for part in content]

    def _connect(self, context: EpisodeContext) -> McpConnection:
        owner = context.recording if self._server.per_episode else None
        if owner not in self._connections or (owner is None and self._connections[None].is_dead):
            self._connections[owner] = McpConnection(self._server)
            if owner:
                context.cleanup.push_async_callback(self._disconnect, owner)
        return self._connections[owner]

    async def _disconnect(self, owner: Recording | None) -> None:
        if connection := self._connections.pop(owner, None):
            await connection.close()


def _open_image(url: str) -> Any:
    return open_images([read_sent_image(url).source])[0]
