"""Sampling and scoring a group of trajectories for each prompt."""

import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from covey.data.started import with_reply
from covey.data.template import Template
from covey.engines.base import Completion, Engine, Progress, Request, Sampling
from covey.engines.draft import Vocabulary
from covey.errors import InputError
from covey.parallel.failures import raise_on_all
from covey.parallel.ranks import Ranks
from covey.records import Group, Prompt, Trajectory
from covey.rewards.calling import Panel, Round, Tally
from covey.rollout.audit import Audit, Drawn
from covey.rollout.episodes.stage import Stage
from covey.rollout.lanes import Lanes
from covey.rollout.parsing import parse_sampled

Phases = Callable[[str], AbstractContextManager[Progress]]
Scored = tuple[list[Group], Tally]


@dataclass(frozen=True)
class Pending:
    """A batch on its way. Each rank works on its share of the prompts."""

    prompts: Sequence[Prompt]
    mine: list[int]
    lanes: Lanes
    sampled: Future[list[Group]]
    scored: Future[Tally]


def _untimed(name: str) -> AbstractContextManager[Progress]:
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class Collector:
    engine: Engine
    panel: Panel
    sampling: Sampling
    group_size: int
    seed: tuple[int, ...]
    template: Template
    vocabulary: Vocabulary
    ranks: Ranks = field(default_factory=Ranks)
    ready: Callable[[], AbstractContextManager[None]] = nullcontext  # makes room for sampling, and gathers the weights
    audit: Audit | None = None
    stage: Stage | None = None  # None: each attempt is a single turn

    def collect(self, prompts: Sequence[Prompt], step: int, version: int, phase: Phases = _untimed) -> Scored:
        return self.finish(self.begin(prompts, step, version, phase, Lanes()), phase)

    def begin(self, prompts: Sequence[Prompt], step: int, version: int, phase: Phases, lanes: Lanes) -> Pending:
        """Samples from the trainer's present weights, which have been through `version` steps."""
        mine = self.ranks.mine([len(prompt.tokens) + self.group_size * self.sampling.max_tokens for prompt in prompts])
        scoring = Round(self.panel, step)
        with phase("sample") as progress:
            lanes.sampling.wait(progress)
            with self.ready():
                with phase("sync") if self.audit else nullcontext():
                    drawn = self.load(prompts[0], version)
                sampled = lanes.sampling.start(partial(self._sample, [prompts[i] for i in mine], scoring), progress)
                self.ranks.together(self.engine.rest)
            if self.audit:
                with phase("sync"):
                    self.audit.check(prompts[0], version, drawn)
        with phase("reward") as progress:
            scored = lanes.scoring.start(lambda waiting: scoring.finish(sampled.result(), waiting), progress)
        return Pending(prompts, mine, lanes, sampled, scored)

    def finish(self, pending: Pending, phase: Phases = _untimed) -> Scored:
        """All ranks end up with every group."""
        with phase("sample") as progress:
            pending.lanes.sampling.wait(progress, pending.sampled)
        with phase("reward") as progress:
            pending.lanes.scoring.wait(progress, pending.scored)
        raise_on_all(self.ranks, pending.scored.exception())
        prompts, groups = pending.prompts, zip(pending.mine, pending.sampled.result(), strict=True)
        done = {index: with_media(group.trajectories, None) for index, group in groups}
        checksum = zlib.crc32(repr([prompt.tokens for prompt in prompts]).encode()) if self.ranks.size > 1 else 0
        shares, tallies, checksums = zip(*self.ranks.gather((done, pending.scored.result(), checksum)), strict=True)
        if len(set(checksums)) > 1:
            raise InputError("The processes drew different prompts. `data` must give each the same rows, in one order.")
        done = {index: trajectories for share in shares for index, trajectories in share.items()}
        return [Group(p, with_media(done[index], p)) for index, p in enumerate(prompts)], Tally.sum(tallies)

    def load(self, prompt: Prompt, version: int) -> Drawn:
        self.ranks.together(lambda: self.engine.load(version))
        if (audit := self.audit) is None:
            return []
        drawn = self.ranks.together(lambda: audit.draw(prompt, version, self.sampling.max_tokens))
        return [replica for of_rank in drawn for replica in of_rank]

    def _sample(self, prompts: Sequence[Prompt], scoring: Round, progress: Progress) -> list[Group]:
        size, trajectories = self.group_size, dict[int, Trajectory]()
        attempts = [(prompt, (*self.seed, prompt.serial, member)) for prompt in prompts for member in range(size)]

        def finished(index: int, trajectory: Trajectory) -> None:
            trajectories[index] = trajectory
            scoring.offer([(prompts[index // size], trajectory)])

        if self.stage:
            self.stage.play(self.engine, self.sampling, attempts, progress, finished)
        else:
            requests = [Request(prompt.tokens, self.sampling, key, prompt.media) for prompt, key in attempts]
            self.engine.sample(
                requests, progress, lambda at, done: finished(at, self._single_turn(attempts[at][0], done))
            )
        groups = [
            Group(p, [trajectories[at * size + member] for member in range(size)]) for at, p in enumerate(prompts)
        ]
        for group in groups:
            if self.stage:
                self.stage.script.settle(group.trajectories)
        return groups

    def _single_turn(self, prompt: Prompt, completion: Completion) -> Trajectory:
        return Trajectory(
            [completion.transcript(prompt.tokens, prompt.media)],
            with_reply(prompt.row, prompt.messages, {"role": "assistant", "content": completion.text}),
            completion.text,
            completion.finish,
            completion.entropy,
            completion.version,
            forced=len(completion.forced),
            reply=parse_sampled(
                self.template, self.vocabulary, prompt.tokens, completion.tokens, self.sampling, row=prompt.row
            ),
        )


def with_media(trajectories: list[Trajectory], prompt: Prompt | None) -> list[Trajectory]:
    """Images stay behind when trajectories travel: every rank has its own copy of the prompt."""
    media = prompt.media_of if prompt else lambda _: None
    return [
        replace(t, transcripts=[replace(each, media=media(each.tokens)) for each in t.transcripts])
        for t in trajectories
    ]
