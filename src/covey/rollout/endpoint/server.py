"""Listening, on a thread of its own, so that an episode which blocks while it waits is still answered."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from covey.errors import InputError
from covey.rollout.conversation.base import Conversation
from covey.rollout.endpoint.address import Address, api_key

_BACKLOG = 4096
_KEEP_ALIVE = 3600  # seconds; a connection closed under a client would make it ask twice


class Endpoint:
    """It starts when its address is first asked for."""

    def __init__(self, address: Address) -> None:
        self.address, self.key = address, api_key()
        self.shared: Conversation | None = None  # at /v1
        self.episodes = WeakValueDictionary[str, Conversation]()
        self.defaults: dict[str, Any] = {}  # for keys that a request leaves out
        self.is_name: Callable[[str], bool] = lambda _: False  # of the model, besides its own
        self._keys = WeakKeyDictionary[Conversation, str]()
        self._lock, self._root = threading.Lock(), ""
        self._stop: Callable[[], None] = lambda: None

    def register(self, conversation: Conversation) -> str:
        self._keys[conversation] = key = secrets.token_urlsafe(18)
        self.episodes[key] = conversation
        return key

    def unregister(self, conversation: Conversation) -> None:
        self.episodes.pop(self._keys.pop(conversation, ""), None)

    def serves(self, conversation: Conversation, model: str | None) -> bool:
        """An episode's address names its model, so an agent may keep whatever name it has always sent."""
        return (
            conversation is not self.shared
            or model in (None, conversation.chat_context.model_name)
            or self.is_name(model or "")
        )

    def url(self, key: str | None = None) -> str:
        with self._lock:
            self._root = self._root or self._start()
        return f"{self._root}/episodes/{key}/v1" if key else f"{self._root}/v1"

    def close(self) -> None:
        self._stop()

    def _start(self) -> str:
        import uvicorn

        from covey.rollout.endpoint.routes import application

        host, port = self.address.host, self.address.port
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _allow_many_files()
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        options |= {"backlog": _BACKLOG, "timeout_keep_alive": _KEEP_ALIVE, "timeout_graceful_shutdown": 1}
        server = uvicorn.Server(uvicorn.Config(application(self), **options))
        thread = threading.Thread(target=server.run, args=[[listener]], name="covey-endpoint", daemon=True)
        thread.start()

        def stop() -> None:
            server.should_exit = True
            thread.join(5)

        self._stop = stop
        shown = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        return f"http://{shown}:{listener.getsockname()[1]}"


def _allow_many_files() -> None:
    """Each client holds two sockets, and macOS starts with a limit of 256."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 2 * _BACKLOG:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * _BACKLOG) if hard > 0 else 2 * _BACKLOG, hard))
