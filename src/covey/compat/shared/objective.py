"""The loss and the advantages."""

from typing import Any

from covey.compat.sheet import Sheet, present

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


def objective(sheet: Sheet, gdpo: bool = False) -> dict[str, Any]:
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


def reference_sync(sheet: Sheet, is_adapted: bool, insists: bool) -> dict[str, Any]:
    """Where there is no separate reference, a peer that `insists` refuses the option and the others pass over it."""
    if sheet.peek("sync_ref_model") and (is_adapted or not sheet.peek("beta")):
        why = "with an adapter or a beta of 0 there is no reference model to move"
        sheet.refuse("sync_ref_model", f"{why}.") if insists else sheet.excuse(why, "sync_ref_model")
    elif sheet["sync_ref_model"]:
        return {"reference_sync": {"every": sheet["ref_model_sync_steps"], "alpha": sheet["ref_model_mixup_alpha"]}}
    return {}


def correction(sheet: Sheet) -> dict[str, Any]:
    mode = sheet["correction_mode"]
    return {"correction": {"mode": mode, "threshold": sheet["correction_threshold"]}} if mode else {}


def correction_for_vllm(sheet: Sheet, keys: dict[str, Any]) -> dict[str, Any]:
    """TRL's, which is on by default. vLLM has no log-probs to correct by under a grammar, or under hot filters."""
    if "engine" not in keys or not sheet["correction"]:
        return {}
    sampling = keys["sampling"]
    is_filtered = sampling.keys() & {"top_k", "top_p", "min_p", "repetition_penalty"} and sampling["temperature"] != 1
    if "correction" not in sheet and (is_filtered or "regex" in sampling):
        sheet.remarks.append("vLLM gives no plain log-probs under this sampling, so there is no correction for them.")
        return {}
    return correction(sheet)


def _advantage(sheet: Sheet, term: str, gdpo: bool) -> dict[str, Any]:
    use = sheet.choice("advantage_estimator", _ESTIMATORS, "group")
    if term == "real":
        sheet.excuse("loss_type real scales no reward", "scale_rewards")
        return {"use": use, "scale": "none"}
    if sheet.choice("multi_objective_aggregation", _AGGREGATIONS, gdpo):
        return {"use": "gdpo"}
    if (scale := sheet.choice("scale_rewards", _SCALES)) != "gdpo":
        return present(use=use, scale=scale)
    if use != "group":
        sheet.refuse("advantage_estimator", "scale_rewards gdpo replaces the estimator. Leave one of them out.")
    return {"use": "gdpo"}


def _term(sheet: Sheet, use: str) -> dict[str, Any]:
    term = present(use=use, **{key: sheet[role] for key, role in _TERM_ROLES[use].items()})
    if use == "fipo":
        term |= {"clip_range": sheet["fipo_clip_range"] or None, "safety_threshold": sheet["fipo_safety_threshold"]}
        term |= {"clip_high_only": sheet["fipo_clip_high_only"]} if term["clip_range"] else {}
    return term
