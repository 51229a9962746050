"""The HTTP server that answers OpenAI's and Anthropic's APIs."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from covey.errors import InputError, LimitReached, SamplerError, first_line, short_repr
from covey.rollout.conversation.base import Conversation
from covey.rollout.conversation.request import Turn
from covey.rollout.endpoint.address import Address, api_key, is_loopback
from covey.rollout.endpoint.api_call import ApiCall, ApiContext, ApiError
from covey.rollout.endpoint.chat_body import Json, parse_json
from covey.rollout.endpoint.chat_completions import ChatCompletionsCall
from covey.rollout.endpoint.completions import CompletionsCall
from covey.rollout.endpoint.messages import MessagesCall
from covey.rollout.endpoint.response_store import ResponseStore
from covey.rollout.endpoint.responses import ResponsesCall

MAX_BODY_BYTES = 16 << 20
_CHUNK_SECONDS = 0.03
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 3600  # a connection closed under a client would make it send its request twice
_APIS: dict[str, type[ApiCall]] = {
    "chat/completions": ChatCompletionsCall,
    "completions": CompletionsCall,
    "responses": ResponsesCall,
    "messages": MessagesCall,
    "v1/messages": MessagesCall,  # Anthropic's client adds /v1 to a base URL that already has it
}


class Endpoint:
    """Serves `shared` at /v1, and each registered episode's conversation at /episodes/KEY/v1.

    The server starts when `url` is first called. It has its own thread, so an episode that blocks is still answered.
    """

    def __init__(self, address: Address) -> None:
        self.address, self.key = address, api_key()
        self.shared: Conversation | None = None
        self.defaults: Json = {}  # for keys that a chat completion request leaves out
        self.is_alias: Callable[[str], bool] = lambda _: False  # whether the shared model also has this name
        self._episodes = WeakValueDictionary[str, Conversation]()
        self._episode_keys = WeakKeyDictionary[Conversation, str]()
        self._stores = WeakKeyDictionary[Conversation, ResponseStore]()
        self._lock, self._root = threading.Lock(), ""
        self._running: tuple[Any, threading.Thread] | None = None  # uvicorn's server, and its thread

    def register(self, conversation: Conversation, key: str | None = None) -> str:
        """Gives an episode's conversation an address of its own, and returns the secret key in that address."""
        self._episode_keys[conversation] = key = key or secrets.token_urlsafe(18)
        self._episodes[key] = conversation
        return key

    def unregister(self, conversation: Conversation) -> None:
        """Stops answering at that conversation's address, if it has one."""
        if self._episodes.get(key := self._episode_keys.pop(conversation, "")) is conversation:
            del self._episodes[key]

    def url(self, key: str | None = None) -> str:
        """The base URL of the episode with that key, or else of the shared conversation."""
        with self._lock:
            self._root = self._root or self._start()
        return f"{self._root}/episodes/{key}/v1" if key else f"{self._root}/v1"

    def close(self) -> None:
        """Stops the server, if it has started."""
        if self._running:
            server, thread = self._running
            server.should_exit = True
            thread.join(5)

    def _start(self) -> str:
        import uvicorn

        host, port = self.address.host, self.address.port
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _raise_open_file_limit()
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        options |= {"backlog": _BACKLOG, "timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": 1}
        server = uvicorn.Server(uvicorn.Config(self._build_app(), **options))
        thread = threading.Thread(target=server.run, args=[[listener]], name="covey-endpoint", daemon=True)
        thread.start()
        self._running = server, thread
        shown = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        return f"http://{shown}:{listener.getsockname()[1]}"

    def _build_app(self) -> Starlette:
        routes = []
        for root in ("/v1", "/episodes/{key}/v1"):
            routes += [Route(f"{root}/{path}", self._list_models, methods=["GET"]) for path in ("models", "v1/models")]
            routes.append(Route(f"{root}/responses/{{id}}", self._get_response, methods=["GET"]))
            for path, api in _APIS.items():
                routes.append(Route(f"{root}/{path}", partial(self._generate, api), methods=["POST"]))
                if api is MessagesCall:
                    routes.append(Route(f"{root}/{path}/count_tokens", self._count_tokens, methods=["POST"]))
        # Starlette raises again whatever only the handler of `Exception` catches, so expected errors are listed.
        handled = (HTTPException, InputError, LimitReached, ClientDisconnect, FloatingPointError, Exception)
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _error_response))

    async def _list_models(self, http: Request) -> Response:
        name = self._authorize(http).chat_context.model_name
        return _json({"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "covey"}]})

    async def _get_response(self, http: Request) -> Response:
        store = self._stores.setdefault(self._authorize(http), ResponseStore())
        try:
            return _json(store.get(http.path_params["id"]).response)
        except InputError as error:
            raise HTTPException(404, str(error)) from None

    async def _count_tokens(self, http: Request) -> Response:
        conversation, call = await self._parse(MessagesCall, http)
        return _json({"input_tokens": await asyncio.to_thread(conversation.count_tokens, call.request)})

    async def _parse(self, api: type[ApiCall], http: Request) -> tuple[Conversation, ApiCall]:
        conversation, raw = self._authorize(http), await _read_body(http)
        store = self._stores.setdefault(conversation, ResponseStore())
        context = ApiContext(
            conversation.chat_context, self.defaults, store, is_episode=conversation is not self.shared
        )
        # Parsing, compiling a grammar, tokenising and decoding run on threads: a large request takes seconds at each.
        call = await asyncio.to_thread(lambda: api(parse_json(raw), context))
        # An episode's address identifies its model, so there an agent may send any name.
        name = conversation.chat_context.model_name
        if conversation is self.shared and call.model != name and not self.is_alias(call.model):
            raise HTTPException(404, f"There is no model {short_repr(call.model)}. Ask for '{name}'.")
        return conversation, call

    async def _generate(self, api: type[ApiCall], http: Request) -> Response:
        conversation, call = await self._parse(api, http)
        future = await asyncio.to_thread(conversation.submit, call.request, call if call.body.stream else None)
        if call.body.stream:
            return StreamingResponse(_stream(call, future), media_type="text/event-stream")
        result = asyncio.wrap_future(future)
        disconnect: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
        await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
        disconnect.cancel()
        result.cancel()  # a reply that no client will read must not be trained on
        turns = _get_turns(result)
        return await asyncio.to_thread(lambda: _json(call.response(turns)))

    def _authorize(self, http: Request) -> Conversation:
        """Returns the conversation at the request's address, if the caller may use it."""
        episode_key = http.path_params.get("key")
        conversation = self.shared if episode_key is None else self._episodes.get(episode_key)
        if conversation is None:
            raise HTTPException(404, "No episode is running at this address. Use its own policy.base_url.")
        if not is_loopback(self.address.host) or (episode_key is None and self.key):
            expected = f"Bearer {episode_key or self.key}".encode()
            given = (http.headers.get("authorization", ""), f"Bearer {http.headers.get('x-api-key', '')}")
            if not any(secrets.compare_digest(each.encode(), expected) for each in given):
                raise HTTPException(401, "The API key is missing or wrong.")
        elif "origin" in http.headers or not is_loopback(http.url.hostname or ""):  # any web page can reach loopback
            raise HTTPException(403, "Without a key, only programs on this machine are answered, not web pages.")
        return conversation


async def _read_body(http: Request) -> bytes:
    body = bytearray()
    async for piece in http.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"A request may have up to {MAX_BODY_BYTES >> 20} MiB.")
    return bytes(body)


def _get_turns(result: asyncio.Future[list[Turn]]) -> list[Turn]:
    if result.cancelled():
        raise HTTPException(410, "Sampling has ended.")
    return result.result()


async def _stream(call: ApiCall, future: Future[list[Turn]]) -> AsyncIterator[str]:
    result = asyncio.wrap_future(future)
    try:
        yield call.format_events(call.first_events())
        while (await asyncio.wait([result], timeout=_CHUNK_SECONDS))[1]:
            yield await asyncio.to_thread(call.format_events, call.new_events())
        yield await asyncio.to_thread(call.format_events, call.last_events(_get_turns(result)))
    except Exception as error:  # the status has been sent, so the error becomes an event
        yield call.format_events([call.error_event(_describe_error(error))])
    finally:
        future.cancel()
    yield call.end_of_stream


def _describe_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        is_client_error = isinstance(error, InputError | LimitReached) and not isinstance(error, SamplerError)
        status, message = 400 if is_client_error else 500, first_line(error)
    if isinstance(error, LimitReached):  # some frameworks know only these words for an end that is no failure
        return ApiError(status, f"{message} The maximum context length is used up.", "context_length_exceeded")
    return ApiError(status, message, {401: "invalid_api_key"}.get(status))


async def _error_response(http: Request, error: Exception) -> Response:
    api, described = MessagesCall if "/v1/messages" in http.url.path else ApiCall, _describe_error(error)
    return _json(api.error_body(described), described.status)


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _raise_open_file_limit() -> None:
    """Allows a socket at each end of every connection, since macOS starts with a limit of 256 open files."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 2 * _BACKLOG:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * _BACKLOG) if hard > 0 else 2 * _BACKLOG, hard))
