"""One thing that is wrong with a run."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev

from covey.observe.metrics import UNCLOSED
from covey.observe.text import labelled, one_line
from covey.records import Group, Metrics, Trajectory

_FEWEST_STEPS, _FEWEST_GROUPS = 3, 16  # in a window, so that chance alone seldom fills it


@dataclass(frozen=True)
class RunFacts:
    """How the run was set up."""

    reward_weights: Mapping[str, float]
    pass_reward: str | None  # the reward that says whether a task is solved
    solved_at: float
    usual_gap: float | None  # the most that rounding puts between sampler and trainer; None if it is corrected for
    groups_per_step: int  # in a step
    compares: bool = True  # it learns from the differences within groups, and from nothing else
    scales_each_reward: bool = False  # each reward is standardised alone
    stops_at_eos: bool = True  # false under ignore_eos
    kl_per_sequence: bool = False
    eval_completions: int = 0  # completions in an evaluation


@dataclass(frozen=True)
class Batch:
    """What a step's metrics leave out."""

    groups: int
    completions: int
    solved: int  # completions
    tied_solved: int  # groups whose rewards are all equal, and high enough
    tied_failed: int
    spreads: dict[str, float]  # by reward: its standard deviation within groups, summed over them
    missing: dict[str, int]  # not counting failures
    passed_over: dict[str, int]  # those of the missing in whose group the reward scored others

    @classmethod
    def of(cls, groups: Sequence[Group], setting: RunFacts) -> "Batch":
        def scores(group: Group, name: str | None) -> list[float]:
            return [value for each in group.trajectories if (value := each.rewards.get(name or "")) is not None]

        def skipped(group: Group, name: str) -> int:
            return sum(each.rewards.get(name) is None and not each.failed_on(name) for each in group.trajectories)

        def solves(each: Trajectory) -> bool:
            value = each.rewards.get(setting.pass_reward or "")
            return value is not None and value >= setting.solved_at and not each.has_failed(setting.reward_weights)

        solved = [sum(map(solves, group.trajectories)) for group in groups]
        tied = [
            bool(count)
            for group, count in zip(groups, solved, strict=True)
            if not group.has_signal(setting.reward_weights)
        ]
        size = sum(len(group.trajectories) for group in groups)
        spreads = {name: sum(pstdev(scores(group, name) or [0]) for group in groups) for name in setting.reward_weights}
        missing = {name: sum(skipped(group, name) for group in groups) for name in setting.reward_weights}
        passed_over = {
            name: sum(skipped(group, name) for group in groups if scores(group, name))
            for name in setting.reward_weights
        }
        return cls(len(groups), size, sum(solved), sum(tied), len(tied) - sum(tied), spreads, missing, passed_over)


@dataclass
class RunHistory:
    setting: RunFacts
    steps: list[Metrics] = field(default_factory=list)  # those that sampled
    evaluations: list[tuple[Metrics, int]] = field(default_factory=list)  # each with the number of steps before it
    groups: Sequence[Group] = ()  # the latest step's
    batches: deque[Batch] = field(default_factory=deque)  # of the latest window, since this process began
    varied: set[str] = field(default_factory=set)  # the rewards that have ever differed within a group
    has_had_signal: bool = False

    def add(self, line: Metrics, groups: Sequence[Group] = ()) -> None:
        if "completions/mean_length" in line and "completions/from_data" not in line:
            # Resampling keeps the groups that differ, whose reward says little of the model.
            self.steps.append(line | {"reward": line["resample/reward"]} if "resample/reward" in line else line)
            self.has_had_signal |= line.get("frac_reward_zero_std", 1) < 1
            if groups:
                self.groups = groups
                self.batches.append(batch := Batch.of(groups, self.setting))
                self.varied |= {name for name, spread in batch.spreads.items() if spread}
                if len(self.batches) > self.window:
                    self.batches.popleft()
            else:  # from before a resume, of which only the spread over all groups is known
                self.varied |= {name for name in self.setting.reward_weights if line.get(f"rewards/{name}/std")}
        if "eval_reward" in line:
            self.evaluations.append((line, len(self.steps)))

    @property
    def window(self) -> int:
        """In steps."""
        return max(_FEWEST_STEPS, -(-_FEWEST_GROUPS // self.setting.groups_per_step))

    @property
    def is_full(self) -> bool:
        return len(self.batches) == self.window

    def total(self, name: str) -> int:
        return sum(getattr(batch, name) for batch in self.batches)

    def passed_over(self, reward: str) -> int:
        """A reward that does not apply to a row skips its whole group. One that lacks a `return` skips a part."""
        return sum(batch.passed_over[reward] for batch in self.batches)

    def mean(self, metric: str, end: int | None = None) -> float | None:
        """Over the window that ends after that many steps; by default the latest."""
        end = len(self.steps) if end is None else max(end, self.window)
        values = [line[metric] for line in self.steps[max(end - self.window, 0) : end] if metric in line]
        return fmean(values) if values else None

    def change(self, metric: str) -> tuple[float, float] | None:
        """Its mean in the first window and in the latest, once those are apart."""
        first, last = self.mean(metric, 0), self.mean(metric)
        return None if first is None or last is None or len(self.steps) < 2 * self.window else (first, last)

    @property
    def unclosed(self) -> float:
        """The share of the latest window's replies that never left their reasoning."""
        return fmean([line.get(UNCLOSED, 0) for line in self.steps[-self.window :]] or [0])

    def examples(self, is_wanted: Callable[[Trajectory], bool] = lambda _: True) -> list[str]:
        """From different groups."""
        firsts = (next(filter(is_wanted, group.trajectories), None) for group in self.groups)
        return [labelled(each, 80) for each in firsts if each][:3]


@dataclass(frozen=True)
class Finding:
    kind: str  # each is told once in a run
    summary: str
    evidence: str = ""
    remedy: str = ""
    examples: Sequence[str] = ()  # of the model's text

    def __str__(self) -> str:
        shown = "".join(f"\n  example: {one_line(text, 160) or '(empty)'}" for text in self.examples)
        return " ".join(filter(None, (self.summary, self.evidence, self.remedy))) + shown
