"""One episode's conversation, kept within its limits and recorded for training."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from covey.chat.messages import content_text
from covey.chat.started import CONTINUE
from covey.engines.base import Request
from covey.errors import InputError, LimitReached
from covey.parts import Count, Positive
from covey.records import Finish, Message, Prompt, Trajectory
from covey.rollout.conversation.base import ChatContext, Conversation, Stream
from covey.rollout.conversation.request import ChatRequest, Turn
from covey.rollout.conversation.transcripts import build_transcripts

REFUSAL = "The episode has reached its limit on"
_USUAL_TOKENS = 4096


@dataclass(frozen=True)
class Limits:
    turns: Count | None = 32
    tokens: Count | None = None  # sampled or read after the first prompt
    seconds: Positive | None = 600.0  # outside the engine, whose pace depends on the rest of the batch
    at_once: Count = 512  # episodes in each process

    def total(self, each_turn: int) -> int:
        return self.tokens or max(_USUAL_TOKENS, 4 * each_turn)


class Recording(Conversation):
    def __init__(self, chat_context: ChatContext, limits: Limits, prompt: Prompt, key: tuple[int, ...]) -> None:
        """`key` ends with the member of the group."""
        super().__init__(chat_context)
        self.prompt, self.key, self._limits = prompt, key, limits
        self.turns: list[Turn] = []
        self.ended: Finish | None = None  # by a limit
        self.refusals, self._overflowed = 0, False
        self.counts = Counter[str]()
        self.messages: list[Message] | None = None  # the whole conversation, if that is more than the last turn saw
        self.completion: str | None = None  # for the rewards, if that is not the last turn's text
        self.masks: dict[int, Sequence[bool]] = {}  # by turn: which sampled tokens carry loss, if not all
        self.notes: dict[str, Any] = {}
        self._asked, self._opening, self._lock = 0, 0, threading.RLock()
        self._waiting, self._idle, self._since = 0, 0.0, time.monotonic()

    @property
    def template_args(self) -> dict[str, Any]:
        return dict(self.prompt.row.get("chat_template_kwargs") or self.chat_context.template_args)

    @property
    def idle(self) -> float:
        """Seconds with no question in the engine."""
        with self._lock:
            return self._idle + (0 if self._waiting else time.monotonic() - self._since)

    def submit(self, question: ChatRequest, stream: Stream | None = None) -> Future[list[Turn]]:
        if question.template_args.get(CONTINUE):
            raise InputError(f"{CONTINUE} cannot be used in an episode. Leave it out.")
        with self._lock:
            if self.ended or len(self.turns) + self._waiting >= (self._limits.turns or float("inf")):
                raise self.end("turns")
            future = super().submit(question, stream)
            self._overflowed, self.refusals = False, 0
            self._count(1)
        future.add_done_callback(lambda _: self._count(-1))
        return future

    def end(self, reason: Finish) -> LimitReached:
        self.ended, self.refusals = self.ended or reason, self.refusals + 1
        return LimitReached(f"{REFUSAL} {self.ended}.")

    @property
    def limit_reached(self) -> Finish | None:
        return self.ended or ("tokens" if self._overflowed else None)

    def trajectory(self, rewards: dict[str, float | None]) -> Trajectory:
        turns = list(self.turns)
        last, completions = turns[-1] if turns else None, [turn.completion for turn in turns]
        messages = self.messages or ([*last.request.messages, last.message] if last else [])
        entropies = [(each.entropy, sum(each.mask)) for each in completions if each.entropy is not None]
        transcripts = build_transcripts(
            turns, self.chat_context.sampling.temperature, self.prompt.media_for, self.masks
        )
        sampled = last.text if last else ""
        completion = sampled if self.completion is None else self.completion
        return Trajectory(
            transcripts,
            messages,
            completion,
            self.limit_reached or (last.completion.finish if last else "stop"),
            fmean(*zip(*entropies, strict=True)) if entropies else None,
            min((each.version for each in completions), default=0),
            rewards,
            counts={"turns": len(turns), "sequences": len(transcripts), **self.counts},
            opening=len(turns[0].request.messages) if turns else len(messages),
            notes=self.notes,
            forced=sum(len(each.forced) for each in completions),
            reply=last.reply if last and completion == sampled else None,
            replies=[turn.reply for turn in turns],
            undivided_messages=_undivided(messages, turns),
        )

    def _count(self, change: int) -> None:
        with self._lock:
            self._idle, self._since, self._waiting = self.idle, time.monotonic(), self._waiting + change

    def _pictured(self, question: ChatRequest) -> tuple[int, ...] | None:
        opening = self.prompt.row["prompt"]
        if self.prompt.media is None or not any(map(_has_image, question.messages)):
            return super()._pictured(question)
        rendered = (self.chat_context.template.render(row) for row in (self.prompt.row, question.row))
        if any(map(_has_image, question.messages[len(opening) :])) or not (self.turns or len(set(rendered)) == 1):
            raise InputError(
                "an episode with images must open with its row's prompt, unchanged, and can add no others."
            )
        return self.prompt.tokens if len(question.messages) == len(opening) else None

    def _requests(self, question: ChatRequest, tokens: tuple[int, ...]) -> list[Request]:
        opening, total = self._opening or len(tokens), self._limits.total(self.chat_context.sampling.max_tokens)
        left = total - sum(len(turn.completion.tokens) for turn in self.turns)
        if (room := min(left, opening + total - len(tokens), self.chat_context.max_model_len - len(tokens))) < 1:
            raise self._too_long()
        self._opening = opening
        if any(map(_has_image, question.messages)) and self.prompt.media_for(tokens) is None:
            raise InputError("an episode with images can only add to its messages. Try `history: append`.")
        sampling = replace(question.sampling, max_tokens=min(question.sampling.max_tokens, room))
        # A fixed seed must not make a group's members alike. A plain first turn draws as a single turn would.
        seed, self._asked = () if question.seed is None else (question.seed % 2**64,), self._asked + 1
        keys = [
            self.key if (self._asked, at, seed) == (1, 0, ()) else (*self.key, *seed, self._asked, at)
            for at in range(question.n)
        ]
        return [
            Request(tokens, sampling, key, self.prompt.media_for(tokens), question.top_logprobs, self.key[:-1])
            for key in keys
        ]

    def _too_long(self) -> LimitReached:
        """A shorter question may still be answered."""
        self._overflowed, self.refusals = True, self.refusals + 1
        return LimitReached(f"{REFUSAL} tokens.")

    def _answered(self, turns: list[Turn]) -> None:
        self.turns += turns
        for turn in turns:
            completion = turn.completion
            if completion.finish == "length" and len(completion.tokens) < turn.request.sampling.max_tokens:
                self.ended = self.ended or "tokens"
            if turn.request.may_call_tools:
                has_fault = bool(turn.reply.call_fault)
                self.counts["tool_calls"] += len(turn.message.get("tool_calls", ())) + has_fault
                self.counts["tool_failures"] += has_fault
            if self.chat_context.sampling.temperature and not turn.request.sampling.temperature:
                self.counts["greedy_turns"] += 1


def _undivided(messages: list[Message], turns: Sequence[Turn]) -> list[Message]:
    """The messages, with each of those turns' reasoning within its content, as a single turn has it."""
    texts = {(turn.reply.reasoning, turn.reply.text): turn.text for turn in turns if turn.reply.reasoning is not None}
    undivided = []
    for message in messages:
        if (key := (message.get("reasoning_content"), content_text(message["content"]))) in texts:
            message = {name: value for name, value in message.items() if name != "reasoning_content"}
            message["content"] = texts[key]
        undivided.append(message)
    return undivided


def _has_image(message: Message) -> bool:
    return isinstance(message["content"], list)
