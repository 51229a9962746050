"""Asking an OpenAI-compatible server for chat replies."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

import httpx

from covey.background import together
from covey.errors import InputError, brief, first_line
from covey.records import Message

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # seconds between tries


@dataclass(frozen=True)
class RemoteChat:
    url: str
    model: str
    max_tokens: int
    key: str | None = field(default=None, repr=False)
    timeout: float = 60.0
    retries: int = 3
    concurrency: int = 16

    async def __call__(self, conversations: Sequence[list[Message]]) -> list[str | None]:
        gate = asyncio.Semaphore(self.concurrency)
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limits = httpx.Limits(max_connections=self.concurrency)
        async with httpx.AsyncClient(headers=headers, timeout=None, limits=limits) as client:
            return await together(self._ask(client, gate, messages) for messages in conversations)

    async def _ask(self, client: httpx.AsyncClient, gate: asyncio.Semaphore, messages: list[Message]) -> str | None:
        endpoint = self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        body = {"model": self.model, "messages": messages, "max_tokens": self.max_tokens, "temperature": 0}
        async with gate:
            for attempt in range(self.retries + 1):
                if attempt:
                    await asyncio.sleep(min(_FIRST_WAIT * 2 ** (attempt - 1), _LONGEST_WAIT))
                try:
                    async with asyncio.timeout(self.timeout):  # httpx's own restarts with every byte
                        response = await client.post(endpoint, json=body)
                except TimeoutError:
                    problem = f"no reply within {self.timeout:g} s"
                except httpx.RequestError as error:
                    problem = first_line(error)
                else:
                    if response.status_code not in (408, 429) and not response.is_server_error:
                        return self._reply(response)
                    problem = self._describe(response)
        raise InputError(
            f"judge: {self.url} failed {self.retries + 1} time(s), last with: {problem}. "
            "Check that the server is running, or raise `timeout` or `retries`."
        )

    def _reply(self, response: httpx.Response) -> str | None:
        try:
            content = response.raise_for_status().json()["choices"][0]["message"].get("content")
        except (httpx.HTTPStatusError, ValueError, LookupError, TypeError, AttributeError):
            raise InputError(
                f"judge: {self.url} sent no chat completion, but {self._describe(response)}. "
                "Check `url` (it usually ends in /v1), `model` and `api_key_env`."
            ) from None
        return content if isinstance(content, str) else None

    def _describe(self, response: httpx.Response) -> str:
        text = response.text.replace(self.key, "***") if self.key else response.text  # some servers echo the key
        return f"HTTP {response.status_code} {brief(text, 300)}"
