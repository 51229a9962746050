"""Speculative decoding's drafts, which are looked up in the prompt and in the other completions of the group.

A draft token only says which position to compute early. Each token is still drawn with its own random number, so the
completions are those that would be sampled without drafts, but for the rounding that any change of batch brings.
"""

from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from covey.engines.builtin.sequence import SequenceState

_MATCH_LENGTHS = (4, 2, 1)  # last tokens that are looked up, in this order
_MIN_HIT_RATE = 0.2  # below this, checking drafts costs more than it saves
_HIT_RATE_DECAY = 0.95


class _Text:
    """A growing sequence of tokens as a string of one character each, which `str.rfind` searches quickly."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens, self._text = tokens, ""

    def __str__(self) -> str:
        self._text += "".join(map(chr, self._tokens[len(self._text) :]))
        return self._text


class Drafter:
    """Proposes each sequence's next tokens, and follows how often the first of them is right."""

    def __init__(self) -> None:
        self._sources: WeakKeyDictionary[SequenceState, list[_Text]] = WeakKeyDictionary()
        self._hit_rate = 0.0

    @property
    def is_worthwhile(self) -> bool:
        """Whether enough recent drafts were right."""
        return self._hit_rate >= _MIN_HIT_RATE

    def add(self, sequences: Sequence[SequenceState]) -> None:
        """Lets new sequences of one caller and one prompt draft from each other, also after some have finished."""
        groups: dict[object, list[_Text]] = defaultdict(list)
        for sequence in sequences:
            sources = self._sources[sequence] = groups[sequence.pending.caller, sequence.request.prompt]
            sources[:] = [*(sources or [_Text(sequence.request.prompt)]), _Text(sequence.tokens)]

    def propose(self, sequence: SequenceState, count: int) -> list[int]:
        """Returns up to `count` tokens that have followed the sequence's last few before."""
        longest, texts = _MATCH_LENGTHS[0], list(map(str, self._sources[sequence]))
        tail = "".join(map(chr, [*sequence.request.prompt[-longest:], *sequence.tokens[-longest:]]))
        for length in _MATCH_LENGTHS:
            for text in texts:
                if (at := text.rfind(tail[-length:], 0, -1)) >= 0:
                    start = at + len(tail[-length:])
                    return list(map(ord, text[start : start + count]))
        return []

    def record(self, draft: list[int], token: int) -> None:
        """Notes the token that was sampled where the draft began."""
        self._hit_rate += (1 - _HIT_RATE_DECAY) * ((draft[:1] == [token]) - self._hit_rate)
