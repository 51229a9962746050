"""TRL's GRPO interface, on covey: `from covey.compat.trl import GRPOConfig, GRPOTrainer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.compat.trl.config import GRPOConfig
    from covey.compat.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]

# Imported on first use, since reward workers load this package and must not wait for torch.
_HOMES = {"GRPOConfig": "config", "GRPOTrainer": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
