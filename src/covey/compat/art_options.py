"""ART's options, for the listing. `compat/art` applies them, and cannot be imported without its extra."""

from covey.compat.option import Option, idle, refused, table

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
    "peft_args.r": "lora.rank",
    "peft_args.lora_alpha": "lora.alpha",
    "engine_args": "engine",
    "trainer_args.max_grad_norm": "optimizer.max_grad_norm",
    "trainer_args.weight_decay": "optimizer.weight_decay",
    "trainer_args.adam_beta2": "optimizer.betas",
    "trainer_args.optim": "optimizer.name",
    "chat_template_kwargs": "data.template_args",
}

OPTIONS = table(
    *(Option(name, "honoured", maps_to=key) for name, key in _KEYS.items()),
    *idle("covey always trains in the script's process", "in_process"),
    *refused(
        "choose GPUs with CUDA_VISIBLE_DEVICES, and sample on others through a server",
        "trainer_gpu_ids inference_gpu_ids",
    ),
)
