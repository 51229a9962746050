"""The trackers that a run can name."""

from typing import Annotated

from covey.observe.trackers.base import Tracker
from covey.observe.trackers.tensorboard import TensorBoard
from covey.observe.trackers.wandb import Wandb
from covey.parts import Choice

TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb}
AnyTracker = Annotated[Tracker, Choice(TRACKERS)]
