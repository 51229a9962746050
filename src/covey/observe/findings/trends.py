"""Findings about where the policy, or the time, is going."""

import math
from collections.abc import Iterator

from covey.observe.findings.base import Finding, RunHistory
from covey.rewards.replies import last_reply

_CLIPPED = "completions/clipped_ratio"
_FAR = 0.5  # nats of KL a token
_SLOWEST = {
    "sample": ("Sampling", "Lower sampling.max_tokens, raise engine.width, or sample on a server with `lag: 1`."),
    "reward": ("Scoring", "Raise reward_workers, make the reward async, or set `lag: 1` to score while training."),
    "update": ("The update", "Raise micro_batch_tokens, train an adapter (`lora`), or make fewer passes if several."),
}
_SECONDS_THAT_MATTER = 0.5  # of a step


def unclosed_reasoning(case: RunHistory) -> Iterator[Finding]:
    """Told without waiting for a window, since such a run learns little from its first step on."""
    if case.unclosed <= 0.5:
        return
    evidence = f"{case.unclosed:.0%} of the latest replies ended inside it, so they have no answer to score."
    if (case.mean(_CLIPPED) or 0) < case.unclosed / 2:
        evidence += " Most stopped there before their limit on tokens, so check sampling.stop too."
    yield Finding(
        "unclosed_reasoning",
        "Most replies never leave their reasoning.",
        evidence,
        "Raise sampling.max_tokens (for episodes also limits.tokens), set sampling.thinking_budget to close the "
        "reasoning in time, or switch thinking off with data.template_args, as in {enable_thinking: false}.",
        case.examples(lambda each: not last_reply(each).is_closed),
    )


def cut_off(case: RunHistory) -> Iterator[Finding]:
    if case.is_full and case.setting.stops_at_eos and (share := case.mean(_CLIPPED) or 0) > 0.5:
        yield Finding(
            "cut_off",
            "Most completions are cut off.",
            f"{share:.0%} of the last {case.total('completions')} reached their limit on tokens.",
            "Raise sampling.max_tokens (for episodes, limits.tokens), or add a sampling.stop string.",
            case.examples(lambda each: each.truncated),
        )


def entropy_collapse(case: RunHistory) -> Iterator[Finding]:
    """A model that has solved its task is right to be sure."""
    if not (case.is_full and case.setting.compares and (change := case.change("entropy"))):
        return
    solved, tied = case.total("solved") / case.total("completions"), case.mean("frac_reward_zero_std") or 0
    if change[1] < change[0] / 10 and solved < 0.5 <= tied:
        yield Finding(
            "entropy",
            "Entropy has collapsed: the model has stopped exploring.",
            f"It fell from {change[0]:.3g} to {change[1]:.3g} nats a token, with {solved:.0%} of completions solved.",
            "Lower optimizer.lr, or raise objective.kl or sampling.temperature.",
            case.examples(),
        )


def length_runaway(case: RunHistory) -> Iterator[Finding]:
    """Longer answers that earn more, and still end, are what reasoning looks like."""
    length, clipped, reward = map(case.change, ("completions/mean_length", _CLIPPED, "reward"))
    if not (length and clipped and length[1] >= 2 * length[0]):
        return
    if clipped[1] - clipped[0] >= 0.25 or (reward and reward[1] <= reward[0]):
        yield Finding(
            "length",
            "Length is running away.",
            f"Completions grew from {length[0]:.0f} to {length[1]:.0f} tokens, and {clipped[1]:.0%} are now cut off.",
            "Check that no reward pays for length. Add the `soft_overlong` reward, or set `recipe: dr_grpo`.",
            case.examples(),
        )


def kl_runaway(case: RunHistory) -> Iterator[Finding]:
    tokens = (case.mean("completions/mean_length") or 1) if case.setting.kl_per_sequence else 1
    if case.is_full and (kl := (case.mean("kl") or 0) / tokens) > _FAR:
        yield Finding(
            "kl",
            "KL is running away: the model is far from its reference.",
            f"It is {kl:.2f} nats a token over the last {case.window} steps.",
            "Lower optimizer.lr, or raise objective.kl.",
            case.examples(),
        )


def overfitting(case: RunHistory) -> Iterator[Finding]:
    """Each change must be over twice its standard error."""
    if len(case.evaluations) < 2 or not case.is_full or case.evaluations[-1][1] != len(case.steps):
        return
    (best, then), now = max(case.evaluations[:-1], key=lambda each: each[0]["eval_reward"]), case.evaluations[-1][0]
    before, after = case.mean("reward", then), case.mean("reward")
    if before is None or after is None:
        return
    held_out_error = math.hypot(best["eval_reward_std"], now["eval_reward_std"]) / math.sqrt(
        case.setting.eval_completions
    )
    error = math.hypot(case.mean("reward_std", then) or 0, case.mean("reward_std") or 0) / math.sqrt(
        case.total("groups")
    )
    if after - before > 2 * error and best["eval_reward"] - now["eval_reward"] > 2 * held_out_error:
        yield Finding(
            "overfitting",
            "Training reward rises while held-out reward falls.",
            f"Since step {best['step']:g}, the first went from {before:.3g} to {after:.3g}, and the second from "
            f"{best['eval_reward']:.3g} to {now['eval_reward']:.3g}.",
            "Read the completions for a way to cheat the reward. Add rows, raise objective.kl, or lower `steps`.",
            case.examples(),
        )


def disagreement(case: RunHistory) -> Iterator[Finding]:
    line, usual = case.steps[-1], case.setting.usual_gap
    gap = line.get("sync_gap" if line.get("lag") else "sampler_gap", 0)
    if usual is not None and gap > usual:
        yield Finding(
            "disagreement",
            "The sampler and the trainer disagree, which biases the gradient.",
            f"Their log-probs differ by {gap:.3g} a token, where rounding would stay under {usual:.2g}.",
            "Set objective.correction: token_truncate. Under the built-in engine, try `fast_path: false`.",
        )


def slow_phase(case: RunHistory) -> Iterator[Finding]:
    """A step that had nothing to train on, or was sampled by the user's own loop, says nothing of this."""
    lines = case.steps[-case.window :]
    if not case.is_full or not all(
        each["time/step"] >= _SECONDS_THAT_MATTER and each["tokens/trained"] and "time/sample" in each for each in lines
    ):
        return
    for phase, (title, remedy) in _SLOWEST.items():
        if min(line.get(f"time/{phase}", 0) / line["time/step"] for line in lines) >= 0.9:
            evidence = f"It took {case.mean(f'time/{phase}'):.1f} s of a step's {case.mean('time/step'):.1f} s."
            yield Finding(f"slow/{phase}", f"{title} takes nearly all the time.", evidence, remedy)
