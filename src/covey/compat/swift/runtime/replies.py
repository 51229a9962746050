"""An assistant message as ids, and which of those were sampled, through a scheduler's edits."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.chat.control_tokens import ControlTokens
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError, short_repr
from covey.rollout.conversation.request import ChatRequest

Masks = dict[int, list[bool]]  # by turn: which of its sampled tokens carry loss


class Slot(NamedTuple):
    token: int
    turn: int | None = None  # None: the scheduler wrote it
    place: int = 0  # in that turn


@dataclass(eq=False)
class Reply:
    """It spans several turns if it is continued."""

    question: ChatRequest
    vocabulary: Vocabulary
    slots: list[Slot] = field(default_factory=list)
    sampled: dict[int, list[int]] = field(default_factory=dict)  # by turn
    trained: Masks = field(default_factory=dict)
    has_mask: set[int] = field(default_factory=set)  # the turns for which the scheduler gave one

    @property
    def ids(self) -> list[int]:
        return [slot.token for slot in self.slots]

    def add(self, turn: int, tokens: list[int]) -> None:
        self.sampled[turn], self.trained[turn] = tokens, [True] * len(tokens)
        self.slots += [Slot(token, turn, place) for place, token in enumerate(tokens)]

    def revise(self, turn: int, ids: Sequence[int], mask: Sequence[int] | None) -> None:
        """The scheduler's ids take the place of those of the latest turn."""
        slots, trained = self.aligned([turn], ids, mask)
        self.slots[-len(self.sampled[turn]) :] = slots
        self.trained |= trained
        if mask is not None:
            self.has_mask.add(turn)

    def rewrite(self, text: str, controls: ControlTokens, is_open: bool) -> None:
        """Keeps the ids as far as they still spell the text. One that `is_open` will be continued."""
        inner = [slot for slot in self.slots if not self._closes(slot)]
        ids = [slot.token for slot in inner]
        if text in (self.vocabulary.decode(ids), self.vocabulary.decode(ids, special=True)):
            self.slots = inner if is_open else inner + [slot for slot in self.slots[-1:] if self._closes(slot)]
            return
        kept = spelling(self.vocabulary, ids, text)
        rest = text[len(self.vocabulary.decode(ids[:kept])) :]
        added = controls.encode_continuation(controls.escape(rest, "assistant"))  # it may be a tool's result
        self.slots = inner[:kept] + list(map(Slot, added))

    def aligned(self, turns: list[int], ids: Sequence[int], mask: Sequence[int] | None) -> tuple[list[Slot], Masks]:
        """Finds those turns among the ids. Each may have lost its end, and have other ids around it."""
        if mask is not None and (len(mask) != len(ids) or not set(mask) <= {0, 1}):
            raise InputError(f"response_loss_mask needs a 0 or 1 for each of the {len(ids)} response_token_ids.")
        slots, end = list(map(Slot, ids)), len(ids)
        trained = {turn: [False] * len(self.sampled[turn]) for turn in turns}
        for turn in reversed(turns):
            start, length = _found(self.sampled[turn], ids[:end], prefers_late=turn != turns[0])
            for place in range(length):
                slots[start + place] = Slot(ids[start + place], turn, place)
                trained[turn][place] = mask is None or bool(mask[start + place])
            end = start if length else end
        wanted = [slot for at, slot in enumerate(slots) if mask is None or mask[at]]
        if all(slot.turn is not None for slot in wanted):
            return slots, trained
        # The scheduler may only have encoded the model's text anew, and then the sampled ids stand for its own.
        drawn = [Slot(token, turn, place) for turn in turns for place, token in enumerate(self.sampled[turn])]
        said, tokens = self.vocabulary.decode([slot.token for slot in wanted]), [slot.token for slot in drawn]
        whole = self.vocabulary.decode(tokens)
        if said.strip() == whole.strip() or whole.startswith(said):
            drawn = drawn[: len(drawn) if said.strip() == whole.strip() else spelling(self.vocabulary, tokens, said)]
            kept = set(drawn)
            return drawn, {t: [Slot(x, t, at) in kept for at, x in enumerate(self.sampled[t])] for t in turns}
        if mask is None:
            return slots, trained
        written = self.vocabulary.decode([slot.token for slot in wanted if slot.turn is None], special=True)
        raise InputError(
            f"response_loss_mask trains on {short_repr(written)}, which the model did not sample there, so it has no "
            "policy gradient. Give 0 to the ids that the scheduler adds, and to any that follow an edit."
        )

    def _closes(self, slot: Slot) -> bool:
        is_last = slot.turn is not None and slot.place == len(self.sampled[slot.turn]) - 1
        return is_last and slot.token in self.vocabulary.end_tokens


def spelling(vocabulary: Vocabulary, ids: list[int], text: str) -> int:
    """How many of the ids spell a start of the text."""

    def strays(count: int) -> bool:  # half a character may yet turn out right
        return not text.startswith(vocabulary.decode(ids[:count]).rstrip("\N{REPLACEMENT CHARACTER}"))

    count = bisect_left(range(len(ids) + 1), True, key=strays) - 1
    while not text.startswith(vocabulary.decode(ids[:count])):
        count -= 1
    return count


def shared(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of their common start."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _found(sampled: list[int], ids: Sequence[int], prefers_late: bool) -> tuple[int, int]:
    """The place and length of the longest start of `sampled` among the ids."""
    matches = [(at, shared(sampled, ids[at:])) for at, token in enumerate(ids) if token == sampled[0]]
    return max(reversed(matches) if prefers_late else matches, key=lambda match: match[1], default=(0, 0))
