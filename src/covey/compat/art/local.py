"""ART's local backend, on covey's trainer."""

import asyncio
import atexit
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from covey.compat.art.model import Model, TrainableModel
from covey.compat.art.options import InternalConfig, TrainOptions, warn_no_effect
from covey.compat.art.training import aggregate_rl_training_metrics
from covey.compat.art.trajectories import TrajectoryGroup, check_groups
from covey.compat.art.types import TrainResult
from covey.errors import InputError

__all__ = ["LocalBackend"]

if TYPE_CHECKING:
    from covey.compat.art.served import ServedModel


class LocalBackend:
    """Serves and trains models in this process. `path` replaces the `base_path` of the models that register."""

    def __init__(self, *, in_process: bool | None = None, path: str | os.PathLike[str] | None = None) -> None:
        if in_process is False:
            warn_no_effect("in_process=False", "covey always trains in the script's process, on a thread of its own")
        self._path = path
        self._served: dict[Path, ServedModel] = {}

    async def register(self, model: Model[Any]) -> None:
        """Loads a trainable model, resumed from its folder if that has a checkpoint, and starts serving it."""
        model.base_path = str(Path(self._path or model.base_path).absolute())
        if isinstance(model, TrainableModel):
            from covey.compat.art.served import ServedModel  # imports torch

            config, folder = InternalConfig.parse(model._internal_config, model.lora_config), model._folder
            names = {model.name, model.inference_model_name or model.name}
            if previous := self._served.pop(folder.path, None):  # as when a notebook's cell is run again
                await asyncio.to_thread(previous.close)
            served = await asyncio.to_thread(ServedModel, names, os.fspath(model.base_model), config, folder)
            self._served[folder.path] = served
            atexit.unregister(self._close)
            atexit.register(self._close)  # many scripts never close their backend
            model.inference_base_url, model.inference_api_key = served.url, served.session.endpoint.key or "default"
            model.inference_model_name = model.inference_model_name or model.name
        model._backend = self

    async def train(
        self, model: TrainableModel[Any], trajectory_groups: Iterable[TrajectoryGroup], **options: Any
    ) -> TrainResult:
        """Makes one step on the groups and saves a checkpoint. It logs nothing."""
        started = time.monotonic()
        checked, groups = TrainOptions.parse(options), check_groups(trajectory_groups)
        if (served := self._served.get(model._folder.path)) is None:
            raise InputError(f"'{model.name}' is not a TrainableModel that is registered with this backend.")
        if checked.verbose:
            print(f"Training {model.name} on {sum(map(len, groups))} trajectories in {len(groups)} groups.")
        step, sample = await asyncio.to_thread(served.train, groups, checked)
        metrics = aggregate_rl_training_metrics(
            training_metrics=[sample], trajectory_groups=groups, trainer_started=started
        )
        if checked.verbose:
            print(f"Step {step}:", ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        return TrainResult(step, metrics, str(model._folder.checkpoint(step)) if checked.save_checkpoint else None)

    async def close(self) -> None:
        """Saves every registered model, and stops serving it."""
        atexit.unregister(self._close)
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _close(self) -> None:
        while self._served:
            self._served.popitem()[1].close()


Backend = LocalBackend
