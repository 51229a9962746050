"""Axolotl's options, with its defaults. A dot stands for a section."""

import re
from typing import Any

from covey.compat.options import VLLM_OPTIONS, Alias, honoured, ignored, refused, table
from covey.compat.shared import options as shared

_SECTIONS = ("vllm.", "trl.vllm.")  # configs have vLLM's section at either level
_ENGINE = {name: Alias(f"vllm_{name}") for name in VLLM_OPTIONS} | {
    "gpu_memory_utilization": Alias("vllm_gpu_memory_utilization", 0.9),
    "dtype": Alias("vllm_dtype", "auto"),
}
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
    honoured(lora_alpha=None, load_in_4bit=False, float32=None, bnb_config_kwargs=None, lora_bias=None),
    # Data
    honoured(datasets=None, test_datasets=None, chat_template_jinja=None, special_tokens=None),
    honoured(chat_template=Alias("chat_template", "tokenizer_default", _TEMPLATES)),
    honoured(val_set_size=Alias("holdout", 0.0), shuffle_merged_datasets=Alias("shuffle", True)),
    honoured("trl.", chat_template_kwargs=None),
    honoured(chat_template_kwargs=None, curriculum_sampling=None),
    # Batches and sampling
    honoured(num_processes=None, gradient_accumulation_steps=1, max_steps=None, NPROC_PER_NODE=Alias("num_processes")),
    honoured(num_epochs=Alias("num_train_epochs", 1.0), micro_batch_size=Alias("per_device_train_batch_size", 1)),
    honoured(eval_batch_size=Alias("per_device_eval_batch_size"), batch_size=None, use_ray=False, ray_num_workers=1),
    honoured("trl.", generation_batch_size=None, num_generations=8, num_iterations=1, max_completion_length=None),
    honoured("trl.", temperature=1.0, top_p=1.0, top_k=0, min_p=None, repetition_penalty=1.0, generation_kwargs=None),
    honoured("trl.", vllm_guided_decoding_regex=Alias("regex")),
    # The objective
    honoured("trl.", beta=0.0, loss_type="dapo", epsilon=0.2, epsilon_high=None, scale_rewards=True),
    honoured(rl_beta=Alias("beta"), dpo_beta=Alias("beta"), orpo_alpha=Alias("beta")),
    honoured("trl.", entropy_coef=None),
    honoured("trl.", mask_truncated_completions=False, importance_sampling_level="token"),
    honoured("trl.", multi_objective_aggregation=None, off_policy_mask_threshold=None, use_bias_correction_kl=False),
    honoured("trl.", sync_ref_model=False, ref_model_mixup_alpha=0.9, ref_model_sync_steps=64),
    honoured("trl.", vllm_importance_sampling_correction=Alias("correction", True)),
    honoured("trl.", vllm_importance_sampling_mode=Alias("correction_mode", "sequence_mask")),
    honoured("trl.", vllm_importance_sampling_clip_max=Alias("correction_threshold", 3.0)),
    honoured("trl.", vllm_importance_sampling_cap=Alias("correction_threshold", 3.0)),
    honoured("trl.", reward_funcs=None, reward_weights=None, reward_num_workers=1),
    # The optimiser
    honoured(optimizer=Alias("optim", "adamw_torch_fused"), lr_scheduler=Alias("lr_scheduler_type", "cosine")),
    honoured(learning_rate=None, warmup_steps=None, weight_decay=0.0, adam_beta2=0.999),
    honoured(cosine_min_lr_ratio=Alias("min_lr_ratio"), cosine_constant_lr_ratio=Alias("decay_end_ratio")),
    # Engines
    honoured("trl.", use_vllm=False, vllm_mode="server", vllm_enable_sleep_mode=None, prefetch_depth=1),
    honoured("trl.", vllm_server_host=("0.0.0.0",), vllm_server_port=(8000,), vllm_server_timeout=240),
    honoured("trl.", async_prefetch=Alias("async_generate", False), vllm_lora_sync=Alias("vllm_enable_lora", False)),
    *(honoured(section, host="0.0.0.0", port=8000, **_ENGINE) for section in _SECTIONS),
    honoured(fsdp_config=Alias("fsdp"), tensor_parallel_size=Alias("model_parallel_size"), context_parallel_size=None),
    honoured(sequence_parallel_degree=Alias("context_parallel_size")),
    # Saving
    honoured(output_dir="./model-out", save_strategy=None, save_steps=None, saves_per_epoch=None, save_total_limit=4),
    honoured(eval_strategy=None, eval_steps=None, evals_per_epoch=None, early_stopping_patience=None),
    honoured("trl.", log_completions=False, num_completions_to_print=None),
    honoured(use_tensorboard=None, use_wandb=None, wandb_mode=None, wandb_name=Alias("run_name")),
    honoured(wandb_project=Alias("wandb_project", None, "It turns wandb on.")),
    ignored(
        shared.KERNELS,
        "trl.use_liger_loss flash_attention attn_implementation sdp_attention xformers_attention flex_attention "
        "gc_steps cut_cross_entropy lora_mlp_kernel lora_qkv_kernel lora_o_kernel eager_attention "
        "gc_collect_steps lora_embedding_kernel flex_attn_compile_kwargs flash_attn_* flash_optimum sage_attention "
        "gemma4_hybrid_attn_impl large_head_attention sdpa_varlen fused_attn_kernel experts_implementation use_kernels "
        "chunked_cross_entropy* llama4_linearized_experts deepcompile unsloth_* use_scattermoe use_sonicmoe "
        "expert_backend moe_grouped_backend moe_dequant_chunk_size moe_bnb_fast use_dsv4_kernels use_glm_dsa_kernels "
        "fp32_norms fp32_norm_classes embeddings_skip_upcast peft_autocast_adapter_dtype",
    ),
    ignored(shared.MEMORY, "activation_offloading selective_checkpointing tiled_mlp*"),
    ignored(
        shared.PLACEMENT,
        "low_cpu_mem_usage device device_map max_memory gpu_memory_limit layer_offloading ple_cpu_offload lora_on_cpu "
        "qlora_sharded_model_loading experimental_skip_move_to_device",
    ),
    ignored("experts are always quantised with the rest of the model", "quantize_moe_experts"),
    ignored("the vision tower is frozen, unless --vision.train is given", "freeze_mm_modules"),
    ignored("an adapter's tied embeddings always stay tied", "peft_ensure_weight_tying"),
    ignored(
        "covey loads no plugin of Axolotl's, and refuses any that is not for kernels or reports",
        "plugins",
        _may_change_training,
    ),
    ignored(
        shared.FROM_FILES,
        "model_type type_of_model tokenizer_type processor_type tokenizer_use_fast lora_fan_in_fan_out "
        "cls_model_config is_falcon_derived_model is_llama_derived_model is_mistral_derived_model "
        "is_qwen_derived_model",
    ),
    ignored("covey pads nothing, and finds the token that ends a turn in the chat template", "eot_tokens"),
    ignored(
        shared.LOADER,
        "dataset_prepared_path skip_prepare_dataset dataset_processes hf_use_auth_token dataset_keep_in_memory "
        "num_dataset_shards_to_save",
    ),
    ignored("rewards always see every column", "remove_unused_columns"),
    refused("covey shuffles all rows or none. Use shuffle_merged_datasets", "shuffle_before_merging_datasets"),
    ignored(
        "Axolotl does not apply it to GRPO's rows either",
        "sequence_len train_on_inputs eval_sequence_len min_sample_len max_prompt_len excess_length_strategy streaming "
        "streaming_multipack_buffer_size dataset_shard_num dataset_shard_idx image_size image_resize_algorithm "
        "role_boundaries default_system_message",
    ),
    ignored(
        shared.OTHER_METHOD,
        "dpo_* precompute_ref_log_probs kto_* simpo_gamma cpo_alpha rpo_alpha ebft center_rewards_coefficient "
        "num_labels pretrain_multipack_* pretraining_sample_concatenation use_pose pose_* use_eaft eaft_* lisa_* "
        "lr_quadratic_warmup",
    ),
    ignored(
        "it belongs to another of Axolotl's commands, or Axolotl sets it itself",
        "gradio_* merge_lora merge_method quantization is_preprocess preprocess_iterable total_num_tokens "
        "total_supervised_tokens axolotl_config_path",
    ),
    ignored(
        shared.HELD_OUT,
        "do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_dataset bench_split lm_eval_* generate_samples "
        "num_generation_samples generation_max_new_tokens generation_temperature generation_top_p generation_top_k "
        "generation_prompt_ratio generation_do_sample",
    ),
    ignored("Axolotl does not read it either. vllm.max_model_len sets the engine's", "trl.vllm_max_model_len"),
    ignored(
        "Axolotl no longer reads it. vllm.gpu_memory_utilization sets the engine's", "trl.vllm_gpu_memory_utilization"
    ),
    honoured("trl.", **{f"vllm_{name}": Alias(f"vllm_{name}") for name in VLLM_OPTIONS}),  # but for those two
    ignored(
        shared.TRACKER,
        "use_mlflow use_comet wandb_log_model eval_table_size eval_max_new_tokens use_trackio use_swanlab "
        "use_otel_metrics otel_* hf_mlflow_log_artifacts include_tkps profiler_steps* trl.log_multimodal",
    ),
    ignored(
        shared.UNPADDED,
        "sample_packing sample_packing_* eval_sample_packing pad_to_sequence_len pad_to_multiple_of batch_flattening "
        "multipack_real_batches max_packed_sequence_len",
    ),
    ignored(shared.CONTEXT, "heads_k_stride ring_attn_func"),
    ignored(shared.IN_PROCESS, "vllm.device trl.vllm.device trl.vllm_device"),
    ignored(
        "covey starts a stock vLLM server, and parses reasoning itself",
        " ".join(
            each + name for each in _SECTIONS for name in ("serve_module", "worker_extension_cls", "enable_reasoning")
        ),
    ),
    ignored(
        "covey's `lag` syncs the weights at every step, and trains on whole batches",
        "trl.use_data_producer trl.vllm_sync_interval trl.streaming_partial_batch trl.streaming_min_groups",
    ),
    ignored("rows without advantage are always skipped", "trl.skip_zero_advantage_batches"),
    ignored(
        shared.OF_REFUSED,
        "trl.replay_recompute_logps trl.reroll_max_groups nemo_gym_* loss_watchdog_patience trl.entropy_target "
        "trl.entropy_coef_* adam_beta3 adam_epsilon2 dion_* qgalore_* torchdistx_path lr_div_factor relora_* "
        "jagged_restart_warmup_steps jagged_restart_anneal_steps loraplus_lr_embedding peft_layers_pattern fp8_* "
        "model_quantization_config_kwargs mean_resizing_embeddings scaling_softmax_* dsv4_* nvfp4_merge_aware_*",
    ),
    ignored(shared.HUB, "hub_model_id push_dataset_to_hub"),
    ignored(
        shared.PROCESSES,
        "fsdp_version dp_shard_size dp_replicate_size world_size ddp ray_run_name resources_per_worker",
    ),
    ignored("a folder that holds a run always resumes", "auto_resume_from_checkpoints"),
    ignored(shared.WHOLE, "save_first_step fsdp_final_state_dict_type tokenizer_save_jinja_files dynamic_checkpoint"),
    ignored("an unknown option is always an error", "strict"),
    refused("groups without signal are replaced by `objective.resample` instead", "trl.replay_buffer_size"),
    refused("groups without signal are replaced by `objective.resample` instead", "trl.reroll_start_fraction", 1.0),
    refused("write it as an `episode`, whose tokens covey records itself", "trl.rollout_func"),
    refused("a reward model is read with its own tokenizer", "trl.reward_processing_classes"),
    refused(shared.ADAPTIVE_ENTROPY, "trl.use_adaptive_entropy"),
    refused(shared.NO_LOWER_BOUND, "trl.vllm_importance_sampling_clip_min"),
    refused(
        shared.LORA_ONLY,
        "peft_use_dora unfrozen_parameters lora_rank_pattern lora_alpha_pattern peft peft_layers_to_transform "
        "peft_layer_replication peft_trainable_token_indices relora relora_steps",
    ),
    refused("a new adapter starts as the identity", "peft_init_lora_weights", True),
    refused(shared.ONE_RATE, "loraplus_lr_ratio embedding_lr embedding_lr_scale lr_groups"),
    refused("covey's schedules do not restart", "jagged_restart_steps"),
    refused(
        shared.FOUR_BITS,
        "load_in_8bit gptq qat fp8 model_quantization_config use_onebitllms nonexpert_quantization "
        "gemma4_fp8_nonexpert gemma4_nf4_nonexpert nvfp4_merge_aware",
    ),
    refused(shared.REVISION, "revision_of_model model_revision", "main"),
    refused("covey stops early by a held-out metric, and never by the loss", "loss_watchdog_threshold"),
    refused("covey attends as the model does", "s2_attention scaling_softmax"),
    refused("covey adds no noise and smooths no labels", "noisy_embedding_alpha"),
    refused("covey runs its own loop, for GRPO", "trainer_cls reward_model process_reward_model pretraining_dataset"),
    refused("covey trains on every row. Remove the copies from the data", "dataset_exact_deduplication"),
    refused("covey has no client for NeMo Gym. Write the environment as an `episode`", "nemo_gym_enabled"),
    refused(
        shared.MODEL_FILES,
        "tokens added_tokens_overrides fix_untrained_tokens resize_token_embeddings_to_32x shrink_embeddings "
        "reinit_weights rope_scaling overrides_of_model_config model_config overrides_of_model_kwargs model_kwargs "
        "base_model_config processor_kwargs tokenizer_legacy tokenizer_use_mistral_common",
    ),
    shared.TRAINER_OPTIONS.values(),
)
