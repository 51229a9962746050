"""The model that a TRL script trains: loaded, quantised and adapted as its arguments say."""

import os
from typing import Any

from covey.compat import trainers
from covey.compat.trl.config import GRPOConfig, for_loading
from covey.errors import InputError


def prepared(model: Any, tokenizer: Any, args: GRPOConfig, quantization: Any, adapter: Any) -> tuple[Any, Any]:
    keywords = for_loading(args)
    if quantization is not None:
        if keywords.get("quantization_config") is not None:
            raise InputError("quantization_config is in model_init_kwargs too. Give it once.")
        keywords["quantization_config"] = quantization
    if keywords and not isinstance(model, str | os.PathLike):
        trainers.console().warned(f"The model is already loaded, so these have no effect: {', '.join(keywords)}.")
    if adapter is not None and getattr(adapter, "peft_type", None) != "LORA":
        raise InputError(f"peft_config is a {type(adapter).__name__}. covey trains LoRA only: pass a peft.LoraConfig.")
    remote_code = bool(args.trust_remote_code or keywords.get("trust_remote_code"))
    model, tokenizer = trainers.loaded(model, tokenizer, remote_code, **keywords)
    return model if adapter is None else _adapted(model, adapter), tokenizer


def _adapted(model: Any, adapter: Any) -> Any:
    import peft

    if isinstance(model, peft.PeftModel):
        raise InputError(
            "The model has an adapter already. Leave out peft_config to train that one, or merge it first with "
            "`merge_and_unload()`."
        )
    if adapter.lora_dropout:
        trainers.console().warned("peft_config.lora_dropout has no effect: covey samples and trains without dropout.")
    return peft.get_peft_model(model, adapter)
