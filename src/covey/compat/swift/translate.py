"""From ms-swift's options to a run."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey.compat.reader import OptionReader, present
from covey.compat.shared import batches, model, processes, sampling, saving, training
from covey.compat.shared.tracking import tracking
from covey.compat.shared.training import optimizer
from covey.compat.swift import data, translate_rewards
from covey.compat.swift.options import OPTIONS
from covey.compat.translation import Dialect, Keys
from covey.errors import InputError

_METHODS = {"grpo": False, "gkd": True}
_TUNERS = {"lora": True, "full": False}


def _training(sheet: OptionReader) -> Keys:
    is_gkd = sheet.choice("rlhf_type", _METHODS, False)
    if "global_batch_size" in sheet and "tuner_type" not in sheet:  # the Megatron launcher's default
        sheet.give("tuner_type", "full")
    keys = model.model(sheet) | _adapter(sheet) | _vision(sheet) | {"data": data.data(sheet)}
    keys |= processes.parallel(sheet)
    keys |= sampling.engine(sheet, is_sharded=sheet.overrides.get("parallel", keys.get("parallel")) == "fsdp")
    keys |= translate_rewards.rewards_and_episode(sheet, keys.get("engine", {}))
    has_rewards = any(key in keys or key in sheet.overrides for key in ("rewards", "episode"))
    keys |= present(teacher=data.teachers(sheet, keys["data"], has_rewards) or None)
    sized = batches.in_completions(sheet, 1 if is_gkd else sheet["num_generations"], takes_both=True)
    keys |= sized.keys(sheet) | present(demonstrations=data.demonstrations(sheet, sized))
    keys["sampling"] = sampling.sampling(sheet)
    keys["objective"] = _gkd(sheet) if is_gkd else _objective(sheet, keys, has_rewards)
    keys["optimizer"] = optimizer(sheet, lr=1e-4 if "lora" in keys else 1e-5)
    logged = {True: "text", False: "none", None: None}[sheet.given("log_rollouts")]
    keys |= _evaluation(sheet, keys, sized) | saving.saving(sheet, sized) | present(log_rollouts=logged)
    return keys | tracking(sheet, completions="log_rollouts") | (saving.resumed(sheet) or {"out": _folder(sheet)})


def _serving(sheet: OptionReader) -> Keys:
    """`swift rollout`. Log-probs taken after the temperature suit a trainer at any."""
    keys: Keys = model.model(sheet) | _vision(sheet) | sampling.server(sheet) | {"sampling": {"temperature": 0.9}}
    if sheet["vllm_enable_lora"]:
        keys["lora"] = {"rank": keys["engine"].pop("max_lora_rank", 16)}
    if notice := translate_rewards.scheduler_notice(sheet):
        keys["engine"]["served_model_name"] = [str(sheet.model), notice]
    return keys


def _adapter(sheet: OptionReader) -> Keys:
    if sheet["ref_model"] not in (None, sheet.peek("model")):
        sheet.refuse("ref_model", "the reference is the model that training starts from. Leave it out.")
    if not sheet.choice("tuner_type", _TUNERS, True):
        for role in (role for role in ("adapters", "quant_bits") if sheet.peek(role)):
            sheet.refuse(role, "it needs tuner_type lora. To train all weights, name a merged, unrounded model.")
        return {}
    keys = model.lora(sheet)
    if sheet.peek("beta") and (sheet["ref_adapters"] or "start" in keys["lora"]):
        keys["lora"]["reference"] = model.adapter(sheet, "ref_adapters") or "base"
    if sheet["quant_method"] or sheet["quant_bits"]:
        sheet.choice("quant_method", {"bnb": None})
        sheet.choice("quant_bits", {"4": None})
        keys["quantize"] = sheet["bnb_4bit_quant_type"]
    return keys


def _vision(sheet: OptionReader) -> Keys:
    is_apart = "freeze_aligner" in sheet and sheet.peek("freeze_aligner") != sheet.peek("freeze_vit")
    sheet.mark_no_effect(
        "the projector is trained or frozen with the part of the model that holds it", "freeze_aligner"
    )
    if sheet.peek("freeze_vit") and not is_apart and "max_pixels" not in sheet and "min_pixels" not in sheet:
        sheet.given("freeze_vit")
        return {}
    if sheet.is_live:
        from covey.model.loading import ModelSpec

        with suppress(InputError):
            if not ModelSpec.resolve(sheet.model, remote_code=bool(sheet.peek("trust_remote_code"))).has_vision:
                sheet.mark_no_effect(
                    "the model reads only text", "freeze_vit", "freeze_aligner", "max_pixels", "min_pixels"
                )
                return {}
    if is_apart:
        sheet.refuse("freeze_aligner", "covey cannot set the projector apart. Give it the same value as freeze_vit.")
    processor = present(max_pixels=sheet["max_pixels"], min_pixels=sheet["min_pixels"])
    return {"vision": present(train=not sheet["freeze_vit"] or None, processor=processor)}


def _objective(sheet: OptionReader, keys: Keys, has_rewards: bool) -> Keys:
    found = training.objective(sheet) | training.reference_sync(sheet, "lora" in keys, insists=False)
    found |= training.correction(sheet)
    if "teacher" in keys or "teacher" in sheet.overrides:
        found |= present(teacher_weight=sheet.given("teacher_kl_coef"))
        if not has_rewards and found["advantage"]["use"] == "group":
            del found["advantage"]
    return found


def _gkd(sheet: OptionReader) -> Keys:
    """Here `beta` is the divergence's."""
    share, beta = sheet["lmbda"], sheet.given("beta")
    term = present(use="gkd", beta=beta, student_share=share, top_k=sheet["gkd_logits_topk"])
    return {"term": term | present(sft_weight=(share < 1 and sheet["sft_alpha"]) or None)}


def _evaluation(sheet: OptionReader, keys: Keys, sized: batches.Batches) -> Keys:
    if not (sheet.peek("val_dataset") or sheet.peek("holdout") or "eval_data" in sheet.overrides):
        return {}
    if (when := saving.strategy(sheet, "eval_strategy", saving.strategy(sheet, "save_strategy", "steps"))) == "no":
        return {}
    found = saving.evaluating(sheet, sized, when, sheet.peek("save_steps"))
    batches.check_evaluation(sheet, found["eval_group_size"])
    if listed := data.sources(sheet, "val_dataset"):
        limits: dict[str, Any] = {key: keys["data"].get(key) for key in ("max_prompt_tokens", "overlong")}
        return found | {"eval_data": present(path=listed, **limits)}
    return found | ({} if "eval_data" in sheet.overrides else {"data": keys["data"] | {"holdout": sheet["holdout"]}})


def _folder(sheet: OptionReader) -> str:
    folder = Path(sheet["output_dir"] or Path("output", Path(str(sheet.model)).name))
    if not (sheet.is_live and sheet["add_version"]):
        return str(folder)
    versions = {int(found[1]): each for each in folder.glob("v*-*") if (found := re.match(r"v(\d+)-", each.name))}
    if versions and sheet.peek("resume_from_checkpoint") is True:
        return str(versions[max(versions)])
    return str(folder / f"v{max(versions, default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}")


SWIFT = Dialect("ms-swift", OPTIONS, _training, _serving)
