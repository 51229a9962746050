"""The address and API key of the HTTP endpoint."""

import ipaddress
import os
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Le

from covey.errors import InputError
from covey.parts import CountOrZero


@dataclass(frozen=True)
class Address:
    """The run file's `endpoint`: the host and port to listen on."""

    host: str = "127.0.0.1"
    port: Annotated[CountOrZero, Le(65535)] = 0  # 0: a free one

    def check_key(self) -> None:
        """Refuses to serve beyond loopback without an API key. Episodes need none, since each has its own."""
        if not api_key() and not is_loopback(self.host):
            raise InputError(f"To serve on {self.host}, set COVEY_API_KEY to the key that clients must give.")


def api_key() -> str | None:
    """The key that clients must send, if one is set."""
    return os.environ.get("COVEY_API_KEY") or None


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the host."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
