"""Making sure that samples come from the trainer's weights, and can be trained on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from covey.engines.base import Engine, Request, Sampling
from covey.errors import SamplerError
from covey.objectives.objective import Objective
from covey.parallel.ranks import Ranks
from covey.records import Group, Prompt, Transcript

_EACH, _TOKENS = 8, 16
_ANY = (0,)  # a prompt for episodes that write their own

# For each replica of the engine, the tokens and log-probs of a few completions.
Drawn = list[list[tuple[list[int], list[float]]]]


def check_gap(name: str, gap: float, limit: float | None) -> None:
    if limit is not None and not gap <= limit:
        raise SamplerError(
            f"The sampler is stale or is another model: {name} is {gap:.3g}, over the limit of {limit:g}, so nothing "
            "was trained on its samples. Restart a server that other runs have used, or try another engine.sync. If "
            "the difference is meant, as with quantization, raise engine.max_gap."
        )


@dataclass
class Audit:
    """After each load, the engine draws a few tokens and the trainer scores them, before its weights can move.

    They are drawn plainly, at temperature 1, where every kind of log-prob is the same. So this also holds under `lag`
    or top-k, where a batch's own log-probs prove nothing.
    """

    engine: Engine
    score: Callable[[Sequence[Transcript]], list[list[float]]]
    ranks: Ranks
    gap: float | None = None  # the latest
    _passed: int | None = None

    def draw(self, prompt: Prompt, version: int, room: int) -> Drawn:
        if version == self._passed or (self.engine.is_remote and not self.ranks.is_first):
            return []
        sampling, replicas = Sampling(max_tokens=min(_TOKENS, room), ignore_eos=True), range(self.engine.replicas)
        keys = [(version, replica, member) for replica in replicas for member in range(_EACH)]
        answers = self.engine.sample([Request(prompt.tokens or _ANY, sampling, key, prompt.media) for key in keys])
        return [[(each.tokens, each.logprobs) for each in answers[at * _EACH :][:_EACH]] for at in replicas]

    def check(self, prompt: Prompt, version: int, drawn: Drawn) -> None:
        """`drawn` is that of all ranks."""
        gaps = []
        for replica in drawn:
            ours = self.score([Transcript.of(prompt.tokens or _ANY, *each, prompt.media) for each in replica])
            pairs = [
                pair for (_, theirs), row in zip(replica, ours, strict=True) for pair in zip(theirs, row, strict=True)
            ]
            gaps.append(fmean(min(abs(a - b), 1.0) for a, b in pairs))  # rounding can flip an expert for one token
        if gaps:
            self.gap = max(gaps)
            check_gap(
                f"after step {version}, the gap between its log-probs and the trainer's", self.gap, self.engine.max_gap
            )
            self._passed = version


def age(groups: list[Group], done: int) -> int:
    """Of the oldest sample, in steps."""
    return done - min((t.version for group in groups for t in group.trajectories if t.transcripts), default=done)


def check_logprobs(groups: list[Group], objective: Objective) -> None:
    """The run's own sampling was checked at the start, but an episode can ask for another."""
    sampled = (t for group in groups for t in group.trajectories if not t.is_given)
    values = (x for t in sampled for each in t.transcripts for x in each.logprobs)
    if (objective.old_logprobs == "sampler" or objective.correction) and any(map(math.isnan, values)):
        raise SamplerError(
            "`lag` and corrections need the sampler's log-probs, which vLLM does not give for a request with its own "
            "temperature, filters or response format. Leave those out of the episode's requests."
        )
