"""OpenPipe ART's interface, on covey: `import covey.compat.art as art`."""

from importlib.util import find_spec

if find_spec("openai") is None:
    raise ImportError("covey.compat.art needs the openai package: pip install openai")

from covey.compat.art import dev, local, rewards, training, trajectories, types, utils
from covey.compat.art.capture import auto_trajectory, capture_auto_trajectory
from covey.compat.art.gather import gather_trajectories, gather_trajectory_groups, trajectory_group_batches
from covey.compat.art.local import Backend, LocalBackend
from covey.compat.art.model import Model, TrainableModel
from covey.compat.art.trajectories import Trajectory, TrajectoryGroup
from covey.compat.art.types import LocalTrainResult, Messages, MessagesAndChoices, Tools, TrainConfig, TrainResult
from covey.compat.art.utils import retry

__all__ = [
    "Backend",
    "LocalBackend",
    "LocalTrainResult",
    "Messages",
    "MessagesAndChoices",
    "Model",
    "Tools",
    "TrainConfig",
    "TrainResult",
    "TrainableModel",
    "Trajectory",
    "TrajectoryGroup",
    "auto_trajectory",
    "capture_auto_trajectory",
    "dev",
    "gather_trajectories",
    "gather_trajectory_groups",
    "local",
    "retry",
    "rewards",
    "training",
    "trajectories",
    "trajectory_group_batches",
    "types",
    "utils",
]
