"""The vectors' options, which use each peer's own names, as covey's settings."""

from covey.compat import fast_llm
from covey.compat.art.options import objective_keys
from covey.compat.dialects import DIALECTS


def renamed(options, names):
    return {new: options[old] for old, new in names.items() if old in options}


def objective(case):
    """Through the translation that users' configs take. An option that a case leaves out is off."""
    peer, options = case["id"].split("/")[0], dict(case["options"])
    if peer == "art":
        return objective_keys(options)
    if peer == "fast-llm":  # its cases bring their advantages as rewards
        return fast_llm.FAST_LLM.translate(options | {"use_advantages": False}, {}).keys["objective"]
    if options.get("trainer") == "RLOOTrainer":
        peer, options = "ms-swift", options | {"advantage_estimator": "rloo"}
    off = {"beta": 0, "loss_type": "grpo", "use_bias_correction_kl": False, "teacher_model": "a table"}
    off |= {"reward_funcs": ["a.b"], "use_vllm": options.get("vllm_importance_sampling_correction")}
    return DIALECTS[peer.removeprefix("ms-")].translate(off | options, {}, is_live=False).keys["objective"]


def mixing(options):
    names = {"mu_peak": "weight", "mu_valley": "final_weight", "mu_warmup_steps": "warmup", "mu_decay_steps": "decay"}
    names["enable_phi_function"] = "token_weights"
    return renamed(options, {f"chord_{old}": new for old, new in names.items()})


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
