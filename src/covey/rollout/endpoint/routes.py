"""The web application."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from covey.errors import InputError, LimitReached, SamplerError, first_line, short_repr
from covey.rollout.conversation.base import Conversation
from covey.rollout.conversation.request import Turn
from covey.rollout.endpoint import replies, requests
from covey.rollout.endpoint.address import is_loopback

if TYPE_CHECKING:
    from covey.rollout.endpoint.server import Endpoint

MOST_BYTES = 16 << 20
_CHUNK_SECONDS = 0.03


def application(endpoint: "Endpoint") -> Starlette:
    async def models(request: Request) -> Response:
        name = _conversation(endpoint, request).chat_context.model_name
        return _json({"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "covey"}]})

    async def chat(request: Request) -> Response:
        # Parsing, compiling a grammar, tokenising and decoding run on threads: a large request takes seconds at each.
        conversation = _conversation(endpoint, request)
        asked, question = await asyncio.to_thread(
            requests.read, await _body(request), conversation.chat_context, endpoint.defaults
        )
        if not endpoint.serves(conversation, asked.model):
            raise HTTPException(
                404, f"There is no model {short_repr(asked.model)}. Ask for '{conversation.chat_context.model_name}'."
            )
        writer = replies.Writer(conversation.chat_context, asked, question)
        future = await asyncio.to_thread(conversation.submit, question, writer if asked.stream else None)
        if asked.stream:
            return StreamingResponse(_events(writer, future), media_type="text/event-stream")
        answer = asyncio.wrap_future(future)
        gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        answer.cancel()  # what no client will read must not be trained on
        turns = _turns(answer)
        return await asyncio.to_thread(lambda: _json(writer.whole(turns)))

    routes = [
        Route(f"{root}/v1/{path}", handler, methods=[method])
        for root in ("", "/episodes/{key}")
        for path, handler, method in (("models", models, "GET"), ("chat/completions", chat, "POST"))
    ]
    expected = (HTTPException, InputError, LimitReached, ClientDisconnect, FloatingPointError, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(expected, _refusal))


def _conversation(endpoint: "Endpoint", request: Request) -> Conversation:
    own = request.path_params.get("key")
    conversation, key = (endpoint.shared, endpoint.key) if own is None else (endpoint.episodes.get(own), own)
    if conversation is None:
        raise HTTPException(404, "No episode is running at this address. Use its own policy.base_url.")
    if not is_loopback(endpoint.address.host) or (own is None and key):
        if not secrets.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")
    elif "origin" in request.headers or not is_loopback(request.url.hostname or ""):  # any page can reach loopback
        raise HTTPException(403, "Without a key, only programs on this machine are answered, not web pages.")
    return conversation


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"A request may have up to {MOST_BYTES >> 20} MiB.")
    return bytes(body)


def _turns(answer: asyncio.Future[list[Turn]]) -> list[Turn]:
    if answer.cancelled():
        raise HTTPException(410, "Sampling has ended.")
    return answer.result()


async def _events(writer: replies.Writer, future: Future[list[Turn]]) -> AsyncIterator[str]:
    answer = asyncio.wrap_future(future)
    try:
        yield _data(writer.first_chunks())
        while (await asyncio.wait([answer], timeout=_CHUNK_SECONDS))[1]:
            yield await asyncio.to_thread(_data, writer.new_chunks())
        yield await asyncio.to_thread(_data, writer.last_chunks(_turns(answer)))
    except Exception as error:  # the status has been sent
        yield _data([_explained(error)[0]])
    finally:
        future.cancel()
    yield "data: [DONE]\n\n"


def _data(chunks: Iterable[replies.Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def _explained(error: Exception) -> tuple[replies.Json, int]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        is_theirs = isinstance(error, InputError | LimitReached) and not isinstance(error, SamplerError)
        status, message = 400 if is_theirs else 500, first_line(error)
    code = "context_length_exceeded" if isinstance(error, LimitReached) else {401: "invalid_api_key"}.get(status)
    return replies.error(message, status, code), status


async def _refusal(_: Request, error: Exception) -> Response:
    return _json(*_explained(error))


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
