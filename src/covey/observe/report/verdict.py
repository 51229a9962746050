"""Judges whether a run is learning: by its reward, or without one by its KL to the teacher or its loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from covey.observe.report.curves import Curve

_LEAST_STEPS = 6
_CLEAR = 2.5  # standard errors
_CLEAR_OF_PEAK = 5.0  # the best of many windows is high by luck alone
_GOALS = {"reward": ("Reward", 1), "teacher_kl": ("KL to the teacher", -1), "loss": ("Loss", -1)}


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
    """Judges a run by its curves. `never_earned` names the reward that decides success, if it was found stuck at 0."""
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
