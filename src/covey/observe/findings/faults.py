"""Findings about what went wrong in one step."""

from collections.abc import Iterator

from covey.observe.findings.finding import Finding
from covey.records import Metrics

_FAULTS = {
    "timeouts": "passed reward_timeout, and were stopped and counted as missing",
    "crashes": "crashed their worker, and were counted as missing",
    "errors": "raised, and were counted as missing",
    "late": "passed reward_timeout, but cannot be stopped in the trainer's process",
}


def reward_faults(metrics: Metrics) -> dict[str, str]:
    found = {}
    for key, count in metrics.items():
        name, _, kind = key.removeprefix("eval_").removeprefix("rewards/").rpartition("/")
        if kind in _FAULTS and "rewards/" in key:
            found[key] = f"{count:g} call(s) of the reward '{name}' {_FAULTS[kind]}."
    return found


def faults(line: Metrics) -> Iterator[Finding]:
    for key, text in reward_faults(line).items():
        yield Finding(key, text, remedy="Later ones are only counted.")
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
    """Groups that tie are judged over several steps, elsewhere."""
    if line.get("ratio_stopped") == 1:
        return "ratio", "the mean ratio was over objective.ratio_stop in every update.", "Lower optimizer.lr."
    if line.get("episodes/sequences") == 0:
        return "idle", "no episode sampled from the policy.", "Does the agent use policy.chat or policy.base_url?"
    if line.get("tokens/trained") != 0:
        return None
    if "reward" not in line and "frac_reward_zero_std" in line:
        return "missing", "every reward was missing.", "Does the reward lack a `return`?"
    if line.get("frac_reward_zero_std", 0) < 1 and line.get("completions/clipped_ratio"):
        return "masked", "the completions that mattered were truncated and are masked.", "Raise sampling.max_tokens."
    return None
