"""From the options of TRL and open-r1 to a run."""

import os
from typing import Any

from covey import parts
from covey.compat.reader import OptionReader, present
from covey.compat.shared import batches, model, processes, rewards, sampling, saving, sources, training
from covey.compat.shared.options import EVERY_STEP
from covey.compat.shared.tracking import tracking
from covey.compat.shared.training import optimizer
from covey.compat.translation import Dialect, Keys
from covey.compat.trl.options import OPTIONS

_OF_TRL = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_SANDBOXED = ("code", "binary_code", "ioi_code", "cf_code")
_PLAIN = ("format", "tag_count", "reasoning_steps", "length")
_OF_OPEN_R1 = (
    *_PLAIN,
    *_SANDBOXED,
    "accuracy",
    "cosine",
    "code_format",
    "repetition_penalty",
    "soft_overlong_punishment",
)
_CORNERS = {
    "min_value_wrong": "wrong_short",
    "max_value_wrong": "wrong_long",
    "min_value_correct": "correct_long",
    "max_value_correct": "correct_short",
}
_LOADING = {"dtype": "dtype", "torch_dtype": "torch_dtype", "trust_remote_code": "trust_remote_code"}
_HOW_TO_LOAD = ("attn_implementation", "use_cache", "device_map", "low_cpu_mem_usage")


def _training(sheet: OptionReader) -> Keys:
    _read_loading(sheet)
    if sheet.peek("cast_lm_head_to_fp32"):
        sheet.given("cast_lm_head_to_fp32")  # every run does what it asks
    sheet.mark_no_effect("the output layer always gives float32", "cast_lm_head_to_fp32")
    named = [each for each in sheet.peek("reward_funcs") or () if isinstance(each, str)]
    is_open_r1 = "system" in sheet or "dataset_prompt_column" in sheet or any(each in _OF_OPEN_R1 for each in named)
    keys = model.model(sheet) | (model.lora(sheet, ("usual",)) if sheet["use_peft"] else {})
    keys |= {"data": _data(sheet, is_open_r1)} | _rewards(sheet, is_open_r1)
    sized = batches.in_completions(sheet, sheet["num_generations"])
    keys |= sized.keys(sheet) | training_keys(sheet, sized, "lora" in keys or "lora" in sheet.overrides)
    keys |= {"optimizer": optimizer(sheet)} | _evaluation(sheet, keys, sized) | saving.saving(sheet, sized)
    if sheet.overrides.keys() & {"tools", "episode", "environment"}:  # the length limit is then the whole episode's
        rounds = sheet["max_tool_calling_iterations"]
        turns = None if rounds is None else rounds + 1
        keys["limits"] = {"turns": turns, "tokens": keys["sampling"]["max_tokens"], "seconds": None}
    return keys | tracking(sheet) | (saving.resumed(sheet) or {"out": sheet["output_dir"]})


def training_keys(
    sheet: OptionReader, sized: batches.Batches, is_adapted: bool, mode: str = "colocate", gdpo: bool = False
) -> Keys:
    """What Axolotl hands on to TRL too. `mode` is vLLM's default."""
    keys = {"sampling": sampling.sampling(sheet)} | sampling.engine(sheet, mode) | processes.parallel(sheet)
    found = training.objective(sheet, gdpo) | training.reference_sync(sheet, is_adapted, insists=True)
    return keys | {"objective": found | training.correction_for_vllm(sheet, keys)} | saving.printing(sheet, sized)


def _read_loading(sheet: OptionReader) -> None:
    for name, value in (sheet["model_init_kwargs"] or {}).items():
        if name in _LOADING:
            sheet.give(_LOADING[name], value if isinstance(value, bool | None) else str(value).removeprefix("torch."))
        elif name in _HOW_TO_LOAD:
            sheet.idle[f"model_init_kwargs.{name}"] = "covey decides how the model is placed and run"
        elif value not in (None, "main"):
            sheet.refuse("model_init_kwargs", f"covey cannot pass on `{name}`. Load the model yourself, and pass it.")


def _data(sheet: OptionReader, is_open_r1: bool) -> Keys:
    column, limit = sheet["dataset_prompt_column"], sheet["max_prompt_length"]
    return present(
        **_source(sheet),
        columns=None if column == "prompt" else {column: "prompt"},
        chat=is_open_r1,
        system=sheet["system"],
        chat_template=sheet["chat_template"],
        template_args=sheet["chat_template_kwargs"],
        max_prompt_tokens=limit,
        overlong="cut" if limit else None,
        **sources.used_columns(sheet),
    )


def _source(sheet: OptionReader) -> Keys:
    mixture = sheet["dataset_mixture"] or {}
    role, entries = ("dataset_mixture", mixture.get("datasets")) if mixture else ("datasets", sheet["datasets"])
    sheet.within(role, mixture, ("datasets", "test_split_size"), seed="the run's `seed` decides every draw")
    listed: list[Keys] = []
    for entry in sources.entries(sheet, role, entries):
        entry = {{"id": "path", "config": "name"}.get(key, key): value for key, value in entry.items()}
        if entry.get("columns"):
            sheet.idle[f"{sheet.name(role)}.columns"] = "rewards see every column"
        share = present(weight=entry.get("weight") or entry.get("fraction"))
        listed += [each | share for each in sources.sources(sheet, role, entry, ("columns", "weight", "fraction"))]
    if listed and not _is_file(sheet):
        return {"path": listed, "holdout": sources.holdout(mixture.get("test_split_size"))}
    if not sheet["dataset_name"]:
        return {}
    named = {"path": sheet["dataset_name"]}
    if _is_file(sheet):
        sheet.mark_no_effect("dataset_name is a single file", "dataset_config", "dataset_train_split")
    else:
        named |= present(subset=sheet["dataset_config"], split=sheet.given("dataset_train_split"))
    return named | {"stream": True} if sheet["streaming"] else {"path": [named]}


def _is_file(sheet: OptionReader) -> bool:
    return os.path.isfile(sheet.peek("dataset_name") or "")


def _evaluation(sheet: OptionReader, keys: Keys, sized: batches.Batches) -> Keys:
    sheet.mark_no_effect(EVERY_STEP, "logging_steps")
    is_given = "eval_data" in sheet.overrides or "holdout" in keys["data"]
    is_replaced = parts.as_mapping(sheet.overrides.get("data"), "path").get("path") is not None
    if not is_given and (is_replaced or _is_file(sheet) or not sheet.peek("dataset_name")):
        sheet.mark_no_effect(
            "these rows have no test split. --eval_data names held-out ones", "eval_strategy", "eval_steps"
        )
        return {}
    if (when := saving.strategy(sheet, "eval_strategy", "no")) == "no":
        return {}
    usual = sheet["logging_steps"] if when == "steps" and not sheet.peek("eval_steps") else None
    found = saving.evaluating(sheet, sized, when, usual)
    batches.check_evaluation(sheet, found["eval_group_size"])
    if is_given:
        return found
    source = present(path=sheet["dataset_name"], subset=sheet["dataset_config"], split=sheet["dataset_test_split"])
    return found | {"eval_data": {"path": [source]}}


def _rewards(sheet: OptionReader, is_open_r1: bool) -> Keys:
    if rewards.are_replaced(sheet):
        return {}
    named = sheet["reward_funcs"] or ("accuracy", "format", "tag_count") * is_open_r1
    models = [{"use": "reward_model", "model": each} for each in sheet["reward_model"] or ()]
    return rewards.to_run_keys(rewards.apply_weights(sheet, models + [_reward(sheet, each) for each in named]))


def _reward(sheet: OptionReader, named: Any) -> Keys:
    name, ours = named if isinstance(named, str) else "", {"use": f"covey.compat.trl.open_r1.{named}"}
    if name in _OF_TRL:
        return {"use": f"covey.compat.trl.rewards.{name}"}
    if name in _PLAIN:
        return ours
    if name in _SANDBOXED:
        sheet.refuse("reward_funcs", f"{name} needs an outside sandbox. Name a function of your own in its place.")
    match name:
        case "accuracy":
            return {"use": "covey.compat.trl.rewards.accuracy_reward"}
        case "cosine":
            corners = {key: sheet[f"cosine_{corner}"] for key, corner in _CORNERS.items()}
            return ours | corners | {"max_len": sheet["cosine_max_len"]}
        case "code_format":
            return ours | {"language": sheet["code_language"]}
        case "repetition_penalty":
            return {
                "use": "repetition",
                "n": sheet["repetition_n_grams"],
                "max_penalty": sheet["repetition_max_penalty"],
            }
        case "soft_overlong_punishment":
            return {
                "use": "soft_overlong",
                "max_len": sheet["soft_max_length"],
                "cache_len": sheet["soft_cache_length"],
            }
        case "get_soft_overlong_punishment":
            return {"use": "soft_overlong", "max_len": 1280, "cache_len": 256}
    return rewards.parse_reward(named)


TRL = Dialect("TRL", OPTIONS, _training)
