"""Runs ms-swift's plugin files. Translated runs name the classes here, and `loading.py` lists what plugins import."""

import importlib
from typing import Any

__all__ = ["Reward", "RewardModel", "Scheduler"]

_MODULES = {"Reward": "reward", "RewardModel": "reward_model", "Scheduler": "episode"}


def __getattr__(name: str) -> Any:
    """Imports a class on first use, so that a reward worker starts without torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
