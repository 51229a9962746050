"""ART's models: a name, an address to sample from, and a folder of checkpoints, logs and the script's state."""

import asyncio
import copy
import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, Protocol, Self, TypeVar

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from covey import parts
from covey.compat.art.options import warn_no_effect
from covey.compat.art.training import compute_log_metrics
from covey.compat.art.trajectories import TrajectoryGroup, check_groups
from covey.compat.art.types import TrainConfig, TrainResult
from covey.errors import InputError, first_line, short_repr

C = TypeVar("C")

_TIMEOUT = 3600  # seconds; a request may wait behind a whole batch, and an update


@dataclass(frozen=True)
class Folder:
    """A model's files, in `<base_path>/<project>/models/<name>`."""

    path: Path

    def checkpoint(self, step: int) -> Path:
        """The folder of the adapter after that step."""
        return self.path / "checkpoints" / f"{step:04d}"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        return sorted(int(each.name) for each in self.path.glob("checkpoints/*") if each.name.isdecimal())

    @property
    def newest(self) -> int:
        return max(self.steps(), default=0)

    def read_history(self) -> list[dict[str, Any]]:
        """Reads the lines of `history.jsonl`."""
        file = self.path / "history.jsonl"
        try:
            return list(map(json.loads, file.read_text(encoding="utf-8").splitlines())) if file.exists() else []
        except ValueError as error:
            raise InputError(f"{file} has a damaged line: {first_line(error)}") from None

    def append_history(self, line: dict[str, Any]) -> None:
        """Adds a line of metrics to `history.jsonl`."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "history.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def append_trajectories(self, split: str, step: int, groups: Sequence[TrajectoryGroup]) -> None:
        """Adds a row for each trajectory to the step's Parquet file. Nested values vary in shape, so they are JSON."""
        import pyarrow
        from pyarrow import parquet

        file = self.path / "trajectories" / split / f"{step:04d}.parquet"
        file.parent.mkdir(parents=True, exist_ok=True)
        rows = parquet.read_table(file).to_pylist() if file.exists() else []
        for index, group in enumerate(groups, max((row["group_index"] + 1 for row in rows), default=0)):
            for t in group:
                nested = {"messages": t.messages(), "tools": t.tools, "metrics": t.metrics, "metadata": t.metadata}
                nested |= {"additional_histories": [each.messages() for each in t.additional_histories], "logs": t.logs}
                nested |= {"group_metadata": group.metadata, "group_metrics": group.metrics, "group_logs": group.logs}
                texts = {key: json.dumps(value, default=str) for key, value in nested.items()}
                rows.append({"group_index": index, "reward": float(t.reward), **texts})
        parquet.write_table(pyarrow.Table.from_pylist(rows), partial := file.with_suffix(".draft"))
        partial.replace(file)


class _Backend(Protocol):
    """What a model uses of `LocalBackend`."""

    async def register(self, model: "Model[Any]") -> None: ...

    async def train(self, model: "TrainableModel[Any]", trajectory_groups: Any, **options: Any) -> TrainResult: ...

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
        _check_name(self.name, "name")
        _check_name(self.project, "project")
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
            warn_no_effect(
                "_openai_client_config", "the server is set by `endpoint` and `engine` in _internal_config.covey"
            )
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
        file = self._folder.path / "state.json"
        try:
            return dict(json.loads(file.read_text(encoding="utf-8"))) if file.exists() else None
        except (ValueError, TypeError) as error:
            raise InputError(f"{file} does not hold a JSON object: {first_line(error)}") from None

    def overwrite_state(self, state: dict[str, Any]) -> None:
        """Replaces the script's saved state."""
        try:
            text = json.dumps(dict(state), indent=2)
        except (ValueError, TypeError) as error:
            raise InputError(f"The state must be a dict that JSON can hold: {first_line(error)}") from None
        (folder := self._folder.path).mkdir(parents=True, exist_ok=True)
        (partial := folder / "state.draft").write_text(text, encoding="utf-8")
        partial.replace(folder / "state.json")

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
        _check_name(split, "split")
        step = await self.get_step() if step is None else parts.build(parts.CountOrZero, step, "step")
        items = list(() if trajectories is None else trajectories)
        groups = [item for item in items if isinstance(item, TrajectoryGroup)]
        if loose := [item for item in items if not isinstance(item, TrajectoryGroup)]:
            groups += check_groups([TrajectoryGroup(loose)])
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
    lora_config: dict[str, Any] | None = None

    def get_inference_name(self, step: int | None = None) -> str:
        newest = self._folder.newest
        if step not in (None, newest):
            raise InputError(
                f"Only the newest step, {newest}, is served. To sample from step {step}, register another model "
                f"whose base_model is {self._folder.checkpoint(step or 0)}."
            )
        return f"{self.inference_model_name or self.name}@{newest}"

    async def delete_checkpoints(self, best_checkpoint_metric: str = "val/reward") -> None:
        """Deletes every checkpoint but the newest, and the one with the highest logged mean of that metric."""
        steps, values = self._folder.steps(), dict[int, list[float]]()
        for line in self._folder.read_history():
            value = line.get(best_checkpoint_metric)
            if line.get("step") in steps and value is not None and not math.isnan(value):
                values.setdefault(line["step"], []).append(value)
        best = max(values, key=lambda step: (fmean(values[step]), step), default=None)
        for step in set(steps[:-1]) - {best}:
            shutil.rmtree(self._folder.checkpoint(step))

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


def _check_name(name: object, key: str) -> None:
    """Refuses a name that would lead out of the output folder."""
    if not isinstance(name, str) or not name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{key} names a folder inside the output, which {short_repr(name)} cannot.")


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
        warn_no_effect("WANDB_API_KEY", "wandb is not installed")
        return False
    return is_wanted


def _start_wandb(project: str, name: str) -> Any:
    run = import_module("wandb").init(project=project, name=name, id=name, resume="allow", reinit="create_new")
    run.define_metric("*", step_metric="training_step")
    return run
