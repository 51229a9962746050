"""The helpers that plugins import."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any


class _Logger(logging.Logger):
    def __init__(self) -> None:
        super().__init__("swift", os.environ.get("LOG_LEVEL", "INFO").upper())
        self._said: set[str] = set()
        self.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("[%(levelname)s:plugin] %(message)s"))

    def __reduce__(self) -> tuple[Any, ...]:
        return get_logger, ()

    def info_once(self, message: str, hash_id: str | None = None) -> None:
        self._once(logging.INFO, message, hash_id or message)

    def warning_once(self, message: str, hash_id: str | None = None) -> None:
        self._once(logging.WARNING, message, hash_id or message)

    def _once(self, level: int, message: str, key: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self.log(level, message)


_LOGGER = _Logger()


def get_logger(log_file: str | None = None, log_level: int | None = None, file_mode: str = "w") -> _Logger:
    if log_file is not None:
        _LOGGER.addHandler(logging.FileHandler(log_file, file_mode, encoding="utf-8"))
    if log_level is not None:
        _LOGGER.setLevel(log_level)
    return _LOGGER


def to_device(data: Any, device: Any, non_blocking: bool = False) -> Any:
    if isinstance(data, Mapping):
        return {key: to_device(value, device, non_blocking) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(to_device(value, device, non_blocking) for value in data)
    return data.to(device, non_blocking=non_blocking) if hasattr(data, "is_cuda") else data


def get_env_args(args_name: str, type_func: Callable[[str], Any], default_value: Any) -> Any:
    if (text := os.environ.get(args_name.upper())) is None:
        return default_value
    return text.lower() in ("1", "true", "yes", "on", "t", "y") if type_func is bool else type_func(text)


def is_master() -> bool:
    return int(os.environ.get("RANK", "0")) <= 0
