"""ms-swift's options, with its defaults. Those of its Megatron and Ray launchers are among them."""

import re
from typing import Any

from covey.compat.options import VLLM_OPTIONS, Alias, honoured, ignored, refused, table
from covey.compat.shared import options as shared

# What `swift rollout` may be given in place of the trainer.
SCHEDULER_OPTIONS = ("multi_turn_scheduler", "max_turns", "gym_env", "use_gym_env")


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
    honoured(trust_remote_code=None, use_cpu=False, freeze_aligner=True),
    # Data
    honoured(dataset=(), val_dataset=(), columns=None, system=None, streaming=False, enable_thinking=None),
    honoured(split_dataset_ratio=Alias("holdout", 0.0), dataset_shuffle=Alias("shuffle", True)),
    honoured(max_length=Alias("max_prompt_length"), max_prompt_length=Alias("max_prompt_length")),
    honoured(truncation_strategy="left", response_prefix=None),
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
    honoured(max_new_tokens=Alias("max_completion_length", 512)),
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
    honoured(adam_eps=Alias("adam_epsilon")),
    # Engines
    honoured(use_vllm=False, vllm_mode=None, async_generate=False, vllm_gpu_memory_utilization=0.9),
    ignored("vLLM has removed cascade attention. Where it remains, it is off", "vllm_disable_cascade_attn"),
    honoured(**{f"vllm_{name}": None for name in VLLM_OPTIONS}),
    honoured(tensor_parallel_size=Alias("vllm_tensor_parallel_size")),
    honoured(data_parallel_size=Alias("vllm_data_parallel_size")),
    honoured(gpu_memory_utilization=Alias("vllm_gpu_memory_utilization"), max_model_len=Alias("vllm_max_model_len")),
    honoured(vllm_engine_kwargs={}, vllm_enable_lora=False, sleep_level=0),
    honoured(offload_model=False, offload_optimizer=False),
    honoured(vllm_server_base_url=None, vllm_server_host=None, vllm_server_port=(8000,), vllm_server_timeout=240.0),
    honoured(vllm_server_group_port=None, enable_flattened_weight_sync=True, host="0.0.0.0", port=8000),
    honoured(SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE=Alias("bucket_mb", 512)),
    *(honoured(kind, _model_parallel_size=Alias("model_parallel_size")) for kind in ("tensor", "pipeline", "expert")),
    # Saving
    honoured(output_dir=None, add_version=True, save_strategy="steps", save_steps=500, save_total_limit=None),
    honoured(eval_strategy=None, eval_steps=None, save=Alias("output_dir"), save_interval=Alias("save_steps")),
    honoured(eval_interval=Alias("eval_steps")),
    honoured(log_completions=Alias("log_rollouts", False, "Unset, rollouts are logged too.")),
    honoured(report_to=("tensorboard",), wandb_log_unique_prompts=Alias("log_unique_prompts")),
    ignored("a handle inside ms-swift, which no config can give", "vllm_client"),
    ignored("a vLLM server is always asynchronous, and episodes work under every engine", "vllm_use_async_engine"),
    ignored("weights always reach vLLM a layer or a bucket at a time", "move_model_batches"),
    ignored(shared.TRACKER, "swanlab_project swanlab_exp_name tensorboard_* acc_strategy"),
    ignored(shared.EVERY_STEP, "log_interval verbose"),
    ignored("ids name models and datasets on the Hugging Face hub", "use_hf check_model"),
    ignored(
        shared.FROM_FILES,
        "model_type reward_model_type teacher_model_type ref_model_type "
        "load_safetensors finetune model_name model_author",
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
        "use_precision_aware_optimizer",
    ),
    ignored(shared.UNPADDED, "padding_free packing padding_side mini_batch_size"),
    ignored(shared.SEQUENCES, "sequence_parallel_size sequence_parallel context_parallel_size"),
    ignored(shared.LOADER, "load_from_cache_file lazy_tokenize num_workers download_mode shuffle_buffer_size strict"),
    ignored("dataset_shuffle decides the order", "train_dataloader_shuffle val_dataset_shuffle"),
    ignored("rewards always see every column", "remove_unused_columns"),
    ignored(shared.IN_PROCESS, "vllm_device num_infer_workers rollout.gpus colocate_groups use_ray device_groups"),
    ignored("covey samples with its own engine or with vLLM", "use_lmdeploy lmdeploy_* infer_backend"),
    ignored("a section of the Ray launcher, whose options are read as all the others", "train rollout"),
    ignored("the teacher stays on the devices, sharded if the policy is", "teacher_deepspeed offload_teacher_model"),
    ignored(
        "the teacher runs in the trainer, unless teacher_model_server names a server", "teacher.gpus teacher.vllm_*"
    ),
    ignored(
        shared.PROCESSES,
        "zero_hpz_partition_size device_map offload_bridge expert_tensor_parallel_size use_distributed_optimizer "
        "virtual_pipeline_model_parallel_size decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers "
        "pipeline_model_parallel_layout overlap_grad_reduce overlap_param_gather moe_token_dispatcher_type",
    ),
    ignored(
        shared.WHOLE, "no_save_optim no_save_rng create_checkpoint_symlink safe_serialization max_shard_size merge_lora"
    ),
    ignored("it belongs to PPO, and GRPO never reads it", "kl_coef"),
    ignored("an unknown option is always an error", "ignore_args_error"),
    ignored(
        "it sets a method that covey refuses",
        "rlsd_lambda rlsd_reweight_clip_range rlsd_lambda_warmup_steps rlsd_lambda_decay_steps rlsd_negative_only "
        "sdar_gate_beta",
    ),
    refused("covey has a teacher's advantage and GKD, but neither RLSD nor SDAR", "advantage_reweight sdar_loss_coef"),
    refused("the teacher writes no responses. Generate them first, and give them as the dataset", "seq_kd"),
    refused(shared.REVISION, "model_revision reward_model_revision teacher_model_revision ref_model_revision", "main"),
    refused(
        shared.LORA_ONLY,
        "use_dora lora_bias lorap_lr_ratio target_regex freeze_llm freeze_parameters freeze_parameters_regex "
        "freeze_parameters_ratio trainable_parameters trainable_parameters_regex vit_lr aligner_lr use_galore",
    ),
    refused("merge the adapter into the reward model first", "reward_adapters"),
    refused("to start from a checkpoint's weights, name it as the model", "resume_only_model"),
    refused("change the model's own files instead", "rope_scaling new_special_tokens"),
    refused("ms-swift 4 has removed it. Use a scheduler", "context_manager multi_turn_func"),
    refused("covey reads datasets by path or id, in turn", "custom_dataset_info cached_dataset interleave_prob"),
    refused("experts take every token that is routed to them", "moe_expert_capacity_factor"),
    refused("covey reads no args.json. Write its options out", "load_args load_data_args"),
    refused("covey trains causal language models", "task_type", "causal_lm"),
    refused("covey does not stop early", "early_stop_interval"),
    shared.TRAINER_OPTIONS.values(),
)
