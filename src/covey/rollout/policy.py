"""The model being trained, as an episode sees it."""

import asyncio
import copy
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from covey.errors import InputError
from covey.records import Message
from covey.rollout.conversation.recording import Recording
from covey.rollout.conversation.request import Tools, Turn, build_chat_request
from covey.rollout.endpoint.server import Endpoint


class Policy:
    """The model, for one episode. Every request through `chat` or at `base_url` is recorded in one trajectory."""

    def __init__(self, recording: Recording, endpoint: Endpoint) -> None:
        self._recording, self._endpoint = recording, endpoint
        self.reward: float | None = None  # counts unless the episode returns a number

    async def chat(self, messages: str | Sequence[Any], tools: Tools = (), **sampling: Any) -> Message:
        """Samples the assistant's next message. Keywords are those of the run file's `sampling`, and override it.

        Given `tools`, functions or schemas, the message may have `tool_calls`. Raises `LimitReached` past a limit.
        """
        return copy.deepcopy((await sample_turn(self._recording, messages, tools, sampling)).message)

    def reward_turn(self, reward: float) -> None:
        """Adds to the episode's reward. Under `objective.turn_credit`, this part is the latest turn's."""
        if self._recording.own_reward is None:
            raise InputError("this episode gives no reward of its own, so it can give none to a turn.")
        self._recording.reward_turn(self._recording.own_reward, reward)

    @property
    def messages(self) -> list[Message]:
        """The latest request's messages, and the reply."""
        turns = self._recording.turns
        return copy.deepcopy([*turns[-1].request.messages, turns[-1].message]) if turns else []

    @property
    def model(self) -> str:
        """The model's name, for an HTTP client."""
        return self._recording.chat_context.model_name

    @cached_property
    def api_key(self) -> str:
        """The key for `base_url`."""
        return self._endpoint.register(self._recording)

    @property
    def base_url(self) -> str:
        """An address for OpenAI's and Anthropic's clients that belongs to this episode alone."""
        return self._endpoint.url(self.api_key)

    @property
    def member(self) -> int:
        """The episode's index in its group, from 0."""
        return self._recording.key[-1]

    @property
    def seed(self) -> int:
        """A seed for the episode's own random draws. The members of a group share it."""
        return zlib.crc32(repr(self._recording.key[:-1]).encode())


def get_recording(policy: Policy) -> Recording:
    """The recording behind a policy, which is no part of its public interface."""
    return policy._recording


def reuse_key(policy: Policy, key: str) -> None:
    """Gives a policy the address of an episode that has ended, and that can send no more requests."""
    vars(policy)["api_key"] = policy._endpoint.register(policy._recording, key)


async def sample_turn(recording: Recording, messages: Any, tools: Tools, sampling: Mapping[str, Any]) -> Turn:
    """Submits one request, and waits for its turn."""
    await asyncio.sleep(0)  # or an agent that retries after a refusal would block all the others
    request = build_chat_request(recording.chat_context.sampling, messages, tools, sampling)
    return (await asyncio.wrap_future(recording.submit(request)))[0]
