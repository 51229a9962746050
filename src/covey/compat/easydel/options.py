"""EasyDeL's options, with its defaults. In a YAML file, most stand under `trainer`."""

import re
from collections.abc import Mapping
from typing import Any

from covey.compat.options import Alias, honoured, ignored, refused, table
from covey.compat.shared import options as shared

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
    honoured(mixture={}, reward_model=None, reward_funcs=None, reward_weights=None),
    honoured(remove_unused_columns=False, max_prompt_length=512, max_completion_length=256, max_length=None),
    honoured(max_sequence_length=Alias("max_length")),
    honoured(tools=None, skip_apply_chat_template=False, chat_template_kwargs=None),
    honoured(total_batch_size=32, gradient_accumulation_steps=1, num_train_epochs=10, num_iterations=1),
    honoured(num_generations=Alias("num_generations", 4), num_return_sequences=Alias("num_generations", 4)),
    honoured(max_training_steps=Alias("max_steps"), shuffle_train_dataset=Alias("shuffle", True)),
    honoured(shuffle_seed_train=Alias("seed")),
    honoured(temperature=1.0, top_p=1.0, top_k=None, min_p=None, repetition_penalty=1.0, generation_kwargs=None),
    honoured(beta=0.04, epsilon=0.2, epsilon_high=None, delta=None, loss_type="dapo", scale_rewards="group"),
    honoured(importance_sampling_level="token", mask_truncated_completions=False, top_entropy_quantile=1.0),
    honoured(sync_ref_model=False, ref_model_mixup_alpha=0.9, ref_model_sync_steps=64),
    honoured(learning_rate=1e-6, warmup_steps=0, weight_decay=0.01, optimizer=Alias("optim", "adamw")),
    honoured(scheduler=Alias("lr_scheduler_type", "none"), learning_rate_end=Alias("min_lr")),
    honoured(clip_grad=Alias("max_grad_norm"), do_eval=Alias("eval_strategy", False)),
    honoured(evaluation_steps=Alias("eval_steps"), save_directory=Alias("output_dir", "EasyDeL-Checkpoints")),
    honoured(trainer_prefix=Alias("label", "grpotrainer"), model_name=None, save_steps=None, save_total_limit=None),
    honoured(use_wandb=True, wandb_entity=None, wandb_kwargs=None, wandb_name=Alias("run_name")),
    ignored(shared.LOADER, "dataset_num_proc dataloader_* use_grain grain_*"),
    ignored("covey sizes its own micro-batches", "eval_batch_size"),
    ignored(shared.EVERY_STEP, "log_steps report_steps progress_bar_type log_grad_norms track_memory verbose"),
    ignored(shared.TRACKER, "wandb_* report_metrics weight_distribution_*"),
    ignored(shared.WHOLE, "save_optimizer_state do_last_save"),
    ignored("a folder that holds a run always resumes", "resume_if_possible"),
    ignored(_JAX, "sharding backend step_partition_spec auto_shard_states esurge esurge_* use_esurge_generation"),
    ignored(f"{_JAX}. Keys that change the model are refused", "base_config", _changes_the_model),
    ignored("`covey train` validates and then trains", "actions"),
    ignored(shared.FROM_FILES, "model.task"),
    refused("covey quantises with `quantize`, under `lora`", "quantization"),
    refused("change the model's own files instead", "model.extra_kwargs"),
)
