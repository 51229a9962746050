"""The vectors' options, which use each peer's own names, as covey's settings."""

from covey.compat.art.options import objective_of

_SCALES = {True: "group", False: "none"}
_ESTIMATORS = {"grpo": "group", "rloo": "leave_one_out", "reinforce_plus_plus": "reinforce++"}
_REDUCTIONS = {"grpo": "row_mean", "sapo": "row_mean", "dr_grpo": "constant"}
_TRL_NAMES = {
    "mask_truncated_completions": "overlong_filter",
    "off_policy_mask_threshold": "off_policy_sequence_mask_delta",
    "sapo_temperature_pos": "tau_pos",
    "sapo_temperature_neg": "tau_neg",
    "vllm_importance_sampling_mode": "rollout_importance_sampling_mode",
    "vllm_importance_sampling_clip_max": "rollout_importance_sampling_threshold",
}
_CLIP = {"epsilon": "epsilon", "epsilon_high": "epsilon_high", "delta": "delta"}
_TERM_KEYS = {
    "clipped": _CLIP,
    "cispo": {"epsilon_high": "cap"},
    "sapo": {"tau_pos": "tau_pos", "tau_neg": "tau_neg"},
    "real": {"real_tau": "tau"},
    "fipo": _CLIP
    | {"fipo_decay_rate": "half_life", "fipo_clip_range": "clip_range"}
    | {"fipo_clip_high_only": "clip_high_only", "fipo_safety_threshold": "safety_threshold"},
}


def renamed(options, names):
    return {new: options[old] for old, new in names.items() if old in options}


def objective(case):
    peer = case["id"].split("/")[0]
    return {"art": objective_of, "fast-llm": _fast_llm}.get(peer, _swift)(dict(case["options"]))


def _swift(options):
    options |= renamed(options, _TRL_NAMES)
    if options.get("vllm_importance_sampling_correction") is False:
        options["rollout_importance_sampling_mode"] = None
    if options.get("multi_objective_aggregation") == "normalize_then_sum":
        options["scale_rewards"] = "gdpo"
    estimator = "rloo" if options.get("trainer") == "RLOOTrainer" else options.get("advantage_estimator", "grpo")
    loss = options.get("loss_type", "grpo")
    scale = "none" if loss == "real" else _SCALES.get(options.get("scale_rewards"), options.get("scale_rewards"))
    use = loss if loss in _TERM_KEYS else "clipped"
    term = renamed(options, _TERM_KEYS[use])
    if term.get("cap", 1) is None:
        del term["cap"]
    if not term.get("clip_range", 1):
        term.pop("clip_high_only", None)
    mode = options.get("rollout_importance_sampling_mode")
    in_reward = options.get("kl_in_reward", estimator != "grpo") and scale != "gdpo"
    return {
        "advantage": "gdpo"
        if scale == "gdpo"
        else {"use": _ESTIMATORS[estimator]} | ({"scale": scale} if scale else {}),
        "term": {"use": use, **term},
        "ratio": "token" if loss == "real" else options.get("importance_sampling_level", "token"),
        "reduction": _REDUCTIONS.get(loss, "token_mean"),
        "kl": options.get("beta", 0),
        "kl_in": "reward" if in_reward else "loss",
        "mask_truncated": options.get("overlong_filter", False),
        "top_entropy": options.get("top_entropy_quantile", 1),
        "off_policy_mask": options.get("off_policy_sequence_mask_delta"),
        "correction": mode and {"mode": mode, "threshold": options.get("rollout_importance_sampling_threshold", 2)},
        "log_mismatch": options.get("log_rollout_offpolicy_metrics", False),
        "teacher_weight": options.get("teacher_kl_coef", 1),
    }


def mixing(options):
    names = {"mu_peak": "weight", "mu_valley": "final_weight", "mu_warmup_steps": "warmup", "mu_decay_steps": "decay"}
    names["enable_phi_function"] = "token_weights"
    return renamed(options, {f"chord_{old}": new for old, new in names.items()})


def _fast_llm(options):
    return {
        "advantage": "raw",
        "term": {"epsilon": options.get("epsilon", 0.2)},
        "kl": options.get("kl_coef", 0.1),
        "ratio_stop": options.get("ratio_threshold", 1.5),
    }


def reward(options):
    """TRL and ms-swift name the cosine's corners in opposite ways."""
    use, names = {
        "cosine": (
            "cosine",
            {"cosine_max_len": "max_len"}
            | {"cosine_min_len_value_correct": "correct_short", "cosine_max_len_value_correct": "correct_long"}
            | {"cosine_min_len_value_wrong": "wrong_short", "cosine_max_len_value_wrong": "wrong_long"},
        ),
        "get_cosine_scaled_reward": (
            "cosine",
            {"max_len": "max_len", "max_value_correct": "correct_short", "min_value_correct": "correct_long"}
            | {"min_value_wrong": "wrong_short", "max_value_wrong": "wrong_long"},
        ),
        "repetition": ("repetition", {"repetition_n_grams": "n", "repetition_max_penalty": "max_penalty"}),
        "get_repetition_penalty_reward": ("repetition", {"ngram_size": "n", "max_penalty": "max_penalty"}),
        "soft_overlong": ("soft_overlong", {"soft_max_length": "max_len", "soft_cache_length": "cache_len"}),
        "get_soft_overlong_punishment": (
            "soft_overlong",
            {"max_completion_len": "max_len", "soft_punish_cache": "cache_len"},
        ),
    }[options["reward_func"]]
    return {"use": use, **renamed(options, names)}
