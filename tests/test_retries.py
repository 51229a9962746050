"""The retry policy for HTTP requests."""

import asyncio
import time
from email.utils import formatdate

import httpx
import pytest

from covey.retries import TransientError, poll, retry, retry_async
from tests.helpers.clock import Clock


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture(params=["sync", "async"])
def retrying(request):
    def run_async(send, retries=None):
        async def once():
            return send()

        return asyncio.run(retry_async(lambda: once(), retries))

    return retry if request.param == "sync" else run_async


def down_until(clock, seconds, error):
    def send():
        if clock.now < seconds:
            raise error
        return "answer"

    return send


def test_an_outage_of_two_minutes_passes_and_a_lasting_one_raises_its_error(clock, retrying):
    assert retrying(down_until(clock, 120, httpx.ConnectError("refused"))) == "answer"
    clock.now = 0
    with pytest.raises(TransientError, match="HTTP 503"):
        retrying(down_until(clock, 1000, TransientError("HTTP 503")))
    assert 180 <= clock.now <= 196


def test_a_long_request_is_still_retried(clock, retrying):
    def send():
        if not clock.now:
            clock.now = 1000
        return down_until(clock, 1060, httpx.ReadError("reset"))()

    assert retrying(send) == "answer"


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("40", 40, 40), ("2.5", 2.5, 2.5), ("date", 80, 90), ("1e9", 600, 600), ("soon", 0.5, 1), ("nan", 0.5, 1)],
)
def test_the_wait_is_what_the_server_asks_for(clock, retrying, header, least, most):
    header = formatdate(time.time() + 90, usegmt=True) if header == "date" else header
    retrying(down_until(clock, 0.1, TransientError("busy", httpx.Response(429, headers={"Retry-After": header}))))
    assert least <= clock.now <= most


def test_a_count_bounds_the_tries_and_other_errors_are_not_retried(clock, retrying):
    with pytest.raises(TransientError):
        retrying(down_until(clock, 1000, TransientError("busy")), 2)
    with pytest.raises(KeyError):
        retrying(down_until(clock, 1000, KeyError("choices")))
    assert len(clock.waits) == 2


def test_polling_lasts_until_the_server_is_up_or_the_time_is_over():
    answers = iter([httpx.ConnectError("refused"), TransientError("HTTP 503")])

    def starting():
        if error := next(answers, None):
            raise error
        return "up"

    def down():
        raise httpx.ConnectError("refused")

    assert poll(starting, 1) == "up"
    started = time.monotonic()
    with pytest.raises(httpx.ConnectError):
        poll(down, 0.2)
    assert 0.2 <= time.monotonic() - started < 5
