"""Runs the environments of verifiers' v1 API, in which an agent's harness plays a taskset in a runtime.

By default verifiers gives the model a shell in a hosted sandbox, and sends requests to a hosted model. Here nothing
is hosted, and nothing that the model writes is run on this machine, unless the source's `arguments` ask for that.
"""

import asyncio
import inspect
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Any

from covey import parts
from covey.data.readers.verifiers_rows import LoadedEnvironment, resolve_v1_config
from covey.errors import InputError, user_code
from covey.records import RewardResult
from covey.rollout.episodes.episode_fn import EpisodeContext
from covey.rollout.policy import reuse_key

_HARNESS = "covey_chat"


class V1Environment:
    """One environment, whose shared servers run from its first episode until `close`."""

    def __init__(self, loaded: LoadedEnvironment, reward_name: str) -> None:
        from verifiers.v1.utils.loaders import load_environment

        self._loaded, self._label, self._name = loaded, loaded.label, reward_name
        self._role = self._find_trained_role()
        self._has_chosen_runtime = "runtime" in loaded.arguments.get(self._role, {})
        with user_code(f"Loading {self._label}"):
            config = resolve_v1_config(self._label, parts.overlay(loaded.arguments, self._local_defaults()))
            self._refuse_hosted_defaults(config)
            self._refuse_retries(config)
            self._environment = load_environment(config)
        self._stack, self._starting, self._is_serving = AsyncExitStack(), asyncio.Lock(), False
        self._free_keys: list[str] = []

    def check(self, task: dict[str, Any]) -> None:
        """Refuses a task that runs commands, unless the user has said where."""
        from verifiers.v1 import Task

        own = self._loaded.v1_tasks[task["at"]]
        hooks = (*own.hooks("reward"), *own.hooks("metric"))
        has_setup = type(own).setup is not Task.setup or type(own).finalize is not Task.finalize
        uses_runtime = has_setup or any("runtime" in inspect.signature(each).parameters for each in hooks)
        if not self._has_chosen_runtime and (uses_runtime or own.NEEDS_CONTAINER or own.data.image):
            raise self._needs_runtime()

    async def play(self, task: dict[str, Any], context: EpisodeContext) -> None:
        """Runs and scores one episode."""
        self.check(task)  # the plan checks only the first rows
        await self._start()
        # verifiers keeps a client for every base URL that it has seen, so ended episodes pass theirs on.
        if self._free_keys:
            reuse_key(context.policy, self._free_keys.pop())
        episode = await self._environment.run_episode(self._loaded.v1_tasks[task["at"]], _model_context(context))
        self._free_keys.append(context.policy.api_key)
        traces = [each for each in episode.traces if each.agent.name == self._role]
        if len(traces) > 1:
            raise InputError(f"{self._label} runs '{self._role}' several times in an episode, which has one reward.")
        if errors := [error for each in (episode, *episode.traces) if not episode.ok for error in each.errors]:
            raise RuntimeError(f"{self._label} failed with {errors[0].type}: {errors[0].message}")
        (trace,) = traces
        scores = {name: each.score for name, each in trace.rewards.items() if each is not None}
        context.set_reward(self._name, RewardResult.parse(trace.metrics | scores | {"reward": trace.reward}))

    async def close(self) -> None:
        """Stops the environment's servers."""
        await self._stack.aclose()

    async def _start(self) -> None:
        async with self._starting:
            if self._is_serving:
                return
            try:
                await self._stack.enter_async_context(self._environment.serving())
            except Exception as error:
                raise InputError(f"the servers of {self._label} did not start: {error}") from None
            self._is_serving = True

    def _find_trained_role(self) -> str:
        from verifiers.v1 import AgentConfig

        roles = [name for name, each in self._loaded.v1_config if isinstance(each, AgentConfig) and not each.client]
        if len(roles) != 1:
            raise InputError(
                f"{self._label}: covey trains the one agent that has no `client`, and there are {len(roles)} "
                f"({', '.join(roles)}). Give each other a model: `arguments: {{ROLE: {{model: ID, client: "
                "{base_url: URL, api_key_var: NAME}}}`."
            )
        return str(roles[0])

    def _local_defaults(self) -> dict[str, Any]:
        """Puts agents on this machine, with a harness that only chats and calls the environment's tools."""
        from verifiers.v1 import AgentConfig
        from verifiers.v1.utils.loaders import default_harness_id, harness_class

        from covey.rollout.integrations import verifiers_harness

        sys.modules[_HARNESS] = verifiers_harness  # a harness is named by a top-level module
        config, defaults = self._loaded.v1_config, {}
        for role, agent in ((role, each) for role, each in config if isinstance(each, AgentConfig)):
            is_chosen = "runtime" in self._loaded.arguments.get(role, {})
            own = {} if is_chosen else {"runtime": {"type": "subprocess"}}
            harness = agent.harness.id if agent.harness else default_harness_id(config.taskset.id)
            is_local = not is_chosen or agent.runtime.type == "subprocess"
            is_named = "harness" in self._loaded.arguments.get(role, {})
            if is_local and not is_named and (harness == "null" or (harness == "bash" and not agent.harness)):
                own["harness"] = {"id": _HARNESS}
            elif not is_chosen and harness_class(harness).EXECUTES_CODE:
                raise self._needs_runtime(role)
            defaults[role] = own
        return defaults

    def _refuse_hosted_defaults(self, config: Any) -> None:
        """Refuses a judge or another agent that would go to verifiers' hosted service without having been told to."""
        from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL

        for path in _find_clients(config.model_dump(), DEFAULT_PRIME_INFERENCE_URL):
            given: Any = self._loaded.arguments
            for key in path:
                given = (dict(enumerate(given)) if isinstance(given, list) else given).get(key, {})
            if "base_url" not in given:
                raise InputError(
                    f"{self._label} would send episodes to {DEFAULT_PRIME_INFERENCE_URL}. Name that or another "
                    f"service as arguments.{'.'.join(map(str, path))}.base_url."
                )

    def _refuse_retries(self, config: Any) -> None:
        """Refuses to play an episode again, since the turns of every attempt would be trained on as one episode."""
        for key, own in (("retries", config), (f"{self._role}.retries", getattr(config, self._role))):
            rules = getattr(own.retries, "rules", ())  # 0.3 has none
            if own.retries.max_retries or any(rule.max_retries for rule in rules):
                raise InputError(f"{self._label}: covey plays an episode once. Set arguments.{key} to allow none.")

    def _needs_runtime(self, role: str | None = None) -> InputError:
        return InputError(
            f"{self._label} runs commands, which may be the model's. Say where: `arguments: {{{role or self._role}: "
            "{runtime: {type: docker}}}`, or `subprocess` for this machine, with no sandbox."
        )


def _model_context(context: EpisodeContext) -> Any:
    from verifiers.v1.clients import ModelContext
    from verifiers.v1.configs.client import EvalClientConfig

    policy = context.policy
    # verifiers reads a key only from a variable, and overwrites the header that the harness's API uses with it.
    headers = {"authorization": f"Bearer {policy.api_key}", "x-api-key": policy.api_key}
    return ModelContext(policy.model, EvalClientConfig(base_url=policy.base_url, api_key_var="", headers=headers))


def _find_clients(value: Any, url: str, path: tuple[str | int, ...] = ()) -> Iterator[tuple[str | int, ...]]:
    """Yields the path of each section of a config whose `base_url` is that."""
    if isinstance(value, dict) and value.get("base_url") == url:
        yield path
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _find_clients(item, url, (*path, key))
