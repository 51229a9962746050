"""Sampling and scoring a group of trajectories for each prompt."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from covey.engines.base import Completion, Engine, Progress, Request, Sampling
from covey.errors import Abandoned, InputError
from covey.parallel.ranks import Ranks
from covey.records import Group, Media, Prompt, Trajectory, Transcript
from covey.rewards.calling import Panel, Round, Tally

Phases = Callable[[str], AbstractContextManager[Progress]]


@dataclass(frozen=True)
class Collector:
    engine: Engine
    panel: Panel
    sampling: Sampling
    group_size: int
    seed: tuple[int, ...]
    ranks: Ranks = field(default_factory=Ranks)
    ready: Callable[[], AbstractContextManager[None]] = nullcontext  # makes room for sampling, and gathers the weights

    def collect(
        self, prompts: Sequence[Prompt], step: int, phase: Phases = lambda _: nullcontext(lambda _: None)
    ) -> tuple[list[Group], Tally]:
        """Each rank works on its share of the prompts, and all end up with every group."""
        mine = self.ranks.mine([len(prompt.tokens) + self.group_size * self.sampling.max_tokens for prompt in prompts])
        scoring, done, tally = Round(self.panel, step), {}, None
        try:
            with phase("sample") as progress, self.ready():
                groups = self._sample([prompts[index] for index in mine], scoring, progress)
            with phase("reward") as progress:
                tally = scoring.finish(groups, progress)
            done = {index: _with_media(group.trajectories, None) for index, group in zip(mine, groups, strict=True)}
        except Abandoned:
            pass  # the other ranks are waiting to hear
        checksum = zlib.crc32(repr([prompt.tokens for prompt in prompts]).encode()) if self.ranks.size > 1 else 0
        shares, tallies, checksums = zip(*self.ranks.gather((done, tally, checksum)), strict=True)
        if None in tallies:
            raise Abandoned
        if len(set(checksums)) > 1:
            raise InputError("The processes drew different prompts. `data` must give each the same rows, in one order.")
        done = {index: trajectories for share in shares for index, trajectories in share.items()}
        return [Group(p, _with_media(done[index], p.media)) for index, p in enumerate(prompts)], Tally.sum(tallies)

    def _sample(self, prompts: Sequence[Prompt], scoring: Round, progress: Progress) -> list[Group]:
        size, trajectories = self.group_size, dict[int, Trajectory]()
        requests = [
            Request(prompt.tokens, self.sampling, (*self.seed, prompt.serial, member), prompt.media)
            for prompt in prompts
            for member in range(size)
        ]

        def finished(index: int, completion: Completion) -> None:
            trajectories[index] = single_turn(prompts[index // size], completion)
            scoring.offer([(prompts[index // size], trajectories[index])])

        self.engine.sample(requests, progress, finished)
        return [Group(p, [trajectories[at * size + member] for member in range(size)]) for at, p in enumerate(prompts)]


def single_turn(prompt: Prompt, completion: Completion) -> Trajectory:
    opening = prompt.row["prompt"]
    messages = [{"role": "user", "content": opening}] if isinstance(opening, str) else opening
    return Trajectory(
        [Transcript.of(prompt.tokens, completion.tokens, completion.logprobs, prompt.media)],
        [*messages, {"role": "assistant", "content": completion.text}],
        completion.text,
        completion.finish,
        completion.entropy,
        completion.version,
    )


def _with_media(trajectories: list[Trajectory], media: Media | None) -> list[Trajectory]:
    """Images stay behind when trajectories travel: every rank has its own copy of the prompt."""
    return [replace(t, transcripts=[replace(each, media=media) for each in t.transcripts]) for t in trajectories]
