"""Translates the objective and the optimiser."""

import math

from covey import parts
from covey.compat.reader import Keys, OptionReader, present

_LOSSES = {
    "grpo": ("clipped", "row_mean"),
    "bnpo": ("clipped", "token_mean"),
    "dapo": ("clipped", "token_mean"),
    "dr_grpo": ("clipped", "constant"),
    "luspo": ("clipped", "row_sum"),
    "cispo": ("cispo", "token_mean"),
    "sapo": ("sapo", "row_mean"),
    "fipo": ("fipo", "token_mean"),
    "real": ("real", "token_mean"),
}
_CLIP = {"epsilon": "epsilon", "epsilon_high": "epsilon_high", "delta": "delta"}
_TERM_ROLES = {
    "clipped": _CLIP,
    "cispo": {"cap": "epsilon_high"},
    "sapo": {"tau_pos": "tau_pos", "tau_neg": "tau_neg"},
    "fipo": _CLIP | {"half_life": "fipo_decay_rate"},
    "real": {"tau": "real_tau"},
}
_ESTIMATORS = {"grpo": "group", "rloo": "leave_one_out", "reinforce_plus_plus": "reinforce++"}
_SCALES = {"true": "group", "false": "none", **{name: name for name in ("group", "batch", "none", "gdpo")}}
_AGGREGATIONS = {"sum_then_normalize": False, "normalize_then_sum": True}
_ADAMW = "adamw adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit"
OPTIMIZERS = {
    **dict.fromkeys(_ADAMW.split(), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    "sgd": "sgd",
}
_SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup", "none"), "constant"),
    **dict.fromkeys(("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay"), "cosine"),
    "cosine_with_restarts": "cosine",  # of one cycle, unless num_cycles is given
    "linear": "linear",
}
_SCHEDULE_KWARGS = {
    "min_lr_rate": "min_lr_ratio",
    "min_lr_ratio": "min_lr_ratio",
    "num_stable_steps": "hold",
    "num_decay_steps": "decay",
    "decay_type": "schedule",
}
_RATIOS = {name: name for name in ("token", "sequence", "sequence_token", "average", "geometric_average")}
_CORRECTIONS = {f"{unit}_{how}": f"{unit}_{how}" for unit in ("token", "sequence") for how in ("truncate", "mask")}
_WHOLE_RUN = 0.999999999  # as a share; 1 would be one update


def objective_keys(opts: OptionReader, gdpo: bool = False) -> Keys:
    """Returns the `objective` section. `gdpo` says whether GDPO's advantage is the default."""
    use, reduction = opts.choice("loss_type", _LOSSES, _LOSSES["dapo"])
    advantage = _advantage(opts, use, gdpo)
    kl, in_reward = opts["beta"] or None, False
    if kl and advantage["use"] != "gdpo":
        in_reward = advantage["use"] != "group" if opts["kl_in_reward"] is None else opts["kl_in_reward"]
    resamples = opts["dynamic_sample"] and opts["max_resample_times"]
    return present(
        advantage=advantage,
        term=_term(opts, use),
        ratio=None if use == "real" else _ratio(opts),
        reduction=reduction,
        kl=kl,
        kl_in="reward" if in_reward else None,
        kl_times_ratio=(kl and not in_reward and opts["use_bias_correction_kl"]) or None,
        mask_truncated=opts["mask_truncated_completions"] or None,
        entropy_bonus=_entropy_bonus(opts, use, reduction),
        top_entropy=opts.given("top_entropy_quantile"),
        off_policy_mask=opts["off_policy_mask_threshold"],
        resample={"rounds": resamples} if resamples else None,
        router_loss=opts["router_aux_loss_coef"] or None,
        log_mismatch=opts["log_rollout_offpolicy_metrics"] or None,
        log_entropy=opts["log_entropy"] or None,
    )


def reference_sync_keys(opts: OptionReader, has_lora: bool, strict: bool) -> Keys:
    """Translates `objective.reference_sync`. Without a reference model it has no effect, or if `strict` is refused."""
    if opts.peek("sync_ref_model") and (has_lora or not opts.peek("beta")):
        why = "with an adapter or a beta of 0 there is no reference model to move"
        if strict:
            opts.refuse("sync_ref_model", f"{why}.")
        else:
            opts.mark_no_effect(why, "sync_ref_model")
    elif opts["sync_ref_model"]:
        return {"reference_sync": {"every": opts["ref_model_sync_steps"], "alpha": opts["ref_model_mixup_alpha"]}}
    return {}


def correction_keys(opts: OptionReader) -> Keys:
    """Translates `objective.correction`, the importance weights for the sampler's logprobs."""
    mode = opts.choice("correction_mode", _CORRECTIONS)
    return {"correction": {"mode": mode, "threshold": opts["correction_threshold"]}} if mode else {}


def vllm_correction_keys(opts: OptionReader, keys: Keys) -> Keys:
    """Translates TRL's correction, which is on by default. vLLM gives no plain logprobs under some sampling."""
    if "engine" not in keys or not opts["correction"]:
        return {}
    sampling = keys["sampling"]
    is_filtered = sampling.keys() & {"top_k", "top_p", "min_p", "repetition_penalty"} and sampling["temperature"] != 1
    if "correction" not in opts and (is_filtered or "regex" in sampling):
        opts.remarks.append("vLLM gives no plain log-probs under this sampling, so there is no correction for them.")
        return {}
    return correction_keys(opts)


def _ratio(opts: OptionReader) -> str | None:
    level: str = opts.choice("importance_sampling_level", _RATIOS, "token")
    return level if level != "token" or "importance_sampling_level" in opts else None


def _entropy_bonus(opts: OptionReader, term: str, reduction: str) -> float | None:
    """Translates `entropy_coef`. TRL takes the mean over tokens, and covey reduces the bonus as it does the loss."""
    if not (weight := opts["entropy_coef"]):
        return None
    advice = "Give its weight as --objective.entropy-bonus instead."
    if reduction in ("constant", "row_sum") or term == "real":
        opts.refuse("entropy_coef", f"covey would scale the bonus as this loss_type scales the loss. {advice}")
    elif (opts.peek("top_entropy_quantile") or 1) < 1:
        opts.refuse("entropy_coef", f"covey's bonus is on all tokens, whatever top_entropy_quantile is. {advice}")
    elif reduction == "row_mean":
        opts.remarks.append("The entropy bonus weighs every completion the same, as this loss does.")
    return float(weight)


def _advantage(opts: OptionReader, term: str, gdpo: bool) -> Keys:
    use = opts.choice("advantage_estimator", _ESTIMATORS, "group")
    if term == "real":
        opts.mark_no_effect("loss_type real scales no reward", "scale_rewards")
        return {"use": use, "scale": "none"}
    if opts.choice("multi_objective_aggregation", _AGGREGATIONS, gdpo):
        return {"use": "gdpo"}
    if (scale := opts.choice("scale_rewards", _SCALES)) != "gdpo":
        return present(use=use, scale=scale)
    if use != "group":
        opts.refuse("advantage_estimator", "scale_rewards gdpo replaces the estimator. Leave one of them out.")
    return {"use": "gdpo"}


def _term(opts: OptionReader, use: str) -> Keys:
    term = present(use=use, **{key: opts[role] for key, role in _TERM_ROLES[use].items()})
    if use == "fipo":
        term |= {"clip_range": opts["fipo_clip_range"] or None, "safety_threshold": opts["fipo_safety_threshold"]}
        term |= {"clip_high_only": opts["fipo_clip_high_only"]} if term["clip_range"] else {}
    return term


def optimizer_keys(opts: OptionReader, lr: float | None = None, warmup: float | None = None) -> Keys:
    """Returns the `optimizer` section. `lr` and `warmup` are defaults that depend on other options."""
    name = opts.choice("optim", OPTIMIZERS, "adamw")
    lr = lr if opts["learning_rate"] is None else opts["learning_rate"]
    keys = present(name=name, lr=lr, schedule=opts.choice("lr_scheduler_type", _SCHEDULES, "constant"))
    always_warms = opts.name("lr_scheduler_type").endswith("decay_style")  # Megatron's and Fast-LLM's
    if str(opts.peek("lr_scheduler_type")).lower() == "constant" and not always_warms:
        opts.mark_no_effect("the schedule `constant` has no warm-up", "warmup_steps", "warmup_ratio")
    else:
        asked = opts["warmup_steps"] or min(opts["warmup_ratio"] or 0, _WHOLE_RUN)
        keys |= present(warmup=asked or (None if "warmup_steps" in opts or "warmup_ratio" in opts else warmup))
    if keys["schedule"] != "constant":
        keys |= _schedule(opts, lr)
        keys |= _early_decay(opts, keys.get("warmup", 0))
    if name == "adamw":
        keys |= _precision(opts)
    keys |= present(weight_decay=opts["weight_decay"]) | {"max_grad_norm": opts["max_grad_norm"] or None}
    betas = [opts["adam_beta1"], opts["adam_beta2"]] if name != "sgd" else []
    return keys | (present(betas=betas, eps=opts["adam_epsilon"]) if any(betas) else {})


def _schedule(opts: OptionReader, lr: float | None) -> Keys:
    arguments = dict(opts["lr_scheduler_kwargs"] or {})
    floor = parts.build(float, arguments.pop("min_lr", None) or opts["min_lr"] or 0, "min_lr")
    keys = present(min_lr_ratio=opts["min_lr_ratio"] or (floor / lr if floor and lr else None))
    cycles = 1 if opts.peek("lr_scheduler_type") == "cosine_with_restarts" else 0.5
    defaults = {"num_cycles": cycles, "warmup_type": "linear"}
    for name, value in arguments.items():
        if name in _SCHEDULE_KWARGS:
            keys[_SCHEDULE_KWARGS[name]] = value
        elif defaults.get(name) != value:
            known = ", ".join(_SCHEDULE_KWARGS)
            opts.refuse_key("lr_scheduler_kwargs", name, f"covey has no {name} of {value}. It takes {known}, min_lr.")
    return keys


def _early_decay(opts: OptionReader, warmup: float) -> Keys:
    """Translates a decay that ends before the run does: at a number of updates, or at a share of `max_steps`."""
    total = opts.peek("max_steps")
    if end := opts["decay_end"]:
        warmup = int(warmup * end) if warmup < 1 else warmup  # Megatron's share is of the decay
    elif not (opts.peek("min_lr_ratio") and opts.peek("lr_scheduler_type") == "cosine" and opts["decay_end_ratio"]):
        return {}
    elif total:
        end, warmup = int(total * opts["decay_end_ratio"]), math.ceil(warmup * total) if warmup < 1 else warmup
    else:
        opts.refuse("decay_end_ratio", "it needs max_steps.")
        return {}
    return {"warmup": warmup, "hold": 0, "decay": max(int(end - warmup), 1)}


def _precision(opts: OptionReader) -> Keys:
    """Translates the dtypes of gradients and moments, which covey holds all in 32 bits or all in 16."""
    is_full = any(each in ("fp32", "float32") for each in opts.every("optimizer_dtype"))
    return {"precision": "float32"} if is_full else {}
