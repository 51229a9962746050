"""Findings about what the rewards can teach."""

from collections.abc import Iterator

from covey.observe.findings.base import Finding, RunHistory

_DROWNING = 10  # times the spread of another reward
_PENALTIES = ("soft_overlong", "repetition")  # built in, and 0 while all is well
_TOO_EASY, _OTHER_DECIDES = "Use harder rows.", " If another reward says what is solved, name it in eval_pass.reward."
_TOO_HARD = (
    "Check the reward on these examples. Then try easier rows, partial credit, a larger group_size or `demonstrations`."
)
_RETURN_ZERO = "If a bad answer should count against the model, return 0 for it and not None."


def no_signal(case: RunHistory) -> Iterator[Finding]:
    """One step of ties is chance in a run that has had signal, so then a whole window is needed."""
    groups, solved, failed = map(case.total, ("groups", "tied_solved", "tied_failed"))
    is_tied = groups > 1 and solved + failed == groups and (case.is_full or not case.has_had_signal)
    if not (case.setting.compares and is_tied and "reward" in case.steps[-1]):
        return
    setting, is_easy = case.setting, solved > failed
    evidence = (
        f"Of the last {groups} groups, {failed / groups:.0%} all failed and {solved / groups:.0%} all solved the task, "
        f"going by a reward '{setting.pass_reward}' of at least {setting.solved_at:g}."
    )
    remedy = _TOO_EASY + _OTHER_DECIDES * (len(setting.reward_weights) > 1) if is_easy else _TOO_HARD
    if name := next(
        (name for name, weight in setting.reward_weights.items() if weight and case.passed_over(name)), None
    ):
        evidence += (
            f" But '{name}' gave no score to {case.passed_over(name)} completion(s) beside those that it scored."
        )
        remedy = f"{_RETURN_ZERO} Otherwise: {remedy}"
    yield Finding(
        ("all_solved" if is_easy else "all_failed") + "/later" * case.has_had_signal,
        "No group has signal: within each, all completions got the same reward, so nothing is learnt.",
        evidence,
        remedy,
        case.examples(),
    )


def constant(case: RunHistory) -> Iterator[Finding]:
    """One that has varied and then settles has been learnt."""
    setting = case.setting
    if not (setting.compares and case.is_full and case.has_had_signal):
        return
    for name in (name for name, weight in setting.reward_weights.items() if weight and name not in case.varied):
        mean = case.mean(f"rewards/{name}/mean")
        if mean is not None and (mean or name not in _PENALTIES):
            yield Finding(
                f"{'never_earned' if name == setting.pass_reward and not mean else 'constant'}/{name}",
                f"The reward '{name}' is constant, so it teaches nothing.",
                f"It has not differed within any group in {len(case.steps)} steps; its mean is {mean:.3g}.",
                "Unless it is a guard that is always met, check it on these examples, or give it partial credit.",
                case.examples(),
            )


def missing(case: RunHistory) -> Iterator[Finding]:
    """Several rewards may each apply to their own share of the rows."""
    names = [name for name, weight in case.setting.reward_weights.items() if weight]
    shares = {name: sum(batch.missing[name] for batch in case.batches) / case.total("completions") for name in names}
    partly = [share for share in shares.values() if 0 < share < 1]
    are_shared_out = sum(1 - share for share in partly) > 0.9 and len(partly) > 1
    for name, share in shares.items():
        is_clear = case.is_full or (case.has_had_signal and case.passed_over(name) > case.total("completions") / 4)
        if is_clear and (share == 1 or (share > 0.5 and not are_shared_out)):
            yield Finding(
                f"missing/{name}",
                f"The reward '{name}' is mostly missing.",
                f"It gave no score to {share:.0%} of the last {case.total('completions')} completions.",
                f"{_RETURN_ZERO} Check its columns too.",
                case.examples(),
            )


def drowning(case: RunHistory) -> Iterator[Finding]:
    if not (case.is_full and case.setting.compares) or case.setting.scales_each_reward:
        return
    weights, groups = case.setting.reward_weights, case.total("groups")
    # A reward that differs only now and then is judged by the steps in which it does.
    spreads = {
        name: abs(weights[name]) * max(batch.spreads[name] / batch.groups for batch in case.batches) for name in weights
    }
    loud = max(spreads, key=spreads.__getitem__, default="")
    others = {name: spread for name, spread in spreads.items() if name != loud and spread}
    if others and spreads[loud] >= _DROWNING * max(others.values()):
        yield Finding(
            f"drowning/{loud}",
            f"The reward '{loud}' drowns the others.",
            f"In the last {groups} groups its weighted spread reached {spreads[loud]:.3g}, and theirs "
            f"{', '.join(f'{spread:.3g} ({name})' for name, spread in others.items())}.",
            "Unless they are only meant to break ties, lower its `weight`, or set `recipe: gdpo`.",
        )
