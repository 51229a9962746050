"""A harness for verifiers' v1 API that chats and calls tools in covey's process.

verifiers' own `null` harness does the same, but installs a virtualenv and starts a process for every rollout.
"""

import json
import ssl
from contextlib import AsyncExitStack
from typing import Any

import httpx
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import ProgramResult

from covey.errors import first_line
from covey.rollout.conversation.recording import REFUSAL
from covey.rollout.integrations.mcp_client import Json, McpConnection, McpServer, result_parts
from covey.rollout.integrations.servers import ServerError

__all__ = ["ChatHarness"]

_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # for loopback; loading them is most of a client's cost

_Routes = dict[str, tuple[McpConnection, str]]  # by the name that the model sees: the server, and its name there


class ChatHarness(vf.Harness):  # type: ignore[misc]
    """Samples turns, and runs their calls on the environment's MCP servers, until the model replies without one."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        """Plays until the model's next final answer. verifiers records the trace as it relays each request."""
        system, prompt = self.resolve_prompt(data)
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt or ())
        )
        async with AsyncExitStack() as stack:
            tools, routes = await self._connect(mcp_urls, stack)
            http = httpx.AsyncClient(timeout=None, trust_env=False, verify=_NO_CERTIFICATES)
            await stack.enter_async_context(http)
            while True:
                body = {"model": ctx.model, "messages": messages} | ({"tools": tools} if tools else {})
                headers = {"authorization": f"Bearer {secret}"}
                response = await http.post(f"{endpoint}/chat/completions", json=body, headers=headers)
                if response.is_error:
                    if REFUSAL in response.text:  # the episode is still scored
                        trace.stop("limit_reached")
                    return ProgramResult(1, "", response.text)
                messages.append(reply := response.json()["choices"][0]["message"])
                if not reply.get("tool_calls"):
                    return ProgramResult(0, "", "")
                for call in reply["tool_calls"]:
                    name, content = call["function"]["name"], await _call_tool(routes, **call["function"])
                    messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": content})

    async def _connect(self, urls: dict[str, str], stack: AsyncExitStack) -> tuple[list[Json], _Routes]:
        tools: list[Json] = []
        routes: _Routes = {}
        for server, url in urls.items():
            connection = McpConnection(McpServer(url=url))
            stack.push_async_callback(connection.close)
            for tool in await connection.list_tools():
                own = tool["function"]["name"]
                name = tool["function"]["name"] = f"{server}_{own}" if server else own
                tools.append(tool)
                routes[name] = connection, own
        return tools, routes


async def _call_tool(routes: _Routes, name: str, arguments: str) -> str | list[Json]:
    if name not in routes:
        return f"Error: there is no tool {name!r}. Use one of: {', '.join(routes)}"
    connection, own = routes[name]
    try:
        content = result_parts(await connection.call_tool(own, json.loads(arguments)))
    except ServerError:
        raise
    except Exception as error:  # the model's arguments may be the cause
        return f"Error: {first_line(error)}"
    return "".join(part["text"] for part in content) if all("text" in part for part in content) else content
