"""A model's `_internal_config`, as the keys of a run file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from covey import parts
from covey.compat.art.options import no_effect, objective_of
from covey.compat.shared.training import OPTIMIZERS
from covey.errors import InputError, suggest
from covey.parts import Count, CountOrZero, NonNegative, Positive

_LONGEST_REPLY = 4096  # tokens, for a request that sets no limit
_OURS = ("model", "out", "objective", "recipe", "updates_per_step", "save_every", "keep_checkpoints")


@dataclass(frozen=True)
class _Init:
    max_seq_length: Count | None = None
    load_in_4bit: bool = False
    trust_remote_code: bool = False
    gpu_memory_utilization: Positive | None = None


@dataclass(frozen=True)
class _Peft:
    r: Count | None = None
    lora_alpha: Positive | None = None
    target_modules: tuple[str, ...] = ()
    use_rslora: bool = False
    random_state: CountOrZero = 0
    use_gradient_checkpointing: bool | Literal["unsloth"] = False


@dataclass(frozen=True)
class _Trainer:
    optim: str = "adamw"
    max_grad_norm: NonNegative = 0.1
    weight_decay: NonNegative = 0.1
    adam_beta1: float | None = None
    adam_beta2: float | None = None
    adam_epsilon: Positive | None = None

    def keys(self) -> dict[str, Any]:
        if self.optim not in OPTIMIZERS:
            raise InputError(f"trainer_args.optim: there is no '{self.optim}'. {suggest(self.optim, OPTIMIZERS)}")
        keys = {"max_grad_norm": self.max_grad_norm or None, "weight_decay": self.weight_decay}
        if self.optim == "sgd":
            for key in (key for key, value in vars(self).items() if key.startswith("adam_") and value is not None):
                no_effect(f"trainer_args.{key}", "the optimiser is sgd")
            return {"name": "sgd", **keys}
        betas = [usual if beta is None else beta for beta, usual in ((self.adam_beta1, 0.9), (self.adam_beta2, 0.99))]
        return {"name": OPTIMIZERS[self.optim], "betas": betas, "eps": self.adam_epsilon or 1e-8, **keys}


@dataclass(frozen=True)
class Config:
    init_args: _Init = field(default_factory=_Init)
    peft_args: _Peft = field(default_factory=_Peft)
    trainer_args: _Trainer = field(default_factory=_Trainer)
    engine_args: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    covey: dict[str, Any] = field(default_factory=dict)  # keys of a run file, which win over the rest

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> "Config":
        keys = {key: value for key, value in (given or {}).items() if value is not None}
        for key in keys.keys() & {"trainer_gpu_ids", "inference_gpu_ids"}:
            raise InputError(
                f"_internal_config.{key}: choose the trainer's GPU with CUDA_VISIBLE_DEVICES. To sample on others, "
                "start a vLLM server there and pass _internal_config={'covey': {'engine': URL}}."
            )
        config: Config = parts.build(cls, keys, "_internal_config")
        for key in config.covey.keys() & _OURS:
            raise InputError(f"_internal_config.covey.{key} is decided by the model and its train calls. Leave it out.")
        return config

    @property
    def context(self) -> int | None:
        limits = (self.init_args.max_seq_length, self.engine_args.get("max_model_len"))
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)

    def run_keys(self, base_model: str, out: Path) -> dict[str, Any]:
        from covey.model.loading import ModelSpec

        init, peft = self.init_args, self.peft_args
        spec = ModelSpec.resolve(base_model, self.covey.get("tokenizer"), init.trust_remote_code)
        longest = min(self.context or _LONGEST_REPLY, (spec.max_model_len or 2**31) - 1)
        rank, alpha = (None, None) if spec.has_adapter else (8, 16)  # an adapter has its own
        lora = {"rank": peft.r or rank, "alpha": peft.lora_alpha or alpha}
        keys = {
            "model": base_model,
            "out": str(out),
            "trust_remote_code": init.trust_remote_code,
            "quantize": "nf4" if init.load_in_4bit else None,
            "lora": lora | {"targets": list(peft.target_modules), "rslora": peft.use_rslora},
            "seed": peft.random_state,
            "gradient_checkpointing": bool(peft.use_gradient_checkpointing),
            "data": {"template_args": self.chat_template_kwargs},
            "sampling": {"max_tokens": min(longest, _LONGEST_REPLY)},
            "limits": {"tokens": longest},  # what memory is planned for
            "objective": objective_of({}),
            "optimizer": self.trainer_args.keys(),
            "save_every": 1,
            **self._engine(),
        }
        return dict(parts.overlay(keys, self.covey))

    def _engine(self) -> dict[str, Any]:
        share = self.init_args.gpu_memory_utilization
        options = ({"gpu_memory_utilization": share} if share else {}) | self.engine_args
        options.pop("max_model_len", None)  # `context` has it
        if options and ("engine" in self.covey or not find_spec("vllm")):
            reason = "covey.engine chooses the engine" if "engine" in self.covey else "vLLM is not installed"
            no_effect(f"vLLM's {', '.join(options)}", reason)
        elif options:
            return {"engine": {"use": "vllm", "sleep": int(options.pop("enable_sleep_mode", True)), **options}}
        return {}
