"""EasyDeL's options, with its defaults. In a YAML file, most stand under `trainer`."""

import re
from collections.abc import Mapping
from typing import Any

from covey.compat.options import Alias, honoured, ignored, refused, table
from covey.compat.shared import options as shared

# Those of `GSPOConfig` that differ.
GSPO_DEFAULTS = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4, "beta": 0.0}
GSPO_DEFAULTS |= {"loss_type": "grpo"}
_JAX = "it arranges JAX, and covey runs on torch"
_JAX_KEYS = re.compile(
    r"attn_mechanism|dtype|gradient_checkpointing|(freq|mask)_max_position|shard|partition|blocksize|block_size|scan|"
    r"backend|platform|pallas|precision|moe_method|hardware"
)


def _changes_the_model(config: Any) -> str | None:
    """Checks `base_config.values`, which may set both how JAX runs the model and what the model computes."""
    values = config.get("values") if isinstance(config, Mapping) else None
    if others := [str(key) for key in values or () if not _JAX_KEYS.search(str(key))]:
        return f"{', '.join(others)} may change the model. Change the model's own config.json instead."
    return None


OPTIONS = table(
    honoured(trainer_type=Alias("rlhf_type", "grpo")),
    honoured("model.", name_or_path=Alias("model"), tokenizer=Alias("tokenizer")),
    honoured(loader=Alias("model_init_kwargs", {})),
    # Documented for previews, these also decide the rollouts, and win over the options without the prefix.
    honoured("generation_", temperature=1.0, top_p=1.0, top_k=None, repetition_penalty=1.0),
    honoured("generation_", max_new_tokens=Alias("max_completion_length", 256)),
    honoured(mixture={}, reward_model=None, reward_funcs=None, reward_weights=None),
    honoured(remove_unused_columns=False, max_prompt_length=512, max_completion_length=256, max_length=None),
    honoured(max_sequence_length=Alias("max_length")),
    honoured(tools=None, skip_apply_chat_template=False, chat_template_kwargs=None),
    honoured(total_batch_size=32, gradient_accumulation_steps=1, num_train_epochs=10, num_iterations=1),
    honoured(num_generations=Alias("num_generations", 4), num_return_sequences=Alias("num_generations", 4)),
    honoured(generation_num_return_sequences=Alias("num_generations")),
    honoured(max_training_steps=Alias("max_steps"), shuffle_train_dataset=Alias("shuffle", True)),
    honoured(shuffle_seed_train=Alias("seed")),
    honoured(temperature=1.0, top_p=1.0, top_k=None, min_p=None, repetition_penalty=1.0, generation_kwargs=None),
    honoured(generation_extra_kwargs=Alias("generation_kwargs"), tx_mu_dtype=Alias("optimizer_dtype")),
    honoured(beta=0.04, epsilon=0.2, epsilon_high=None, delta=None, loss_type="dapo", scale_rewards="group"),
    honoured(importance_sampling_level="token", mask_truncated_completions=False, top_entropy_quantile=1.0),
    honoured(sync_ref_model=False, ref_model_mixup_alpha=0.9, ref_model_sync_steps=64),
    honoured(learning_rate=1e-6, warmup_steps=0, weight_decay=0.01, optimizer=Alias("optim", "adamw")),
    honoured(scheduler=Alias("lr_scheduler_type", "none"), learning_rate_end=Alias("min_lr")),
    honoured(clip_grad=Alias("max_grad_norm"), do_eval=Alias("eval_strategy", False)),
    honoured(evaluation_steps=Alias("eval_steps"), save_directory=Alias("output_dir", "EasyDeL-Checkpoints")),
    honoured(trainer_prefix=Alias("label", "grpotrainer"), model_name=None, save_steps=None, save_total_limit=None),
    honoured(use_wandb=True, wandb_entity=None, wandb_kwargs=None, wandb_name=Alias("run_name")),
    ignored(shared.LOADER, "dataset_num_proc dataloader_* use_grain grain_* offload_* use_data_collator"),
    ignored(
        "covey sizes its own micro-batches",
        "eval_batch_size lmhead_chunksize ref_logps_chunk_size completion_chunk_size logprob_vocab_chunk_size",
    ),
    ignored(
        shared.EVERY_STEP,
        "log_steps report_steps progress_bar_type log_grad_norms track_memory verbose log_all_workers "
        "metrics_to_show_in_rich_pbar performance_mode",
    ),
    ignored(
        shared.TRACKER,
        "wandb_* report_metrics weight_distribution_* watchers log_training_generations_to_wandb model_parameters",
    ),
    ignored(
        shared.HELD_OUT,
        "eval benchmarks benchmark_interval max_evaluation_steps per_epoch_evaluation_steps generation_interval "
        "generation_prompts generation_use_train_prompts generation_num_prompts generation_dataset_prompt_field "
        "generation_seed generation_preview_print generation_log_to_wandb",
    ),
    ignored(
        shared.WHOLE,
        "save_optimizer_state do_last_save merge_lora_before_* save_tpu_preemption_checkpoints remove_ckpt_after_load",
    ),
    ignored("checkpoints come at save_steps, or else every 15 minutes", "save_interval_minutes"),
    ignored("EasyDeL's GRPO does not read it either", "train_on_inputs is_fine_tuning aux_loss_enabled teacher_model"),
    ignored("rewards always see every column", "ids_to_pop_from_dataset"),
    ignored(
        shared.OF_REFUSED,
        "quantization_group_size quantization_bits quantization_block sparse_module_type force_step_start_point "
        "filter_by_length filter_by_efficiency length_weight efficiency_weight",
    ),
    ignored("a folder that holds a run always resumes", "resume_if_possible"),
    ignored(
        _JAX,
        "sharding backend step_partition_spec auto_shard_states esurge esurge_* use_esurge_generation platform "
        "jax_distributed_config generation_shard_inputs process_zero_is_admin low_mem_usage init_tx",
    ),
    ignored(f"{_JAX}. Keys that change the model are refused", "base_config", _changes_the_model),
    ignored("`covey train` validates and then trains", "actions do_train"),
    ignored(shared.FROM_FILES, "model.task"),
    refused("covey quantises with `quantize`, under `lora`", "quantization"),
    refused(shared.MODEL_FILES, "model.extra_kwargs state_apply_fn_kwarguments_to_model"),
    refused("the reference is the model that training starts from", "reference_model"),
    refused("covey trains on every completion of a group, and has no GFPO filter", "num_remains_in_group"),
    refused("covey trains on every sampled token", "max_loss_completion_tokens"),
    refused(
        "covey has no presence or frequency penalty",
        "presence_penalty frequency_penalty generation_presence_penalty generation_frequency_penalty",
    ),
    refused("rollouts are always sampled", "generation_do_sample", True),
    refused("give sampling settings as options, or in generation_kwargs", "generation_config_overrides"),
    refused("a prompt that is too long keeps its end", "truncation_mode", "keep_end"),
    refused("give covey's own keys, such as --optimizer.betas", "extra_optimizer_kwargs custom_scheduler loss_config"),
    refused(
        "covey trains all weights at full precision, or with --lora an adapter",
        "frozen_parameters pruning_module sparsify_module quantization_mode tensor_straight_through "
        "straight_through_emulator",
    ),
    refused(
        "a run goes from its checkpoint to max_training_steps, or through whole epochs",
        "step_start_point training_time_limit per_epoch_training_steps",
    ),
)
