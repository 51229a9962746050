"""Translates EasyDeL's options into run-file keys."""

import os
from typing import Any

from covey.chat.template import PREFORMATTED
from covey.compat.easydel.options import GSPO_DEFAULTS, OPTIONS
from covey.compat.reader import Keys, OptionReader, present
from covey.compat.shared import batches, inputs, outputs, rewards, sampling, training
from covey.compat.shared.options import OF_REFUSED, PLACEMENT
from covey.compat.translation import Dialect

_OWN_LOADER = "covey reads all rows first, and draws them by the trainer's settings"
_METHODS = {"grpo": {}, "gspo": GSPO_DEFAULTS, "gfpo": {}}  # without its filter, which is refused, GFPO is GRPO
_LOADER_KEYS = """batch_size streaming cache_dir seed shuffle_buffer_size dask_storage_options prefetch_workers
prefetch_buffer_size cloud_max_retries cloud_retry_delay cache_remote_files cache_expiry_seconds block_mixture
mixture_block_size use_sharded_source use_fast_loader num_workers prefetch_size enable_caching save""".split()
_PACKING_KEYS = "tokens_field_name pack_seq_length pack_eos_token_id pack_shuffle pack_shuffle_buffer_factor".split()
_RESHAPING_KEYS = """pack_tokens pack_on_the_fly tokenize_callback tokenization mixture_weights stop_strategy
format_callback preprocessing_fn pixel_field image_size""".split()
_BY_SHAPE = "the prompt is found by the row's shape, and rewards see every column"
_RESHAPES = "covey trains on each row once in an epoch, as it is. Use --data.transform, or a source's `weight`."
_JAX_KEYS = ("param_dtype", "precision", "verbose", "device", "from_torch")


def _training(opts: OptionReader) -> Keys:
    opts.set_defaults(**opts.choice("rlhf_type", _METHODS, {}))
    prompts = opts["total_batch_size"] * opts["gradient_accumulation_steps"]
    batch = batches.Batches(prompts, opts["num_generations"])  # EasyDeL's steps count batches, not updates
    keys = inputs.model_keys(opts) | _loading(opts) | {"data": _data(opts)} | _rewards(opts) | batch.keys(opts)
    keys |= {"passes": opts["num_iterations"], "sampling": sampling.sampling_keys(opts, _max_tokens(opts))}
    keys["objective"] = training.objective_keys(opts) | training.reference_sync_keys(opts, has_lora=False, strict=False)
    keys["optimizer"] = training.optimizer_keys(opts)
    if "eval_data" in opts.overrides and opts["eval_strategy"]:
        keys |= outputs.eval_keys(opts, batch, "steps")
    keys |= outputs.save_keys(opts, batch) | outputs.track_keys(opts) | present(label=opts.given("label"))
    return keys | {"out": os.path.join(opts["output_dir"], opts["model_name"] or "").rstrip(os.sep) or os.sep}


def _loading(opts: OptionReader) -> Keys:
    loader = opts["model_init_kwargs"]
    unused = dict.fromkeys(_JAX_KEYS, PLACEMENT)
    opts.check_keys("model_init_kwargs", loader, ("dtype", "trust_remote_code"), **unused)
    is_float32 = loader.get("dtype") in ("fp32", "float32")
    return present(dtype="float32" if is_float32 else None, trust_remote_code=loader.get("trust_remote_code") or None)


def _max_tokens(opts: OptionReader) -> int | None:
    if "max_length" not in opts or "max_completion_length" in opts:
        opts.mark_no_effect("max_prompt_length and max_completion_length decide", "max_length")
        return None
    if (room := opts["max_length"] - (opts["max_prompt_length"] or 0)) < 1:
        opts.refuse("max_length", "it must be over max_prompt_length.")
    return max(int(room), 1)


def _data(opts: OptionReader) -> Keys:
    listed, mixture = [], opts["mixture"]
    unused = dict.fromkeys(_LOADER_KEYS, _OWN_LOADER) | dict.fromkeys(_PACKING_KEYS, OF_REFUSED)
    unused |= dict.fromkeys(("text_target_field", "image_target_field"), _BY_SHAPE)
    opts.check_keys("mixture", mixture, ["informs", *_RESHAPING_KEYS], **unused)
    for key in filter(mixture.get, _RESHAPING_KEYS):
        opts.refuse_key("mixture", key, _RESHAPES)
    for entry in inputs.dataset_entries(opts, "mixture", mixture.get("informs")):
        for key in filter(entry.get, ("content_field", "additional_fields")):
            opts.no_effect[f"mixture.informs.{key}"] = _BY_SHAPE
        for key in filter(entry.get, _RESHAPING_KEYS):
            opts.refuse_key("mixture", f"informs.{key}", _RESHAPES)
        entry |= {"path": entry.pop("type", None), "name": entry.pop("dataset_split_name", entry.get("name"))}
        own = present(rows=entry.get("num_rows"), columns=entry.get("format_fields"))
        read = ("num_rows", "format_fields", "content_field", "additional_fields", *_RESHAPING_KEYS)
        listed += [each | own for each in inputs.to_sources(opts, "mixture", entry, read)]
    return present(
        path=listed or None,
        chat=False,
        chat_template=PREFORMATTED if opts["skip_apply_chat_template"] else None,
        template_args=opts["chat_template_kwargs"],
        tools=[_schema(tool) for tool in opts["tools"] or ()] or None,
        **inputs.prompt_keys(opts),
    )


def _schema(tool: Any) -> Any:
    if not callable(tool):
        return tool
    from covey.chat.tool_schemas import tool_schema

    return tool_schema(tool)


def _rewards(opts: OptionReader) -> Keys:
    if rewards.are_replaced(opts):
        return {}
    named = [each.get("name_or_path") if isinstance(each, dict) else each for each in opts["reward_model"] or ()]
    listed = [{"use": "reward_model", "model": each} for each in named]
    listed += map(rewards.parse_reward, opts["reward_funcs"] or ())
    return rewards.to_run_keys(rewards.apply_weights(opts, listed))


EASYDEL = Dialect("EasyDeL", OPTIONS, _training)
