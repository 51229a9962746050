"""From an episode's turns to as few transcripts as hold them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from covey.records import Media, Transcript
from covey.rollout.conversation.request import Turn


def build_transcripts(
    turns: Iterable[Turn],
    temperature: float,
    media: Callable[[tuple[int, ...]], Media | None],
    masks: Mapping[int, Sequence[bool]] | None = None,
) -> list[Transcript]:
    """Greedy turns have no gradient, so where the run samples they are only context."""
    transcripts: list[Transcript] = []
    for at, turn in enumerate(turns):
        mask = turn.completion.mask
        if masks and at in masks:
            mask = [is_sampled and is_kept for is_sampled, is_kept in zip(mask, masks[at], strict=True)]
        if ((own := turn.request.sampling.temperature) or not temperature) and any(mask):
            added = turn.completion.transcript(turn.context, media(turn.context))
            append_turn(transcripts, masked(added, mask), own, temperature)
    return transcripts


def masked(turn: Transcript, kept: Sequence[bool]) -> Transcript:
    """A turn with loss only on the `kept` tokens of its reply.

    It ends with its last trained token, so that a turn which goes on from there can lengthen it.
    """
    mask = (*turn.mask[: -len(kept)], *kept)
    end = len(mask) - mask[::-1].index(True)
    logprobs = tuple(logprob if is_kept else 0.0 for logprob, is_kept in zip(turn.logprobs, mask, strict=True))
    return Transcript(turn.tokens[:end], mask[:end], logprobs[:end], turn.media)


def append_turn(transcripts: list[Transcript], turn: Transcript, own: float, usual: float) -> None:
    """A turn, sampled at the temperature `own`, lengthens the longest transcript that its context extends."""
    context = turn.tokens[: turn.mask.index(True)]
    extended = [at for at, each in enumerate(transcripts) if context[: len(each.tokens)] == each.tokens]
    at = max(extended, key=lambda at: len(transcripts[at].tokens), default=len(transcripts))
    past = transcripts[at] if extended else Transcript((), (), ())
    heats = (*(past.temperatures or [usual] * sum(past.mask)), *[own] * sum(turn.mask))
    mask, logprobs = past.mask + turn.mask[len(past.mask) :], past.logprobs + turn.logprobs[len(past.mask) :]
    transcripts[at : at + 1] = [Transcript(turn.tokens, mask, logprobs, turn.media, heats * (set(heats) != {usual}))]
