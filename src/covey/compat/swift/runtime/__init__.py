"""Running ms-swift's plugin files: the parts that a translated run names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.compat.swift.runtime.episode import Scheduler
    from covey.compat.swift.runtime.reward import Reward
    from covey.compat.swift.runtime.reward_model import RewardModel

__all__ = ["Reward", "RewardModel", "Scheduler"]

_HOMES = {"Reward": "reward", "RewardModel": "reward_model", "Scheduler": "episode"}


def __getattr__(name: str) -> Any:
    """On demand, so that a reward worker starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
