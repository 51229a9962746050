"""Middleware for `vllm serve`, whose own key check leaves out most routes, among them those that take weights."""

import os
import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RequireKey:
    """Requires `VLLM_API_KEY` on every route but `/health`. If there is no key, refuses requests from web pages."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._key = app, os.environ.get("VLLM_API_KEY")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_public = scope["type"] == "lifespan" or scope["path"] == "/health"
        refusal = None if is_public else self._check(Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send)

    def _check(self, headers: Headers) -> JSONResponse | None:
        if self._key:
            if not secrets.compare_digest(headers.get("authorization", "").encode(), f"Bearer {self._key}".encode()):
                return JSONResponse({"error": {"message": "The API key is missing or wrong."}}, 401)
        elif "origin" in headers:  # any web page can reach loopback, and vLLM allows every origin
            message = "Without a key, only programs on this machine are answered, not web pages."
            return JSONResponse({"error": {"message": message}}, 403)
        return None
