"""The helpers that scripts take from `art.utils` and its submodules."""

import asyncio
import inspect
import random
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Generic, TypeVar, cast

from openai.types.chat.chat_completion import Choice
from pydantic import BaseModel
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from covey import parts
from covey.compat.art.trajectories import TrajectoryGroup
from covey.errors import InputError, short_repr

__all__ = [
    "DatasetBatch",
    "convert_litellm_choice_to_openai",
    "iterate_dataset",
    "limit_concurrency",
    "retry",
    "strip_logprobs",
]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class DatasetBatch(Generic[T]):
    items: list[T]
    step: int
    epoch: int
    epoch_step: int


def iterate_dataset(
    dataset: Sequence[T], groups_per_step: int = 1, num_epochs: int = 1, initial_step: int = 0, use_tqdm: bool = True
) -> Iterator[DatasetBatch[T]]:
    """An epoch's order depends only on its number, so a resumed run sees the same batches."""
    size = parts.build(parts.Count, groups_per_step, "groups_per_step")
    first, each_epoch = parts.build(parts.CountOrZero, initial_step, "initial_step"), -(-len(dataset) // size)
    total, order = each_epoch * parts.build(parts.CountOrZero, num_epochs, "num_epochs"), list[int]()
    for step in tqdm(range(first, total), "Iterating dataset", total, initial=first, disable=not use_tqdm):
        epoch, at = divmod(step, each_epoch)
        if not (at and order):
            random.Random(epoch).shuffle(order := list(range(len(dataset))))
        yield DatasetBatch([dataset[index] for index in order[at * size : (at + 1) * size]], step, epoch, at)


def retry(
    max_attempts: int = 3,
    delay: float = 0.25,
    backoff_factor: float = 2.0,
    exceptions: type[Exception] | tuple[type[Exception], ...] | None = Exception,
    on_retry: Callable[[Exception, int], object] | None = None,
) -> Callable[[F], F]:
    """Decorates a function, async or not. `on_retry` is given the error and the number of the attempt that failed."""
    most, caught = parts.build(parts.Count, max_attempts, "max_attempts"), exceptions or Exception

    def pause(error: Exception, attempt: int) -> float:
        if on_retry:
            on_retry(error, attempt)
        return delay * backoff_factor ** (attempt - 1)

    def decorate(function: F) -> F:
        def calling(*args: Any, **keys: Any) -> Any:
            for attempt in range(1, most):
                try:
                    return function(*args, **keys)
                except caught as error:
                    time.sleep(pause(error, attempt))
            return function(*args, **keys)

        async def awaiting(*args: Any, **keys: Any) -> Any:
            for attempt in range(1, most):
                try:
                    return await function(*args, **keys)
                except caught as error:
                    await asyncio.sleep(pause(error, attempt))
            return await function(*args, **keys)

        return cast(F, wraps(function)(awaiting if inspect.iscoroutinefunction(function) else calling))

    return decorate


def limit_concurrency(n: int, derive_key: Callable[..., Hashable] | None = None) -> Callable[[F], F]:
    """At most `n` calls of an async function run at once, for each key that `derive_key` makes of the arguments."""
    most = parts.build(parts.Count, n, "n")

    def decorate(function: F) -> F:
        gates = defaultdict[Hashable, asyncio.Semaphore](lambda: asyncio.Semaphore(most))

        @wraps(function)
        async def limited(*args: Any, **keys: Any) -> Any:
            # A semaphore belongs to one event loop, and a script may start several.
            async with gates[asyncio.get_running_loop(), derive_key(*args, **keys) if derive_key else None]:
                return await function(*args, **keys)

        return cast(F, limited)

    return decorate


def strip_logprobs(value: Any) -> Any:
    """A copy for a tracer to record, without the log-probs that make up most of a trajectory."""
    if isinstance(value, BaseModel):
        return value.model_copy(update={key: None if key == "logprobs" else strip_logprobs(v) for key, v in value})
    if isinstance(value, TrajectoryGroup):
        return TrajectoryGroup(**strip_logprobs(vars(value)))
    if isinstance(value, dict):
        return {key: strip_logprobs(each) for key, each in value.items() if key != "logprobs"}
    return type(value)(map(strip_logprobs, value)) if type(value) in (list, tuple) else value


def convert_litellm_choice_to_openai(litellm_choice: Any) -> Choice:
    """Keeps the sampled ids and the temperature, which litellm moves to `provider_specific_fields`."""
    fields = litellm_choice.model_dump() if isinstance(litellm_choice, BaseModel) else {}
    if not fields.get("message"):
        raise InputError(f"Expected a choice of a reply that is not streamed, not {short_repr(litellm_choice)}.")
    return Choice.construct(**(fields.pop("provider_specific_fields", None) or {}) | fields)
