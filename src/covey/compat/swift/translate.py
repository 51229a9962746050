"""Translates ms-swift's options into run-file keys."""

import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey import parts
from covey.compat.reader import Keys, OptionReader, present
from covey.compat.shared import batches, inputs, outputs, sampling, training
from covey.compat.swift import translate_rewards
from covey.compat.swift.options import OPTIONS
from covey.compat.translation import Dialect
from covey.data.normalize import load_rows
from covey.data.rows import TRAIN_SPLITS
from covey.data.source import Data
from covey.errors import InputError
from covey.text_files import read_text

_METHODS = {"grpo": False, "gkd": True}
_TUNERS = {"lora": True, "full": False}
_IMAGE_LIMITS = ("max_pixels", "min_pixels", "max_image_tokens", "min_image_tokens")
_VISION_ROLES = ("freeze_vit", "freeze_aligner", *_IMAGE_LIMITS)
_SOURCE = re.compile(r"(?:(?P<hub>hf|ms)::)?(?P<path>.+?)(?::(?P<subsets>[^:\\]+?))?(?:#(?P<rows>\d+))?", re.I)
# ModelScope's ids, where the same rows have another on the Hugging Face hub.
_MIRRORS = {
    "modelscope/gsm8k": {"path": "openai/gsm8k", "subset": "main"},
    "AI-ModelScope/clevr_cogen_a_train": {"path": "leonardPKU/clevr_cogen_a_train"},
}
_STRATEGIES = {"left": "cut", "delete": "skip", "raise": "refuse"}
_TEACHER_PROMPT = "teacher_prompt"
_MU = {"warmup": "warmup_steps", "decay": "decay_steps", "weight": "peak", "final_weight": "valley"}


def _training(opts: OptionReader) -> Keys:
    is_gkd = opts.choice("rlhf_type", _METHODS, False)
    if "global_batch_size" in opts and "tuner_type" not in opts:  # the Megatron launcher's default
        opts.give("tuner_type", "full")
    keys = inputs.model_keys(opts) | _adapter(opts) | _vision(opts) | {"data": _data(opts)}
    keys |= batches.parallel_keys(opts)
    keys |= sampling.engine_keys(opts, is_sharded=opts.overrides.get("parallel", keys.get("parallel")) == "fsdp")
    keys |= translate_rewards.rewards_and_episode(opts, keys.get("engine", {}))
    has_rewards = any(key in keys or key in opts.overrides for key in ("rewards", "episode"))
    keys |= present(teacher=_teachers(opts, keys["data"], has_rewards) or None)
    batch = batches.compute_batches(opts, 1 if is_gkd else opts["num_generations"], allow_both=True)
    keys |= batch.keys(opts) | present(demonstrations=_demonstrations(opts, batch))
    keys["sampling"] = sampling.sampling_keys(opts)
    keys["objective"] = _gkd(opts) if is_gkd else _objective(opts, keys, has_rewards)
    keys["optimizer"] = training.optimizer_keys(opts, lr=1e-4 if "lora" in keys else 1e-5)
    logged = {True: "text", False: "none", None: None}[opts.given("log_rollouts")]
    keys |= _evaluation(opts, keys, batch) | outputs.save_keys(opts, batch) | present(log_rollouts=logged)
    keys |= outputs.best_keys(opts, keys) | outputs.track_keys(opts, completions="log_rollouts")
    return keys | (outputs.resume_keys(opts) or {"out": _output_folder(opts)})


def _serving(opts: OptionReader) -> Keys:
    """Translates `swift rollout`. Logprobs that are taken after the temperature suit a trainer at any temperature."""
    keys = inputs.model_keys(opts) | _vision(opts) | sampling.serve_keys(opts)
    keys["sampling"] = {"temperature": 0.9}
    if opts["vllm_enable_lora"]:
        keys["lora"] = {"rank": keys["engine"].pop("max_lora_rank", 16)}
    if notice := translate_rewards.scheduler_notice(opts):
        keys["engine"]["served_model_name"] = [str(opts.model), notice]
    return keys


def _adapter(opts: OptionReader) -> Keys:
    if opts["ref_model"] not in (None, opts.peek("model")):
        opts.refuse("ref_model", "the reference is the model that training starts from. Leave it out.")
    if not opts.choice("tuner_type", _TUNERS, True):
        for role in filter(opts.peek, ("adapters", "quant_bits")):
            opts.refuse(role, "it needs tuner_type lora. To train all weights, name a merged, unrounded model.")
        return {}
    keys = inputs.lora_keys(opts)
    if opts.peek("beta") and (opts["ref_adapters"] or "start" in keys["lora"]):
        if "bias" in keys["lora"]:
            opts.refuse("lora_bias", "the reference that ref_adapters names would share the trained biases.")
        keys["lora"]["reference"] = inputs.one_adapter(opts, "ref_adapters") or "base"
    if opts["quant_method"] or opts["quant_bits"]:
        opts.choice("quant_method", {"bnb": None})
        opts.choice("quant_bits", {"4": None})
        keys["quantize"] = opts["bnb_4bit_quant_type"]
    return keys


def _vision(opts: OptionReader) -> Keys:
    _read_model_kwargs(opts)
    differs = "freeze_aligner" in opts and opts.peek("freeze_aligner") != opts.peek("freeze_vit")
    opts.mark_no_effect("the projector is trained or frozen with the part of the model that holds it", "freeze_aligner")
    if opts.peek("freeze_vit") and not differs and not any(role in opts for role in _IMAGE_LIMITS):
        opts.mark_translated("freeze_vit")
        return {}
    side = 28 if "qwen2" in str(opts.model).lower() else 32  # of the pixels in one token
    if opts.is_live:
        from covey.model.loading import ModelSpec

        with suppress(InputError):
            spec = ModelSpec.resolve(opts.model, remote_code=bool(opts.peek("trust_remote_code")))
            if not spec.has_vision:
                opts.mark_no_effect("the model reads only text", *_VISION_ROLES)
                return {}
            tower = getattr(spec.config, "vision_config", None)
            side = getattr(tower, "patch_size", 0) * getattr(tower, "spatial_merge_size", 0)
    if differs:
        opts.refuse("freeze_aligner", "covey cannot set the projector apart. Give it the same value as freeze_vit.")
    opts.mark_no_effect("only Qwen's vision models have it", "max_image_tokens", "min_image_tokens")
    processor = {
        f"{end}_pixels": (side and (opts[f"{end}_image_tokens"] or 0) * side**2) or opts[f"{end}_pixels"]
        for end in ("max", "min")
    }
    return {"vision": present(train=not opts["freeze_vit"] or None, processor=present(**processor))}


def _read_model_kwargs(opts: OptionReader) -> None:
    """Reads `model_kwargs`, whose keys ms-swift makes environment variables."""
    for key, value in (opts["model_kwargs"] or {}).items():
        if (option := OPTIONS.get(key.upper())) and option.role in _IMAGE_LIMITS:
            opts.give(option.name, value)
        else:
            opts.refuse_key("model_kwargs", key, "covey takes only the limits on an image's pixels and tokens.")


def _objective(opts: OptionReader, keys: Keys, has_rewards: bool) -> Keys:
    found = training.objective_keys(opts) | training.reference_sync_keys(opts, "lora" in keys, strict=False)
    found |= training.correction_keys(opts)
    if "teacher" in keys or "teacher" in opts.overrides:
        found |= present(teacher_weight=opts.given("teacher_kl_coef"))
        if not has_rewards and found["advantage"]["use"] == "group":
            del found["advantage"]
    return found


def _gkd(opts: OptionReader) -> Keys:
    """Translates GKD, whose `beta` belongs to the divergence and not to a KL penalty."""
    share, beta = opts["lmbda"], opts.given("beta")
    term = present(use="gkd", beta=beta, student_share=share, top_k=opts["gkd_logits_topk"])
    return {"term": term | present(sft_weight=(share < 1 and opts["sft_alpha"]) or None)}


def _evaluation(opts: OptionReader, keys: Keys, batch: batches.Batches) -> Keys:
    if not (opts.peek("val_dataset") or opts.peek("holdout") or "eval_data" in opts.overrides):
        return {}
    if (when := outputs.strategy(opts, "eval_strategy", outputs.strategy(opts, "save_strategy", "steps"))) == "no":
        return {}
    found = outputs.eval_keys(opts, batch, when, opts.peek("save_steps"))
    if listed := _parse_sources(opts, "val_dataset"):
        limits = {key: keys["data"].get(key) for key in ("max_prompt_tokens", "overlong")}
        return found | {"eval_data": present(path=listed, **limits)}
    return found | ({} if "eval_data" in opts.overrides else {"data": keys["data"] | {"holdout": opts["holdout"]}})


def _output_folder(opts: OptionReader) -> str:
    folder = Path(opts["output_dir"] or Path("output", Path(str(opts.model)).name))
    if not (opts.is_live and opts["add_version"]):
        return str(folder)
    versions = {int(found[1]): each for each in folder.glob("v*-*") if (found := re.match(r"v(\d+)-", each.name))}
    if versions and opts.peek("resume_from_checkpoint") is True:
        return str(versions[max(versions)])
    return str(folder / f"v{max(versions, default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}")


def _data(opts: OptionReader) -> Keys:
    """Returns the `data` section. Unless streamed it lists its sources, so that rows gain the column `dataset`."""
    listed = _parse_sources(opts, "dataset")
    limit = opts["max_prompt_length"]
    opts.mark_no_effect("only a single dataset is streamed", "streaming")
    is_stream = len(listed) == 1 and opts["streaming"]
    prefix = opts["response_prefix"]
    return present(
        **listed[0] | {"stream": True} if is_stream else {"path": listed or None},
        columns=opts["columns"],
        chat=True,
        system=_system(opts),
        template_args=present(enable_thinking=opts["enable_thinking"], preserve_thinking=opts["preserve_thinking"]),
        response_prefix=prefix.replace("\\n", "\n") if prefix else None,
        max_prompt_tokens=limit,
        overlong=opts.choice("truncation_strategy", _STRATEGIES) if limit else None,
    )


def _parse_sources(opts: OptionReader, role: str) -> list[Keys]:
    """Parses an option's datasets, each written `[hf::|ms::]id-or-path[:subset/subset][#rows]`."""
    found: list[Keys] = []
    for text in filter(None, opts[role]):
        match = _SOURCE.fullmatch(text)
        if match is None or os.path.exists(text):
            found.append({"path": text})
            continue
        if (match["hub"] or "").lower() == "ms" and match["path"] not in _MIRRORS:
            opts.refuse(role, f"covey cannot reach ModelScope. Download {match['path']}, and name its folder.")
        subsets = match["subsets"].split("/") if match["subsets"] else [None]
        rows = -(-int(match["rows"]) // len(subsets)) if match["rows"] else None
        source = _MIRRORS.get(match["path"], {"path": match["path"]})
        found += [source | present(subset=subset, rows=rows, repeat=rows and True) for subset in subsets]
    return found


def _system(opts: OptionReader) -> str | None:
    if "system" in parts.as_mapping(opts.overrides.get("data"), "path") or (text := opts["system"]) is None:
        return None
    if not text.endswith(".txt"):
        return str(text.replace("\\n", "\n"))
    try:
        return read_text(Path(text))
    except InputError as error:
        opts.refuse("system", str(error))
        return None


def _teachers(opts: OptionReader, data: Keys, has_rewards: bool) -> list[Keys]:
    """Returns the `teacher` list. Rows with a `teacher_prompt` make the policy its own teacher if there is no other."""
    local, servers = opts["teacher_model"], opts["teacher_model_server"]
    if local and servers:
        opts.refuse("teacher_model_server", "give it or teacher_model, not both.")
    listed = [present(model=local, adapter=inputs.one_adapter(opts, "teacher_adapters"))] if local else []
    listed = listed or (_servers(opts, servers) if servers else [])
    uses_prompts = _has_teacher_prompts(opts, data) if opts.is_live else not (listed or has_rewards)
    if uses_prompts:
        return [each | {"prompt": _TEACHER_PROMPT} for each in listed or [{}]]
    return listed


def _servers(opts: OptionReader, given: Any) -> list[Keys]:
    try:
        entries = json.loads(given) if isinstance(given, str) and given.lstrip().startswith("[") else given
        if isinstance(entries, str) or len(entries) == 1:
            return [{"url": entries if isinstance(entries, str) else entries[0]["url"]}]
        tagged = {entry["url"]: list(map(str, entry["tags"])) for entry in entries}
    except (ValueError, LookupError, TypeError):
        opts.refuse("teacher_model_server", 'it must be a URL, or a list of {"url": ..., "tags": [...]}.')
        return []
    tags, column = [tag for each in tagged.values() for tag in each], opts["teacher_tag_key"]
    if len(set(tags)) < len(tags) or not all(tagged.values()):
        opts.refuse("teacher_model_server", "each server needs tags of its own.")
    convert = _dataset_column_value if column == "dataset" else str
    return [{"url": url, "when": {column: list(map(convert, own))}} for url, own in tagged.items()]


def _dataset_column_value(source: str) -> str:
    return str(parts.PathField().resolve(_MIRRORS.get(source, {"path": source})["path"]))


def _has_teacher_prompts(opts: OptionReader, data: Keys) -> bool:
    """Looks at the first row. Faults in the data are reported later, by the plan."""
    with suppress(InputError, StopIteration):
        first = parts.build(Data, parts.overlay(data, opts.overrides.get("data") or {})).members[0]
        return bool(next(load_rows(first, TRAIN_SPLITS, set()))[1].get(_TEACHER_PROMPT))
    return False


def _demonstrations(opts: OptionReader, batch: batches.Batches) -> Keys:
    """Translates CHORD's options into the `demonstrations` section."""
    if not (listed := _parse_sources(opts, "chord_sft_dataset")):
        return {}
    roles = {key: f"chord_mu_{name}" for key, name in _MU.items()}
    for role in (*roles.values(), "chord_sft_per_device_train_batch_size"):
        if opts[role] is None:
            opts.refuse(role, "CHORD needs it.")
    return present(
        data={"path": listed},
        rows_per_update=(opts["chord_sft_per_device_train_batch_size"] or 1) * batch.micro_batches,
        token_weights=opts["chord_enable_phi_function"] or None,
        **{key: opts[role] for key, role in roles.items()},
    )


SWIFT = Dialect("ms-swift", OPTIONS, _training, _serving)
