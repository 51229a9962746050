"""Each peer's core options: a value, the setting of the run that it must give, and what else it needs to act."""

SERVER = {"use_vllm": True, "vllm_mode": "server", "vllm_server_host": "a"}
HERE = {"use_vllm": True, "vllm_mode": "colocate"}
CHORD = {"chord_sft_dataset": "s", "chord_sft_per_device_train_batch_size": 1, "chord_mu_peak": 0.9}
CHORD |= {"chord_mu_valley": 0.1, "chord_mu_warmup_steps": 2, "chord_mu_decay_steps": 3}
TURNS = {"multi_turn_scheduler": "gym_scheduler"}
COSINE, REPEATS = {"reward_funcs": "cosine"}, {"reward_funcs": "repetition"}
SOFT = {"reward_funcs": "soft_overlong", "soft_cache_length": 8}
FIPO, SAPO = {"loss_type": "fipo"}, {"loss_type": "sapo"}
SYNC = {"sync_ref_model": True}
FULL = {"tuner_type": "full"}
TEACHERS = {"teacher_model_server": '[{"url": "h:1", "tags": ["x"]}, {"url": "h:2", "tags": ["y"]}]'}

OF_VLLM = {
    "gpu_memory_utilization": 0.4,
    "tensor_parallel_size": 2,
    "pipeline_parallel_size": 2,
    "data_parallel_size": 2,
    "enable_expert_parallel": True,
    "max_num_seqs": 3,
    "max_model_len": 300,
    "disable_custom_all_reduce": True,
    "enforce_eager": True,
    "limit_mm_per_prompt": {"image": 2},
    "max_lora_rank": 64,
    "enable_prefix_caching": False,
    "quantization": "fp8",
    "reasoning_parser": "deepseek_r1",
    "mm_processor_cache_gb": 0,
    "speculative_config": {"method": "ngram"},
}
SAMPLING = {
    "top_k": (5, "sampling.top_k", 5),
    "top_p": (0.8, "sampling.top_p", 0.8),
    "repetition_penalty": (1.2, "sampling.repetition_penalty", 1.2),
    "epsilon": (0.1, "objective.term.bounds", (0.9, 1.1)),
    "epsilon_high": (0.5, "objective.term.bounds", (0.8, 1.5)),
}
OF_TRL_S_KIND = SAMPLING | {
    "beta": (0.3, "objective.kl", 0.3),
    "max_completion_length": (77, "sampling.max_tokens", 77),
    "temperature": (0.6, "sampling.temperature", 0.6),
    "min_p": (0.1, "sampling.min_p", 0.1),
    "num_generations": (2, "group_size", 2),
    "num_iterations": (3, "passes", 3),
    "loss_type": ("dr_grpo", "objective.reduction", "constant"),
    "scale_rewards": (False, "objective.advantage.scale", "none"),
    "reward_weights": ([0.5], "rewards[0].weight", 0.5),
    "mask_truncated_completions": (True, "objective.mask_truncated", True),
    "sync_ref_model": (
        True,
        "objective.reference_sync and vars(run.objective.reference_sync)",
        {"every": 64, "alpha": 0.9},
    ),
    "ref_model_mixup_alpha": (0.2, "objective.reference_sync.alpha", 0.2, SYNC),
    "ref_model_sync_steps": (7, "objective.reference_sync.every", 7, SYNC),
}

SWIFT = SAMPLING | {
    f"vllm_{name}": (value, f"engine.options.get('{name}')", value, HERE) for name, value in OF_VLLM.items()
}
SWIFT |= {
    "vllm_engine_kwargs": ('{"load_format": "auto"}', "engine.options.get('load_format')", "auto", HERE),
    "stop_words": (["a", "b"], "sampling.stop", ("a", "b")),
    "use_vllm": ("True", "engine.shares_model", False),
    "vllm_mode": ("colocate", "engine.is_local", True, SERVER),
    "vllm_enable_lora": (True, "engine.sync", "adapter", HERE),
    "lora_rank": (4, "lora.rank", 4),
    "vllm_server_base_url": (["http://b:1", "http://c:2"], "engine.url", ("http://b:1", "http://c:2"), SERVER),
    "vllm_server_host": ("b", "engine.url", ("http://b:8000",), SERVER),
    "vllm_server_port": ("9", "engine.url", ("http://a:9",), SERVER),
    "vllm_server_timeout": (5, "engine.start_timeout", 5, SERVER),
    "vllm_server_group_port": (51000, "engine.sync_ports", (51000,), SERVER),
    "vllm_disable_cascade_attn": (False, "engine.options.get('disable_cascade_attn')", False, HERE),
    "enable_flattened_weight_sync": (False, "engine.bucket_mb", 1, SERVER),
    "SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE": ("64", "engine.bucket_mb", 64, SERVER),
    "async_generate": (True, "lag", 1, SERVER),
    "structured_outputs_regex": ("a+", "sampling.regex", "a+"),
    "sleep_level": (2, "engine.sleep", 2, HERE),
    "offload_optimizer": (True, "offload", True, HERE),
    "offload_model": (True, "offload", True, HERE),
    "generation_batch_size": (32, "prompts_per_step, run.updates_per_step", (4, 4)),
    "steps_per_generation": (3, "prompts_per_step, run.updates_per_step", (3, 3)),
    "teacher_tag_key": ("kind", "teacher[1].when", {"kind": ["y"]}, TEACHERS),
    "teacher_kl_coef": (0.5, "objective.teacher_weight", 0.5, TEACHERS),
    "delta": (3, "objective.term.delta", 3),
    "cosine_min_len_value_wrong": (7, "rewards[0].arguments['wrong_short']", 7, COSINE),
    "cosine_max_len_value_wrong": (7, "rewards[0].arguments['wrong_long']", 7, COSINE),
    "cosine_min_len_value_correct": (7, "rewards[0].arguments['correct_short']", 7, COSINE),
    "cosine_max_len_value_correct": (7, "rewards[0].arguments['correct_long']", 7, COSINE),
    "cosine_max_len": (7, "rewards[0].arguments['max_len']", 7, COSINE),
    "repetition_n_grams": (2, "rewards[0].arguments['n']", 2, REPEATS),
    "repetition_max_penalty": (-2, "rewards[0].arguments['max_penalty']", -2, REPEATS),
    "soft_max_length": (99, "rewards[0].arguments['max_len']", 99, SOFT),
    "soft_cache_length": (9, "rewards[0].arguments['cache_len']", 9, SOFT),
    "reward_model": ("a/rm", "rewards[-1].arguments.get('model')", "a/rm"),
    "reward_model_plugin": ("genrm", "rewards[-1].arguments.get('key')", "genrm", {"reward_model": "a/rm"}),
    "chord_sft_dataset": (
        "t#5",
        "demonstrations.data.path[0].path, run.demonstrations.data.path[0].rows",
        ("t", 5),
        CHORD,
    ),
    "chord_sft_per_device_train_batch_size": (
        3,
        "demonstrations_per_update",
        3 * 2 * 4,
        CHORD | {"NPROC_PER_NODE": 2, "gradient_accumulation_steps": 4},
    ),
    "chord_enable_phi_function": (True, "demonstrations.token_weights", True, CHORD),
    "chord_mu_warmup_steps": (9, "demonstrations.weight_at(9)", 0.9, CHORD),
    "chord_mu_decay_steps": (8, "demonstrations.weight_at(2 + 4)", 0.5, CHORD),
    "chord_mu_peak": (0.6, "demonstrations.weight_at(2)", 0.6, CHORD),
    "chord_mu_valley": (0.3, "demonstrations.weight_at(99)", 0.3, CHORD),
    "sync_ref_model": (
        True,
        "objective.reference_sync and vars(run.objective.reference_sync)",
        {"every": 512, "alpha": 0.6},
        FULL,
    ),
    "ref_model_sync_steps": (7, "objective.reference_sync.every", 7, FULL | SYNC),
    "ref_model_mixup_alpha": (0.2, "objective.reference_sync.alpha", 0.2, FULL | SYNC),
    "multi_turn_scheduler": ("mine", "episode and run.episode.arguments['key']", "mine"),
    "max_turns": (3, "limits.turns, run.episode.arguments['max_turns']", (3, 3), TURNS),
    "completion_length_limit_scope": ("total", "limits.tokens", 512, TURNS),
    "use_gym_env": (True, "episode.name", "gym_reward", TURNS),
    "gym_env": ("math_env", "episode.arguments['gym_env'], run.episode.name", ("math_env", "gym_reward"), TURNS),
    "dynamic_sample": (True, "objective.resample and run.objective.resample.rounds", 3),
    "max_resample_times": (5, "objective.resample.rounds", 5, {"dynamic_sample": True}),
    "overlong_filter": (True, "objective.mask_truncated", True),
    "scale_rewards": ("batch", "objective.advantage.scale", "batch"),
    "log_entropy": (True, "objective.log_entropy", True),
    "top_entropy_quantile": (0.2, "objective.top_entropy", 0.2),
    "importance_sampling_level": ("sequence_token", "objective.ratio", "sequence_token"),
    "tau_pos": (2, "objective.term.tau_pos", 2, SAPO),
    "tau_neg": (2, "objective.term.tau_neg", 2, SAPO),
    "advantage_estimator": ("rloo", "objective.advantage.scale, run.objective.kl_in", ("none", "reward")),
    "kl_in_reward": (True, "objective.kl_in", "reward"),
    "real_tau": (0.1, "objective.term.tau", 0.1, {"loss_type": "real"}),
    "fipo_decay_rate": (8, "objective.term.half_life", 8, FIPO),
    "fipo_clip_range": (None, "objective.term.clip_range", None, FIPO),
    "fipo_clip_high_only": (False, "objective.term.clip_high_only", False, FIPO),
    "fipo_safety_threshold": (3, "objective.term.safety_threshold", 3, FIPO),
    "num_generations_eval": (2, "eval_group_size", 2, {"val_dataset": "v", "per_device_eval_batch_size": 8}),
    "dataset_shuffle": (False, "shuffle", False),
    "rollout_importance_sampling_mode": (
        "token_mask",
        "objective.correction and run.objective.correction.mode",
        "token_mask",
    ),
    "rollout_importance_sampling_threshold": (
        5,
        "objective.correction.threshold",
        5,
        {"rollout_importance_sampling_mode": "token_mask"},
    ),
    "log_rollout_offpolicy_metrics": (True, "objective.log_mismatch", True),
    "wandb_log_unique_prompts": (
        True,
        "track[0].unique_prompts",
        True,
        {"report_to": "wandb", "log_completions": True},
    ),
    "off_policy_sequence_mask_delta": (0.3, "objective.off_policy_mask", 0.3),
}

EASYDEL = OF_TRL_S_KIND | {
    "trainer_prefix": ("mine", "label", "mine"),
    "remove_unused_columns": (True, "data.transform", "covey.compat.transforms.only_the_prompt"),
    "max_prompt_length": (9, "data.max_prompt_tokens, run.data.overlong", (9, "cut")),
    "max_sequence_length": (600, "sampling.max_tokens", 600 - 512),
    "learning_rate": ("5e-5", "optimizer.lr", 5e-5),
    "delta": (3, "objective.term.delta", 3),
    "importance_sampling_level": ("sequence", "objective.ratio", "sequence"),
    "tools": ([{"name": "look"}], "data.tools", [{"name": "look"}]),
    "skip_apply_chat_template": (True, "data.chat_template", "{% for m in messages %}{{ m.content }}{% endfor %}"),
    "num_return_sequences": (2, "group_size", 2),
    "generation_kwargs": ({"temperature": 0.3}, "sampling.temperature", 0.3, {"temperature": 0.5}),
    "chat_template_kwargs": ({"x": 1}, "data.template_args", {"x": 1}),
    "top_entropy_quantile": (0.2, "objective.top_entropy", 0.2),
}

_AXOLOTL = OF_TRL_S_KIND | {
    "use_vllm": (True, "engine.is_local", False),
    "vllm_server_host": ("b", "engine.url", ("http://b:8000",), {"use_vllm": True}),
    "vllm_server_port": (9, "engine.url", ("http://127.0.0.1:9",), {"use_vllm": True}),
    "vllm_server_timeout": (5, "engine.start_timeout", 5, {"use_vllm": True}),
    "vllm_guided_decoding_regex": ("a+", "sampling.regex", "a+"),
    "reward_funcs": (["a/rm"], "rewards[0].use", "reward_model"),
    "log_completions": (True, "print_completions", 8),
    "num_completions_to_print": (3, "print_completions", 3, {"log_completions": True}),
}
AXOLOTL = {
    f"trl.{name}": (*case[:3], *({f"trl.{key}": value for key, value in needs.items()} for needs in case[3:]))
    for name, case in _AXOLOTL.items()
}

FAST_LLM = {
    "epsilon": SAMPLING["epsilon"],
    "kl_coef": (0.3, "objective.kl", 0.3),
    "ratio_threshold": (2, "objective.ratio_stop", 2),
    "use_advantages": (False, "objective.advantage.compares", False),
}

CASES = {"swift": SWIFT, "easydel": EASYDEL, "axolotl": AXOLOTL, "fastllm": FAST_LLM}
