"""Turns a run's metrics into curves, thins them for the charts, and judges from them whether it is learning."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal

from covey.observe.logs import Line

POINTS = 300  # in a chart
_LEAST_STEPS = 6
_CLEAR = 2.5  # standard errors
_CLEAR_OF_PEAK = 5.0  # the best of many windows is high by luck alone
_GOALS = {"reward": ("Reward", 1), "teacher_kl": ("KL to the teacher", -1), "loss": ("Loss", -1)}


@dataclass
class Curve:
    """One metric's values over the steps."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # NaN where the metric was logged but was not a number

    def finite(self) -> list[float]:
        """Returns the values without NaN and infinity."""
        return list(filter(math.isfinite, self.values))

    def thinned(self) -> dict[str, Any]:
        """Returns at most `POINTS` points, each the mean of `width` values, with their range to keep spikes."""
        width = math.ceil(len(self.steps) / POINTS)
        if width == 1:
            return {"width": 1, "steps": self.steps, "mean": list(map(rounded, self.values))}
        starts = range(0, len(self.steps), width)
        spans = [list(filter(math.isfinite, self.values[start : start + width])) or [math.nan] for start in starts]
        return {
            "width": width,
            "steps": [self.steps[start : start + width][-1] for start in starts],
            "mean": [rounded(sum(span) / len(span)) for span in spans],
            "low": [rounded(min(span)) for span in spans],
            "high": [rounded(max(span)) for span in spans],
        }


def build_curves(lines: Iterable[Line]) -> dict[str, Curve]:
    """Builds a curve for each metric from the lines of `metrics.jsonl`."""
    found: defaultdict[str, Curve] = defaultdict(Curve)
    for line in lines:
        if "resample/reward" in line:  # the groups that are kept are those that differ, which says little of the model
            line["resample/kept_reward"], line["reward"] = line.get("reward"), line.pop("resample/reward")
        for name, value in line.items():
            curve = found[name]
            curve.steps.append(line["step"])
            curve.values.append(value if isinstance(value, (float, int)) else math.nan)
    return dict(found)


def phase_seconds(metrics: dict[str, Curve]) -> dict[str, float]:
    """Splits the run's seconds into phases that do not overlap."""
    step, sample, sync, reward, update, evaluation = (
        sum(metrics.get(f"time/{name}", Curve()).finite()) for name in "step sample sync reward update eval".split()
    )
    parts = {"sample": sample - sync, "sync": sync, "reward": reward, "update": update, "eval": evaluation}
    parts["other"] = step - sample - reward - update
    return {name: seconds for name, seconds in parts.items() if seconds > 0}


def rounded(value: object) -> float | None:
    """Rounds to four digits. Anything but a finite number becomes None, since JSON lacks NaN."""
    return float(f"{value:.4g}") if isinstance(value, (float, int)) and math.isfinite(value) else None


@dataclass(frozen=True)
class Verdict:
    """The conclusion at the top of the report."""

    tone: Literal["good", "mixed", "bad", "unknown"]
    headline: str
    evidence: str


def end_means(values: list[float]) -> tuple[float, float]:
    """Returns the means of the first and the last steps."""
    width = _window(len(values))
    return sum(values[:width]) / width, sum(values[-width:]) / width


def compute_verdict(metrics: dict[str, Curve], never_earned: Sequence[str] = ()) -> Verdict:
    """Judges a run by its reward, or without one by its KL to the teacher or its loss.

    `never_earned` names the reward that says what is solved, if that was once found stuck at 0.
    """
    finite = {name: metrics.get(name, Curve()).finite() for name in (*_GOALS, "eval_reward", "frac_reward_zero_std")}
    if finite["frac_reward_zero_std"] and not finite["reward"] and not finite["teacher_kl"]:
        return Verdict("bad", "Not learning", "No completion has had a reward.")
    goal = next((name for name in _GOALS if finite[name]), "reward")
    (label, sign), values, held_out = _GOALS[goal], finite[goal], finite["eval_reward"]
    held_out_gain = held_out[-1] - held_out[0] if held_out else 0
    if len(held_out) >= _LEAST_STEPS and abs(held_out_gain) < _CLEAR * _noise(held_out, 1):
        held_out_gain = 0
    on_held_out = f" Held-out reward went from {held_out[0]:.3g} to {held_out[-1]:.3g}." if held_out[1:] else ""
    if len(values) < _LEAST_STEPS:
        evidence = f"A trend takes {_LEAST_STEPS} measured steps, and this run has {len(values)}."
        return Verdict("unknown", "Too early to tell", evidence + on_held_out)

    width, (first, last) = _window(len(values)), end_means(values)
    evidence = f"{label} went from {first:.3g} in the first {width:,} steps to {last:.3g} in the last {width:,}."
    evidence += on_held_out
    # Higher is better. Losses fall by factors: on a plain scale, their first drop would pass for noise.
    signed = [-math.log(value) for value in values] if sign < 0 < min(values) else [sign * value for value in values]
    sums = list(accumulate(signed, initial=0.0))
    means = [(b - a) / width for a, b in zip(sums, sums[width:], strict=False)]
    noise = max(_noise(signed, width), 1e-9 * abs(means[0]))  # the floor is for rounding in the sums
    gain, lost = means[-1] - means[0], max(means) - means[-1]

    if min(lost, gain + lost) > _CLEAR_OF_PEAK * noise and lost > gain / 2:
        best = sum(values[means.index(max(means)) :][:width]) / width
        return Verdict("bad", "Learned, then got worse", f"{evidence} {label} was {best:.3g} at its best.")
    if gain < -_CLEAR * noise:
        return Verdict("bad", "Getting worse", evidence)
    if gain > _CLEAR * noise:
        if held_out_gain < 0:
            return Verdict("mixed", "Learning, but held-out reward is down", evidence)
        if stuck := [name for name in never_earned if not any(metrics.get(f"rewards/{name}/mean", Curve()).finite())]:
            return Verdict("mixed", f"Learning, but '{stuck[0]}' has always been 0", evidence)
        return Verdict("good", "Learning", evidence)
    if held_out_gain > 0:
        return Verdict("mixed", "Held-out reward is up, with no clear trend in training", evidence)
    if goal == "reward" and set(finite["frac_reward_zero_std"]) == {1} and not finite["teacher_kl"]:
        return Verdict("bad", "Not learning", f"{evidence} In every group, all completions had the same reward.")
    return Verdict("mixed", "No clear progress", f"{evidence} The change in training is within its noise.")


def _noise(values: list[float], width: int) -> float:
    """The standard error of the gap between two means of `width` values, from the differences between neighbours."""
    return math.hypot(*(b - a for a, b in pairwise(values))) / math.sqrt((len(values) - 1) * width)


def _window(count: int) -> int:
    return max(1, min(3, count // 2), count // 10)
