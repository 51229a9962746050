"""ART's options, with a dot for a section. `compat/art` applies them, and cannot be imported without its extra."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from covey.compat.options import Option, ignored, refused, table
from covey.compat.shared import options as shared

_ADAPTER_SECTIONS = ("peft_args", "lora_config")  # the older name, and the newer
_ADAPTER_KEYS = {
    "target_modules": "lora.targets",
    "modules_to_save": "lora.modules_to_save",
    "use_rslora": "lora.rslora",
    "bias": "lora.bias",
    "random_state": "seed",
    "use_gradient_checkpointing": "gradient_checkpointing",
}
_KEYS = {
    "learning_rate": "optimizer.lr",
    "advantage_balance": "objective.advantage.balance",
    "scale_rewards": "objective.advantage.scale",
    "normalize_advantages": "objective.advantage.scale",
    "importance_sampling_level": "objective.ratio",
    "mask_prob_ratio": "objective.term.mask_prob_ratio",
    "ppo": "objective.term",
    "loss_fn": "objective.term",
    "precalculate_logprobs": "objective.old_logprobs",
    "epsilon": "objective.term.epsilon",
    "epsilon_high": "objective.term.epsilon_high",
    "max_negative_advantage_importance_sampling_weight": "objective.term.negative_cap",
    "kimi_k2_tau": "objective.kimi_tau",
    "kl_penalty_coef": "objective.kl",
    "allow_training_without_logprobs": "the tokens that are trained",
    "plot_tensors": "a picture in the model's folder",
    "truncated_importance_sampling": "objective.correction",
    "scale_learning_rate_by_reward_std_dev": "optimizer.follow_reward_std",
    "logprob_calculation_chunk_size": "logits_per_pass",
    "num_trajectories_learning_rate_multiplier_power": "optimizer.rows_power",
    "kl_ref_adapter_path": "reference",
    "kl_penalty_reference_step": "reference",
    "packed_sequence_length": "updates_per_step",
    "grad_accumulation_sequences": "updates_per_step",
    "save_checkpoint": "the result's checkpoint_path",
    "verbose": "the console",
    **dict.fromkeys(("name", "project", "base_path"), "out"),
    "base_model": "model",
    "report_metrics": "the model's log",
    "init_args.max_seq_length": "limits.tokens",
    "init_args.load_in_4bit": "quantize",
    "init_args.trust_remote_code": "trust_remote_code",
    "init_args.gpu_memory_utilization": "engine.gpu_memory_utilization",
    "init_args.enable_prefix_caching": "engine.enable_prefix_caching",
    **dict.fromkeys(("peft_args.r", "lora_config.rank"), "lora.rank"),
    **dict.fromkeys(("peft_args.lora_alpha", "lora_config.alpha"), "lora.alpha"),
    **{f"{section}.{name}": key for section in _ADAPTER_SECTIONS for name, key in _ADAPTER_KEYS.items()},
    "engine_args": "engine",
    "trainer_args.max_grad_norm": "optimizer.max_grad_norm",
    "trainer_args.weight_decay": "optimizer.weight_decay",
    **dict.fromkeys(("trainer_args.adam_beta1", "trainer_args.adam_beta2"), "optimizer.betas"),
    "trainer_args.adam_epsilon": "optimizer.eps",
    "trainer_args.optim": "optimizer.name",
    "chat_template_kwargs": "data.template_args",
    **dict.fromkeys(("chat_template", "chat_template_path"), "data.chat_template"),
}
# ART feeds transformers' trainer with its own batches, rates and checkpoints.
_UNREAD_BY_ART = (
    "output_dir eval_strategy per_device_train_batch_size per_device_eval_batch_size per_gpu_train_batch_size "
    "per_gpu_eval_batch_size learning_rate num_train_epochs max_steps save_strategy save_steps save_total_limit "
    "eval_steps run_name report_to remove_unused_columns metric_for_best_model greater_is_better seed "
    "gradient_checkpointing resume_from_checkpoint model_init_kwargs max_prompt_length num_generations temperature "
    "max_completion_length beta reward_weights sync_ref_model ref_model_mixup_alpha ref_model_sync_steps "
    "log_completions"
)


def _within(section: str, *lists: Iterable[Option]) -> Iterator[Option]:
    return (replace(each, name=f"{section}.{each.name}") for options in lists for each in options)


def _adapter_options(section: str) -> Iterator[Option]:
    return _within(
        section,
        ignored("dropout is always off", "dropout lora_dropout"),
        ignored("init_args.max_seq_length decides", "max_seq_length"),
        ignored("covey writes no such files", "temporary_location"),
        refused(shared.LORA_ONLY, "layers_to_transform layers_pattern loftq_config"),
        refused("a new adapter starts as the identity", "init_weights init_lora_weights", True),
    )


OPTIONS = table(
    (Option(name, "honoured", maps_to=key) for name, key in _KEYS.items()),
    ignored("covey always trains in the script's process", "in_process"),
    refused(
        "choose GPUs with CUDA_VISIBLE_DEVICES, and sample on others through a server",
        "trainer_gpu_ids inference_gpu_ids",
    ),
    ignored("the optimiser's state is saved at every step", "optimizer_save_interval final_training_step"),
    ignored("the newest weights always answer", "rollout_weight_update_mode"),
    ignored("covey checks every model as it loads", "allow_unvalidated_arch"),
    ignored("it belongs to another of ART's backends", "tinker_args tinker_native_args moe_routing_replay_strict"),
    refused("ART's local backend takes none either", "loss_fn_config adam_params"),
    refused("the KL term uses the trainer's log-probs", "kl_penalty_source", "current_learner"),
    refused("name the step with kl_penalty_reference_step", "kl_penalty_step_lag"),
    refused("covey replays only routes that it recorded", "moe_routing_replay_bundle moe_routing_replay_path"),
    refused("give a server's address as `covey.engine`", "vllm_runtime"),
    refused("training starts from the model's weights", "megatron_model_initialization", "pretrained"),
    refused("the template is given messages and tools as transformers gives them", "chat_template_content_format"),
    refused(
        "the template is given messages and tools as transformers gives them",
        "chat_template_tool_schema_format",
        "default",
    ),
    _within(
        "init_args",
        ignored(
            shared.PLACEMENT,
            "device_map load_in_16bit fast_inference use_async max_lora_rank disable_log_stats fix_tokenizer "
            "use_exact_model_name",
        ),
        ignored("the adapter's option of this name decides", "use_gradient_checkpointing random_state"),
        refused("base_model names the model", "model_name"),
        refused("give it as `covey.dtype`", "dtype"),
        refused("set it as HF_TOKEN", "token"),
        refused("give vLLM's kv_cache_dtype in engine_args", "float8_kv_cache"),
        refused("covey's ART backend trains an adapter", "full_finetuning"),
        refused(shared.FOUR_BITS, "load_in_8bit"),
        refused(shared.MODEL_FILES, "rope_scaling resize_model_vocab"),
        refused(shared.REVISION, "revision", "main"),
    ),
    *map(_adapter_options, _ADAPTER_SECTIONS),
    _within(
        "trainer_args",
        ignored("ART's own loop and its training call decide", _UNREAD_BY_ART),
        refused("give it as grad_accumulation_sequences", "gradient_accumulation_steps", 1),
        refused("each training call gives its rate", "lr_scheduler_type", "constant"),
        refused("each training call gives its rate", "lr_scheduler_kwargs warmup_ratio warmup_steps"),
        ignored("the dtype is `covey.dtype`", "bf16"),
        refused("give it as `covey.dtype` or `covey.device`", "fp16 use_cpu no_cuda"),
        refused("covey's ART backend trains in one process", "fsdp deepspeed"),
        (each for each in shared.TRAINER_OPTIONS.values() if each.status != "honoured"),
    ),
)
