"""Translates the options of TRL and open-r1 into run-file keys."""

import os
from typing import Any

from covey import parts
from covey.compat.reader import Keys, OptionReader, present
from covey.compat.shared import batches, inputs, outputs, rewards, sampling, training
from covey.compat.shared.options import EVERY_STEP, PLACEMENT
from covey.compat.translation import Dialect
from covey.compat.trl.options import OPTIONS

_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_SANDBOXED = ("code", "binary_code", "ioi_code", "cf_code")
_PLAIN = ("format", "tag_count", "reasoning_steps", "length")
_WITH_OPTIONS = ("cosine", "code_format", "repetition_penalty", "soft_overlong_punishment")
_OPEN_R1_REWARDS = ("accuracy", *_PLAIN, *_SANDBOXED, *_WITH_OPTIONS)
_CORNERS = {
    "min_value_wrong": "wrong_short",
    "max_value_wrong": "wrong_long",
    "min_value_correct": "correct_long",
    "max_value_correct": "correct_short",
}
_INIT_OPTIONS = ("dtype", "torch_dtype", "trust_remote_code")
_INIT_NO_EFFECT = ("attn_implementation", "use_cache", "device_map", "low_cpu_mem_usage")


def _training(opts: OptionReader) -> Keys:
    _read_model_init_kwargs(opts)
    if opts.peek("cast_lm_head_to_fp32"):
        opts.mark_translated("cast_lm_head_to_fp32")  # every run does what it asks
    opts.mark_no_effect("the output layer always gives float32", "cast_lm_head_to_fp32")
    named = [each for each in opts.peek("reward_funcs") or () if isinstance(each, str)]
    is_open_r1 = "system" in opts or "dataset_prompt_column" in opts or any(each in _OPEN_R1_REWARDS for each in named)
    keys = inputs.model_keys(opts) | (inputs.lora_keys(opts, ("usual",)) if opts["use_peft"] else {})
    keys |= {"data": _data(opts, is_open_r1)} | _rewards(opts, is_open_r1)
    batch = batches.compute_batches(opts, opts["num_generations"])
    has_lora = "lora" in keys or "lora" in opts.overrides
    keys |= batch.keys(opts) | trainer_keys(opts, batch, has_lora, vllm_mode="colocate", gdpo=False)
    keys["objective"] |= _kept_set(opts, keys)
    keys["optimizer"] = training.optimizer_keys(opts)
    keys |= _evaluation(opts, keys, batch) | outputs.save_keys(opts, batch)
    keys |= outputs.best_keys(opts, keys)
    if opts.overrides.keys() & {"tools", "episode", "environment"}:  # the length limit is then the whole episode's
        rounds = opts["max_tool_calling_iterations"]
        turns = None if rounds is None else rounds + 1
        keys["limits"] = {"turns": turns, "tokens": keys["sampling"]["max_tokens"], "seconds": None}
    return keys | outputs.track_keys(opts) | (outputs.resume_keys(opts) or {"out": opts["output_dir"]})


def trainer_keys(opts: OptionReader, batch: batches.Batches, has_lora: bool, vllm_mode: str, gdpo: bool) -> Keys:
    """Translates the options that Axolotl passes on to TRL's trainer too. `vllm_mode` and `gdpo` are defaults."""
    keys = {"sampling": sampling.sampling_keys(opts)} | sampling.engine_keys(opts, vllm_mode)
    keys |= batches.parallel_keys(opts)
    objective = training.objective_keys(opts, gdpo) | training.reference_sync_keys(opts, has_lora, strict=True)
    return keys | {"objective": objective | training.vllm_correction_keys(opts, keys)} | outputs.print_keys(opts, batch)


def _kept_set(opts: OptionReader, keys: Keys) -> Keys:
    """TRL's correction also normalises log-probs over what top-k, top-p and min-p kept. So can the built-in engine."""
    is_builtin = parts.as_mapping(opts.overrides.get("engine"), "use").get("use") == "builtin"
    is_filtered = keys["sampling"].keys() & {"top_k", "top_p", "min_p"}
    return (
        {"kept_set": True} if is_builtin and is_filtered and opts.peek("use_vllm") and opts.given("correction") else {}
    )


def _read_model_init_kwargs(opts: OptionReader) -> None:
    for name, value in (opts["model_init_kwargs"] or {}).items():
        if name in _INIT_OPTIONS:
            opts.give(name, value if isinstance(value, bool | None) else str(value).removeprefix("torch."))
        elif name in _INIT_NO_EFFECT:
            opts.no_effect[f"model_init_kwargs.{name}"] = PLACEMENT
        elif value not in (None, "main"):
            opts.refuse_key("model_init_kwargs", name, "covey cannot pass it on. Load the model yourself, and pass it.")


def _data(opts: OptionReader, is_open_r1: bool) -> Keys:
    column = opts["dataset_prompt_column"]
    return present(
        **_source(opts),
        columns=None if column == "prompt" else {column: "prompt"},
        chat=is_open_r1,
        system=opts["system"],
        chat_template=opts["chat_template"],
        template_args=opts["chat_template_kwargs"],
        **inputs.prompt_keys(opts),
    )


def _source(opts: OptionReader) -> Keys:
    mixture = opts["dataset_mixture"] or {}
    role, entries = ("dataset_mixture", mixture.get("datasets")) if mixture else ("datasets", opts["datasets"])
    opts.check_keys(role, mixture, ("datasets", "test_split_size"), seed="the run's `seed` decides every draw")
    listed: list[Keys] = []
    for entry in inputs.dataset_entries(opts, role, entries):
        entry = {{"id": "path", "config": "name"}.get(key, key): value for key, value in entry.items()}
        if entry.get("columns"):
            opts.no_effect[f"{opts.name(role)}.columns"] = "rewards see every column"
        share = present(weight=entry.get("weight") or entry.get("fraction"))
        listed += [each | share for each in inputs.to_sources(opts, role, entry, ("columns", "weight", "fraction"))]
    if listed and not _is_file(opts):
        held_out = inputs.holdout(mixture.get("test_split_size") or opts["holdout"])
        opts.mark_no_effect("only a single dataset, with no test split, is streamed", "streaming")
        if len(listed) == 1 and not (held_out or "weight" in listed[0]) and opts["streaming"]:
            return listed[0] | {"stream": True}
        return present(path=listed, holdout=held_out)
    if not opts["dataset_name"]:
        return {}
    named = {"path": opts["dataset_name"]}
    if _is_file(opts):
        opts.mark_no_effect("dataset_name is a single file", "dataset_config", "dataset_train_split")
    else:
        named |= present(subset=opts["dataset_config"], split=opts.given("dataset_train_split"))
    return named | {"stream": True} if opts["streaming"] else {"path": [named]}


def _is_file(opts: OptionReader) -> bool:
    return os.path.isfile(opts.peek("dataset_name") or "")


def _evaluation(opts: OptionReader, keys: Keys, batch: batches.Batches) -> Keys:
    opts.mark_no_effect(EVERY_STEP, "logging_steps")
    is_given = "eval_data" in opts.overrides or "holdout" in keys["data"]
    is_replaced = parts.as_mapping(opts.overrides.get("data"), "path").get("path") is not None
    if not is_given and (is_replaced or _is_file(opts) or not opts.peek("dataset_name")):
        why = "these rows have no test split. --eval_data names held-out ones"
        opts.mark_no_effect(why, "eval_strategy", "eval_steps")
        return {}
    if (when := outputs.strategy(opts, "eval_strategy", "no")) == "no":
        return {}
    default_steps = opts["logging_steps"] if when == "steps" and not opts.peek("eval_steps") else None
    found = outputs.eval_keys(opts, batch, when, default_steps)
    if is_given:
        return found
    source = present(path=opts["dataset_name"], subset=opts["dataset_config"], split=opts["dataset_test_split"])
    return found | {"eval_data": {"path": [source]}}


def _rewards(opts: OptionReader, is_open_r1: bool) -> Keys:
    if rewards.are_replaced(opts):
        return {}
    named = opts["reward_funcs"] or (("accuracy", "format", "tag_count") if is_open_r1 else ())
    models = [{"use": "reward_model", "model": each} for each in opts["reward_model"] or ()]
    return rewards.to_run_keys(rewards.apply_weights(opts, models + [_reward(opts, each) for each in named]))


def _reward(opts: OptionReader, named: Any) -> Keys:
    open_r1 = {"use": f"covey.compat.trl.open_r1.{named}"}
    match named if isinstance(named, str) else "":
        case name if name in _TRL_REWARDS:
            return {"use": f"covey.compat.trl.rewards.{name}"}
        case name if name in _PLAIN:
            return open_r1
        case name if name in _SANDBOXED:
            opts.refuse("reward_funcs", f"{name} needs an outside sandbox. Name a function of your own in its place.")
        case "accuracy":
            return {"use": "covey.compat.trl.rewards.accuracy_reward"}
        case "cosine":
            corners = {key: opts[f"cosine_{corner}"] for key, corner in _CORNERS.items()}
            return open_r1 | corners | {"max_len": opts["cosine_max_len"]}
        case "code_format":
            return open_r1 | {"language": opts["code_language"]}
        case "repetition_penalty":
            return {"use": "repetition", "n": opts["repetition_n_grams"], "max_penalty": opts["repetition_max_penalty"]}
        case "soft_overlong_punishment":
            return {"use": "soft_overlong", "max_len": opts["soft_max_length"], "cache_len": opts["soft_cache_length"]}
        case "get_soft_overlong_punishment":
            return {"use": "soft_overlong", "max_len": 1280, "cache_len": 256}
    return rewards.parse_reward(named)


TRL = Dialect("TRL", OPTIONS, _training)
