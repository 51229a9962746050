"""EasyDeL's GRPO interface, on covey and torch: `import covey.compat.easydel as ed`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.compat.easydel.trainer import GRPOConfig, GRPOTrainer, GSPOConfig, GSPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "GSPOConfig", "GSPOTrainer"]


def __getattr__(name: str) -> Any:
    """Imports the trainer on first use, so that translating a file does not load torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.trainer"), name)
