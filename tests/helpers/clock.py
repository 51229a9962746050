"""A clock for `covey.retries` on which waiting takes no time."""

import asyncio


class Clock:
    def __init__(self, monkeypatch):
        self.now, self.waits = 0.0, []
        monkeypatch.setattr("covey.retries.monotonic", lambda: self.now)
        monkeypatch.setattr("covey.retries._sleep", self.sleep)
        monkeypatch.setattr("covey.retries._sleep_async", self.sleep_async)

    def sleep(self, seconds):
        self.waits.append(seconds)
        self.now += seconds

    async def sleep_async(self, seconds):
        """Waits that begin together end together."""
        self.waits.append(seconds)
        until = self.now + seconds
        await asyncio.sleep(0.01)
        self.now = max(self.now, until)
