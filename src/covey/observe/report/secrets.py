"""Settings that are fit to share, in the report or through a tracker."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET = re.compile(r"(?:^|[-_])(token|(api)?key|secret|password|authorization)$", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


def without_secrets(value: Any) -> Any:
    """A reward's own keys can hold anything."""
    if isinstance(value, Mapping):
        return {
            key: "(hidden)" if isinstance(item, str) and _SECRET.search(key) else without_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return list(map(without_secrets, value))
    return _LOGIN.sub("", value) if isinstance(value, str) else value
