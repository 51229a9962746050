"""Translates ART's options, those of a training call and a model's `_internal_config`, to covey's settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from annotated_types import Ge, Le

from covey import parts
from covey.compat.art_options import OPTIONS
from covey.compat.options import find
from covey.compat.reader import OptionReader
from covey.compat.shared.training import OPTIMIZERS
from covey.errors import InputError, suggest
from covey.notices import warn_once
from covey.parts import Count, CountOrZero, NonNegative, Positive, Share

_TERM_KEYS = ("epsilon", "epsilon_high", "mask_prob_ratio")
_RESERVED_KEYS = ("model", "out", "objective", "recipe", "updates_per_step", "save_every", "keep_checkpoints")
_SECTIONS = ("init_args", "peft_args", "lora_config", "trainer_args")
_MAX_REPLY_TOKENS = 4096  # for a request that sets no limit


@dataclass(frozen=True)
class TrainOptions:
    """The options of `backend.train`, under ART's names."""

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
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Checks the options, and warns of those that cannot act. None stands for the default."""
        keys = _honoured(given)
        options: Self = parts.build(cls, keys)
        references = [key for key in ("kl_ref_adapter_path", "kl_penalty_reference_step") if key in keys]
        if references and not options.kl_penalty_coef:
            warn_no_effect(references[0], "kl_penalty_coef is 0")
        elif len(references) == 2:
            warn_no_effect(references[1], f"{references[0]} names the reference")
        return options

    def changes(self) -> dict[str, Any]:
        """The changes for `Session.learn`, apart from the reference and the number of updates."""
        optimizer = {
            "lr": self.learning_rate,
            "rows_power": self.num_trajectories_learning_rate_multiplier_power,
            "follow_reward_std": self.scale_learning_rate_by_reward_std_dev,
        }
        logits = {"logits_per_pass": self.logprob_calculation_chunk_size} if self.logprob_calculation_chunk_size else {}
        return {"objective": objective_keys(vars(self)), "optimizer": optimizer, **logits}


def objective_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    """Builds the keys of covey's `objective` from those of ART's options that concern it."""
    options = {key: value for key, value in given.items() if value is not None}
    term: dict[str, Any] = {key: options[key] for key in _TERM_KEYS if key in options}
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


@dataclass(frozen=True)
class _InitArgs:
    """How the model is loaded."""

    max_seq_length: Count | None = None
    load_in_4bit: bool = False
    trust_remote_code: bool = False
    gpu_memory_utilization: Positive | None = None
    enable_prefix_caching: bool | None = None


@dataclass(frozen=True)
class _PeftArgs:
    """The LoRA adapter's settings."""

    r: Count | None = None
    lora_alpha: Positive | None = None
    target_modules: tuple[str, ...] = ()
    modules_to_save: tuple[str, ...] = ()
    use_rslora: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    random_state: CountOrZero = 0
    use_gradient_checkpointing: bool | Literal["unsloth"] = False


@dataclass(frozen=True)
class _TrainerArgs:
    """The optimiser's settings."""

    optim: str = "adamw"
    max_grad_norm: NonNegative = 0.1
    weight_decay: NonNegative = 0.1
    adam_beta1: float | None = None
    adam_beta2: float | None = None
    adam_epsilon: Positive | None = None

    def optimizer_keys(self) -> dict[str, Any]:
        if self.optim not in OPTIMIZERS:
            raise InputError(f"trainer_args.optim: there is no '{self.optim}'. {suggest(self.optim, OPTIMIZERS)}")
        keys = {"max_grad_norm": self.max_grad_norm or None, "weight_decay": self.weight_decay}
        if self.optim == "sgd":
            for key, value in vars(self).items():
                if key.startswith("adam_") and value is not None:
                    warn_no_effect(f"trainer_args.{key}", "the optimiser is sgd")
            return {"name": "sgd", **keys}
        pairs = ((self.adam_beta1, 0.9), (self.adam_beta2, 0.99))
        betas = [default if beta is None else beta for beta, default in pairs]
        return {"name": OPTIMIZERS[self.optim], "betas": betas, "eps": self.adam_epsilon or 1e-8, **keys}


@dataclass(frozen=True)
class InternalConfig:
    """A model's `_internal_config`."""

    init_args: _InitArgs = field(default_factory=_InitArgs)
    peft_args: _PeftArgs = field(default_factory=_PeftArgs)
    trainer_args: _TrainerArgs = field(default_factory=_TrainerArgs)
    engine_args: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    chat_template_path: str | None = None
    covey: dict[str, Any] = field(default_factory=dict)  # keys of a run file, which win over the rest

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, lora_config: Mapping[str, Any] | None = None) -> Self:
        """Checks the config and the model's `lora_config`, and refuses keys that covey cannot honour."""
        keys = _honoured({**(given or {}), **({"lora_config": lora_config} if lora_config else {})})
        if "lora_config" in keys and "peft_args" in keys:
            raise InputError("lora_config replaces _internal_config.peft_args. Give one of them.")
        if "lora_config" in keys:
            older = {"rank": "r", "alpha": "lora_alpha"}
            keys["peft_args"] = {older.get(key, key): value for key, value in keys.pop("lora_config").items()}
        config: Self = parts.build(cls, keys, "_internal_config")
        if key := min(config.covey.keys() & _RESERVED_KEYS, default=None):
            raise InputError(f"_internal_config.covey.{key} is decided by the model and its train calls. Leave it out.")
        return config

    @property
    def max_model_len(self) -> int | None:
        limits = (self.init_args.max_seq_length, self.engine_args.get("max_model_len"))
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)

    def run_keys(self, base_model: str, out: Path) -> dict[str, Any]:
        """The keys of the run file that trains this model."""
        from covey.model.loading import ModelSpec

        init, peft = self.init_args, self.peft_args
        spec = ModelSpec.resolve(base_model, self.covey.get("tokenizer"), init.trust_remote_code)
        max_tokens = min(self.max_model_len or _MAX_REPLY_TOKENS, (spec.max_model_len or 2**31) - 1)
        rank, alpha = (None, None) if spec.has_adapter else (8, 16)  # an adapter has its own
        lora: dict[str, Any] = {"rank": peft.r or rank, "alpha": peft.lora_alpha or alpha, "bias": peft.bias}
        lora |= {"targets": list(peft.target_modules), "modules_to_save": list(peft.modules_to_save)}
        keys = {
            "model": base_model,
            "out": str(out),
            "trust_remote_code": init.trust_remote_code,
            "quantize": "nf4" if init.load_in_4bit else None,
            "lora": lora | {"rslora": peft.use_rslora},
            "seed": peft.random_state,
            "gradient_checkpointing": bool(peft.use_gradient_checkpointing),
            "data": {
                "template_args": self.chat_template_kwargs,
                "chat_template": self.chat_template or self.chat_template_path,
            },
            "sampling": {"max_tokens": min(max_tokens, _MAX_REPLY_TOKENS)},
            "limits": {"tokens": max_tokens},  # what memory is planned for
            "objective": objective_keys({}),
            "optimizer": self.trainer_args.optimizer_keys(),
            "save_every": 1,
            **self._engine_keys(),
        }
        return dict(parts.overlay(keys, self.covey))

    def _engine_keys(self) -> dict[str, Any]:
        utilization = self.init_args.gpu_memory_utilization
        options = ({"gpu_memory_utilization": utilization} if utilization else {}) | self.engine_args
        if options and self.init_args.enable_prefix_caching is not None:
            options.setdefault("enable_prefix_caching", self.init_args.enable_prefix_caching)
        elif self.init_args.enable_prefix_caching is not None:
            warn_no_effect("init_args.enable_prefix_caching", "covey's own engine always shares prefixes")
        options.pop("max_model_len", None)  # covey applies it, whichever the engine
        if options and ("engine" in self.covey or not find_spec("vllm")):
            reason = "covey.engine chooses the engine" if "engine" in self.covey else "vLLM is not installed"
            warn_no_effect(f"vLLM's {', '.join(options)}", reason)
        elif options:
            return {"engine": {"use": "vllm", "sleep": int(options.pop("enable_sleep_mode", True)), **options}}
        return {}


def _honoured(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are set and can act. It warns of those without effect, and raises for all the rest."""
    others: dict[str, Any] = {}

    def keep(options: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for key, value in ((key, value) for key, value in options.items() if value is not None):
            option = find(OPTIONS, f"{prefix}{key}")
            if not prefix and key in _SECTIONS and isinstance(value, Mapping):
                kept[key] = keep(value, f"{key}.")
            elif (option and option.status == "honoured") or (not prefix and key in (*_SECTIONS, "covey")):
                kept[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
            else:
                others[f"{prefix}{key}"] = value
        return kept

    honoured = keep(given, "")
    reader = OptionReader(OPTIONS, others, overrides={}, is_live=False)
    if reader.problems:
        listed = "".join(f"\n  {name}: {why}" for name, why in reader.problems.items())
        raise InputError(f"Some of ART's options cannot be used as they are.{listed}")
    for name, why in reader.no_effect.items():
        warn_no_effect(name, why)
    return honoured


def warn_no_effect(option: str, reason: str) -> None:
    """Warns, once, that an option is accepted but does nothing."""
    warn_once(f"{option} has no effect here: {reason}.")
