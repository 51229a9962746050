"""Axolotl's options, with its defaults. A dot stands for a section."""

import re
from typing import Any

from covey.compat.options import Alias, honoured, ignored, refused, table
from covey.compat.shared import options as shared

_SERVER_OPTIONS = "tensor_parallel_size data_parallel_size max_model_len enable_prefix_caching enforce_eager"
_TEMPLATES = "chatml and jinja. Other names mean the model's own."
# These choose kernels or report results. NeMo Gym's does nothing until `nemo_gym_enabled`, which is refused.
_HARMLESS_PLUGIN = re.compile(r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels|swanlab|lm_eval|nemo_gym)\.")


def _may_change_training(plugins: Any) -> str | None:
    for plugin in plugins if isinstance(plugins, list) else [plugins]:
        if not _HARMLESS_PLUGIN.match(str(plugin)):
            return f"covey cannot load {plugin!r}, which may change the training. Leave it out."
    return None


OPTIONS = table(
    honoured(rl=Alias("rlhf_type"), base_model=Alias("model"), tokenizer_config=Alias("tokenizer")),
    honoured(trust_remote_code=False, bf16="auto", fp16=None, gradient_checkpointing=False, bfloat16=Alias("bf16")),
    honoured(float16=Alias("fp16"), adapter=Alias("tuner_type"), lora_model_dir=Alias("adapters")),
    honoured(lora_r=Alias("lora_rank"), lora_target_modules=Alias("target_modules")),
    honoured(lora_target_linear=Alias("target_linear"), lora_modules_to_save=Alias("modules_to_save")),
    honoured(peft_use_rslora=Alias("use_rslora"), lora_target_parameters=Alias("target_parameters")),
    honoured(lora_alpha=None, load_in_4bit=False),
    # Data
    honoured(datasets=None, test_datasets=None, chat_template_jinja=None, special_tokens=None),
    honoured(chat_template=Alias("chat_template", "tokenizer_default", _TEMPLATES)),
    honoured(val_set_size=Alias("holdout", 0.0), shuffle_merged_datasets=Alias("shuffle", True)),
    honoured("trl.", chat_template_kwargs=None),
    honoured(chat_template_kwargs=None),
    # Batches and sampling
    honoured(num_processes=None, gradient_accumulation_steps=1, max_steps=None, NPROC_PER_NODE=Alias("num_processes")),
    honoured(num_epochs=Alias("num_train_epochs", 1.0), micro_batch_size=Alias("per_device_train_batch_size", 1)),
    honoured(eval_batch_size=Alias("per_device_eval_batch_size")),
    honoured("trl.", generation_batch_size=None, num_generations=8, num_iterations=1, max_completion_length=None),
    honoured("trl.", temperature=1.0, top_p=1.0, top_k=0, min_p=None, repetition_penalty=1.0, generation_kwargs=None),
    honoured("trl.", vllm_guided_decoding_regex=Alias("regex")),
    # The objective
    honoured("trl.", beta=0.0, loss_type="dapo", epsilon=0.2, epsilon_high=None, scale_rewards=True),
    honoured(rl_beta=Alias("beta")),
    honoured("trl.", mask_truncated_completions=False, importance_sampling_level="token"),
    honoured("trl.", multi_objective_aggregation=None, off_policy_mask_threshold=None, use_bias_correction_kl=False),
    honoured("trl.", sync_ref_model=False, ref_model_mixup_alpha=0.9, ref_model_sync_steps=64),
    honoured("trl.", vllm_importance_sampling_correction=Alias("correction", True)),
    honoured("trl.", vllm_importance_sampling_mode=Alias("correction_mode", "sequence_mask")),
    honoured("trl.", vllm_importance_sampling_cap=Alias("correction_threshold", 3.0)),
    honoured("trl.", reward_funcs=None, reward_weights=None, reward_num_workers=1),
    # The optimiser
    honoured(optimizer=Alias("optim", "adamw_torch_fused"), lr_scheduler=Alias("lr_scheduler_type", "cosine")),
    honoured(learning_rate=None, warmup_steps=None, weight_decay=0.0, adam_beta2=0.999),
    honoured(cosine_min_lr_ratio=Alias("min_lr_ratio")),
    # Engines
    honoured("trl.", use_vllm=False, vllm_mode="server", vllm_enable_sleep_mode=None, prefetch_depth=1),
    honoured("trl.", vllm_server_host=("0.0.0.0",), vllm_server_port=(8000,), vllm_server_timeout=240),
    honoured("trl.", async_prefetch=Alias("async_generate", False), vllm_lora_sync=Alias("vllm_enable_lora", False)),
    honoured("vllm.", host="0.0.0.0", port=8000),
    honoured("vllm.", **{name: Alias(f"vllm_{name}") for name in (*_SERVER_OPTIONS.split(), "reasoning_parser")}),
    honoured("vllm.", gpu_memory_utilization=Alias("vllm_gpu_memory_utilization", 0.9)),
    honoured("vllm.", dtype=Alias("vllm_dtype", "auto")),
    honoured(fsdp_config=Alias("fsdp"), tensor_parallel_size=Alias("model_parallel_size"), context_parallel_size=None),
    honoured(sequence_parallel_degree=Alias("context_parallel_size")),
    # Saving
    honoured(output_dir="./model-out", save_strategy=None, save_steps=None, saves_per_epoch=None, save_total_limit=4),
    honoured(eval_strategy=None, eval_steps=None, evals_per_epoch=None),
    honoured("trl.", log_completions=False, num_completions_to_print=None),
    honoured(use_tensorboard=None, use_wandb=None, wandb_mode=None, wandb_name=Alias("run_name")),
    honoured(wandb_project=Alias("wandb_project", None, "It turns wandb on.")),
    ignored(
        shared.KERNELS,
        "trl.use_liger_loss flash_attention attn_implementation sdp_attention xformers_attention flex_attention "
        "gc_steps cut_cross_entropy lora_mlp_kernel lora_qkv_kernel lora_o_kernel eager_attention "
        "activation_offloading low_cpu_mem_usage",
    ),
    ignored(
        "covey loads no plugin of Axolotl's, and refuses any that is not for kernels or reports",
        "plugins",
        _may_change_training,
    ),
    ignored(shared.FROM_FILES, "model_type tokenizer_type processor_type tokenizer_use_fast lora_fan_in_fan_out"),
    ignored("covey pads nothing, and finds the token that ends a turn in the chat template", "eot_tokens"),
    ignored(shared.LOADER, "dataset_prepared_path skip_prepare_dataset dataset_processes hf_use_auth_token"),
    ignored("Axolotl does not apply it to GRPO's rows either", "sequence_len train_on_inputs remove_unused_columns"),
    ignored("Axolotl does not read it either. vllm.max_model_len sets the engine's", "trl.vllm_max_model_len"),
    ignored(
        "Axolotl no longer reads it. vllm.gpu_memory_utilization sets the engine's", "trl.vllm_gpu_memory_utilization"
    ),
    ignored(shared.TRACKER, "use_mlflow use_comet wandb_log_model eval_table_size eval_max_new_tokens"),
    ignored(shared.UNPADDED, "sample_packing eval_sample_packing pad_to_sequence_len"),
    ignored(shared.SEQUENCES, "heads_k_stride"),
    ignored(shared.IN_PROCESS, "vllm.device vllm.serve_module trl.vllm_device"),
    ignored(
        "covey's `lag` syncs the weights at every step, and trains on whole batches",
        "trl.use_data_producer trl.vllm_sync_interval trl.streaming_partial_batch trl.streaming_min_groups",
    ),
    ignored("rows without advantage are always skipped", "trl.skip_zero_advantage_batches"),
    ignored(
        "it sets a method that covey refuses",
        "trl.replay_recompute_logps trl.reroll_max_groups nemo_gym_* loss_watchdog_patience",
    ),
    ignored(shared.HUB, "hub_model_id"),
    ignored(shared.PROCESSES, "fsdp_version dp_shard_size dp_replicate_size"),
    ignored("a folder that holds a run always resumes", "auto_resume_from_checkpoints"),
    ignored(shared.WHOLE, "save_first_step"),
    ignored("an unknown option is always an error", "strict debug"),
    refused("groups without signal are replaced by `objective.resample` instead", "trl.replay_buffer_size"),
    refused("groups without signal are replaced by `objective.resample` instead", "trl.reroll_start_fraction", 1.0),
    refused("write it as an `episode`, whose tokens covey records itself", "trl.rollout_func"),
    refused(shared.LORA_ONLY, "peft_use_dora unfrozen_parameters loraplus_lr_ratio"),
    refused("covey quantises to 4 bits only", "load_in_8bit"),
    refused(shared.REVISION, "revision_of_model", "main"),
    refused("covey does not stop early", "early_stopping_patience loss_watchdog_threshold"),
    refused("covey attends as the model does, and never by shifted groups", "s2_attention"),
    refused("covey has no client for NeMo Gym. Write the environment as an `episode`", "nemo_gym_enabled"),
    refused("change the model's own files instead", "tokens"),
    shared.TRAINER_OPTIONS.values(),
)
