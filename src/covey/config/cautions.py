"""Warnings about settings that are valid, but may not do what the user expects."""

from collections.abc import Iterator

import torch

from covey.config.plan import Plan
from covey.data.prompts import SHUFFLE_WINDOW
from covey.data.rows import LOOKAHEAD
from covey.kernels.output_layer import bfloat16_is_fast
from covey.model.vision import Vision
from covey.objectives.objective import Objective
from covey.objectives.terms import TERMS, Cispo, Clipped
from covey.observe.outcomes import PassCriterion
from covey.rollout.conversation.recording import Limits
from covey.rollout.endpoint.address import Address


def prompt_warnings(plan: Plan) -> Iterator[str]:
    """Yields the warnings about data and sampling, which apply to training and evaluation alike."""
    run = plan.run
    for prompts in filter(None, (plan.prompts, plan.eval_prompts, plan.distillation.demonstrations)):
        if skipped := prompts.skipped:
            yield f"Skipping {len(skipped)} prompt(s) of over {prompts.limit} tokens; the first is {skipped[0]}."
        if prompts.first_cut:
            yield f"Prompts of over {prompts.limit} tokens lose their start; the first is {prompts.first_cut}."
        if prompts.rows.copies:
            yield f"Leaving out {prompts.rows.copies:,} row(s) of {prompts.rows.label} that repeat a held-out row."
        if prompts.rows.is_evaluated_on:
            yield (
                f"Every prompt of {prompts.rows.label} is evaluated on too. Unless its other columns set the task, "
                "those scores are not held-out ones."
            )
        if prompts.rows.lost:
            yield f"{prompts.rows.lost:,} of the rows that the run held out are no longer in {prompts.rows.label}."
    first = next(iter(plan.prompts)).row
    for name in plan.prompts.template.unused_switches(first):
        yield f"`{name}: false` has no effect: the model's chat template makes no use of it."
    is_text = isinstance(first["prompt"], str)
    if not is_text and plan.prompts.template.is_plain:
        yield "The model has no chat template, so turns are written as 'User: ...'. data.chat_template gives it one."
    is_raw_text = is_text and run.data.chat is None and not plan.episode_fn and "input_ids" not in first
    if is_raw_text and plan.spec.tokenizer.chat_template:
        yield "Text prompts go to the model as they are. To send them as a user's message, set data.chat: true."
    if any("\\n" in stop for stop in run.sampling.stop):
        yield 'A stop string holds a backslash and an n. For a line break, write ["\\n"] in double quotes.'
    yield from plan.engine_limits.cautions
    unused = {
        "limits": not run.has_episodes and run.limits != Limits(),
        "history": not run.has_episodes and run.history != "template",
        "endpoint": not run.episode and run.endpoint != Address(),
    }
    yield from (f"{key} has no effect without an episode." for key, is_unused in unused.items() if is_unused)
    if plan.dtype == torch.bfloat16 and not bfloat16_is_fast(plan.device):
        yield "This machine has no fast bfloat16; float32 may be several times faster."
    if run.dtype == "auto" and plan.device.type == "cuda" and plan.dtype == torch.float32:
        yield "This GPU has no bfloat16, so the run uses float32. `dtype: float16` is faster, in less memory."


def training_warnings(plan: Plan) -> Iterator[str]:
    """Yields the warnings about the objective, the optimiser, ranks and evaluation during training."""
    run, objective = plan.run, plan.run.objective
    if plan.prompts.size is None:
        order = f"shuffled {SHUFFLE_WINDOW:,} rows at a time" if run.shuffle else "taken in order"
        yield (
            f"The data is a stream: it is {order}, starts again if it ends, and only its first {LOOKAHEAD} rows have "
            "been checked."
        )
        by_epochs = [key for key in ("save_every", "eval_every") if isinstance(getattr(run, key), str)]
        yield from (f"{key} has no effect: a stream has no epochs." for key in by_epochs)
    yield from _distillation_warnings(plan)
    if run.optimizer.warmup > plan.updates:
        yield f"The run ends before optimizer.warmup does, so the learning rate never reaches {run.optimizer.lr:g}."
    if run.sampling.repetition_penalty != 1:
        yield "repetition_penalty is on, which biases the gradient."
    elif run.sampling.alters_distribution and not objective.kept_set:
        yield "top_k, top_p, min_p or a grammar is on, which biases the gradient. For a filter, see objective.kept_set."
    if run.partial_rollouts and run.sampling.is_guided:
        yield "partial_rollouts cannot pause an answer under a grammar, so a step waits for each that has begun."
    if isinstance(objective.term, Cispo) and objective.term.cap < 1:
        yield "CISPO's cap is below 1, which shrinks every gradient. It is the cap itself, not the paper's epsilon."
    if objective.kl_in != "loss" and not objective.kl:
        yield "objective.kl_in has no effect while objective.kl is 0."
    if run.parallel == "fsdp" and not plan.is_sharded:
        yield "`parallel: fsdp` has no effect on one process. Start several with torchrun."
    if why := plan.engine_limits.why_no_logprobs:
        yield f"The old log-probs come from the trainer, and there is no sampler_gap, because {why}."
    if run.offload and not run.engine.is_local:
        yield "offload has no effect when a server samples."
    elif run.offload and not plan.offloads:
        yield f"offload has no effect on {plan.device.type}, which has no memory apart from the host's."
    if (busy := run.prompts_per_step * run.context_parallel) < plan.ranks.size:
        yield f"Groups stay whole, so only {busy} of the {plan.ranks.size} processes will have work."
    if run.router_replay and not plan.distillation.student_share:
        yield "router_replay has no effect: nothing is sampled."
    if run.lora and run.lora.reference != "start" and not objective.kl:
        yield "lora.reference has no effect while objective.kl is 0."
    if run.vision != Vision() and not (plan.prompts.rows.has_images or run.has_episodes):
        yield "`vision` has no effect on training: no row has images."
    if objective.reference_sync and objective.reference_sync.every > plan.updates:
        yield f"objective.reference_sync has no effect: the run has only {plan.updates} updates."
    if run.updates_per_step * run.passes == 1 and (unused := _off_policy_keys(objective, bool(run.teacher))):
        yield (
            f"With one update per batch the ratio is always 1, so these have no effect on the gradient: "
            f"objective.{', objective.'.join(unused)}. Raise updates_per_step or passes to use them."
        )
    if plan.eval_prompts is None:
        for key in ("eval_every", "eval_sampling", "eval_group_size"):
            if getattr(run, key) != getattr(type(run), key):
                yield f"{key} has no effect without eval_data."


def _distillation_warnings(plan: Plan) -> Iterator[str]:
    run, objective = plan.run, plan.run.objective
    yield from plan.distillation.cautions
    if objective.teacher_weight != 1 and not run.teacher:
        yield "objective.teacher_weight has no effect without a teacher."
    if run.eval_pass != PassCriterion() and not run.has_rewards:
        yield "eval_pass has no effect without a reward."
    if objective.correction and not plan.distillation.student_share:
        yield "objective.correction has no effect: with a student_share of 0, nothing is sampled."
    if run.is_sft_only and (run.has_rewards or objective != Objective()):
        yield "With demonstrations.weight at 1 this is plain fine-tuning. Rewards only evaluate; `objective` is idle."
    elif run.rewards and objective.gkd:
        yield "Under gkd, rewards are logged but not trained on."
    elif run.rewards and run.group_size == 1 and objective.advantage.compares:
        yield "In groups of one, rewards are logged but not trained on, unless objective.advantage is raw."
    if run.teacher and objective.ratio in ("sequence", "geometric_average", "average"):
        yield "objective.ratio spreads the teacher's signal over each completion. `sequence_token` keeps it in place."


def _off_policy_keys(objective: Objective, has_teacher: bool) -> list[str]:
    """The objective's keys that are set, but act only once the weights differ from those that sampled."""
    if objective.old_logprobs == "sampler":
        return []
    is_builtin = type(objective.term) in TERMS.values()
    used = {
        "term": is_builtin and objective.term != Clipped() and not (objective.whole_groups or objective.gkd),
        # A shared ratio spreads a sequence's gradient evenly, which shows once its tokens are weighted unevenly.
        "ratio": objective.ratio != "token" and not (objective.needs_preview or objective.correction or has_teacher),
        "kimi_tau": objective.kimi_tau,
        "off_policy_mask": objective.off_policy_mask is not None,
        "ratio_stop": objective.ratio_stop,
    }
    return [key for key, value in used.items() if value]
