"""ART's models, which hold a name, an address to sample from and a folder of logs."""

import asyncio
import copy
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from covey import parts
from covey.compat.art.folder import Folder, check_name
from covey.compat.art.options import no_effect
from covey.compat.art.training import compute_log_metrics
from covey.compat.art.trajectories import TrajectoryGroup, groups_of
from covey.compat.art.types import TrainConfig, TrainResult
from covey.errors import InputError, short_repr

C = TypeVar("C")

_TIMEOUT = 3600  # seconds; a request may wait behind a whole batch, and an update


class _Backend(Protocol):
    async def register(self, model: "Model[Any]") -> None: ...

    async def train(self, model: "TrainableModel[Any]", groups: Any, /, **options: Any) -> TrainResult: ...

    async def close(self) -> None: ...


@dataclass(kw_only=True, eq=False)
class Model(Generic[C]):
    """A model that is served elsewhere and not trained, whose results are logged for comparison."""

    name: str
    project: str
    config: C | None = None
    inference_base_url: str | None = None
    inference_api_key: str | None = field(default=None, repr=False)
    inference_model_name: str | None = None
    base_path: str = ".art"
    report_metrics: list[str] | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "name")
        check_name(self.project, "project")
        self._uses_wandb, self._started = _uses_wandb(self.report_metrics), time.monotonic()
        self._backend: _Backend | None = None
        self._client: tuple[object, AsyncOpenAI] | None = None
        self._wandb_run: Any = None

    @property
    def trainable(self) -> bool:
        return isinstance(self, TrainableModel)

    @property
    def _folder(self) -> Folder:
        return Folder(Path(self.base_path, self.project, "models", self.name).absolute())

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copies the model with some fields changed, as pydantic's method does. The copy is not registered."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.trainable and self._backend:  # or the copy's requests would go to this model
            own |= dict.fromkeys(("inference_base_url", "inference_api_key", "inference_model_name"))
        return replace(self, **(copy.deepcopy(own) if deep else own) | dict(update or {}))

    async def register(self, backend: _Backend, _openai_client_config: Mapping[str, Any] | None = None) -> None:
        """Registers the model with a backend, which loads and serves it if it is trainable."""
        if _openai_client_config:
            no_effect("_openai_client_config", "the server is set by `endpoint` and `engine` in _internal_config.covey")
        await backend.register(self)

    def backend(self) -> _Backend:
        """The backend that the model is registered with."""
        if self._backend is None:
            raise InputError(f"The model '{self.name}' is not registered. Call `await model.register(backend)` first.")
        return self._backend

    def openai_client(self) -> AsyncOpenAI:
        """A client for the model's address."""
        if self.trainable:
            self.backend()
        if not (self.inference_base_url and self.inference_api_key):
            raise InputError(f"The model '{self.name}' needs inference_base_url and inference_api_key.")
        # Rollouts share one client, whose connections belong to one event loop.
        url, key = self.inference_base_url, self.inference_api_key
        identity = url, key, asyncio._get_running_loop()
        if self._client is None or self._client[0] != identity:
            direct = DefaultAsyncHttpxClient(trust_env=False) if self.trainable else None  # never through a proxy
            self._client = identity, AsyncOpenAI(base_url=url, api_key=key, timeout=_TIMEOUT, http_client=direct)
        return self._client[1]

    def get_inference_name(self, step: int | None = None) -> str:
        """The value for `model` in a chat request."""
        if step is not None:
            raise InputError(f"The model '{self.name}' is not trained, so it has no steps.")
        return self.inference_model_name or self.name

    def litellm_completion_params(self, step: int | None = None) -> dict[str, Any]:
        """The keywords with which litellm calls this model."""
        return {
            "model": ("hosted_vllm/" if self.trainable else "") + self.get_inference_name(step),
            "base_url": self.inference_base_url,
            "api_key": self.inference_api_key,
            "temperature": 1,
        }

    async def get_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return self._folder.newest

    def read_state(self) -> dict[str, Any] | None:
        """The script's saved state, if there is any."""
        return self._folder.read_state()

    def overwrite_state(self, state: dict[str, Any]) -> None:
        """Replaces the script's saved state."""
        self._folder.write_state(state)

    def merge_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Merges keys into the saved state, at every depth, and returns the result."""
        self.overwrite_state(merged := _deep_merge(self.read_state() or {}, state))
        return merged

    async def log(
        self,
        trajectories: Iterable[Any] | None = None,
        split: str = "val",
        *,
        metrics: Mapping[str, float] | None = None,
        step: int | None = None,
    ) -> None:
        """Records groups or trajectories and their mean metrics, in the model's folder and in wandb if that is on."""
        check_name(split, "split")
        step = await self.get_step() if step is None else parts.build(parts.CountOrZero, step, "step")
        items = list(() if trajectories is None else trajectories)
        groups = [item for item in items if isinstance(item, TrajectoryGroup)]
        if loose := [item for item in items if not isinstance(item, TrajectoryGroup)]:
            groups += groups_of([TrajectoryGroup(loose)])
        line = compute_log_metrics(groups, metrics or {}, split)
        line |= {"training_step": step, "time/wall_clock_sec": time.monotonic() - self._started}
        if any(groups):
            self._folder.append_trajectories(split, step, groups)
        self._folder.append_history(line | {"step": step, "recorded_at": datetime.now().isoformat()})
        if self._uses_wandb:
            self._wandb_run = self._wandb_run or _start_wandb(self.project, self.name)
            self._wandb_run.log(line)


@dataclass(kw_only=True, eq=False)
class TrainableModel(Model[C]):
    """A model that a backend serves and trains, as a LoRA adapter on `base_model`."""

    base_model: str
    _internal_config: dict[str, Any] | None = None

    def get_inference_name(self, step: int | None = None) -> str:
        newest = self._folder.newest
        if step not in (None, newest):
            raise InputError(
                f"Only the newest step, {newest}, is served. To sample from step {step}, register another model "
                f"whose base_model is {self._folder.checkpoint(step or 0)}."
            )
        return f"{self.inference_model_name or self.name}@{newest}"

    async def delete_checkpoints(self, best_checkpoint_metric: str = "val/reward") -> None:
        """Deletes every checkpoint but the newest and the best."""
        self._folder.keep_newest_and_best(best_checkpoint_metric)

    async def train(
        self,
        trajectory_groups: Iterable[TrajectoryGroup],
        config: TrainConfig | None = None,
        _config: Mapping[str, Any] | None = None,
        verbose: bool = False,
    ) -> None:
        """Makes one step and logs it. This is ART's older form of `backend.train`."""
        groups, options = list(trajectory_groups), {"verbose": verbose, **(_config or {})}
        for key, value in (config or TrainConfig()).model_dump(exclude_defaults=True).items():
            if options.setdefault(key, value) != value:
                raise InputError(f"{key} is {value} in `config` and {options[key]} in `_config`. Give it once.")
        result = await self.backend().train(self, groups, **options)
        await self.log(groups, "train", metrics=result.metrics, step=result.step)


def _deep_merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    nested = [key for key in new if isinstance(old.get(key), Mapping) and isinstance(new[key], Mapping)]
    return {**old, **new, **{key: _deep_merge(old[key], new[key]) for key in nested}}


def _uses_wandb(trackers: Sequence[str] | None) -> bool:
    if others := [name for name in trackers or () if name != "wandb"]:
        raise InputError(f"report_metrics can only hold 'wandb', not {short_repr(others[0])}.")
    is_wanted = bool(os.environ.get("WANDB_API_KEY") if trackers is None else trackers)
    if is_wanted and find_spec("wandb") is None:
        if trackers:
            raise InputError("report_metrics names wandb, which is not installed: pip install wandb.")
        no_effect("WANDB_API_KEY", "wandb is not installed")
        return False
    return is_wanted


def _start_wandb(project: str, name: str) -> Any:
    run = import_module("wandb").init(project=project, name=name, id=name, resume="allow", reinit="create_new")
    run.define_metric("*", step_metric="training_step")
    return run
