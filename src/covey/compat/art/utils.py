"""The helpers that scripts take from `art.utils` and its submodules."""

import asyncio
import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Generic, TypeVar, cast

import tenacity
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
    """One step's items from `iterate_dataset`."""

    items: list[T]
    step: int
    epoch: int
    epoch_step: int


def iterate_dataset(
    dataset: Sequence[T], groups_per_step: int = 1, num_epochs: int = 1, initial_step: int = 0, use_tqdm: bool = True
) -> Iterator[DatasetBatch[T]]:
    """Yields shuffled batches. An epoch's order depends only on its number, so a resumed run sees the same ones."""
    size = parts.build(parts.Count, groups_per_step, "groups_per_step")
    first = parts.build(parts.CountOrZero, initial_step, "initial_step")
    steps_per_epoch = math.ceil(len(dataset) / size)
    total = steps_per_epoch * parts.build(parts.CountOrZero, num_epochs, "num_epochs")
    for step in tqdm(range(first, total), "Iterating dataset", total, initial=first, disable=not use_tqdm):
        epoch, at = divmod(step, steps_per_epoch)
        if at == 0 or step == first:
            random.Random(epoch).shuffle(order := list(range(len(dataset))))
        yield DatasetBatch([dataset[index] for index in order[at * size : (at + 1) * size]], step, epoch, at)


def retry(
    max_attempts: int = 3,
    delay: float = 0.25,
    backoff_factor: float = 2.0,
    exceptions: type[Exception] | tuple[type[Exception], ...] | None = Exception,
    on_retry: Callable[[Exception, int], object] | None = None,
) -> Callable[[F], F]:
    """Retries a function, async or not. `on_retry` is given the error and the number of the attempt that failed."""

    def report(state: Any) -> None:
        if on_retry:
            on_retry(state.outcome.exception(), state.attempt_number)

    decorator = tenacity.retry(
        stop=tenacity.stop_after_attempt(parts.build(parts.Count, max_attempts, "max_attempts")),
        wait=tenacity.wait_exponential(multiplier=delay, exp_base=backoff_factor),
        retry=tenacity.retry_if_exception_type(exceptions or Exception),
        before_sleep=report,
        reraise=True,
    )
    return cast(Callable[[F], F], decorator)


def limit_concurrency(n: int, derive_key: Callable[..., Hashable] | None = None) -> Callable[[F], F]:
    """Limits an async function to `n` calls at once, for each key that `derive_key` makes of the arguments."""
    limit = parts.build(parts.Count, n, "n")

    def decorate(function: F) -> F:
        semaphores = defaultdict[Hashable, asyncio.Semaphore](lambda: asyncio.Semaphore(limit))

        @wraps(function)
        async def limited(*args: Any, **keys: Any) -> Any:
            # A semaphore belongs to one event loop, and a script may start several.
            async with semaphores[asyncio.get_running_loop(), derive_key(*args, **keys) if derive_key else None]:
                return await function(*args, **keys)

        return cast(F, limited)

    return decorate


def strip_logprobs(value: Any) -> Any:
    """Copies a value for a tracer to record, without the log-probs that make up limit of a trajectory."""
    if isinstance(value, BaseModel):
        return value.model_copy(update={key: None if key == "logprobs" else strip_logprobs(v) for key, v in value})
    if isinstance(value, TrajectoryGroup):
        return TrajectoryGroup(**strip_logprobs(vars(value)))
    if isinstance(value, dict):
        return {key: strip_logprobs(each) for key, each in value.items() if key != "logprobs"}
    return type(value)(map(strip_logprobs, value)) if type(value) in (list, tuple) else value


def convert_litellm_choice_to_openai(litellm_choice: Any) -> Choice:
    """Converts litellm's choice, with the sampled ids and temperature that it keeps in `provider_specific_fields`."""
    fields = litellm_choice.model_dump() if isinstance(litellm_choice, BaseModel) else {}
    if not fields.get("message"):
        raise InputError(f"Expected a choice of a reply that is not streamed, not {short_repr(litellm_choice)}.")
    return Choice.construct(**(fields.pop("provider_specific_fields", None) or {}) | fields)
