"""The options of transformers' trainer, which ms-swift, TRL and Axolotl pass on, and the notes that tables share."""

import re
from typing import Any

from covey.compat.options import Alias, honoured, ignored, refused, table

LOADER = "covey reads rows as it needs them, without loader processes or a cache"
TRACKER = "covey sends only its own metrics and completions, and only to TensorBoard and wandb"
EVERY_STEP = "every step is logged"
KERNELS = "covey chooses its own kernels, and never holds whole logits"
UNPADDED = "covey packs each batch itself, without padding"
PROCESSES = "covey arranges its processes itself"
HUB = "covey uploads nothing to the hub"
WHOLE = "a checkpoint is always whole and in covey's format, and `model/` is always safetensors"
FROM_FILES = "the model's own files say this"
CONTEXT = "`context_parallel` always gathers all keys and values"
MEMORY = "covey recomputes, tiles and offloads activations as far as a micro-batch needs"
PLACEMENT = "covey decides how the model is placed and run"
HELD_OUT = "covey evaluates by sampling and rewarding all held-out rows, and in no other way"
OTHER_METHOD = "it belongs to another kind of training, and GRPO never reads it"
OF_REFUSED = "it sets a method that covey refuses"
MODEL_FILES = "change the model's own files instead"
ONE_RATE = "all trained weights have one learning rate"
FOUR_BITS = "covey quantises only to 4 bits, with bitsandbytes"
ADAPTIVE_ENTROPY = "covey's entropy bonus has a fixed weight"
NO_LOWER_BOUND = "covey's correction has no lower bound"
IN_PROCESS = "vLLM runs on the trainer's own devices, or as a server"
LORA_ONLY = "covey trains all weights, or a plain LoRA adapter"
REVISION = "covey loads the main revision. Download another, and name its folder"


def _resizes_the_batch(config: Any) -> str | None:
    """Checks `accelerator_config`, which is a mapping or its JSON."""
    if re.search(r"""split_batches['"]?\s*[:=]\s*true|\bnum_steps""", str(config), re.IGNORECASE):
        return "split_batches and num_steps change the batch. Set the batch size and accumulation themselves."
    return None


def _shares_rows(config: Any) -> str | None:
    """Checks `parallelism_config`, which is a mapping, its JSON or accelerate's object."""
    if re.search(r"""\b[tcs]p_size['"]?\s*[:=]\s*(?!1\b)\d""", str(config)):
        return "processes that share rows make the batch smaller. Count the others with --num_processes instead."
    return None


TRAINER_OPTIONS = table(
    honoured(num_processes=None, accelerate_config=None, deepspeed=None, fsdp=None),
    honoured(resume_from_checkpoint=None, lr_scheduler_kwargs=None, warmup_ratio=None),
    honoured(seed=42, max_grad_norm=1.0, adam_beta1=0.9, adam_epsilon=1e-8),
    honoured(activation_checkpointing=Alias("gradient_checkpointing"), evaluation_strategy=Alias("eval_strategy")),
    honoured(metric_for_best_model=None, greater_is_better=None, use_cpu=False, no_cuda=Alias("use_cpu")),
    honoured(per_gpu_train_batch_size=Alias("per_device_train_batch_size")),
    honoured(per_gpu_eval_batch_size=Alias("per_device_eval_batch_size")),
    honoured(report_to="none", run_name=None, wandb_project=None, wandb_entity=None, wandb_run_group=None),
    ignored("TensorBoard's files go to `tensorboard/` in the run's folder", "logging_dir"),
    ignored(
        LOADER,
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context dataloader_in_order dataset_num_proc",
    ),
    ignored("a short last batch is trained on", "dataloader_drop_last"),
    ignored("`seed` decides every draw", "data_seed full_determinism"),
    ignored(
        TRACKER,
        "project wandb_* swanlab_* trackio_* mlflow_* comet_* "
        "include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics",
    ),
    ignored(
        EVERY_STEP,
        "logging_steps logging_strategy logging_first_step log_level log_level_replica log_on_each_node "
        "logging_nan_inf_filter disable_tqdm debug",
    ),
    ignored(
        KERNELS,
        "use_liger_kernel liger_* torch_compile torch_compile_* tf32 use_cache torch_empty_cache_steps bf16_full_eval "
        "fp16_full_eval auto_find_batch_size average_tokens_across_devices jit_mode_eval use_ipex torchdynamo "
        "fp16_opt_level fp16_backend half_precision_backend past_index",
    ),
    ignored(MEMORY, "gradient_checkpointing_kwargs activation_checkpointing_kwargs"),
    ignored(UNPADDED, "group_by_length length_column_name"),
    ignored("GRPO draws its prompts with a sampler of its own", "train_sampling_strategy"),
    ignored(
        PROCESSES,
        "ddp_find_unused_parameters ddp_* local_rank ds3_gather_for_generation fsdp_config fsdp_min_num_params "
        "fsdp_transformer_layer_cls_to_wrap dispatch_batches ray_scope tpu_* mp_parameters use_mps_device",
    ),
    ignored(f"{PROCESSES}. Keys that change the batch are refused", "accelerator_config", _resizes_the_batch),
    ignored(f"{PROCESSES}. Keys that change the batch are refused", "parallelism_config", _shares_rows),
    ignored(HUB, "push_to_hub push_to_hub_* hub_*"),
    ignored(WHOLE, "save_only_model save_safetensors save_on_each_node"),
    ignored("a folder that holds a run is resumed, and never overwritten", "overwrite_output_dir"),
    ignored(
        "with held-out rows, one evaluation comes first and one last", "eval_on_start eval_accumulation_steps do_train"
    ),
    ignored("eval_strategy decides", "do_eval do_predict"),
    ignored(
        HELD_OUT,
        "eval_delay prediction_loss_only eval_do_concat_batches eval_use_gather_object include_for_metrics "
        "include_inputs_for_metrics batch_eval_metrics use_legacy_prediction_loop label_names",
    ),
    ignored("a run always saves a checkpoint when it is told to stop", "enable_jit_checkpoint"),
    refused("a checkpoint holds no state of callbacks", "restore_callback_states_from_checkpoint"),
    refused("it changes the batch. Set the batch size and accumulation themselves", "split_batches"),
    refused("covey has AdamW and SGD", "adafactor"),
    refused(
        "`model/` holds the last weights. Leave it out, and name the best checkpoint, which is kept, to `covey export`",
        "load_best_model_at_end",
    ),
    ignored("dropout is always off, so that the trainer's log-probs are the sampler's", "lora_dropout disable_dropout"),
    refused("covey adds no noise and smooths no labels", "neftune_noise_alpha label_smoothing_factor"),
    refused("a resumed run always continues from its place in the data", "ignore_data_skip"),
    refused("the optimiser takes only its usual settings", "optim_args optim_target_modules"),
)
