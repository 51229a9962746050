"""A model's name, address and records."""

import asyncio
import copy
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from covey import parts
from covey.compat.art import reports
from covey.compat.art.folder import Folder, check_name
from covey.compat.art.options import no_effect
from covey.compat.art.trajectories import TrajectoryGroup
from covey.compat.art.types import TrainConfig
from covey.errors import InputError

if TYPE_CHECKING:
    from covey.compat.art.local import LocalBackend

C = TypeVar("C")

_PATIENCE = 3600  # seconds; a request may wait behind a whole batch, and an update


@dataclass(kw_only=True, eq=False)
class Model(Generic[C]):
    """One that is served elsewhere, and logged for comparison."""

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
        self._uses_wandb, self._started = reports.uses_wandb(self.report_metrics), time.monotonic()
        self._backend: LocalBackend | None = None
        self._client: tuple[object, AsyncOpenAI] | None = None
        self._tracker: Any = None

    @property
    def trainable(self) -> bool:
        return isinstance(self, TrainableModel)

    @property
    def _folder(self) -> Folder:
        return Folder(Path(self.base_path, self.project, "models", self.name).absolute())

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As pydantic's, with which scripts derive one experiment from another. The copy is not registered."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.trainable and self._backend:  # or the copy's requests would go to this model
            own |= dict.fromkeys(("inference_base_url", "inference_api_key", "inference_model_name"))
        return replace(self, **(copy.deepcopy(own) if deep else own) | dict(update or {}))

    async def register(self, backend: "LocalBackend", _openai_client_config: Mapping[str, Any] | None = None) -> None:
        if _openai_client_config:
            no_effect("_openai_client_config", "the server is set by `endpoint` and `engine` in _internal_config.covey")
        await backend.register(self)

    def backend(self) -> "LocalBackend":
        if self._backend is None:
            raise InputError(f"The model '{self.name}' is not registered. Call `await model.register(backend)` first.")
        return self._backend

    def openai_client(self) -> AsyncOpenAI:
        if self.trainable:
            self.backend()
        if not (self.inference_base_url and self.inference_api_key):
            raise InputError(f"The model '{self.name}' needs inference_base_url and inference_api_key.")
        # Rollouts share one client, whose connections belong to one event loop.
        use = self.inference_base_url, self.inference_api_key, asyncio._get_running_loop()
        if self._client is None or self._client[0] != use:
            direct = DefaultAsyncHttpxClient(trust_env=False) if self.trainable else None  # never through a proxy
            self._client = use, AsyncOpenAI(base_url=use[0], api_key=use[1], timeout=_PATIENCE, http_client=direct)
        return self._client[1]

    def get_inference_name(self, step: int | None = None) -> str:
        if step is not None:
            raise InputError(f"The model '{self.name}' is not trained, so it has no steps.")
        return self.inference_model_name or self.name

    def litellm_completion_params(self, step: int | None = None) -> dict[str, Any]:
        return {
            "model": ("hosted_vllm/" if self.trainable else "") + self.get_inference_name(step),
            "base_url": self.inference_base_url,
            "api_key": self.inference_api_key,
            "temperature": 1,
        }

    async def get_step(self) -> int:
        return self._folder.newest

    def read_state(self) -> dict[str, Any] | None:
        return self._folder.read_state()

    def overwrite_state(self, state: dict[str, Any]) -> None:
        self._folder.write_state(state)

    def merge_state(self, state: dict[str, Any]) -> dict[str, Any]:
        self.overwrite_state(merged := _merged(self.read_state() or {}, state))
        return merged

    async def log(
        self,
        trajectories: Iterable[Any] | None = None,
        split: str = "val",
        *,
        metrics: Mapping[str, float] | None = None,
        step: int | None = None,
    ) -> None:
        """Takes groups or trajectories."""
        check_name(split, "split")
        step = await self.get_step() if step is None else parts.build(parts.CountOrZero, step, "step")
        groups = reports.grouped(() if trajectories is None else trajectories)
        line = reports.summary(groups, metrics or {}, split)
        line |= {"training_step": step, "time/wall_clock_sec": time.monotonic() - self._started}
        if rows := reports.rows(groups):
            self._folder.add_trajectories(split, step, rows)
        self._folder.append(line | {"step": step, "recorded_at": datetime.now().isoformat()})
        if self._uses_wandb:
            self._tracker = self._tracker or reports.wandb_run(self.project, self.name)
            self._tracker.log(line)


@dataclass(kw_only=True, eq=False)
class TrainableModel(Model[C]):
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
        self._folder.keep_newest_and_best(best_checkpoint_metric)

    async def train(
        self,
        trajectory_groups: Iterable[TrajectoryGroup],
        config: TrainConfig | None = None,
        _config: Mapping[str, Any] | None = None,
        verbose: bool = False,
    ) -> None:
        """The older call, which also logs."""
        groups, options = list(trajectory_groups), {"verbose": verbose, **(_config or {})}
        for key, value in (config or TrainConfig()).model_dump(exclude_defaults=True).items():
            if options.setdefault(key, value) != value:
                raise InputError(f"{key} is {value} in `config` and {options[key]} in `_config`. Give it once.")
        result = await self.backend().train(self, groups, **options)
        await self.log(groups, "train", metrics=result.metrics, step=result.step)


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    nested = [key for key in new if isinstance(old.get(key), Mapping) and isinstance(new[key], Mapping)]
    return {**old, **new, **{key: _merged(old[key], new[key]) for key in nested}}
