"""Supervised training (SFT) on the dataset's own responses: the setting `demonstrations`, and its batches."""

import heapq
import math
from collections.abc import Container, Iterable, Sequence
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
from covey.objectives.objective import Objective
from covey.objectives.terms import SFTLoss
from covey.parts import Count, CountOrZero, Share
from covey.records import Finish, Group, Message, Prompt, Row, Trajectory, Transcript
from covey.rollout.conversation.transcripts import append_turn

_CHECKED = 64  # this many of the first rows, and of the longest, are encoded before the model loads


@dataclass(frozen=True, kw_only=True)
class Demonstrations:
    """The setting `demonstrations`. As in CHORD, the loss is `(1 - weight) * objective + weight * cross-entropy`."""

    weight: Share = 0.5  # at its peak
    warmup: CountOrZero = 0  # updates over which it rises from 0
    decay: CountOrZero = 0  # updates over which it then falls, by a cosine
    final_weight: Share | None = None  # None: 0 after a decay, and otherwise `weight`
    token_weights: bool = False  # p (1 - p), which spares tokens that are far too unlikely or already learnt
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

    @property
    def objective(self) -> Objective:
        return Objective(term=SFTLoss(self.token_weights))

    @property
    def is_sft_only(self) -> bool:
        """Whether the weight is always 1, which is plain fine-tuning."""
        return not self.warmup and self.weight_at(0) == self.weight_at(self.decay) == 1

    def weight_at(self, updates_done: int) -> float:
        """Returns the weight of the next update."""
        if updates_done < self.warmup:
            return self.weight * updates_done / self.warmup
        final = (0.0 if self.decay else self.weight) if self.final_weight is None else self.final_weight
        if (done := updates_done - self.warmup) >= self.decay:
            return final
        return final + (self.weight - final) * (1 + math.cos(math.pi * done / self.decay)) / 2


@dataclass(frozen=True)
class ResponseEncoder:
    """Turns the responses in a dataset's rows into trajectories, as if the model had sampled them."""

    template: Template
    ends: Container[int]  # the ids that end a turn
    temperature: float  # of the run; these tokens' log-probs are taken at 1
    context: int | None
    max_tokens: int | None

    def groups(self, prompts: Iterable[Prompt], version: int = 0, rewards: Sequence[str] = ()) -> list[Group]:
        """Builds a group of one trajectory for each prompt. It has no value for any of `rewards`."""
        groups = []
        for prompt in prompts:
            try:
                trajectory = self._encode(prompt, _response(prompt.row))
            except InputError as error:
                raise InputError(f"{prompt.where}: {error}") from None
            groups.append(Group(prompt, [replace(trajectory, version=version, rewards=dict.fromkeys(rewards))]))
        return groups

    def check_rows(self, prompts: Prompts) -> list[Group]:
        """Refuses a row with no response. Returns the groups of the first rows, and of those that look longest."""

        def size(index: int) -> int:
            where, row = prompts.rows[index]
            try:
                return len(str(row["prompt"])) + len(str(_response(row)))
            except InputError as error:
                raise InputError(f"{where}: {error}") from None

        every = range(len(prompts.rows))
        chosen = sorted({*every[:_CHECKED], *heapq.nlargest(_CHECKED, every, key=size)})
        return self.groups(prompts.encode(map(prompts.rows.__getitem__, chosen), count()))

    def _encode(self, prompt: Prompt, response: Message) -> Trajectory:
        row, template, turns = prompt.row, self.template, []
        # A conversation's earlier turns are learnt too. Those in a `prompt` column are only context.
        is_dialogue = any(row.get(name) for name in (*columns.CONVERSATIONS, "history")) and prompt.media is None
        earlier = prompt.messages if is_dialogue else []
        for message in (*earlier, response):
            long_texts.check(str(message), "a message to learn from")
        for at, message in enumerate(earlier):
            if at and message["role"] == "assistant":
                before = row | {"prompt": earlier[:at]}
                turns.append((template.encode(before), template.encode_response(before, message, self.ends)))
        last = template.encode_response(row, response, self.ends)
        room = int(min(self.max_tokens or len(last), (self.context or math.inf) - len(prompt.tokens)))
        transcripts: list[Transcript] = []
        for context, ids in (*turns, (prompt.tokens, last[:room])):
            turn = Transcript.from_completion(context, ids, [math.nan] * len(ids), prompt.media)
            append_turn(transcripts, turn, 1.0, self.temperature)
        finish: Finish = "length" if len(last) > room else "stop"
        text = content_text(response["content"])
        return Trajectory(transcripts, [*prompt.messages, response], text, finish, is_given=True)


def _response(row: Row) -> Message:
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


class SFTLoader:
    """Loads `size` demonstrations for each update. They depend on its number alone, so resuming needs no state."""

    def __init__(
        self, settings: Demonstrations, prompts: Prompts, encoder: ResponseEncoder, size: int, seed: int, shuffle: bool
    ) -> None:
        self.settings, self._prompts, self._encoder, self._size = settings, prompts, encoder, size
        self._rows, self._next_update = prompts.cycle(seed, shuffle), 0

    def take(self, updates_done: int) -> list[Group]:
        """Returns the next update's demonstrations. Each call must name a later update than the last."""
        skipped = (updates_done - self._next_update) * self._size
        self._next_update = updates_done + 1
        return self._encoder.groups(self._prompts.encode(islice(self._rows, skipped, skipped + self._size), count()))
