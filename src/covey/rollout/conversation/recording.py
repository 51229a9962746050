"""One episode's conversation, kept within its limits and recorded for training."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from covey.chat.messages import content_text
from covey.chat.started import CONTINUE
from covey.engines.base import Request
from covey.errors import InputError, LimitReached
from covey.parts import Count, Positive
from covey.records import Finish, ImageInput, Message, Prompt, RewardParts, Row, Trajectory, parse_reward
from covey.rollout.conversation.base import ChatContext, Conversation, Stream
from covey.rollout.conversation.history import Encoding
from covey.rollout.conversation.images import message_images, without_images
from covey.rollout.conversation.request import ChatRequest, Turn
from covey.rollout.conversation.transcripts import build_transcripts

REFUSAL = "The episode has reached its limit on"
_DEFAULT_TOKENS = 4096


@dataclass(frozen=True)
class Limits:
    """The limits of an episode: the run file's `limits`."""

    turns: Count | None = 32
    tokens: Count | None = None  # sampled or read after the first prompt
    seconds: Positive | None = 600.0  # outside the engine, whose pace depends on the rest of the batch
    at_once: Count = 512  # episodes in each process

    def total(self, each_turn: int) -> int:
        """Returns the limit on an episode's tokens, given that on each turn's."""
        return self.tokens or max(_DEFAULT_TOKENS, 4 * each_turn)


class Recording(Conversation):
    """An episode's conversation, which keeps its turns. `key` seeds its draws, and ends with its index in the group."""

    def __init__(self, chat_context: ChatContext, limits: Limits, prompt: Prompt, key: tuple[int, ...]) -> None:
        super().__init__(chat_context)
        self.prompt, self.key, self._limits = prompt, key, limits
        self.turns: list[Turn] = []
        self._limit: Finish | None = None  # the one that ended the episode
        self.refusals, self._overflowed = 0, False
        self.counts = Counter[str]()
        self.messages: list[Message] | None = None  # the whole conversation, if that is more than the last turn saw
        self.completion: str | None = None  # for the rewards, if that is not the last turn's text
        self.masks: dict[int, Sequence[bool]] = {}  # by turn: which sampled tokens carry loss, if not all
        self.notes: dict[str, Any] = {}
        self.own_reward: str | None = None  # the name of the reward that the episode's own code gives, if it does
        self.reward_parts: dict[str, RewardParts] = {}
        self._turn_rewards: dict[int, dict[str, float]] = {}
        self._submitted, self._opening, self._lock = 0, 0, threading.RLock()
        self._in_flight, self._idle, self._since = 0, 0.0, time.monotonic()
        self._queued, self._queued_since = 0.0, float("inf")

    @property
    def template_args(self) -> dict[str, Any]:
        return dict(self.prompt.row.get("chat_template_kwargs") or self.chat_context.template_args)

    @property
    def idle_seconds(self) -> float:
        """The time that the episode has spent with no request in the engine."""
        with self._lock:
            return self._idle + (0 if self._in_flight else time.monotonic() - self._since)

    @property
    def queued_seconds(self) -> float:
        """The part of that in which it waited for other episodes, which `limits.seconds` does not count."""
        return self._queued + max(time.monotonic() - self._queued_since, 0)

    @property
    def is_queued(self) -> bool:
        return self._queued_since < float("inf")

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Counts the block's time as spent waiting for other episodes."""
        self._queued_since = time.monotonic()
        try:
            yield
        finally:
            self._queued, self._queued_since = self.queued_seconds, float("inf")

    def submit(self, request: ChatRequest, stream: Stream | None = None) -> Future[list[Turn]]:
        if request.template_args.get(CONTINUE):
            raise InputError(f"{CONTINUE} cannot be used in an episode. Leave it out.")
        with self._lock:
            if self._limit or len(self.turns) + self._in_flight >= (self._limits.turns or float("inf")):
                raise self.refuse("turns")
            future = super().submit(request, stream)
            self._overflowed, self.refusals = False, 0
            self._count_in_flight(1)
        future.add_done_callback(lambda _: self._count_in_flight(-1))
        return future

    def reward_turn(self, name: str, value: Any) -> None:
        """Adds to a reward, as the latest turn's part of it. None adds nothing."""
        if not self.turns:
            raise InputError("a reward was given for a turn before there was one.")
        if (number := parse_reward(value)) is not None:
            own = self._turn_rewards.setdefault(len(self.turns) - 1, {})
            own[name] = own.get(name, 0.0) + number

    def refuse(self, reason: Finish) -> LimitReached:
        """Marks the episode as ended by that limit, and returns the error for its request."""
        self._limit, self.refusals = self._limit or reason, self.refusals + 1
        return LimitReached(f"{REFUSAL} {self._limit}.")

    @property
    def limit_reached(self) -> Finish | None:
        return self._limit or ("tokens" if self._overflowed else None)

    def trajectory(self, rewards: dict[str, float | None]) -> Trajectory:
        """Builds the episode's trajectory from its turns so far. Their own rewards are added to `rewards`."""
        turns, rewards = list(self.turns), dict(rewards)
        turn_rewards = [dict(self._turn_rewards.get(at, {})) for at in range(len(turns))]
        for name, value in (pair for each in turn_rewards for pair in each.items()):
            rewards[name] = (rewards[name] or 0) + value
        last, completions = turns[-1] if turns else None, [turn.completion for turn in turns]
        messages = without_images(self.messages or ([*last.request.messages, last.message] if last else []))
        entropies = [(each.entropy, sum(each.mask)) for each in completions if each.entropy is not None]
        temperature = self.chat_context.sampling.temperature
        transcripts = build_transcripts(turns, temperature, self.masks)
        sampled = last.text if last else ""
        completion = sampled if self.completion is None else self.completion
        return Trajectory(
            transcripts=transcripts,
            messages=messages,
            completion=completion,
            finish=self.limit_reached or (last.completion.finish if last else "stop"),
            entropy=fmean(*zip(*entropies, strict=True)) if entropies else None,
            version=min((each.version for each in completions), default=0),
            rewards=rewards,
            counts={"turns": len(turns), "sequences": len(transcripts), **self.counts},
            opening=len(turns[0].request.messages) if turns else len(messages),
            notes=self.notes,
            forced=sum(len(each.forced) for each in completions),
            reply=last.reply if last and completion == sampled else None,
            replies=[turn.reply for turn in turns],
            turn_rewards=turn_rewards,
            reward_parts=dict(self.reward_parts),
            undivided_messages=_inline_reasoning(messages, turns),
        )

    def _count_in_flight(self, change: int) -> None:
        with self._lock:
            self._idle, self._since, self._in_flight = self.idle_seconds, time.monotonic(), self._in_flight + change

    @property
    def _row_images(self) -> tuple[ImageInput, ...]:
        return self.prompt.media.images if self.prompt.media else ()

    def _known_encoding(self, row: Row, text: str) -> Encoding | None:
        """Spares each member of a group the processing of the row's images."""
        has_row_images = self._row_images and message_images(row["prompt"]) == self._row_images
        is_opening = has_row_images and text == self.chat_context.template.render(self.prompt.row)
        return (self.prompt.tokens, self.prompt.media) if is_opening else None

    def _build_requests(self, request: ChatRequest, tokens: tuple[int, ...]) -> list[Request]:
        opening, total = self._opening or len(tokens), self._limits.total(self.chat_context.sampling.max_tokens)
        left = total - sum(len(turn.completion.tokens) for turn in self.turns)
        if (room := min(left, opening + total - len(tokens), self.chat_context.max_model_len - len(tokens))) < 1:
            raise self._too_long()
        self._opening = opening
        sampling = replace(request.sampling, max_tokens=min(request.sampling.max_tokens, room))
        self._submitted += 1
        seed = () if request.seed is None else (request.seed % 2**64,)  # it must not make a group's members alike
        keys = [(*self.key, *seed, self._submitted, at) for at in range(request.n)]
        if self._submitted == 1 and not seed:  # a plain first turn draws as a single turn would
            keys[0] = self.key
        common = Request(tokens, sampling, (), top_logprobs=request.top_logprobs, affinity_key=self.key[:-1])
        return [replace(common, key=key, attempt=self.key) for key in keys]

    def _too_long(self) -> LimitReached:
        """Returns the error for a request that is too long. A shorter one may still be answered."""
        self._overflowed, self.refusals = True, self.refusals + 1
        return LimitReached(f"{REFUSAL} tokens.")

    def _record(self, turns: list[Turn]) -> None:
        self.turns += turns
        for turn in turns:
            completion = turn.completion
            if completion.finish == "length" and len(completion.tokens) < turn.request.sampling.max_tokens:
                self._limit = self._limit or "tokens"
            if turn.request.may_call_tools:
                has_fault = bool(turn.reply.call_fault)
                self.counts["tool_calls"] += len(turn.message.get("tool_calls", ())) + has_fault
                self.counts["tool_failures"] += has_fault
            if self.chat_context.sampling.temperature and not turn.request.sampling.temperature:
                self.counts["greedy_turns"] += 1


def _inline_reasoning(messages: list[Message], turns: Sequence[Turn]) -> list[Message]:
    """Returns the messages with each turn's reasoning inside its content, as a single turn has it."""
    texts = {(turn.reply.reasoning, turn.reply.text): turn.text for turn in turns if turn.reply.reasoning is not None}
    undivided = []
    for message in messages:
        if (key := (message.get("reasoning_content"), content_text(message["content"]))) in texts:
            message = {name: value for name, value in message.items() if name != "reasoning_content"}
            message["content"] = texts[key]
        undivided.append(message)
    return undivided
