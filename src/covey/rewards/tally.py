"""The counts and logs that scoring leaves besides the scores."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from covey.records import EPISODE_KEY, Trajectory

_SHOWN = ("failed", "timeouts", "crashes", "errors", "late")  # `failed` counts completions, and the others calls


@dataclass
class Tally:
    """What scoring leaves besides the scores. Rewards go by name, and the episode by `EPISODE_KEY`."""

    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # its completions, and each kind of fault
    examples: dict[str, tuple[str, str]] = field(default_factory=dict)  # a failure, with its traceback if it has one

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.counts.update(tally.counts)
            total.examples |= tally.examples
            for name, values in tally.logged.items():
                total.logged[name] += values
        return total

    def count(self, name: str, trajectory: Trajectory) -> None:
        """Counts a completion that the reward has seen, and its failure if it has one."""
        self.counts[name, "completions"] += 1
        if failure := trajectory.failures.get(name):
            self.counts[name, "failed"] += 1
            if failure.startswith("raised"):
                self.examples[name] = failure, trajectory.reward_notes[name]
            else:
                self.examples.setdefault(name, (failure, ""))

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {name: fmean(values) for name, values in self.logged.items()}
        for (name, kind), count in self.counts.items():
            if kind in _SHOWN:
                metrics[f"episodes/{kind}" if name == EPISODE_KEY else f"rewards/{name}/{kind}"] = count
        return metrics
