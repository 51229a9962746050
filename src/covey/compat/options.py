"""How other tools' options are described: the functions that build a dialect's table, and the roles in `ROLES`.

A *role* is what an honoured option means, under one name for all the dialects.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from covey.parts import Count, CountOrZero, NonNegative, Share


@dataclass(frozen=True)
class Option:
    """One option of another tool, and what covey does with it."""

    name: str
    status: Literal["honoured", "no_effect", "refused"]
    default: Any = None  # of a refused option, the value that is accepted all the same
    role: str = ""  # its key in `ROLES`, under which translations read it
    maps_to: str = ""
    note: str = ""
    # Of an option without effect: returns the reason to refuse a value that would change the result after all.
    check: Callable[[Any], str | None] | None = None


class Alias(NamedTuple):
    """An option not named after its role. Of a role's names, the first given wins, and the first has the default."""

    role: str
    default: Any = None
    note: str = ""


def honoured(prefix: str = "", /, **defaults: Any) -> Iterator[Option]:
    """Lists options that are translated, each as `role=default` or as `name=Alias(role, default)`."""
    for name, value in defaults.items():
        role, default, note = value if isinstance(value, Alias) else Alias(name, value)
        yield Option(prefix + name, "honoured", default, role, ROLES[role].maps_to, note or ROLES[role].note)


def ignored(note: str, names: str, check: Callable[[Any], str | None] | None = None) -> Iterator[Option]:
    """Lists options that have no effect. A name that ends in `*` stands for all that start so."""
    return (Option(name, "no_effect", note=note, check=check) for name in names.split())


def refused(note: str, names: str, accepted: Any = None) -> Iterator[Option]:
    """Lists options that are an error, unless they have the `accepted` value, or without one, are off."""
    return (Option(name, "refused", accepted, note=note) for name in names.split())


def table(*lists: Iterable[Option]) -> dict[str, Option]:
    """Indexes options by name. Of two with one name, the first is kept."""
    found: dict[str, Option] = {}
    for option in (option for options in lists for option in options):
        found.setdefault(option.name, option)
    return found


def find(options: Mapping[str, Option], name: str) -> Option | None:
    """Looks an option up by its name, or else by a pattern that ends in `*`."""
    patterns = (each for key, each in options.items() if key.endswith("*") and name.startswith(key[:-1]))
    return options.get(name) or next(patterns, None)


class Role(NamedTuple):
    """An option's type, the run-file keys that it decides, and a note for the listing."""

    kind: Any
    maps_to: str
    note: str = ""


Texts = tuple[str, ...]
NULLABLE = {"fipo_clip_range", "fipo_safety_threshold", "max_prompt_length"}  # elsewhere, null means unset

_ON_A_GPU = "Only a GPU shows its effect; it is tested as reaching vLLM's own arguments."
_PASSED_TO_VLLM = "It is tested as reaching vLLM's own arguments."
_BATCH = "prompts_per_step, updates_per_step"
_IF_AVAILABLE = "A tracker that is not installed, or has no login, is reported and left out."
_SCRIPT_WINS = "Variables that are set already stay, unless a shell script sets them."
_FLOAT16 = "Where there is no CUDA device, float16 means `auto`."
_SPLIT = "On a number of processes that it does not divide, sequences stay whole."
_IN_UPDATES = "Counted in updates, and rounded to whole steps."

_ROLES = {  # roles that are described alike share an entry
    # The model
    "model": Role(Any, "model"),
    "tokenizer": Role(str, "tokenizer"),
    "trust_remote_code": Role(bool, "trust_remote_code"),
    "torch_dtype": Role(str, "dtype", f"bfloat16 means `auto`: that, where the device is fast at it. {_FLOAT16}"),
    "bf16": Role(bool | str, "dtype", "True means `auto`: bfloat16 where the device is fast at it."),
    "fp16": Role(bool, "dtype", _FLOAT16),
    "float32": Role(bool, "dtype"),
    "cast_lm_head_to_fp32": Role(bool, "dtype", "The output layer always gives float32, even if this is false."),
    "freeze_aligner": Role(bool, "vision.train", "Only with the same value as freeze_vit."),
    "special_tokens": Role(dict, "tokenizer", "Only the tokenizer's own start and end tokens. covey pads nothing."),
    "context_parallel_size": Role(
        Count, f"context_parallel, {_BATCH}", f"In the batch, processes that share a sequence count as one. {_SPLIT}"
    ),
    "sequence_parallel_size": Role(Count, "context_parallel", _SPLIT),
    "router_replay_mode": Role(str, "router_replay, engine", "R2 and R3 both replay the built-in engine's routes."),
    "use_cpu": Role(bool, "device"),
    "model_init_kwargs": Role(dict, "dtype, trust_remote_code"),
    "tuner_type": Role(str, "lora", "LoRA, or all weights."),
    "use_peft": Role(bool, "lora"),
    "adapters": Role(Texts, "lora.start", "One adapter."),
    "ref_adapters": Role(Texts, "lora.reference", "One adapter."),
    "ref_model": Role(str, "objective.kl", "Only the model that training starts from."),
    "lora_rank": Role(int, "lora.rank"),
    "lora_alpha": Role(float, "lora.alpha"),
    "target_modules target_parameters": Role(Texts, "lora.targets"),
    "target_linear": Role(bool, "lora.targets"),
    "modules_to_save": Role(Texts, "lora.modules_to_save"),
    "use_rslora": Role(bool, "lora.rslora"),
    "lora_bias": Role(str, "lora.bias"),
    "bnb_config_kwargs": Role(dict, "quantize", "Its bnb_4bit_quant_type."),
    "load_in_4bit": Role(bool, "quantize"),
    "quant_method": Role(str, "quantize", "Only bnb."),
    "quant_bits": Role(str, "quantize", "Only 4."),
    "bnb_4bit_quant_type": Role(str, "quantize"),
    "freeze_vit": Role(bool, "vision.train"),
    "max_pixels": Role(int, "vision.processor.max_pixels"),
    "min_pixels": Role(int, "vision.processor.min_pixels"),
    "max_image_tokens": Role(Count, "vision.processor.max_pixels"),
    "min_image_tokens": Role(Count, "vision.processor.min_pixels"),
    "model_kwargs": Role(dict, "vision.processor", "Its limits on an image's pixels and tokens."),
    "gradient_checkpointing": Role(bool | str, "gradient_checkpointing", "Where it is only the default, `auto`."),
    # Data
    "dataset": Role(Texts, "data.path"),
    "val_dataset": Role(Texts, "eval_data"),
    "datasets": Role(list, "data.path"),
    "test_datasets": Role(list, "eval_data"),
    "dataset_name": Role(str, "data.path"),
    "dataset_config": Role(str, "data.subset"),
    "dataset_train_split": Role(str, "data.split"),
    "dataset_test_split": Role(str, "eval_data.split"),
    "dataset_mixture": Role(dict, "data.path, data.holdout"),
    "mixture": Role(dict, "data.path"),
    "dataset_prompt_column": Role(str, "data.columns"),
    "holdout": Role(float, "data.holdout"),
    "streaming": Role(bool, "data.stream"),
    "columns": Role(dict, "data.columns"),
    "system": Role(str, "data.system"),
    "shuffle curriculum_sampling": Role(bool, "shuffle"),
    "remove_unused_columns": Role(bool, "data.transform", "Rewards then see only the prompt."),
    "chat_template chat_template_jinja": Role(str, "data.chat_template"),
    "skip_apply_chat_template": Role(bool, "data.chat_template", "Messages are then joined as they are."),
    "chat_template_kwargs": Role(dict, "data.template_args"),
    "response_prefix": Role(str, "data.response_prefix", "Single turns only."),
    "enable_thinking preserve_thinking": Role(bool, "data.template_args"),
    "tools": Role(list, "data.tools"),
    "max_prompt_length": Role(int, "data.max_prompt_tokens", "Longer prompts keep their end."),
    "truncation_strategy": Role(str, "data.overlong"),
    # Batches
    "num_processes": Role(Count, _BATCH, "How many the config was written for."),
    "num_machines gradient_accumulation_steps generation_batch_size steps_per_generation": Role(Count, _BATCH),
    "batch_size ray_num_workers": Role(Count, _BATCH),
    "use_ray": Role(bool, _BATCH, "ray_num_workers then counts the processes."),
    "per_device_train_batch_size": Role(Count, _BATCH, "In completions. Micro-batches are sized by covey."),
    "per_device_eval_batch_size": Role(Count, "eval_group_size", "Only checked, as the peer checks it."),
    "global_batch_size": Role(Count, _BATCH, "steps_per_generation then counts updates."),
    "total_batch_size": Role(Count, "prompts_per_step", "In prompts."),
    "num_generations": Role(Count, "group_size"),
    "num_generations_eval": Role(Count, "eval_group_size"),
    "num_iterations": Role(Count, "passes"),
    "max_steps": Role(int, "steps", _IN_UPDATES),
    "num_train_epochs": Role(float, "epochs", "A short last batch is trained on, not dropped."),
    "seed": Role(CountOrZero, "seed"),
    # Sampling
    "max_completion_length": Role(Count, "sampling.max_tokens"),
    "max_length": Role(Count, "sampling.max_tokens", "Less max_prompt_length, unless max_completion_length is given."),
    "temperature": Role(float, "sampling.temperature"),
    "top_k": Role(int, "sampling.top_k"),
    "top_p": Role(float, "sampling.top_p"),
    "min_p": Role(float, "sampling.min_p"),
    "repetition_penalty": Role(float, "sampling.repetition_penalty"),
    "stop_words": Role(Texts, "sampling.stop"),
    "regex": Role(str, "sampling.regex", "Under every engine."),
    "generation_kwargs": Role(dict, "sampling", "With vLLM's thinking_token_budget and structured_outputs."),
    # The objective
    "rlhf_type": Role(str, "objective", "GRPO; GKD in ms-swift, GDPO in Axolotl, GSPO in EasyDeL."),
    "loss_type": Role(str, "objective.term, objective.reduction"),
    "beta": Role(float, "objective.kl"),
    "kl_in_reward": Role(bool, "objective.kl_in"),
    "use_bias_correction_kl": Role(bool, "objective.kl_times_ratio"),
    "epsilon": Role(float, "objective.term.epsilon"),
    "epsilon_high": Role(float, "objective.term.epsilon_high", "Under cispo it is the cap, which is 5 if unset."),
    "delta": Role(float, "objective.term.delta"),
    "tau_pos": Role(float, "objective.term.tau_pos"),
    "tau_neg": Role(float, "objective.term.tau_neg"),
    "real_tau": Role(float, "objective.term.tau"),
    "fipo_decay_rate": Role(float, "objective.term.half_life"),
    "fipo_clip_range": Role(float, "objective.term.clip_range"),
    "fipo_clip_high_only": Role(bool, "objective.term.clip_high_only"),
    "fipo_safety_threshold": Role(float, "objective.term.safety_threshold"),
    "advantage_estimator multi_objective_aggregation": Role(str, "objective.advantage"),
    "scale_rewards": Role(bool | str, "objective.advantage.scale"),
    "use_advantages": Role(bool, "objective.advantage"),
    "importance_sampling_level": Role(str, "objective.ratio"),
    "mask_truncated_completions": Role(bool, "objective.mask_truncated"),
    "top_entropy_quantile": Role(float, "objective.top_entropy"),
    "off_policy_mask_threshold": Role(float, "objective.off_policy_mask"),
    "entropy_coef": Role(NonNegative, "objective.entropy_bonus", "Not with dr_grpo, luspo or top_entropy_quantile."),
    "ratio_threshold": Role(float, "objective.ratio_stop"),
    "correction": Role(bool, "objective.correction"),
    "correction_mode": Role(str, "objective.correction.mode"),
    "correction_threshold": Role(float, "objective.correction.threshold"),
    "log_rollout_offpolicy_metrics": Role(bool, "objective.log_mismatch"),
    "log_entropy": Role(bool, "objective.log_entropy"),
    "dynamic_sample": Role(bool, "objective.resample"),
    "max_resample_times": Role(int, "objective.resample.rounds"),
    "sync_ref_model": Role(bool, "objective.reference_sync"),
    "ref_model_sync_steps": Role(int, "objective.reference_sync.every"),
    "ref_model_mixup_alpha": Role(float, "objective.reference_sync.alpha"),
    "router_aux_loss_coef": Role(float, "objective.router_loss"),
    # Teachers and demonstrations
    "teacher_model": Role(str, "teacher.model"),
    "teacher_adapters": Role(Texts, "teacher.adapter", "One adapter."),
    "teacher_model_server": Role(Any, "teacher.url", "A stock vLLM server."),
    "teacher_tag_key": Role(str, "teacher.when"),
    "teacher_kl_coef": Role(float, "objective.teacher_weight"),
    "lmbda": Role(float, "objective.term.student_share"),
    "sft_alpha": Role(float, "objective.term.sft_weight"),
    "gkd_logits_topk": Role(int, "objective.term.top_k"),
    "chord_sft_dataset": Role(Texts, "demonstrations.data"),
    "chord_sft_per_device_train_batch_size": Role(Count, "demonstrations.rows_per_update"),
    "chord_enable_phi_function": Role(bool, "demonstrations.token_weights"),
    "chord_mu_warmup_steps": Role(int, "demonstrations.warmup"),
    "chord_mu_decay_steps": Role(int, "demonstrations.decay"),
    "chord_mu_peak": Role(float, "demonstrations.weight"),
    "chord_mu_valley": Role(float, "demonstrations.final_weight"),
    # Rewards
    "reward_funcs": Role(tuple[Any, ...], "rewards"),
    "reward_weights": Role(tuple[float, ...], "rewards.weight"),
    "reward_model": Role(tuple[Any, ...], "rewards.model"),
    "reward_model_plugin": Role(Texts, "rewards"),
    "reward_num_workers": Role(int, "reward_workers"),
    "external_plugins custom_register_path": Role(Texts, "rewards, episode"),
    "cosine_wrong_short": Role(float, "rewards.wrong_short"),
    "cosine_wrong_long": Role(float, "rewards.wrong_long"),
    "cosine_correct_short": Role(float, "rewards.correct_short"),
    "cosine_correct_long": Role(float, "rewards.correct_long"),
    "cosine_max_len soft_max_length": Role(int, "rewards.max_len"),
    "repetition_n_grams": Role(int, "rewards.n"),
    "repetition_max_penalty": Role(float, "rewards.max_penalty"),
    "soft_cache_length": Role(int, "rewards.cache_len"),
    "code_language": Role(str, "rewards.language"),
    # Episodes
    "multi_turn_scheduler": Role(str, "episode", "It runs in the trainer, also when `swift rollout` names it."),
    "gym_env": Role(str, "episode"),
    "use_gym_env": Role(bool, "episode"),
    "vllm_server_pass_dataset": Role(bool, "episode", "For a scheduler that `swift rollout` names."),
    "loss_scale": Role(str, "episode", "default or last_round."),
    "max_turns": Role(Count, "limits.turns"),
    "max_tool_calling_iterations": Role(CountOrZero, "limits.turns"),
    "completion_length_limit_scope": Role(str, "limits.tokens"),
    # The optimiser
    "optim": Role(str, "optimizer.name", "AdamW, 8-bit AdamW or SGD."),
    "learning_rate": Role(float, "optimizer.lr"),
    "lr_scheduler_type": Role(str, "optimizer.schedule"),
    "lr_scheduler_kwargs": Role(dict, "optimizer.min_lr_ratio, optimizer.hold, optimizer.decay"),
    "min_lr min_lr_ratio": Role(float, "optimizer.min_lr_ratio"),
    "decay_end": Role(Count, "optimizer.decay"),
    "decay_end_ratio": Role(Share, "optimizer.decay", "It needs max_steps."),
    "optimizer_dtype": Role(str, "optimizer.precision", "If any is 32 bits, gradients and both moments are."),
    "warmup_steps warmup_ratio": Role(float, "optimizer.warmup"),
    "weight_decay": Role(float, "optimizer.weight_decay"),
    "adam_beta1 adam_beta2": Role(float, "optimizer.betas"),
    "adam_epsilon": Role(float, "optimizer.eps"),
    "max_grad_norm": Role(float, "optimizer.max_grad_norm"),
    # Engines and processes
    "use_vllm": Role(bool, "engine"),
    "vllm_mode": Role(str, "engine"),
    "async_generate": Role(bool, "lag"),
    "prefetch_depth": Role(Count, "lag"),
    "vllm_server_base_url vllm_server_host": Role(Texts, "engine.url"),
    "vllm_server_port": Role(tuple[int, ...], "engine.url"),
    "vllm_server_timeout": Role(float, "engine.start_timeout"),
    "vllm_server_group_port": Role(tuple[int, ...], "engine.sync_ports", "For NCCL."),
    "host": Role(str, "covey serve --host", "Unset, it is 127.0.0.1."),
    "port": Role(int, "covey serve --port"),
    "vllm_enable_lora": Role(bool, "engine.sync", "Unset, the adapter is sent alone wherever it can be."),
    "bucket_mb": Role(Count, "engine.bucket_mb"),
    "move_model_batches": Role(
        Count, "engine.bucket_mb", "For a server: a bucket holds at most that part of the model."
    ),
    "enable_flattened_weight_sync": Role(bool, "engine.bucket_mb", "False makes buckets of 1 MiB."),
    "sleep_level": Role(int, "engine.sleep", _ON_A_GPU),
    "vllm_enable_sleep_mode": Role(bool, "engine.sleep", _ON_A_GPU),
    "offload_model": Role(bool, "offload", "With the optimiser's state. Only a GPU shows its effect."),
    "offload_optimizer": Role(bool, "offload", "With the model. Only a GPU shows its effect."),
    "vllm_engine_kwargs": Role(dict, "engine", _PASSED_TO_VLLM),
    "deepspeed": Role(Any, "parallel", "ZeRO stage 3 becomes FSDP, and the others DDP."),
    "fsdp": Role(Any, "parallel"),
    "model_parallel_size": Role(Count, "parallel", "Above 1 it becomes FSDP."),
    "accelerate_config": Role(str, f"parallel, {_BATCH}", "covey's own flag, for the file given to accelerate."),
    "environment": Role(dict, "the environment", _SCRIPT_WINS),
    # Evaluating, saving and logging
    "eval_strategy": Role(bool | str, "eval_every"),
    "eval_steps": Role(float, "eval_every", _IN_UPDATES),
    "logging_steps": Role(float, "eval_every", "Where eval_steps is unset. Every step is logged."),
    "evals_per_epoch": Role(CountOrZero, "eval_every"),
    "save_strategy": Role(bool | str, "save_every, keep_checkpoints"),
    "save_steps": Role(float, "save_every", _IN_UPDATES),
    "saves_per_epoch": Role(CountOrZero, "save_every"),
    "save_total_limit": Role(int, "keep_checkpoints"),
    "metric_for_best_model": Role(str, "keep_best.metric", "A metric of rewards, lengths or entropy."),
    "greater_is_better": Role(bool, "keep_best.mode"),
    "early_stopping_patience": Role(CountOrZero, "keep_best.patience"),
    "early_stop_interval": Role(CountOrZero, "keep_best.patience", "Counted in saves, and rounded up to evaluations."),
    "output_dir model_name": Role(str, "out"),
    "add_version": Role(bool, "out"),
    "resume_from_checkpoint": Role(bool | str, "out", "A checkpoint of covey's. A folder that holds a run resumes."),
    "label": Role(str, "label"),
    "log_rollouts": Role(bool, "log_rollouts, track.completions"),
    "log_completions": Role(bool, "print_completions, track.completions"),
    "num_completions_to_print": Role(CountOrZero, "print_completions"),
    # Trackers
    "report_to": Role(Texts, "track", f"tensorboard and wandb. {_IF_AVAILABLE}"),
    "use_tensorboard use_wandb": Role(bool, "track", _IF_AVAILABLE),
    "run_name": Role(str, "track.name"),
    "wandb_project": Role(str, "track.project"),
    "wandb_entity": Role(str, "track.entity"),
    "wandb_run_group": Role(str, "track.group"),
    "wandb_mode": Role(str, "track.offline"),
    "wandb_kwargs": Role(dict, "track", "Its project, entity, name, group, tags and mode."),
    "log_unique_prompts": Role(bool, "track.unique_prompts"),
}

# vLLM's own options, with whether only a GPU shows their effect.
VLLM_OPTIONS: dict[str, tuple[Any, bool]] = {
    "gpu_memory_utilization": (float, True),
    "tensor_parallel_size": (int, False),
    "pipeline_parallel_size": (int, True),
    "data_parallel_size": (int, True),
    "enable_expert_parallel": (bool, True),
    "disable_custom_all_reduce": (bool, True),
    "enforce_eager": (bool, True),
    "quantization": (str, True),
    "max_num_seqs": (int, False),
    "max_model_len": (int, False),
    "max_lora_rank": (int, False),
    "limit_mm_per_prompt": (dict, False),
    "enable_prefix_caching": (bool, False),
    "reasoning_parser": (str, False),
    "disable_cascade_attn": (bool, True),
    "mm_processor_cache_gb": (float, False),
    "speculative_config": (dict, False),
    "model_impl": (str, False),
    "dtype": (str, False),
}
ROLES = {name: role for names, role in _ROLES.items() for name in names.split()} | {
    f"vllm_{name}": Role(kind, f"engine.{name}", _ON_A_GPU if needs_gpu else _PASSED_TO_VLLM)
    for name, (kind, needs_gpu) in VLLM_OPTIONS.items()
}
