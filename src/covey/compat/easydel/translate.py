"""From EasyDeL's options to a run."""

import os
from typing import Any

from covey.chat.template import PREFORMATTED
from covey.compat.easydel.options import OPTIONS
from covey.compat.reader import OptionReader, present
from covey.compat.shared import model, rewards, sampling, saving, sources, training
from covey.compat.shared.batches import Batches
from covey.compat.shared.tracking import tracking
from covey.compat.shared.training import optimizer
from covey.compat.translation import Dialect, Keys

_OWN_READING = "covey reads all rows first, and draws them by the trainer's settings"
_OF_JAX = ("param_dtype", "precision", "verbose", "device", "from_torch")


def _training(sheet: OptionReader) -> Keys:
    sheet.choice("rlhf_type", {"grpo": None})
    prompts = sheet["total_batch_size"] * sheet["gradient_accumulation_steps"]
    batch = Batches(prompts, sheet["num_generations"])  # EasyDeL's steps count batches, however many updates each has
    keys = model.model(sheet) | _loading(sheet) | {"data": _data(sheet)} | _rewards(sheet) | batch.keys(sheet)
    keys |= {"passes": sheet["num_iterations"], "sampling": sampling.sampling(sheet, _room(sheet))}
    keys["objective"] = training.objective(sheet) | training.reference_sync(sheet, False, insists=False)
    keys["optimizer"] = optimizer(sheet)
    if "eval_data" in sheet.overrides and sheet["eval_strategy"]:
        keys |= saving.evaluating(sheet, batch, "steps")
    keys |= saving.saving(sheet, batch) | tracking(sheet) | present(label=sheet.given("label"))
    return keys | {"out": os.path.join(sheet["output_dir"], sheet["model_name"] or "").rstrip(os.sep) or os.sep}


def _loading(sheet: OptionReader) -> Keys:
    loader = sheet["model_init_kwargs"]
    unused = dict.fromkeys(_OF_JAX, "covey decides how the model is placed and run")
    sheet.within("model_init_kwargs", loader, ("dtype", "trust_remote_code"), **unused)
    is_wide = loader.get("dtype") in ("fp32", "float32")
    return present(dtype="float32" if is_wide else None, trust_remote_code=loader.get("trust_remote_code") or None)


def _room(sheet: OptionReader) -> int | None:
    if "max_length" not in sheet or "max_completion_length" in sheet:
        sheet.mark_no_effect("max_prompt_length and max_completion_length decide", "max_length")
        return None
    if (room := sheet["max_length"] - (sheet["max_prompt_length"] or 0)) < 1:
        sheet.refuse("max_length", "it must be over max_prompt_length.")
    return max(int(room), 1)


def _data(sheet: OptionReader) -> Keys:
    listed, mixture = [], sheet["mixture"]
    unused = dict.fromkeys(("batch_size", "streaming", "cache_dir", "seed", "shuffle_buffer_size"), _OWN_READING)
    sheet.within("mixture", mixture, ["informs"], **unused)
    for entry in sources.entries(sheet, "mixture", mixture.get("informs")):
        if entry.get("content_field"):
            sheet.idle["mixture.informs.content_field"] = "the prompt is found by the row's shape"
        entry |= {"path": entry.pop("type", None), "name": entry.pop("dataset_split_name", entry.get("name"))}
        rows = present(rows=entry.get("num_rows"))
        listed += [each | rows for each in sources.sources(sheet, "mixture", entry, ("num_rows", "content_field"))]
    limit = sheet["max_prompt_length"]
    return present(
        path=listed or None,
        chat=False,
        chat_template=PREFORMATTED if sheet["skip_apply_chat_template"] else None,
        template_args=sheet["chat_template_kwargs"],
        tools=[_schema(tool) for tool in sheet["tools"] or ()] or None,
        max_prompt_tokens=limit,
        overlong="cut" if limit else None,
        **sources.used_columns(sheet),
    )


def _schema(tool: Any) -> Any:
    if not callable(tool):
        return tool
    from covey.chat.tool_schemas import tool_schema

    return tool_schema(tool)


def _rewards(sheet: OptionReader) -> Keys:
    if rewards.are_replaced(sheet):
        return {}
    named = [each.get("name_or_path") if isinstance(each, dict) else each for each in sheet["reward_model"] or ()]
    listed = [
        *({"use": "reward_model", "model": each} for each in named),
        *map(rewards.parse_reward, sheet["reward_funcs"] or ()),
    ]
    return rewards.to_run_keys(rewards.apply_weights(sheet, listed))


EASYDEL = Dialect("EasyDeL", OPTIONS, _training)
