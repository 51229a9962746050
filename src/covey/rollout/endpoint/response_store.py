"""Keeps recent responses of the Responses API, for the requests that refer to them."""

import json
import threading
from dataclasses import dataclass

from cachetools import LRUCache

from covey.errors import InputError, short_repr
from covey.rollout.endpoint.chat_body import Json

_MAX_BYTES = 128 << 20


@dataclass(frozen=True)
class StoredResponse:
    """A response, and the items that it followed, including those of the responses before it."""

    input: list[Json]
    response: Json


class ResponseStore:
    """The responses of one address, in memory. Those that were used longest ago are evicted first."""

    def __init__(self) -> None:
        self._texts, self._lock = LRUCache[str, str](_MAX_BYTES, getsizeof=len), threading.Lock()

    def add(self, stored: StoredResponse) -> None:
        """Keeps a response under its id, unless it alone is over the limit."""
        if len(text := json.dumps(vars(stored))) <= _MAX_BYTES:
            with self._lock:
                self._texts[stored.response["id"]] = text

    def get(self, response_id: str) -> StoredResponse:
        """Returns a copy of the response with that id."""
        with self._lock:
            text = self._texts.get(response_id)
        if text is None:
            raise InputError(
                f"There is no response {short_repr(response_id)} at this address. One is kept unless `store` is false, "
                f"until its episode ends or newer ones take {_MAX_BYTES >> 20} MiB. Send the whole history instead."
            )
        return StoredResponse(**json.loads(text))
