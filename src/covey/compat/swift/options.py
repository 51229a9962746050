"""ms-swift's options, with its defaults. Those of its Megatron and Ray launchers are among them."""

import re
from typing import Any

from covey.compat.options import VLLM_OPTIONS, Alias, honoured, ignored, refused, table
from covey.compat.shared import options as shared

# What `swift rollout` may be given in place of the trainer.
SCHEDULER_OPTIONS = ("multi_turn_scheduler", "max_turns", "gym_env", "use_gym_env")
_CASCADE = "A release of vLLM that has no cascade attention gives a warning instead."
_BARE_IN_3 = (  # ms-swift 3 had these without `vllm_`
    "tensor_parallel_size data_parallel_size pipeline_parallel_size gpu_memory_utilization max_model_len max_num_seqs "
    "enforce_eager limit_mm_per_prompt enable_prefix_caching disable_custom_all_reduce"
)


def _replaces_the_template(template: Any) -> str | None:
    if re.fullmatch(r"default|dummy|empty|toolbench|react_\w+", str(template)):
        return "it would replace the model's own chat template. Leave it out, or give one as --data.chat_template."
    return None


OPTIONS = table(
    honoured(rlhf_type="dpo", model=None, torch_dtype=None, bf16=None, fp16=None, tuner_type="lora", adapters=()),
    honoured(train_type=Alias("tuner_type", "lora"), ckpt_dir=Alias("model"), local_repo_path=Alias("model")),
    honoured(lora_rank=8, lora_alpha=32, target_modules=("all-linear",), target_parameters=None, modules_to_save=()),
    honoured(use_rslora=False, quant_method=None, quant_bits=None, bnb_4bit_quant_type="nf4"),
    honoured(ref_model=None, ref_adapters=(), freeze_vit=True, max_pixels=None, gradient_checkpointing=True),
    honoured(MAX_PIXELS=Alias("max_pixels"), MIN_PIXELS=Alias("min_pixels"), ENV=Alias("environment", {})),
    honoured(trust_remote_code=None, freeze_aligner=True, lora_bias="none", model_kwargs=None),
    honoured(IMAGE_MAX_TOKEN_NUM=Alias("max_image_tokens"), IMAGE_MIN_TOKEN_NUM=Alias("min_image_tokens")),
    honoured(sft_type=Alias("tuner_type"), router_replay_mode="disabled"),
    # Data
    honoured(dataset=(), val_dataset=(), columns=None, system=None, streaming=False, enable_thinking=None),
    honoured(split_dataset_ratio=Alias("holdout", 0.0), dataset_shuffle=Alias("shuffle", True)),
    honoured(max_length=Alias("max_prompt_length"), max_prompt_length=Alias("max_prompt_length")),
    honoured(truncation_strategy="left", response_prefix=None, preserve_thinking=None),
    # Batches
    honoured(num_processes=None, NPROC_PER_NODE=Alias("num_processes")),
    honoured("train.", gpus=Alias("num_processes")),
    honoured(NNODES=Alias("num_machines")),
    honoured(per_device_train_batch_size=1, per_device_eval_batch_size=1, gradient_accumulation_steps=1),
    honoured(generation_batch_size=None, steps_per_generation=None, global_batch_size=None),
    honoured(num_generations=8, num_generations_eval=None, num_iterations=1, max_steps=-1, num_train_epochs=3.0),
    honoured(micro_batch_size=Alias("per_device_train_batch_size", 1), train_iters=Alias("max_steps")),
    honoured(max_epochs=Alias("num_train_epochs")),
    # Sampling
    honoured(response_length=Alias("max_completion_length", 512), max_new_tokens=Alias("max_completion_length", 512)),
    honoured(max_completion_length=512, temperature=0.9, top_k=-1, top_p=1.0, min_p=0.0, repetition_penalty=1.0),
    honoured(stop_words=(), structured_outputs_regex=Alias("regex")),
    # The objective
    honoured(loss_type="grpo", beta=0.04, epsilon=0.2, epsilon_high=None, delta=None, tau_pos=1.0, tau_neg=1.05),
    honoured(real_tau=0.5, fipo_decay_rate=32.0, fipo_clip_range=0.2, fipo_clip_high_only=True),
    honoured(fipo_safety_threshold=4.0, advantage_estimator="grpo", scale_rewards=None, kl_in_reward=None),
    honoured(importance_sampling_level="token", top_entropy_quantile=1.0, dynamic_sample=False, max_resample_times=3),
    honoured(sync_ref_model=False, ref_model_sync_steps=512, ref_model_mixup_alpha=0.6, router_aux_loss_coef=0.0),
    honoured(moe_aux_loss_coeff=Alias("router_aux_loss_coef"), log_entropy=False, log_rollout_offpolicy_metrics=False),
    honoured(overlong_filter=Alias("mask_truncated_completions", False)),
    honoured(off_policy_sequence_mask_delta=Alias("off_policy_mask_threshold")),
    honoured(rollout_importance_sampling_mode=Alias("correction_mode")),
    honoured(rollout_importance_sampling_threshold=Alias("correction_threshold", 2.0)),
    # Teachers and demonstrations
    honoured(teacher_model=None, teacher_adapters=(), teacher_model_server=None, teacher_tag_key="dataset"),
    honoured("teacher.", model=Alias("teacher_model")),
    honoured(teacher_kl_coef=1.0, lmbda=0.5, sft_alpha=0.0, gkd_logits_topk=None),
    honoured(chord_sft_dataset=(), chord_sft_per_device_train_batch_size=None, chord_enable_phi_function=False),
    honoured(chord_mu_warmup_steps=None, chord_mu_decay_steps=None, chord_mu_peak=None, chord_mu_valley=None),
    # Rewards and episodes
    honoured(reward_funcs=(), reward_weights=None, reward_model=None, reward_model_plugin=None),
    honoured(external_plugins=(), custom_register_path=(), cosine_max_len=None),
    honoured(cosine_min_len_value_wrong=Alias("cosine_wrong_short", -0.5)),
    honoured(cosine_max_len_value_wrong=Alias("cosine_wrong_long", 0.0)),
    honoured(cosine_min_len_value_correct=Alias("cosine_correct_short", 1.0)),
    honoured(cosine_max_len_value_correct=Alias("cosine_correct_long", 0.5)),
    honoured(repetition_n_grams=3, repetition_max_penalty=-1.0, soft_max_length=None, soft_cache_length=None),
    honoured(multi_turn_scheduler=None, max_turns=None, gym_env=None, use_gym_env=None, loss_scale=None),
    honoured(completion_length_limit_scope="per_round", vllm_server_pass_dataset=False),
    # The optimiser
    honoured(optim="adamw_torch_fused", learning_rate=None, lr_scheduler_type="cosine", warmup_steps=0, min_lr=None),
    honoured(warmup_ratio=0.0, weight_decay=0.1, adam_beta2=0.95, max_grad_norm=1.0, lr=Alias("learning_rate")),
    honoured(lr_decay_style=Alias("lr_scheduler_type"), clip_grad=Alias("max_grad_norm")),
    honoured(lr_warmup_fraction=Alias("warmup_ratio"), lr_warmup_iters=Alias("warmup_steps"), adam_epsilon=1e-8),
    honoured(adam_eps=Alias("adam_epsilon"), lr_decay_iters=Alias("decay_end")),
    *(honoured(kind, _dtype=Alias("optimizer_dtype")) for kind in ("main_grads", "exp_avg", "exp_avg_sq")),
    # Engines
    honoured(use_vllm=False, vllm_mode=None, async_generate=False, vllm_gpu_memory_utilization=0.9),
    honoured(vllm_disable_cascade_attn=Alias("vllm_disable_cascade_attn", None, _CASCADE)),
    honoured(**{f"vllm_{name}": None for name in VLLM_OPTIONS}),
    honoured(**{name: Alias(f"vllm_{name}") for name in _BARE_IN_3.split()}),
    honoured(vllm_engine_kwargs={}, vllm_enable_lora=False, sleep_level=0),
    honoured(offload_model=False, offload_optimizer=False),
    honoured(vllm_server_base_url=None, vllm_server_host=None, vllm_server_port=(8000,), vllm_server_timeout=240.0),
    honoured(vllm_server_group_port=None, enable_flattened_weight_sync=True, host="0.0.0.0", port=8000),
    honoured(SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE=Alias("bucket_mb", 512), move_model_batches=None),
    honoured(sequence_parallel_size=1, context_parallel_size=Alias("sequence_parallel_size", 1)),
    honoured(deepspeed_autotp_size=Alias("model_parallel_size")),
    *(honoured(kind, _model_parallel_size=Alias("model_parallel_size")) for kind in ("tensor", "pipeline", "expert")),
    # Saving
    honoured(output_dir=None, add_version=True, save_strategy="steps", save_steps=500, save_total_limit=None),
    honoured(eval_strategy=None, eval_steps=None, save=Alias("output_dir"), save_interval=Alias("save_steps")),
    honoured(eval_interval=Alias("eval_steps"), early_stop_interval=None, wandb_exp_name=Alias("run_name")),
    honoured(log_completions=Alias("log_rollouts", False, "Unset, rollouts are logged too.")),
    honoured(report_to=("tensorboard",), wandb_log_unique_prompts=Alias("log_unique_prompts")),
    ignored("a handle inside ms-swift, which no config can give", "vllm_client"),
    ignored(
        "a vLLM server is always asynchronous, and episodes work under every engine",
        "vllm_use_async_engine use_async_engine",
    ),
    ignored(shared.TRACKER, "swanlab_project swanlab_exp_name tensorboard_* acc_strategy enable_channel_loss"),
    ignored(shared.EVERY_STEP, "log_interval verbose"),
    ignored("ids name models and datasets on the Hugging Face hub", "use_hf check_model"),
    ignored(
        shared.FROM_FILES,
        "model_type reward_model_type teacher_model_type ref_model_type "
        "load_safetensors finetune model_name model_author perform_initialization engram_tokenizer_map",
    ),
    ignored(
        "covey uses the chat template in the model's own files. One that is no model's, such as `default`, is refused",
        "template reward_template agent_template template_backend add_non_thinking_prefix",
        _replaces_the_template,
    ),
    ignored(
        shared.KERNELS,
        "attn_impl attention_backend experts_impl use_logits_to_keep cross_entropy_loss_fusion "
        "gradient_accumulation_fusion moe_permute_fusion moe_grouped_gemm moe_shared_expert_overlap recompute_* "
        "vit_gradient_checkpointing gc_collect_after_offload tuner_backend lora_dtype bnb_4bit_compute_dtype "
        "bnb_4bit_use_double_quant bnb_4bit_quant_storage optimizer_cpu_offload optimizer_offload_fraction "
        "use_precision_aware_optimizer use_swift_lora enable_npu_model_patch vit_attn_impl masked_softmax_fusion "
        "bias_dropout_fusion bias_activation_fusion apply_rope_fusion cross_entropy_fusion_impl optimizer_cuda_graph "
        "manual_gc* te_rng_tracker attention_softmax_in_fp32 apply_query_key_layer_scaling moe_router_dtype "
        "accumulate_allreduce_grads_in_fp32 apply_dsa_kernel_fusion use_fused_mhc linear_decoupled_in_proj "
        "bridge_backend use_flash_attn",
    ),
    ignored(shared.MEMORY, "vit_gradient_checkpointing_kwargs moe_layer_recompute mhc_recompute_layer_num"),
    ignored("master weights are always float32", "main_params_dtype"),
    ignored(
        shared.UNPADDED,
        "padding_free packing packing_* padding_side mini_batch_size mlp_padding_free sequence_packing_scheduler "
        "sortish_sampler",
    ),
    ignored(shared.CONTEXT, "cp_comm_type cp_partition_mode"),
    ignored(shared.LOADER, "load_from_cache_file lazy_tokenize num_workers download_mode shuffle_buffer_size strict"),
    ignored("dataset_shuffle decides the order", "train_dataloader_shuffle val_dataset_shuffle"),
    ignored("rewards always see every column", "remove_unused_columns"),
    ignored(shared.IN_PROCESS, "vllm_device num_infer_workers rollout.gpus colocate_groups use_ray device_groups"),
    ignored("covey samples with its own engine or with vLLM", "use_lmdeploy lmdeploy_* sglang_* infer_backend"),
    ignored(
        "it belongs to `swift infer` and `swift deploy`",
        "stream logprobs top_logprobs max_logprobs result_path write_batch_size metric max_batch_size "
        "val_dataset_sample reranker_use_activation owned_by",
    ),
    ignored(
        shared.HELD_OUT,
        "eval_iters eval_metric eval_use_evalscope eval_dataset eval_dataset_args eval_limit eval_generation_config "
        "extra_eval_args predict_with_generate generation_max_length generation_num_beams generation_config",
    ),
    ignored("every token that the model sampled is trained", "is_binary_loss_scale disable_ignore_empty_think"),
    ignored("a section of the Ray launcher, whose options are read as all the others", "train rollout"),
    ignored("the teacher stays on the devices, sharded if the policy is", "teacher_deepspeed offload_teacher_model"),
    ignored(
        "the teacher runs in the trainer, unless teacher_model_server names a server", "teacher.gpus teacher.vllm_*"
    ),
    ignored(
        shared.PROCESSES,
        "zero_hpz_partition_size device_map offload_bridge expert_tensor_parallel_size use_distributed_optimizer "
        "virtual_pipeline_model_parallel_size decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers "
        "pipeline_model_parallel_layout overlap_grad_reduce overlap_param_gather moe_token_dispatcher_type "
        "sequence_parallel max_memory ray_exp_name data_sharding use_cpu_initialization use_megatron_fsdp "
        "strict_fsdp_dtensor_load data_parallel_sharding_strategy account_for_* overlap_p2p_comm batch_p2p_comm "
        "align_param_gather align_grad_reduce tp_comm_overlap overlap_param_gather_with_optimizer_step "
        "nccl_comm_warmup microbatch_group_size_per_vp_stage moe_enable_deepep skip_megatron_init",
    ),
    ignored(
        shared.WHOLE,
        "no_save_optim no_save_rng create_checkpoint_symlink safe_serialization max_shard_size merge_lora async_save "
        "use_flash_ckpt use_persistent_ckpt_worker dist_ckpt_* distrib_optim_* save_missing_weights",
    ),
    ignored(
        shared.OTHER_METHOD,
        "kl_coef num_ppo_epochs whiten_rewards cliprange cliprange_value vf_coef gamma lam num_mini_batches "
        "local_rollout_forward_batch_size num_sample_generations missing_eos_penalty label_smoothing rpo_alpha "
        "ld_alpha discopop_tau loss_weights cpo_alpha simpo_gamma desirable_weight undesirable_weight reference_free "
        "f_divergence_type calculate_KL center_rewards_coefficient num_labels problem_type mrl_dims enable_dft_loss",
    ),
    ignored("an unknown option is always an error", "ignore_args_error"),
    ignored(
        shared.OF_REFUSED,
        "rlsd_lambda rlsd_reweight_clip_range rlsd_lambda_warmup_steps rlsd_lambda_decay_steps rlsd_negative_only "
        "sdar_gate_beta galore_* lisa_step_interval lora_ga_* fourier_* boft_* vera_* adapter_act adapter_length "
        "adalora_* llamapro_* reft_* hqq_axis stopping_strategy muon_* sgd_momentum lr_wsd_* fp8_recipe "
        "fp8_param_gather fp8_amax_* fp4_recipe fp4_param_gather moe_pad_expert_input_to_capacity "
        "moe_token_drop_policy mtp_loss_scaling_factor mtp_decoder_input_detach mtp_shared_weights "
        "dsa_indexer_use_sparse_loss",
    ),
    refused("covey has a teacher's advantage and GKD, but neither RLSD nor SDAR", "advantage_reweight sdar_loss_coef"),
    refused("the teacher writes no responses. Generate them first, and give them as the dataset", "seq_kd"),
    refused(shared.REVISION, "model_revision reward_model_revision teacher_model_revision ref_model_revision", "main"),
    refused(
        shared.LORA_ONLY,
        "use_dora lisa_activated_layers target_regex freeze_llm freeze_parameters freeze_parameters_regex "
        "freeze_parameters_ratio trainable_parameters trainable_parameters_regex use_galore",
    ),
    refused("a new adapter starts as the identity", "init_weights", True),
    refused(shared.ONE_RATE, "lorap_lr_ratio vit_lr aligner_lr"),
    refused("covey has AdamW and plain SGD, which `optim` chooses", "optimizer", "adam"),
    refused("warm-up always starts from 0", "lr_warmup_init"),
    refused(
        "weight decay is constant, and spares norms", "start_weight_decay end_weight_decay apply_wd_to_qk_layernorm"
    ),
    refused("weight decay is constant, and spares norms", "weight_decay_incr_style", "constant"),
    refused("loss_type decides how the loss is averaged", "calculate_per_token_loss"),
    refused("covey computes in 16 or 32 bits", "fp8_format fp4_format"),
    refused("covey's only auxiliary loss is the router's", "moe_z_loss_coeff mtp_num_layers dsa_indexer_loss_coeff"),
    refused("covey's load-balancing loss is transformers'", "moe_router_load_balancing_type", "aux_loss"),
    refused(
        "covey reads no checkpoint of Megatron's. Convert it with `swift export --to_hf`",
        "mcore_model mcore_adapter mcore_ref_model mcore_ref_adapter load ref_load adapter_load",
    ),
    refused("covey samples, and does no beam search", "num_beams", 1),
    refused(
        "messages always go through a chat template. Give another as --data.chat_template", "use_chat_template", True
    ),
    refused(
        "covey runs none of ms-swift's preprocessors. Use --data.columns or --data.transform",
        "disable_auto_column_mapping norm_bbox decision_*",
    ),
    refused("covey loads no callback of ms-swift's. The flag --callbacks names covey's own", "callbacks"),
    refused("set the key as COVEY_API_KEY, and end TLS at a proxy", "api_key ssl_keyfile ssl_certfile"),
    refused("the trainer finds the model under its own name", "served_model_name"),
    refused("merge the adapter into the reward model first", "reward_adapters"),
    refused(
        "to start from a checkpoint's weights, name it as the model", "resume_only_model no_load_optim no_load_rng"
    ),
    refused(
        shared.MODEL_FILES,
        "rope_scaling new_special_tokens init_strategy data_parallel_random_init csa_dense_mode language_model_only "
        "megatron_extra_kwargs",
    ),
    refused("ms-swift 4 has removed it. Use a scheduler", "context_manager multi_turn_func"),
    refused(
        "covey reads datasets by path or id, in turn",
        "custom_dataset_info cached_dataset cached_val_dataset interleave_prob",
    ),
    refused("experts take every token that is routed to them", "moe_expert_capacity_factor"),
    refused("covey reads no args.json. Write its options out", "load_args load_data_args"),
    refused("covey trains causal language models", "task_type", "causal_lm"),
    shared.TRAINER_OPTIONS.values(),
)
