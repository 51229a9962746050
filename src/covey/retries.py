"""The retry policy for every HTTP request that is safe to repeat."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic
from typing import Any, TypeVar

import httpx
from tenacity import AsyncRetrying, RetryCallState, Retrying, retry_if_exception_type, wait_exponential, wait_random

T = TypeVar("T")

OUTAGE_SECONDS = 180.0  # how long a request is retried, counted from its first failure
_LONGEST_RETRY_AFTER = 600.0
_BACKOFF = wait_exponential(multiplier=0.5, max=15) + wait_random(0, 0.5)
_sleep, _sleep_async = time.sleep, asyncio.sleep


class TransientError(Exception):
    """A failure that may pass, so the request is worth sending again."""

    def __init__(self, message: str, response: httpx.Response | None = None) -> None:
        super().__init__(message)
        self.retry_after = 0.0 if response is None else _parse_retry_after(response.headers.get("retry-after", ""))


def is_transient(response: httpx.Response) -> bool:
    """Returns whether the status says to try again later: 408, 429 or 5xx."""
    return response.status_code in (408, 429) or response.is_server_error


def retry(send: Callable[[], T], retries: int | None = None) -> T:
    """Calls `send` until it raises neither `TransientError` nor `httpx.TransportError`.

    Waits grow from half a second to 15, and are never shorter than the server's `Retry-After`. After `OUTAGE_SECONDS`,
    or `retries` further tries if that is given, the last error is raised.
    """
    return Retrying(sleep=_sleep, **_policy(retries))(send)


async def retry_async(send: Callable[[], Awaitable[T]], retries: int | None = None) -> T:
    """Does what `retry` does, for a coroutine. Cancelling it also ends a wait between tries."""

    async def attempt() -> T:  # tenacity awaits only what it sees to be a coroutine function
        return await send()

    return await AsyncRetrying(sleep=_sleep_async, **_policy(retries))(attempt)


def poll(send: Callable[[], T], seconds: float) -> T:
    """Like `retry`, for a server that is starting: tries about once a second, for `seconds` from the first try."""
    deadline = time.monotonic() + seconds
    policy = _policy(None)
    policy.update(stop=lambda _: time.monotonic() >= deadline, wait=lambda _: min(1, seconds / 4))
    return Retrying(**policy)(send)


def _policy(retries: int | None) -> dict[str, Any]:
    first_failure: float | None = None

    def stop(state: RetryCallState) -> bool:
        nonlocal first_failure
        if retries is not None:
            return state.attempt_number > retries
        if first_failure is None:
            first_failure = monotonic()
        return monotonic() - first_failure >= OUTAGE_SECONDS

    def wait(state: RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        return max(_BACKOFF(state), error.retry_after if isinstance(error, TransientError) else 0.0)

    retryable = retry_if_exception_type((TransientError, httpx.TransportError))
    return {"stop": stop, "wait": wait, "retry": retryable, "reraise": True}


def _parse_retry_after(header: str) -> float:
    """Returns the seconds to wait. The header holds seconds or a date."""
    seconds = 0.0
    with suppress(ValueError):
        is_date = ":" in header
        seconds = parsedate_to_datetime(header).timestamp() - time.time() if is_date else float(header)
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0.0
