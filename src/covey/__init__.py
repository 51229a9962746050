"""Train language models by reinforcement, with GRPO and its relatives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covey.errors import InputError, LimitReached, UserCodeError
from covey.notices import install_handler

if TYPE_CHECKING:
    from covey.api.evaluate import Evaluation, evaluate
    from covey.api.train import Result, train
    from covey.api.trainer import Trainer
    from covey.objectives.advantages import Advantage
    from covey.objectives.terms import Term
    from covey.rollout.episodes.tools import ToolResult
    from covey.rollout.policy import Policy

__version__ = "0.2.0"
__all__ = [
    "Advantage",
    "Evaluation",
    "InputError",
    "LimitReached",
    "Policy",
    "Result",
    "Term",
    "ToolResult",
    "Trainer",
    "UserCodeError",
    "evaluate",
    "train",
]

# Imported on first use, so that `covey --help` does not wait for torch.
_HOMES = {
    "Advantage": "covey.objectives.advantages",
    "Term": "covey.objectives.terms",
    "Policy": "covey.rollout.policy",
    "ToolResult": "covey.rollout.episodes.tools",
    "Trainer": "covey.api.trainer",
    "Evaluation": "covey.api.evaluate",
    "evaluate": "covey.api.evaluate",
    "Result": "covey.api.train",
    "train": "covey.api.train",
}

install_handler()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'covey' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
