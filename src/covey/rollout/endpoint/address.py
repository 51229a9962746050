"""Where the endpoint listens."""

import ipaddress
import os
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Le

from covey.errors import InputError
from covey.parts import CountOrZero

KEY_VARIABLE = "COVEY_API_KEY"


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    port: Annotated[CountOrZero, Le(65535)] = 0  # 0: a free one

    def check_key(self) -> None:
        """For an address that outlives episodes, each of which has a key of its own."""
        if not api_key() and not is_loopback(self.host):
            raise InputError(f"To serve on {self.host}, set {KEY_VARIABLE} to the key that clients must give.")


def api_key() -> str | None:
    return os.environ.get(KEY_VARIABLE) or None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
