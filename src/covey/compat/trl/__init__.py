"""TRL's GRPO interface, on covey: `from covey.compat.trl import GRPOConfig, GRPOTrainer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.compat.trl.config import GRPOConfig
    from covey.compat.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]


def __getattr__(name: str) -> Any:
    """Imports the trainer on first use, since reward workers load this package and must not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.trainer"), name)
