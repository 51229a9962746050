"""TRL's `tools` and `environment_factory`, as one episode."""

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
    kind: str | None
    instance: Any = None


class EnvironmentPool:
    """Lends an instance to each rollout, until every reward has seen it. Instances are then used again."""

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
        self._readers = self._reading = 0

    def begin(self, rewards: int) -> None:
        """Takes back what an interrupted run left out."""
        self._readers, self._reading = rewards, 0
        self._take_back([*self._scored, *self._lent])
        self._lent.clear()

    async def lend(self, row: Row, sideline: CallThread) -> tuple[str | None, Any]:
        kind = str(row.get(_COLUMN)) if self.by_row else None
        if kind not in self._factories:
            raise InputError(
                f"the row's `{_COLUMN}` is {short_repr(row.get(_COLUMN))}. {suggest(str(kind), map(str, self._factories))}"
            )
        self._lent.append(lease := _Lease(kind))
        lease.instance = self._idle[kind].pop() if self._idle[kind] else await sideline.call(self._factories[kind])
        return kind, lease.instance

    def acquire_batch(self, size: int) -> list[Any]:
        """Those of the batch that is being scored. Each reward calls this once, and then `has_read`."""
        with self._lock:
            if not self._reading:
                self._scored, self._reading = [self._lent.popleft() for _ in range(size)], self._readers
            return [lease.instance for lease in self._scored]

    def release_batch(self) -> None:
        with self._lock:
            self._reading -= 1
            if not self._reading:
                self._take_back(self._scored)

    def rewards(self) -> list[tuple[str, Callable[..., Any]]]:
        """One for each class that scores itself."""
        kinds = dict.fromkeys(type(sample) for sample in self.samples.values() if hasattr(sample, "get_reward"))
        return [(kind.__name__, _own_reward(kind)) for kind in kinds]

    def _take_back(self, leases: Sequence[_Lease]) -> None:
        for lease in leases:
            if lease.instance is not None:
                self._idle[lease.kind].append(lease.instance)
        self._scored = []


class ToolLoop:
    def __init__(self, tools: Sequence[Callable[..., Any]], environments: EnvironmentPool | None) -> None:
        self._tools, self._environments = tools, environments
        samples = environments.samples if environments else {None: None}
        self.schemas = {kind: list(map(tool_schema, self._functions(each).values())) for kind, each in samples.items()}
        self.rounds: int | None = None
        # TRL calls plain functions one at a time, so they need not be safe among threads.
        self.sideline = CallThread()

    async def play(self, row: Row, policy: Policy) -> None:
        kind, environment = await self._environments.lend(row, self.sideline) if self._environments else (None, None)
        messages = parse_messages(row["prompt"] or "")
        if environment is not None:
            hidden = {_COLUMN if kind is not None else None, None if row["prompt"] else "prompt"}
            cells = script_rewards.accepted_keywords(
                environment.reset, {name: row[name] for name in row if name not in hidden}
            )
            _append(messages[-1], await self.sideline.call(environment.reset, **cells))
        functions = self._functions(environment)
        for done in count():
            messages.append(reply := await policy.chat(messages, self.schemas[kind]))
            if "tool_calls" not in reply or done == self.rounds:
                return
            for call in reply["tool_calls"]:
                result = await self._result(functions, policy, **call["function"])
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

    async def _result(self, functions: Mapping[str, Any], policy: Policy, name: str, arguments: Row) -> Any:
        try:
            if name not in functions:
                raise LookupError(f"Tool {name} not found.")
            result = await self.sideline.call(functions[name], **arguments)
        except Exception as error:  # the model's arguments may be the cause
            get_recording(policy).counts["tool_failures"] += 1
            result = {"error": str(error)}
        return result if _is_blocks(result) else str(result)


def _is_blocks(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "type" in each for each in value)


def _append(message: Message, seen: Any) -> None:
    if seen is None:
        return
    if not (isinstance(seen, str) or _is_blocks(seen)):
        raise InputError(f"an environment's reset must return text or None, not {short_repr(seen)}.")
    if isinstance(seen, str) and isinstance(message["content"], str):
        message["content"] += seen
    else:
        sides = (message["content"], seen)
        message["content"] = [b for s in sides for b in ([{"type": "text", "text": s}] if isinstance(s, str) else s)]


def _own_reward(kind: Any) -> Callable[..., Any]:
    async def awaited(values: list[Any]) -> list[Any]:
        return [await value if inspect.isawaitable(value) else value for value in values]

    def get_reward(environments: list[Any]) -> Any:
        return awaited([each.get_reward() if type(each) is kind else None for each in environments])

    return get_reward
