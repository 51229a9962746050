"""The optimiser and its schedule."""

from typing import Any

from covey import parts
from covey.compat.reader import OptionReader, present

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


def objective(sheet: OptionReader, gdpo: bool = False) -> dict[str, Any]:
    use, reduction = sheet.choice("loss_type", _LOSSES, _LOSSES["dapo"])
    advantage = _advantage(sheet, use, gdpo)
    kl, in_reward = sheet["beta"] or None, False
    if kl and advantage["use"] != "gdpo":
        in_reward = advantage["use"] != "group" if sheet["kl_in_reward"] is None else sheet["kl_in_reward"]
    resamples = sheet["dynamic_sample"] and sheet["max_resample_times"]
    return present(
        advantage=advantage,
        term=_term(sheet, use),
        ratio=None if use == "real" else sheet.given("importance_sampling_level"),
        reduction=reduction,
        kl=kl,
        kl_in="reward" if in_reward else None,
        kl_times_ratio=(kl and not in_reward and sheet["use_bias_correction_kl"]) or None,
        mask_truncated=sheet["mask_truncated_completions"] or None,
        top_entropy=sheet.given("top_entropy_quantile"),
        off_policy_mask=sheet["off_policy_mask_threshold"],
        resample={"rounds": resamples} if resamples else None,
        router_loss=sheet["router_aux_loss_coef"] or None,
        log_mismatch=sheet["log_rollout_offpolicy_metrics"] or None,
        log_entropy=sheet["log_entropy"] or None,
    )


def reference_sync(sheet: OptionReader, is_adapted: bool, insists: bool) -> dict[str, Any]:
    """Where there is no separate reference, a peer that `insists` refuses the option and the others pass over it."""
    if sheet.peek("sync_ref_model") and (is_adapted or not sheet.peek("beta")):
        why = "with an adapter or a beta of 0 there is no reference model to move"
        sheet.refuse("sync_ref_model", f"{why}.") if insists else sheet.mark_no_effect(why, "sync_ref_model")
    elif sheet["sync_ref_model"]:
        return {"reference_sync": {"every": sheet["ref_model_sync_steps"], "alpha": sheet["ref_model_mixup_alpha"]}}
    return {}


def correction(sheet: OptionReader) -> dict[str, Any]:
    mode = sheet["correction_mode"]
    return {"correction": {"mode": mode, "threshold": sheet["correction_threshold"]}} if mode else {}


def correction_for_vllm(sheet: OptionReader, keys: dict[str, Any]) -> dict[str, Any]:
    """TRL's, which is on by default. vLLM has no log-probs to correct by under a grammar, or under hot filters."""
    if "engine" not in keys or not sheet["correction"]:
        return {}
    sampling = keys["sampling"]
    is_filtered = sampling.keys() & {"top_k", "top_p", "min_p", "repetition_penalty"} and sampling["temperature"] != 1
    if "correction" not in sheet and (is_filtered or "regex" in sampling):
        sheet.remarks.append("vLLM gives no plain log-probs under this sampling, so there is no correction for them.")
        return {}
    return correction(sheet)


def _advantage(sheet: OptionReader, term: str, gdpo: bool) -> dict[str, Any]:
    use = sheet.choice("advantage_estimator", _ESTIMATORS, "group")
    if term == "real":
        sheet.mark_no_effect("loss_type real scales no reward", "scale_rewards")
        return {"use": use, "scale": "none"}
    if sheet.choice("multi_objective_aggregation", _AGGREGATIONS, gdpo):
        return {"use": "gdpo"}
    if (scale := sheet.choice("scale_rewards", _SCALES)) != "gdpo":
        return present(use=use, scale=scale)
    if use != "group":
        sheet.refuse("advantage_estimator", "scale_rewards gdpo replaces the estimator. Leave one of them out.")
    return {"use": "gdpo"}


def _term(sheet: OptionReader, use: str) -> dict[str, Any]:
    term = present(use=use, **{key: sheet[role] for key, role in _TERM_ROLES[use].items()})
    if use == "fipo":
        term |= {"clip_range": sheet["fipo_clip_range"] or None, "safety_threshold": sheet["fipo_safety_threshold"]}
        term |= {"clip_high_only": sheet["fipo_clip_high_only"]} if term["clip_range"] else {}
    return term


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
_SHAPE = {
    "min_lr_rate": "min_lr_ratio",
    "min_lr_ratio": "min_lr_ratio",
    "num_stable_steps": "hold",
    "num_decay_steps": "decay",
    "decay_type": "schedule",
}
_ALL_OF_THE_RUN = 0.999999999  # as a share; 1 would be one update
_USUAL = {"num_cycles": 0.5, "warmup_type": "linear"}


def optimizer(sheet: OptionReader, lr: float | None = None, warmup: float | None = None) -> dict[str, Any]:
    """`lr` and `warmup` are defaults that depend on other options."""
    name = sheet.choice("optim", OPTIMIZERS, "adamw")
    lr = lr if sheet["learning_rate"] is None else sheet["learning_rate"]
    keys = present(name=name, lr=lr, schedule=sheet.choice("lr_scheduler_type", _SCHEDULES, "constant"))
    always_warms = sheet.name("lr_scheduler_type").endswith("decay_style")  # Megatron's and Fast-LLM's
    if str(sheet.peek("lr_scheduler_type")).lower() == "constant" and not always_warms:
        sheet.mark_no_effect("the schedule `constant` has no warm-up", "warmup_steps", "warmup_ratio")
    else:
        asked = sheet["warmup_steps"] or min(sheet["warmup_ratio"] or 0, _ALL_OF_THE_RUN)
        keys |= present(warmup=asked or (None if "warmup_steps" in sheet or "warmup_ratio" in sheet else warmup))
    if keys["schedule"] != "constant":
        keys |= _shape(sheet, lr)
    keys |= present(weight_decay=sheet["weight_decay"]) | {"max_grad_norm": sheet["max_grad_norm"] or None}
    betas = [sheet["adam_beta1"], sheet["adam_beta2"]] if name != "sgd" else []
    return keys | (present(betas=betas, eps=sheet["adam_epsilon"]) if any(betas) else {})


def _shape(sheet: OptionReader, lr: float | None) -> dict[str, Any]:
    arguments = dict(sheet["lr_scheduler_kwargs"] or {})
    floor = parts.build(float, arguments.pop("min_lr", None) or sheet["min_lr"] or 0, "min_lr")
    keys = present(min_lr_ratio=sheet["min_lr_ratio"] or (floor / lr if floor and lr else None))
    usual = _USUAL | ({"num_cycles": 1} if sheet.peek("lr_scheduler_type") == "cosine_with_restarts" else {})
    for name, value in arguments.items():
        if name in _SHAPE:
            keys[_SHAPE[name]] = value
        elif usual.get(name) != value:
            sheet.refuse(
                "lr_scheduler_kwargs", f"covey has no {name} of {value}. It takes {', '.join(_SHAPE)}, min_lr."
            )
    return keys
