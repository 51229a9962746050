"""The scored batches that training takes, of which `lag` are sampled ahead."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from covey.data.feed import Feed, Place
from covey.records import Group, Prompt, Reply, Trajectory, Transcript
from covey.rewards.calling import Tally
from covey.rollout.collector import Collector, Pending, Phases, Scored, with_media
from covey.rollout.lanes import Lane, Lanes, SideLane

# Takes a step's prompts and its number. Gives its groups, or None if they are to be sampled.
Instead = Callable[[Sequence[Prompt], int], list[Group] | None]


@dataclass
class _Ahead:
    batch: Pending | Scored
    place: Place  # in the prompts, just past its own


class Supply:
    """Which weights sample a batch depends on the step alone, never on timing, so a run under `lag` repeats itself.

    An engine on the trainer's device takes turns with the update, and only scoring runs beside it. Sampling as well
    would need a second copy of the weights, to compete for the same processor.
    """

    def __init__(
        self, collector: Collector, feed: Feed, lag: int = 0, stored: Sequence[Any] = (), instead: Instead | None = None
    ) -> None:
        self.collector, self._feed, self._lag, self._instead = collector, feed, lag, instead
        self.place = feed.place  # moves only on `commit`, so an abandoned step is taken again
        self._ahead: deque[_Ahead] = deque()
        self._in_use: list[_Ahead] = []
        self._stored, self._lanes = deque(stored), Lanes()

    @contextmanager
    def running(self, check: Callable[[], None]) -> Iterator[None]:
        if self._lag:
            sampling = SideLane("covey-sampling", check) if self.collector.engine.is_remote else Lane()
            self._lanes = Lanes(sampling, SideLane("covey-scoring", check))
        try:
            yield
        finally:
            for lane in self._lanes:
                lane.close()

    def take(self, step: int, steps: int, phase: Phases) -> Scored:
        while len(self._ahead) <= min(self._lag, steps - step):
            prompts, due = self._feed.take(), step + len(self._ahead)
            batch = (
                self._restored(prompts)
                or self._unsampled(prompts, due)
                or self.collector.begin(prompts, due, step - 1, phase, self._lanes)
            )
            self._ahead.append(_Ahead(batch, self._feed.place))
        oldest = self._ahead[0]
        if isinstance(oldest.batch, Pending):
            oldest.batch = self.collector.finish(oldest.batch, phase)
        self._in_use.append(self._ahead.popleft())
        return oldest.batch

    def commit(self) -> None:
        """The batches taken so far have been trained on."""
        self.place = self._in_use[-1].place
        self._in_use.clear()

    def settle(self) -> None:
        """Waits until the engine and the rewards are idle."""
        for lane in self._lanes:
            lane.wait(lambda _: None)

    def stored(self) -> list[Any]:
        """The batches after `place`, as plain data, up to the first that was cut short."""
        self.settle()
        plain: list[Any] = []
        for ahead in (*self._in_use, *self._ahead) if self._lag else ():
            if isinstance(ahead.batch, Pending):
                if any(self.collector.ranks.gather(ahead.batch.scored.exception() is not None)):
                    return plain
                ahead.batch = self.collector.finish(ahead.batch)
            plain.append(_plain(*ahead.batch))
        return plain + list(self._stored)

    def _unsampled(self, prompts: Sequence[Prompt], step: int) -> Scored | None:
        groups = self._instead(prompts, step) if self._instead else None
        return None if groups is None else (groups, Tally())

    def _restored(self, prompts: Sequence[Prompt]) -> Scored | None:
        stored = self._stored.popleft() if self._stored else None
        if stored is None or len(stored["groups"]) != len(prompts):  # the last batch of an epoch may have grown
            return None
        tally = Tally(counts=Counter({(name, kind): count for name, kind, count in stored["counts"]}))
        tally.logged.update(stored["logged"])
        pairs = zip(prompts, stored["groups"], strict=True)
        return [Group(prompt, with_media(list(map(_trajectory, group)), prompt)) for prompt, group in pairs], tally


def _plain(groups: Sequence[Group], tally: Tally) -> dict[str, Any]:
    def plain(trajectory: Trajectory) -> dict[str, Any]:
        columns = [(t.tokens, t.mask, t.logprobs, t.temperatures) for t in trajectory.transcripts]
        kept = {key: value for key, value in vars(trajectory).items() if key not in ("notes", "undivided_messages")}
        reply, replies = trajectory.reply and asdict(trajectory.reply), list(map(asdict, trajectory.replies))
        return kept | {"transcripts": columns, "reply": reply, "replies": replies}

    return {
        "groups": [list(map(plain, group.trajectories)) for group in groups],
        "logged": tally.logged,
        "counts": [(*key, count) for key, count in tally.counts.items()],
    }


def _trajectory(plain: dict[str, Any]) -> Trajectory:
    transcripts = [
        Transcript(tuple(tokens), tuple(mask), tuple(logprobs), None, tuple(temperatures))
        for tokens, mask, logprobs, temperatures in plain["transcripts"]
    ]
    reply = Reply(**plain["reply"]) if plain.get("reply") else None  # format 1 has none
    replies = [Reply(**each) for each in plain.get("replies", ())]
    return replace(Trajectory(**plain), transcripts=transcripts, reply=reply, replies=replies)
