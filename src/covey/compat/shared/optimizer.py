"""The optimiser and its schedule."""

from typing import Any

from covey import parts
from covey.compat.sheet import Sheet, present

_ADAMW = "adamw adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit"
OPTIMIZERS = {
    **dict.fromkeys(_ADAMW.split(), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    "sgd": "sgd",
}
_SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup", "none"), "constant"),
    **dict.fromkeys(("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay"), "cosine"),
    "cosine_with_restarts": "cosine",  # of one cycle, unless num_cycles is given
    "linear": "linear",
}
_SHAPE = {
    "min_lr_rate": "min_lr_ratio",
    "min_lr_ratio": "min_lr_ratio",
    "num_stable_steps": "hold",
    "num_decay_steps": "decay",
    "decay_type": "schedule",
}
_ALL_OF_THE_RUN = 0.999999999  # as a share; 1 would be one update
_USUAL = {"num_cycles": 0.5, "warmup_type": "linear"}


def optimizer(sheet: Sheet, lr: float | None = None, warmup: float | None = None) -> dict[str, Any]:
    """`lr` and `warmup` are defaults that depend on other options."""
    name = sheet.choice("optim", OPTIMIZERS, "adamw")
    lr = lr if sheet["learning_rate"] is None else sheet["learning_rate"]
    keys = present(name=name, lr=lr, schedule=sheet.choice("lr_scheduler_type", _SCHEDULES, "constant"))
    always_warms = sheet.name("lr_scheduler_type").endswith("decay_style")  # Megatron's and Fast-LLM's
    if str(sheet.peek("lr_scheduler_type")).lower() == "constant" and not always_warms:
        sheet.excuse("the schedule `constant` has no warm-up", "warmup_steps", "warmup_ratio")
    else:
        asked = sheet["warmup_steps"] or min(sheet["warmup_ratio"] or 0, _ALL_OF_THE_RUN)
        keys |= present(warmup=asked or (None if "warmup_steps" in sheet or "warmup_ratio" in sheet else warmup))
    if keys["schedule"] != "constant":
        keys |= _shape(sheet, lr)
    keys |= present(weight_decay=sheet["weight_decay"]) | {"max_grad_norm": sheet["max_grad_norm"] or None}
    betas = [sheet["adam_beta1"], sheet["adam_beta2"]] if name != "sgd" else []
    return keys | (present(betas=betas, eps=sheet["adam_epsilon"]) if any(betas) else {})


def _shape(sheet: Sheet, lr: float | None) -> dict[str, Any]:
    arguments = dict(sheet["lr_scheduler_kwargs"] or {})
    floor = parts.build(float, arguments.pop("min_lr", None) or sheet["min_lr"] or 0, "min_lr")
    keys = present(min_lr_ratio=sheet["min_lr_ratio"] or (floor / lr if floor and lr else None))
    usual = _USUAL | ({"num_cycles": 1} if sheet.peek("lr_scheduler_type") == "cosine_with_restarts" else {})
    for name, value in arguments.items():
        if name in _SHAPE:
            keys[_SHAPE[name]] = value
        elif usual.get(name) != value:
            sheet.refuse(
                "lr_scheduler_kwargs", f"covey has no {name} of {value}. It takes {', '.join(_SHAPE)}, min_lr."
            )
    return keys
