"""The model, its precision and its adapter."""

from typing import Any

from covey.compat.reader import OptionReader, present

_WIDE = {"float32": True, "fp32": True, "float": True}
_DTYPES = _WIDE | dict.fromkeys(("auto", "bfloat16", "bf16", "float16", "fp16", "half"), False)


def model(sheet: OptionReader) -> dict[str, Any]:
    is_mixed = any([sheet["bf16"], sheet["fp16"]])
    is_wide = sheet.choice("torch_dtype", _DTYPES, sheet.peek("bf16") is False)
    recomputes = sheet["gradient_checkpointing"]
    return present(
        model=sheet["model"],
        tokenizer=sheet["tokenizer"],
        trust_remote_code=sheet["trust_remote_code"] or None,
        device="cpu" if sheet["use_cpu"] else None,
        dtype="float32" if is_wide and not is_mixed else None,
        gradient_checkpointing=("gradient_checkpointing" in sheet or "auto") if recomputes else None,
    )


def lora(sheet: OptionReader, usual_targets: tuple[str, ...] = ()) -> dict[str, Any]:
    keys = present(quantize=sheet["bnb_4bit_quant_type"] or "nf4") if sheet["load_in_4bit"] else {}
    if start := adapter(sheet, "adapters"):
        sheet.mark_no_effect(
            "the adapter that training starts from decides", "lora_rank", "lora_alpha", "target_modules"
        )
        return keys | {"lora": {"start": start}}
    targets = ("all-linear",) * bool(sheet["target_linear"]) + tuple(sheet["target_modules"] or ())
    shape = present(
        rank=sheet["lora_rank"],
        alpha=sheet["lora_alpha"],
        targets=targets + tuple(sheet["target_parameters"] or ()) or usual_targets,
        modules_to_save=sheet["modules_to_save"],
        rslora=sheet["use_rslora"] or None,
    )
    return keys | {"lora": shape}


def adapter(sheet: OptionReader, role: str) -> str | None:
    named: tuple[str, ...] = sheet[role] or ()
    if len(named) > 1:
        sheet.refuse(role, "covey puts one adapter on a model. Merge the others with `covey export`.")
    return named[0] if named else None
