"""The client through which judges, ART's RULER among them, call an OpenAI-compatible server."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import httpx

from covey.background import gather_or_cancel
from covey.errors import first_line, short_repr
from covey.records import Message
from covey.retries import TransientError, is_transient, retry_async
from covey.rewards.context import ChatReply

_CONNECT_SECONDS = 10.0
_NEW_URL_TRIES = 3  # an address that has never taken a connection is more likely wrong than down
_REACHED: set[str] = set()  # the addresses that have
_CUT_OFF = ("length", "content_filter", "abort", "error")
# Fields that reasoning models' APIs refuse, each with the name that they take instead, if any.
_REFUSABLE = {"temperature": None, "max_tokens": "max_completion_tokens"}


class _UnreachableError(Exception):
    """Nothing has ever listened at the address."""


@dataclass
class RemoteChat:
    """A client for one model on one server. A request that fails gives a `ChatReply` that says why."""

    url: str
    body: Mapping[str, Any]  # every field of a request but `messages`
    key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 120.0
    retries: int | None = None  # None: for as long as `covey.retries` allows an outage
    concurrency: int = 16
    _replies: int = field(default=0, init=False)  # successful responses so far

    async def __call__(self, conversations: Sequence[list[Message]]) -> list[ChatReply]:
        semaphore, outage = asyncio.Semaphore(self.concurrency), list[ChatReply]()

        async def ask(messages: list[Message]) -> ChatReply:
            async with semaphore:
                if outage:  # or each request in the queue would wait it out anew
                    return outage[0]
                replies_before = self._replies
                try:
                    return await self._ask(client, messages)
                except (TransientError, httpx.RequestError, _UnreachableError) as error:
                    cause = f"{self.url} kept failing, last with: {first_line(error)}"
                    reply = ChatReply(failure=f"{cause}. Check that the server is running there.", is_error=True)
                if self._replies == replies_before and self.retries is None:
                    outage.append(reply)
                return reply

        async with httpx.AsyncClient(
            headers={**({"Authorization": f"Bearer {self.key}"} if self.key else {}), **self.headers},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=self.concurrency),
        ) as client:
            return await gather_or_cancel(map(ask, conversations))

    async def _ask(self, client: httpx.AsyncClient, messages: list[Message]) -> ChatReply:
        """Sends one conversation, and sends it again without any field of `_REFUSABLE` that the server rejects."""
        body = self.body
        while True:
            response = await self._post(client, {**body, "messages": messages})
            refused = [name for name in _REFUSABLE if name in body and name in response.text]
            if response.status_code not in (400, 422) or not refused:
                break
            renamed = {new: body[name] for name in refused if (new := _REFUSABLE[name])}
            body = {name: value for name, value in body.items() if name not in refused} | renamed
        if response.is_success:
            self.body = body  # later requests leave out what was refused
            self._replies += 1
        return self._parse_response(response)

    async def _post(self, client: httpx.AsyncClient, body: Mapping[str, Any]) -> httpx.Response:
        endpoint, tries = self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions", count(1)

        async def send() -> httpx.Response:
            try:
                async with asyncio.timeout(self.timeout):  # httpx's own timeout restarts with every byte
                    response = await client.post(endpoint, json=body)
            except TimeoutError:
                raise TransientError(f"no reply within {self.timeout:g} s (`timeout`)") from None
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                if self.retries is None and self.url not in _REACHED and next(tries) >= _NEW_URL_TRIES:
                    raise _UnreachableError(first_line(error)) from None
                raise
            _REACHED.add(self.url)
            if is_transient(response):
                raise TransientError(self._describe(response), response)
            return response

        return await retry_async(send, self.retries)

    def _parse_response(self, response: httpx.Response) -> ChatReply:
        try:
            choice = response.raise_for_status().json()["choices"][0]
            content, finish = choice["message"].get("content"), choice.get("finish_reason")
        except (httpx.HTTPStatusError, ValueError, LookupError, TypeError, AttributeError):
            return ChatReply(
                failure=f"{self.url} sent no chat completion, but {self._describe(response)}. "
                "If that persists, check the URL (it usually ends in /v1), the model's name and the key.",
                is_error=True,
            )
        text = content if isinstance(content, str) else ""
        if finish in _CUT_OFF:
            limit = "`max_tokens` or the server's limit" if finish == "length" else f"the server, for '{finish}'"
            return ChatReply(text, failure=f"the judge's reply was cut off by {limit}")
        return ChatReply(text)

    def _describe(self, response: httpx.Response) -> str:
        text = response.text.replace(self.key, "***") if self.key else response.text  # some servers echo the key
        return f"HTTP {response.status_code} {short_repr(text, 300)}"
