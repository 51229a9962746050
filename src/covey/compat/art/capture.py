"""Builds a trajectory from the chat requests that a coroutine makes, with any library that uses httpx."""

import json
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from typing import Any

from openai.types.chat.chat_completion import Choice

from covey.compat.art.trajectories import History, Trajectory, all_histories, get_messages
from covey.compat.art.types import Message
from covey.errors import InputError

_CURRENT = ContextVar[Trajectory | None]("trajectory", default=None)


def auto_trajectory(*, required: bool = False) -> Trajectory | None:
    """The trajectory being captured, to put a reward or metrics on."""
    if (trajectory := _CURRENT.get()) is None and required:
        raise InputError("No trajectory is being captured. Run this code inside capture_auto_trajectory.")
    return trajectory


async def capture_auto_trajectory(coroutine: Awaitable[Any]) -> Trajectory:
    """Awaits the coroutine, and returns a trajectory of the chat requests that it made."""
    _patch_http_clients()
    token = _CURRENT.set(trajectory := Trajectory())
    try:
        await coroutine
    finally:
        _CURRENT.reset(token)
    return trajectory.finish()


@cache
def _patch_http_clients() -> None:
    """Wraps `send` in httpx, and in httpx2, which newer releases of openai use. Outside a capture it is unchanged."""
    for name in ("httpx", "httpx2"):
        with suppress(ImportError):
            _patch_send(import_module(name))


def _patch_send(library: Any) -> None:
    send, send_async = library.Client.send, library.AsyncClient.send

    @wraps(send)
    def capturing_send(client: Any, request: Any, **keys: Any) -> Any:
        return _capture_response(request, send(client, request, **keys))

    @wraps(send_async)
    async def capturing_send_async(client: Any, request: Any, **keys: Any) -> Any:
        return _capture_response(request, await send_async(client, request, **keys))

    library.Client.send, library.AsyncClient.send = capturing_send, capturing_send_async


def _capture_response(request: Any, response: Any) -> Any:
    trajectory = _CURRENT.get()
    if trajectory is None or response.status_code != 200 or not request.url.path.endswith("/chat/completions"):
        return response
    exchange = _Exchange(trajectory, json.loads(request.content))
    if response.is_closed:
        exchange.read(response.content)
        exchange.end()
        return response
    pieces, pieces_async = response.iter_bytes, response.aiter_bytes

    def capturing_iter(*args: Any, **keys: Any) -> Iterator[bytes]:
        yield from map(exchange.read, pieces(*args, **keys))
        exchange.end()

    async def capturing_aiter(*args: Any, **keys: Any) -> AsyncIterator[bytes]:
        async for piece in pieces_async(*args, **keys):
            yield exchange.read(piece)
        exchange.end()

    response.iter_bytes, response.aiter_bytes = capturing_iter, capturing_aiter
    return response


class _Exchange:
    """Collects a response's body as the client reads it, and adds its choice to the trajectory at the end."""

    def __init__(self, trajectory: Trajectory, request: dict[str, Any]) -> None:
        self._trajectory, self._request, self._body, self._has_ended = trajectory, request, bytearray(), False

    def read(self, piece: bytes) -> bytes:
        self._body += piece
        if self._body[-32:].rstrip().endswith(b"data: [DONE]"):  # clients read no further
            self.end()
        return piece

    def end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        choice = _join_chunks(self._body) if self._request.get("stream") else json.loads(self._body)["choices"][0]
        if choice.get("finish_reason"):  # a stream may end in an error instead
            _add_exchange(self._trajectory, self._request, Choice.construct(**choice))


def _join_chunks(body: bytearray) -> dict[str, Any]:
    """Rebuilds the first choice of a stream, as it would have come unstreamed."""
    events = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    chunks = [each for event in events if event != b"[DONE]" for each in json.loads(event).get("choices", ())]
    choice: dict[str, Any] = {}
    text, reasoning, entries, calls = "", "", list[Any](), dict[int, dict[str, Any]]()
    for chunk in (chunk for chunk in chunks if not chunk.get("index")):
        delta = chunk.pop("delta", None) or {}
        text += delta.get("content") or ""
        reasoning += delta.get("reasoning_content") or ""
        entries += (chunk.pop("logprobs", None) or {}).get("content") or []
        for part in delta.get("tool_calls") or ():
            call = calls.setdefault(part["index"], {"type": "function", "function": {"name": "", "arguments": ""}})
            call["id"] = part.get("id") or call.get("id")
            for key in ("name", "arguments"):
                call["function"][key] += (part.get("function") or {}).get(key) or ""
        if chunk.get("token_ids"):
            chunk["token_ids"] = choice.get("token_ids", []) + chunk["token_ids"]
        choice |= {key: value for key, value in chunk.items() if value is not None}
    message = {"role": "assistant", "content": text, "tool_calls": list(calls.values()) or None}
    if reasoning:
        message["reasoning_content"] = reasoning
    return choice | {"message": message, "logprobs": {"content": entries} if entries else None}


def _add_exchange(trajectory: Trajectory, request: dict[str, Any], choice: Choice) -> None:
    """Adds a request and its choice to the history that the messages continue, or else to a new one."""
    messages, tools = request["messages"], request.get("tools")
    sent = list(map(_comparable, get_messages(messages)))
    for history in all_histories(trajectory):
        past = list(map(_comparable, history.messages()))
        if not past or (history.tools == tools and sent[: len(past)] == past):
            history.messages_and_choices += [*messages[len(past) :], choice]
            history.tools = tools
            return
    trajectory.additional_histories.append(History(messages_and_choices=[*messages, choice], tools=tools))


def _comparable(message: Message) -> tuple[Any, ...]:
    calls = [(call["function"]["name"], call["function"].get("arguments")) for call in message.get("tool_calls") or ()]
    return message["role"], str(message["content"]).strip(), calls
