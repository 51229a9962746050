"""The options of TRL 1.21 and open-r1, with their defaults and the names that older recipes use."""

from covey.compat.options import VLLM_OPTIONS, Alias, honoured, ignored, refused, table
from covey.compat.shared import options as shared

OPTIONS = table(
    honoured(model_name_or_path=Alias("model"), tokenizer_name_or_path=Alias("tokenizer")),
    honoured(env=Alias("environment", {}), dtype=Alias("torch_dtype", "float32"), torch_dtype=Alias("torch_dtype")),
    honoured(model_init_kwargs=None, trust_remote_code=False, bf16=True, fp16=False, use_cpu=False),
    honoured(gradient_checkpointing=True, use_peft=False, lora_alpha=32, use_rslora=False, load_in_4bit=False),
    honoured(lora_r=Alias("lora_rank", 16), lora_target_modules=Alias("target_modules")),
    honoured(lora_modules_to_save=Alias("modules_to_save"), lora_target_parameters=Alias("target_parameters")),
    honoured(bnb_4bit_quant_type="nf4", cast_lm_head_to_fp32=False, lora_bias=None, bias=Alias("lora_bias")),
    # Data
    honoured(dataset_name=None, dataset_config=None, dataset_train_split="train", dataset_test_split="test"),
    honoured(datasets=[], dataset_mixture=None, dataset_prompt_column="prompt", remove_unused_columns=False),
    honoured(chat_template=None, chat_template_kwargs=None, max_prompt_length=None),
    honoured(dataset_id_or_path=Alias("dataset_name"), dataset_splits=Alias("dataset_train_split")),
    honoured(system_prompt=Alias("system"), dataset_streaming=Alias("streaming", False)),
    honoured(shuffle_dataset=Alias("shuffle", True), streaming=False, test_split_size=Alias("holdout")),
    # Batches and sampling
    honoured(num_processes=None, NPROC_PER_NODE=Alias("num_processes")),
    honoured(per_device_train_batch_size=8, per_device_eval_batch_size=8, gradient_accumulation_steps=1),
    honoured(generation_batch_size=None, steps_per_generation=None, num_generations=8, num_generations_eval=None),
    honoured(num_iterations=1, max_steps=-1, num_train_epochs=3.0, max_tool_calling_iterations=None),
    honoured(max_completion_length=512, temperature=1.0, top_k=0, top_p=1.0, min_p=None, repetition_penalty=1.0),
    honoured(generation_kwargs=None, vllm_structured_outputs_regex=Alias("regex")),
    honoured(vllm_guided_decoding_regex=Alias("regex")),
    # The objective
    honoured(loss_type="dapo", beta=0.0, use_bias_correction_kl=True, epsilon=0.2, epsilon_high=None, delta=None),
    honoured(sapo_temperature_pos=Alias("tau_pos", 1.0), sapo_temperature_neg=Alias("tau_neg", 1.05)),
    honoured(importance_sampling_level="token", scale_rewards="group"),
    honoured(multi_objective_aggregation="sum_then_normalize"),
    honoured(mask_truncated_completions=False, top_entropy_quantile=1.0, off_policy_mask_threshold=None),
    honoured(entropy_coef=0.0),
    honoured(sync_ref_model=False, ref_model_mixup_alpha=0.6, ref_model_sync_steps=512, router_aux_loss_coef=None),
    honoured(vllm_importance_sampling_correction=Alias("correction", True)),
    honoured(vllm_importance_sampling_mode=Alias("correction_mode", "sequence_mask")),
    honoured(vllm_importance_sampling_clip_max=Alias("correction_threshold", 3.0)),
    honoured(vllm_importance_sampling_cap=Alias("correction_threshold")),
    # Rewards
    honoured(reward_funcs=None, reward_weights=None, repetition_n_grams=3, repetition_max_penalty=-1.0),
    honoured(reward_model_name_or_path=Alias("reward_model"), cosine_max_len=1000, code_language="python"),
    honoured(cosine_min_value_wrong=Alias("cosine_wrong_short", 0.0)),
    honoured(cosine_max_value_wrong=Alias("cosine_wrong_long", -0.5)),
    honoured(cosine_min_value_correct=Alias("cosine_correct_long", 0.5)),
    honoured(cosine_max_value_correct=Alias("cosine_correct_short", 1.0)),
    honoured(max_completion_len=Alias("soft_max_length", 16384), soft_punish_cache=Alias("soft_cache_length", 4096)),
    # The optimiser
    honoured(optim="adamw_torch_fused", learning_rate=1e-6, lr_scheduler_type="linear", warmup_steps=0),
    honoured(warmup_ratio=0.0, weight_decay=0.0, adam_beta2=0.999),
    # Engines
    honoured(use_vllm=False, vllm_mode="colocate", vllm_model_impl="vllm", vllm_enable_sleep_mode=False),
    honoured(vllm_server_base_url=None, vllm_server_host=("0.0.0.0",), vllm_server_port=(8000,)),
    honoured(vllm_server_timeout=240.0, vllm_gpu_memory_utilization=0.3, vllm_tensor_parallel_size=1),
    honoured(vllm_dtype=None, vllm_enable_prefix_caching=None, vllm_max_model_length=Alias("vllm_max_model_len")),
    honoured(vllm_max_model_len=Alias("vllm_max_model_len"), vllm_group_port=Alias("vllm_server_group_port", 51216)),
    honoured(**{f"vllm_{name}": None for name in VLLM_OPTIONS}),  # forks of TRL pass on more of them
    # Saving
    honoured(output_dir="trainer_output", save_strategy="steps", save_steps=500, save_total_limit=None),
    honoured(eval_strategy="no", eval_steps=None, log_completions=False, num_completions_to_print=None),
    honoured(logging_steps=10, fsdp=None, fsdp_config=Alias("fsdp")),
    honoured(log_unique_prompts=False, wandb_log_unique_prompts=Alias("log_unique_prompts", False)),
    ignored("open-r1 never read it. dataset_config names a subset", "dataset_configs"),
    refused("covey trains causal language models", "lora_task_type", "CAUSAL_LM"),
    ignored(
        shared.KERNELS,
        "attn_implementation use_liger_loss use_liger cache_implementation use_transformers_continuous_batching "
        "transformers_continuous_batching_config use_transformers_paged use_bnb_nested_quant bnb_4bit_quant_storage",
    ),
    ignored(shared.UNPADDED, "pad_to_multiple_of"),
    ignored(shared.IN_PROCESS, "vllm_device"),
    ignored(shared.LOADER, "preprocessing_num_workers"),
    ignored(shared.PROCESSES, "ignore_bias_buffers"),
    ignored("a table of completions holds only text", "log_multimodal"),
    ignored(
        shared.HUB,
        "log_completions_hub_repo hub_model_id hub_strategy hub_private_repo hub_model_revision push_to_hub_revision "
        "overwrite_hub_revision callbacks benchmarks",
    ),
    ignored(
        shared.OF_REFUSED,
        "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg entropy_coef_min entropy_coef_max "
        "entropy_coef_delta entropy_target",
    ),
    ignored(
        "it sets a reward that needs an outside sandbox, which covey refuses",
        "code_provider code_eval_test_batch_size code_eval_scoring_mode parallel_code_exec_per_proc ioi_provider "
        "e2b_router_url morph_router_url",
    ),
    refused(shared.ADAPTIVE_ENTROPY, "use_adaptive_entropy"),
    refused(shared.NO_LOWER_BOUND, "vllm_importance_sampling_clip_min"),
    refused(shared.LORA_ONLY, "use_dora"),
    refused(shared.FOUR_BITS, "load_in_8bit"),
    refused(shared.REVISION, "model_revision", "main"),
    shared.TRAINER_OPTIONS.values(),
)
