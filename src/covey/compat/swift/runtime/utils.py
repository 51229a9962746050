"""The functions of `swift.utils` that plugins import, and the look-up in a registry."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from covey.errors import InputError, suggest


class _Logger(logging.Logger):
    """The plugins' logger, which has ms-swift's `info_once` and `warning_once`."""

    def __init__(self) -> None:
        super().__init__("swift", os.environ.get("LOG_LEVEL", "INFO").upper())
        self._logged: set[str] = set()
        self.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("[%(levelname)s:plugin] %(message)s"))

    def __reduce__(self) -> tuple[Any, ...]:
        return get_logger, ()

    def info_once(self, message: str, hash_id: str | None = None) -> None:
        self._once(logging.INFO, message, hash_id or message)

    def warning_once(self, message: str, hash_id: str | None = None) -> None:
        self._once(logging.WARNING, message, hash_id or message)

    def _once(self, level: int, message: str, key: str) -> None:
        if key not in self._logged:
            self._logged.add(key)
            self.log(level, message)


_LOGGER = _Logger()


def get_logger(log_file: str | None = None, log_level: int | None = None, file_mode: str = "w") -> _Logger:
    """Returns the logger that all plugins share."""
    if log_file is not None:
        _LOGGER.addHandler(logging.FileHandler(log_file, file_mode, encoding="utf-8"))
    if log_level is not None:
        _LOGGER.setLevel(log_level)
    return _LOGGER


def to_device(data: Any, device: Any, non_blocking: bool = False) -> Any:
    """Moves the tensors in nested mappings, lists and tuples to the device."""
    if isinstance(data, Mapping):
        return {key: to_device(value, device, non_blocking) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(to_device(value, device, non_blocking) for value in data)
    return data.to(device, non_blocking=non_blocking) if hasattr(data, "is_cuda") else data


def get_env_args(args_name: str, type_func: Callable[[str], Any], default_value: Any) -> Any:
    """Reads an environment variable, whose name is `args_name` in upper case."""
    if (text := os.environ.get(args_name.upper())) is None:
        return default_value
    return text.lower() in ("1", "true", "yes", "on", "t", "y") if type_func is bool else type_func(text)


def is_master() -> bool:
    """Returns whether this process is rank 0."""
    return int(os.environ.get("RANK", "0")) <= 0


def look_up(registry: Mapping[str, Any], registry_name: str, key: Any) -> Any:
    """Returns what is registered under `key`, or raises an `InputError` that suggests another key."""
    if key not in registry:
        hint = f"{suggest(str(key), registry)} A file that registers another goes in external_plugins."
        raise InputError(f"there is no '{key}' in `{registry_name}`. {hint}")
    return registry[key]
