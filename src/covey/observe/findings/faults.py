"""Checks on a single step: rewards, episodes and tool calls that failed, and updates that trained nothing."""

from collections.abc import Iterator, Sequence

from covey.observe.findings.base import Finding
from covey.records import EPISODE_KEY, Group, Metrics

_FAULTS = {
    "timeouts": "passed reward_timeout, and were stopped",
    "crashes": "crashed their worker",
    "errors": "raised",
    "late": "passed reward_timeout, but cannot be stopped in the trainer's process",
}
_FAILED = (
    "A completion that failed never ranks above one that was scored, and counts as unsolved. Later failures are only "
    "counted; `failures` in the rollouts log has each cause."
)


def reward_faults(metrics: Metrics) -> dict[str, str]:
    """Returns a sentence for each metric that counts failed or late rewards or episodes."""
    return {finding.kind: finding.summary for finding in _failures(metrics, ())}


def _failures(line: Metrics, groups: Sequence[Group]) -> Iterator[Finding]:
    """Finds rewards and episodes that failed or ran late, each with the first cause among `groups`."""
    for key, count in line.items():
        metric = key.removeprefix("eval_")
        name, _, kind = metric.removeprefix("rewards/").rpartition("/")
        has_cause = any(f"{key.removesuffix(kind)}{other}" in line for other in ("timeouts", "crashes", "errors"))
        if metric == "episodes/failed":
            name, summary = EPISODE_KEY, f"{count:g} episode(s) failed."
        elif metric.startswith("rewards/") and kind in _FAULTS:
            summary = f"{count:g} call(s) of the reward '{name}' {_FAULTS[kind]}."
        elif metric.startswith("rewards/") and kind == "failed" and not has_cause:
            summary = f"The reward '{name}' failed on {count:g} completion(s)."
        else:
            continue
        if kind == "late":
            yield Finding(key, summary, remedy="Later ones are only counted.")
        else:
            yield Finding(key, summary, _first_cause(name, groups if key == metric else ()), _FAILED)


def _first_cause(name: str, groups: Sequence[Group]) -> str:
    for group in groups:
        for trajectory in group.trajectories:
            if name in trajectory.failures:
                return f"The first, on {group.prompt.where}: {trajectory.failures[name].rstrip('.')}."
    return ""


def step_faults(line: Metrics, groups: Sequence[Group]) -> Iterator[Finding]:
    """Finds what went wrong in the step with these metrics."""
    yield from _failures(line, groups)
    if line.get("episodes/greedy_turns"):
        yield Finding("greedy", "Turns asked for at temperature 0 have no gradient, and are not trained.")
    if line.get("episodes/errors_after_limit"):
        yield Finding("late", "An episode raised after its limit.", "rollouts.jsonl has the error, under `extras`.")
    if line.get("tools/failure_frequency") == 1:
        yield Finding("tools", "Every tool call failed.", "rollouts.jsonl has the errors, under `messages`.")
    if line.get("skipped_updates"):
        yield Finding(f"skipped/{line['step']}", "The loss or its gradient was not finite, so the update was skipped.")
    elif why := _why_untrained(line):
        yield Finding(f"untrained/{why[0]}", f"This step taught nothing: {why[1]}", remedy=why[2])


def _why_untrained(line: Metrics) -> tuple[str, str, str] | None:
    """The kind, cause and remedy if the step trained nothing. Tied groups are left to `checks.no_signal`."""
    if line.get("ratio_stopped") == 1:
        return "ratio", "the mean ratio was over objective.ratio_stop in every update.", "Lower optimizer.lr."
    if "completions/failed" in line and "reward" not in line:
        return None  # the failures are reported already
    if line.get("episodes/sequences") == 0:
        return "idle", "no episode sampled from the policy.", "Does the agent use policy.chat or policy.base_url?"
    if line.get("tokens/trained") != 0:
        return None
    if "reward" not in line and "frac_reward_zero_std" in line:
        return "missing", "every reward was missing.", "Does the reward lack a `return`?"
    if line.get("frac_reward_zero_std", 0) < 1 and line.get("completions/clipped_ratio"):
        return "masked", "the completions that mattered were truncated and are masked.", "Raise sampling.max_tokens."
    return None
