"""Trajectories that the data holds, in place of sampled ones."""

import heapq
import math
import random
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import ClassVar

from covey.chat import long_texts
from covey.chat.messages import content_text, normalize_messages
from covey.chat.template import Template
from covey.data import columns
from covey.data.normalize import is_empty, text_or_messages
from covey.data.prompts import Prompts
from covey.data.source import Data
from covey.errors import InputError, short_repr
from covey.objectives.control import SFTMixing
from covey.parts import Count
from covey.records import Group, Message, Prompt, Row, Trajectory, Transcript
from covey.rollout.conversation.transcripts import append_turn

_TRIED = 64  # the first rows and the longest, before the model loads


@dataclass(frozen=True)
class Demonstrations(SFTMixing):
    data: Data
    rows_per_update: Count | None = None  # over all processes. None: as prompts_per_step
    max_tokens: Count | None = None  # of the last response, past which it is cut. None: what the context leaves

    shorthand: ClassVar = "data"
    aliases: ClassVar = {"path": "data", "mu": "weight", "phi": "token_weights"}

    def __post_init__(self) -> None:
        if self.final_weight not in (None, self.weight) and not (self.decay or self.warmup):
            raise InputError("with no `decay`, final_weight would hold from the start. Give the updates that it takes.")
        if not (self.weight or self.final_weight):
            raise InputError("with a weight of 0 they would have no effect. Leave them out.")


def has_response(row: Row) -> bool:
    return not all(is_empty(row.get(name)) for name in columns.RESPONSES)


@dataclass(frozen=True)
class Responses:
    template: Template
    ends: Container[int]
    temperature: float  # of the run; these tokens are scored at 1
    context: int | None
    max_tokens: int | None

    def trajectory(self, prompt: Prompt) -> Trajectory:
        try:
            return self._trajectory(prompt, _reply(prompt.row))
        except InputError as error:
            raise InputError(f"{prompt.where}: {error}") from None

    def groups(self, prompts: Sequence[Prompt], version: int = 0, rewards: Sequence[str] = ()) -> list[Group]:
        made = (replace(self.trajectory(p), version=version, rewards=dict.fromkeys(rewards)) for p in prompts)
        return [Group(prompt, [trajectory]) for prompt, trajectory in zip(prompts, made, strict=True)]

    def tried(self, prompts: Prompts) -> list[Group]:
        """Refuses a row with no response. Gives the first few, and those that look longest."""

        def size(index: int) -> int:
            where, row = prompts.rows[index]
            try:
                return len(str(row["prompt"])) + len(str(_reply(row)))
            except InputError as error:
                raise InputError(f"{where}: {error}") from None

        every = range(len(prompts.rows))
        chosen = sorted({*every[:_TRIED], *heapq.nlargest(_TRIED, every, key=size)})
        return self.groups(list(prompts.encode(map(prompts.rows.__getitem__, chosen), count())))

    def _trajectory(self, prompt: Prompt, reply: Message) -> Trajectory:
        row, messages, transcripts = prompt.row, prompt.messages, list[Transcript]()
        # Beside a `prompt` column's response, its earlier turns are examples to read, not to learn.
        is_dialogue = any(row.get(name) for name in (*columns.CONVERSATIONS, "history")) and prompt.media is None
        for message in (*(messages if is_dialogue else ()), reply):
            long_texts.check(str(message), "a message to learn from")
        for at, message in enumerate(messages if is_dialogue else ()):
            if at and message["role"] == "assistant":
                before = row | {"prompt": messages[:at]}
                self._add(
                    transcripts,
                    prompt,
                    self.template.encode(before),
                    self.template.encode_response(before, message, self.ends),
                )
        ids = self.template.encode_response(row, reply, self.ends)
        room = min(self.max_tokens or len(ids), (self.context or math.inf) - len(prompt.tokens))
        self._add(transcripts, prompt, prompt.tokens, ids[: int(room)])
        finish = "length" if len(ids) > room else "stop"
        return Trajectory(transcripts, [*messages, reply], content_text(reply["content"]), finish, is_given=True)  # type: ignore[arg-type]

    def _add(self, transcripts: list[Transcript], prompt: Prompt, context: Sequence[int], ids: list[int]) -> None:
        append_turn(
            transcripts,
            Transcript.from_completion(context, ids, [math.nan] * len(ids), prompt.media),
            1.0,
            self.temperature,
        )


def _reply(row: Row) -> Message:
    cell = next((row[name] for name in (*columns.RESPONSES, *columns.ANSWERS) if not is_empty(row.get(name))), None)
    if cell is None:
        raise InputError(
            "the row has no response to learn from. End its messages with the assistant's, or name the column with "
            "`columns: {NAME: response}`."
        )
    cell = [cell] if isinstance(cell, dict) else str(cell) if isinstance(cell, int | float) else cell
    if isinstance(cell, list):
        cell = normalize_messages(cell)
    if isinstance(turns := text_or_messages(cell, "response"), str):
        return {"role": "assistant", "content": turns}
    if [turn["role"] for turn in turns] != ["assistant"]:
        raise InputError(f"a response must be text or one message of the assistant's, not {short_repr(cell)}.")
    return normalize_messages(turns)[0]


@dataclass
class SFTLoader:
    """The demonstrations of each update. They depend on its number alone, so a resumed run needs no place in them."""

    mixing: SFTMixing
    prompts: Prompts
    responses: Responses
    size: int
    seed: int
    shuffle: bool

    def __post_init__(self) -> None:
        self._entries: Iterator[tuple[str, Row]] = self.prompts.cycle(self.seed, self.shuffle)
        self._updates = 0

    def take(self, updates: int) -> list[Group]:
        """For the update that follows that many. Each call must name a later one."""
        skipped, self._updates = (updates - self._updates) * self.size, updates + 1
        entries = islice(self._entries, skipped, skipped + self.size)
        return self.responses.groups(list(self.prompts.encode(entries, count())))


@dataclass(frozen=True)
class Alternation:
    """Which steps train on the data's responses, and which on samples."""

    responses: Responses
    student_share: float
    seed: int
    rewards: Sequence[str]

    def groups(self, prompts: Sequence[Prompt], step: int) -> list[Group] | None:
        if random.Random(f"{self.seed}/student/{step}").random() < self.student_share:
            return None
        return self.responses.groups(prompts, step - 1, self.rewards)
