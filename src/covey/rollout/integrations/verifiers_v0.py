"""Runs the environments of verifiers' v0 API, whose packages have `load_environment`."""

import asyncio
import copy
from collections.abc import Sequence
from typing import Any

from covey.data.readers.verifiers_rows import LoadedEnvironment, v0_dataset
from covey.errors import InputError
from covey.notices import warn_once
from covey.records import EPISODE_KEY, RewardResult, Trajectory
from covey.rollout.episodes.episode_fn import EpisodeContext
from covey.rollout.integrations.servers import describe_cause

_STATE = "verifiers_state"  # in a trajectory's notes, until its group is scored
_DECODING_KEYS = ("skip_special_tokens", "spaces_between_special_tokens")  # vLLM's, which many environments set


class V0Environment:
    """One environment, and the connections of its episodes to covey's endpoint."""

    def __init__(self, loaded: LoadedEnvironment, reward_name: str) -> None:
        self._environment, self._label, self._name = loaded.v0, loaded.label, reward_name
        if self._environment.sampling_args.get("n", 1) != 1:
            raise InputError(f"{self._label} samples several replies at a turn, and covey's groups already do that.")
        self._sampling = copy.deepcopy(self._environment.sampling_args)
        for key in _DECODING_KEYS:
            if self._sampling["extra_body"].pop(key, None) is not None:
                warn_once(f"{self._label} sets {key}, to no effect: covey parses a reply from its token ids.")
        self._http: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def check(self, task: dict[str, Any]) -> None:
        """Accepts every task, since they all run alike."""

    async def play(self, task: dict[str, Any], context: EpisodeContext) -> None:
        """Runs one rollout, and scores it unless the rubric compares the members of a group."""
        import openai
        from verifiers import OpenAIChatCompletionsClient

        environment, policy, self._loop = self._environment, context.policy, asyncio.get_running_loop()
        self._http = self._http or openai.DefaultAsyncHttpxClient(trust_env=False)
        client = OpenAIChatCompletionsClient(
            openai.AsyncOpenAI(
                base_url=policy.base_url, api_key=policy.api_key, max_retries=0, timeout=None, http_client=self._http
            )
        )
        row = v0_dataset(environment, task["is_test"])[task["at"]]
        state = await environment.rollout(row, client, policy.model, self._sampling)
        try:
            self._raise_unless_the_model_s_fault(state.get("error"))
            if environment.requires_group_rollouts:
                context.recording.notes[_STATE] = self, state
                return
            await environment.rubric.score_rollout(state)
            context.set_reward(self._name, _result(state))
        finally:
            if _STATE not in context.recording.notes:
                await environment.rubric.cleanup(state)

    def score_group(self, group: Sequence[Trajectory]) -> None:
        """Scores the rollouts that `play` left for a rubric of the whole group. It is called off the event loop."""
        own = [each for each in group if each.notes.get(_STATE, [None])[0] is self]
        if not (own and self._loop):
            return
        states = [each.notes.pop(_STATE)[1] for each in own]
        try:
            asyncio.run_coroutine_threadsafe(self._score_states(states), self._loop).result()
            results = list(map(_result, states))
        except Exception as error:
            for each in own:
                each.failures[EPISODE_KEY] = f"raised {describe_cause(error)}"
            return
        for each, result in zip(own, results, strict=True):
            each.rewards[self._name], each.reward_parts[self._name] = result.value, result.parts

    async def close(self) -> None:
        """Closes the connections. The environment tears itself down when the process exits."""
        if self._http:
            await self._http.aclose()

    async def _score_states(self, states: list[Any]) -> None:
        try:
            await self._environment.rubric.score_group(states)
        finally:
            for state in states:
                await self._environment.rubric.cleanup(state)

    def _raise_unless_the_model_s_fault(self, error: Exception | None) -> None:
        """Lets the rubric score a rollout that an empty reply or a bad tool call ended, as verifiers does."""
        from verifiers import EmptyModelResponseError, ToolError

        if error and not isinstance(error, EmptyModelResponseError | ToolError):
            raise RuntimeError(f"{self._label} failed with {describe_cause(error.__cause__ or error)}") from error


def _result(state: Any) -> RewardResult:
    return RewardResult.parse({**(state["metrics"] or {}), "reward": state["reward"]})
