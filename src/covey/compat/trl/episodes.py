"""Runs TRL's `tools` and `environment_factory` as an episode."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from covey.background import CallThread
from covey.chat.tool_schemas import tool_schema
from covey.compat import script_rewards
from covey.errors import InputError, short_repr, suggest, user_code
from covey.plugins import callable_name
from covey.records import Message, Row
from covey.rollout.conversation.request import parse_messages
from covey.rollout.policy import Policy, get_recording

_COLUMN = "environment"


@dataclass
class _Lease:
    """An environment that is lent to one episode."""

    kind: str | None
    instance: Any = None


class EnvironmentPool:
    """Lends an environment to each episode until every reward has seen it, and then uses it again."""

    def __init__(self, factories: Any) -> None:
        self.by_row = isinstance(factories, Mapping)
        self._factories = dict(factories) if self.by_row else {None: factories}
        with user_code("environment_factory"):
            self.samples = {kind: make() for kind, make in self._factories.items()}
        for sample in self.samples.values():
            if not callable(getattr(sample, "reset", None)):
                raise InputError(f"environment_factory: {type(sample).__name__} needs a method `reset`.")
        self._idle = {kind: [sample] for kind, sample in self.samples.items()}
        # Episodes start in the order in which rewards are given their completions, batch after batch.
        self._lent, self._scored, self._lock = deque[_Lease](), list[_Lease](), threading.Lock()
        self._num_rewards = self._pending_rewards = 0

    def begin(self, rewards: int) -> None:
        """Prepares for a run with this many rewards, and takes back what an interrupted run still held."""
        self._num_rewards, self._pending_rewards = rewards, 0
        self._release([*self._scored, *self._lent])
        self._lent.clear()

    async def lend(self, row: Row, thread: CallThread) -> tuple[str | None, Any]:
        """Returns the row's kind of environment, and an instance that is free or newly made."""
        kind = str(row.get(_COLUMN)) if self.by_row else None
        if kind not in self._factories:
            near = suggest(str(kind), map(str, self._factories))
            raise InputError(f"the row's `{_COLUMN}` is {short_repr(row.get(_COLUMN))}. {near}")
        self._lent.append(lease := _Lease(kind))
        lease.instance = self._idle[kind].pop() if self._idle[kind] else await thread.call(self._factories[kind])
        return kind, lease.instance

    def acquire_batch(self, size: int) -> list[Any]:
        """Returns the environments of the batch being scored. Each reward calls this once, then `release_batch`."""
        with self._lock:
            if not self._pending_rewards:
                self._scored = [self._lent.popleft() for _ in range(size)]
                self._pending_rewards = self._num_rewards
            return [lease.instance for lease in self._scored]

    def release_batch(self) -> None:
        """Frees the batch's environments once the last reward has called this."""
        with self._lock:
            self._pending_rewards -= 1
            if not self._pending_rewards:
                self._release(self._scored)

    def rewards(self) -> list[tuple[str, Callable[..., Any]]]:
        """Returns a named reward for each class of environment that has `get_reward`."""
        kinds = dict.fromkeys(type(sample) for sample in self.samples.values() if hasattr(sample, "get_reward"))
        return [(kind.__name__, _environment_reward(kind)) for kind in kinds]

    def _release(self, leases: Sequence[_Lease]) -> None:
        for lease in leases:
            if lease.instance is not None:
                self._idle[lease.kind].append(lease.instance)
        self._scored = []


class ToolLoop:
    """TRL's tool loop: calls the tools that the model asks for, and shows it their results, until it stops asking."""

    def __init__(self, tools: Sequence[Callable[..., Any]], environments: EnvironmentPool | None) -> None:
        self._tools, self._environments = tools, environments
        samples = environments.samples if environments else {None: None}
        self.schemas = {kind: list(map(tool_schema, self._functions(each).values())) for kind, each in samples.items()}
        self.max_rounds: int | None = None
        # TRL calls plain functions one at a time, so they need not be safe among threads.
        self.thread = CallThread()

    async def run_episode(self, row: Row, policy: Policy) -> None:
        """Runs one episode, starting with the environment's `reset` if there is one."""
        kind, environment = await self._environments.lend(row, self.thread) if self._environments else (None, None)
        messages = parse_messages(row["prompt"] or "")
        if environment is not None:
            hidden = {_COLUMN if kind is not None else None, None if row["prompt"] else "prompt"}
            cells = {name: row[name] for name in row if name not in hidden}
            cells = script_rewards.accepted_keywords(environment.reset, cells)
            _append(messages[-1], await self.thread.call(environment.reset, **cells))
        functions = self._functions(environment)
        for rounds in count():
            messages.append(reply := await policy.chat(messages, self.schemas[kind]))
            if "tool_calls" not in reply or rounds == self.max_rounds:
                return
            for call in reply["tool_calls"]:
                result = await self._call_tool(functions, policy, **call["function"])
                name = call["function"]["name"]
                messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result})

    def _functions(self, environment: Any) -> dict[str, Callable[..., Any]]:
        # Listed on the class, so that no property is evaluated.
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction) if name[0] != "_"]
        methods = {name: getattr(environment, name) for name in names if name not in ("reset", "get_reward")}
        functions = {callable_name(tool): tool for tool in self._tools} | methods
        if len(functions) < len(self._tools) + len(methods):
            raise InputError("Two tools have the same name, so the model could not tell them apart. Rename one.")
        return functions

    async def _call_tool(self, functions: Mapping[str, Any], policy: Policy, name: str, arguments: Row) -> Any:
        try:
            if name not in functions:
                raise LookupError(f"Tool {name} not found.")
            result = await self.thread.call(functions[name], **arguments)
        except Exception as error:  # the model's arguments may be the cause
            get_recording(policy).counts["tool_failures"] += 1
            result = {"error": str(error)}
        return result if _is_blocks(result) else str(result)


def _is_blocks(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "type" in each for each in value)


def _append(message: Message, observation: Any) -> None:
    if observation is None:
        return
    if not (isinstance(observation, str) or _is_blocks(observation)):
        raise InputError(f"an environment's reset must return text or None, not {short_repr(observation)}.")
    if isinstance(observation, str) and isinstance(message["content"], str):
        message["content"] += observation
    else:
        message["content"] = _as_blocks(message["content"]) + _as_blocks(observation)


def _as_blocks(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _environment_reward(kind: Any) -> Callable[..., Any]:
    async def awaited(values: list[Any]) -> list[Any]:
        return [await value if inspect.isawaitable(value) else value for value in values]

    def get_reward(environments: list[Any]) -> Any:
        return awaited([each.get_reward() if type(each) is kind else None for each in environments])

    return get_reward
