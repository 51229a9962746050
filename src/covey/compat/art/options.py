"""The options of a training call, as changes to covey's settings."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from covey import parts
from covey.errors import InputError
from covey.parts import Count, CountOrZero, NonNegative, Share

_OF_THE_TERM = ("epsilon", "epsilon_high", "mask_prob_ratio")


@dataclass(frozen=True)
class Options:
    learning_rate: NonNegative = 5e-6
    advantage_balance: Annotated[float, Ge(-1), Le(1)] = 0.0
    scale_rewards: bool = True
    importance_sampling_level: Literal["token", "sequence", "average", "geometric_average"] = "token"
    mask_prob_ratio: bool = False
    ppo: bool | None = None
    precalculate_logprobs: bool = False
    epsilon: Share | None = None
    epsilon_high: NonNegative | None = None
    max_negative_advantage_importance_sampling_weight: NonNegative = 0.0
    kimi_k2_tau: NonNegative = 0.0
    kl_penalty_coef: NonNegative = 0.0
    allow_training_without_logprobs: bool = False
    plot_tensors: bool = False
    truncated_importance_sampling: NonNegative = 0.0
    scale_learning_rate_by_reward_std_dev: bool = False
    logprob_calculation_chunk_size: Count | None = None
    num_trajectories_learning_rate_multiplier_power: float = 0.0
    kl_ref_adapter_path: str | None = None
    loss_fn: Literal["cispo", "ppo"] | None = None
    normalize_advantages: bool = True
    kl_penalty_reference_step: CountOrZero | None = None
    packed_sequence_length: Count | None = None
    grad_accumulation_sequences: Count = 1
    save_checkpoint: bool = True
    verbose: bool = False

    def __post_init__(self) -> None:
        if self.loss_fn and self.ppo is not None and self.ppo != (self.loss_fn == "ppo"):
            raise InputError(f"ppo={self.ppo} contradicts loss_fn='{self.loss_fn}'. Give one of them.")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        keys = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in given.items() if v is not None}
        options: Options = parts.build(cls, keys)
        references = [key for key in ("kl_ref_adapter_path", "kl_penalty_reference_step") if key in keys]
        if references and not options.kl_penalty_coef:
            no_effect(references[0], "kl_penalty_coef is 0")
        elif len(references) == 2:
            no_effect(references[1], f"{references[0]} names the reference")
        return options

    def changes(self) -> dict[str, Any]:
        """For `Session.learn`, but for the reference and the number of updates."""
        optimizer = {
            "lr": self.learning_rate,
            "rows_power": self.num_trajectories_learning_rate_multiplier_power,
            "follow_reward_std": self.scale_learning_rate_by_reward_std_dev,
        }
        logits = {"logits_per_pass": self.logprob_calculation_chunk_size} if self.logprob_calculation_chunk_size else {}
        return {"objective": objective_of(vars(self)), "optimizer": optimizer, **logits}


def objective_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of covey's `objective` for these options. Those that are not about the objective are passed over."""
    options = {key: value for key, value in given.items() if value is not None}
    term: dict[str, Any] = {key: options[key] for key in _OF_THE_TERM if key in options}
    term["use"] = "art_ppo" if options.get("ppo") or options.get("loss_fn") == "ppo" else "art_cispo"
    term["negative_cap"] = options.get("max_negative_advantage_importance_sampling_weight") or None
    scales = options.get("scale_rewards", True) and options.get("normalize_advantages", True)
    balance, threshold = options.get("advantage_balance", 0), options.get("truncated_importance_sampling")
    return {
        "advantage": {"use": "art", "scale": "group" if scales else "none", "balance": balance},
        "term": term,
        "ratio": options.get("importance_sampling_level", "token"),
        "reduction": "row_mean",
        "old_logprobs": "trainer" if threshold or options.get("precalculate_logprobs") else "sampler",
        "kl": options.get("kl_penalty_coef", 0),
        "kl_in": "advantage",
        "kimi_tau": options.get("kimi_k2_tau", 0),
        "correction": {"mode": "token_truncate", "threshold": threshold} if threshold else None,
    }


def no_effect(option: str, reason: str) -> None:
    warnings.warn(f"{option} has no effect here: {reason}.", stacklevel=3)
