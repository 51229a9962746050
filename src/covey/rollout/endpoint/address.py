"""Where the endpoint listens."""

import ipaddress
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Le

from covey.parts import Whole


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    port: Annotated[Whole, Le(65535)] = 0  # 0: a free one


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
