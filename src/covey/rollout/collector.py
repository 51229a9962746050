"""Sampling a group of trajectories for each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.engines.base import Completion, Engine, Progress, Request, Sampling
from covey.records import Group, Prompt, Trajectory, Transcript
from covey.rewards.calling import Panel


@dataclass(frozen=True)
class Collector:
    engine: Engine
    panel: Panel
    sampling: Sampling
    group_size: int
    seed: tuple[int, ...]

    def sample(self, prompts: Sequence[Prompt], progress: Progress | None = None) -> list[Group]:
        members = range(self.group_size)
        requests = [
            Request(prompt.tokens, self.sampling, (*self.seed, prompt.serial, member), prompt.media)
            for prompt in prompts
            for member in members
        ]
        completions = iter(self.engine.sample(requests, progress))
        return [Group(prompt, [single_turn(prompt, next(completions)) for _ in members]) for prompt in prompts]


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
