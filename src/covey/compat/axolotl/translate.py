"""From Axolotl's options to a run."""

from typing import Any

from covey import parts
from covey.compat.axolotl.options import OPTIONS
from covey.compat.reader import OptionReader, present
from covey.compat.shared import batches, model, rewards, sampling, saving, sources
from covey.compat.shared.tracking import tracking
from covey.compat.shared.training import optimizer
from covey.compat.translation import Dialect, Keys
from covey.compat.trl.translate import training_keys

_METHODS = {"grpo": False, "gdpo": True}
_ADAPTERS = {"lora": True, "qlora": True}
_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_WARMUP_SHARE, _MOST_WARMUP = 0.03, 100


def _training(sheet: OptionReader) -> Keys:
    if "rlhf_type" not in sheet:
        sheet.refuse("rlhf_type", "covey runs Axolotl's `rl: grpo` and `rl: gdpo`.")
    keys = model.model(sheet) | _adapter(sheet) | {"data": _data(sheet)}
    if not rewards.are_replaced(sheet):
        keys |= rewards.to_run_keys(
            rewards.apply_weights(sheet, list(map(rewards.parse_reward, sheet["reward_funcs"] or ())))
        )
    sized = batches.in_completions(sheet, sheet["num_generations"])
    keys |= sized.keys(sheet) | present(reward_workers=sheet.given("reward_num_workers"))
    keys |= training_keys(sheet, sized, "lora" in keys, "server", sheet.choice("rlhf_type", _METHODS, False))
    updates = sheet.peek("max_steps")
    keys["optimizer"] = optimizer(
        sheet, warmup=min(int(_WARMUP_SHARE * updates), _MOST_WARMUP) if updates else _WARMUP_SHARE
    )
    keys |= _evaluation(sheet, keys, sized) | saving.saving(
        sheet, sized, "steps" if sheet.peek("save_steps") else "epoch"
    )
    return keys | tracking(sheet, project_asks=True) | (saving.resumed(sheet) or {"out": sheet["output_dir"]})


def _serving(sheet: OptionReader) -> Keys:
    """What `axolotl vllm-serve` would start."""
    return model.model(sheet) | _adapter(sheet) | sampling.server(sheet) | {"sampling": sampling.sampling(sheet)}


def _adapter(sheet: OptionReader) -> Keys:
    if sheet.choice("tuner_type", _ADAPTERS, False):
        return model.lora(sheet, ("usual",))
    if sheet["load_in_4bit"]:
        sheet.refuse("load_in_4bit", "quantised weights cannot be trained. Add `adapter: qlora`.")
    return {}


def _data(sheet: OptionReader) -> Keys:
    name = sheet.peek("chat_template")
    if name not in ("chatml", "jinja", "tokenizer_default"):
        sheet.mark_no_effect("covey uses the template in the model's own files", "chat_template")
    else:
        sheet.given("chat_template")
    template = sheet["chat_template_jinja"] or (_CHATML if name == "chatml" else None)
    _check_special_tokens(sheet, template)
    return _listed(sheet, "datasets") | present(
        chat=False, chat_template=template, template_args=sheet["chat_template_kwargs"]
    )


def _check_special_tokens(sheet: OptionReader, template: str | None) -> None:
    """Refuses a start or end token that would change the prompts, or where a completion stops."""
    tokens = sheet.peek("special_tokens") or {}
    sheet.mark_no_effect("covey pads nothing, and takes the tokenizer's own start and end tokens", "special_tokens")
    if not (sheet.is_live and tokens.keys() & {"bos_token", "eos_token"}):
        return
    from covey.model.loading import ModelSpec

    source = sheet.overrides.get("tokenizer") or sheet.peek("tokenizer")
    tokenizer = ModelSpec.resolve(sheet.model, source, remote_code=bool(sheet.peek("trust_remote_code"))).tokenizer
    template = template or str(tokenizer.chat_template)
    for name in ("bos_token", "eos_token"):
        token = tokens.get(name)
        if token in (None, getattr(tokenizer, name)):
            continue
        # covey stops at the token with which the template ends a turn, whatever the tokenizer calls its end.
        if name in template or (name == "eos_token" and str(token) not in template):
            sheet.refuse("special_tokens", f"the tokenizer has another {name}. Change it in the tokenizer's own files.")


def _listed(sheet: OptionReader, role: str) -> Keys:
    """A transform that all share stands beside the list, so that --data replaces the rows and keeps it."""
    entries = sheet[role] or []
    listed = [
        source | _transform(sheet, entry.get("type"), index)
        for index, entry in enumerate(entries)
        for source in sources.sources(sheet, role, entry, ("type", "ds_type", "trust_remote_code"))
    ]
    if len(entries) == 1 and listed:
        return {"path": [present(**each | {"transform": None}) for each in listed]} | present(
            transform=listed[0].get("transform")
        )
    return present(path=listed or None)


def _transform(sheet: OptionReader, factory: Any, index: int) -> Keys:
    if factory is None:
        return {}
    if not isinstance(factory, str) or "." not in factory:
        sheet.refuse("datasets", "a dataset's `type` must be the dotted path of a transform of your own.")
    config: dict[str, Any] = {}
    for name, value in parts.dump(sheet.given_values).items():
        section, _, key = name.rpartition(".")
        (config.setdefault(section, {}) if section else config)[key] = value
    config["base_model"] = "${model}"
    return {
        "transform": {
            "use": "covey.compat.axolotl.transform.Transform",
            "factory": factory,
            "index": index,
            "config": config,
        }
    }


def _evaluation(sheet: OptionReader, keys: Keys, sized: batches.Batches) -> Keys:
    if not (sheet.peek("holdout") or sheet.peek("test_datasets") or "eval_data" in sheet.overrides):
        return {}
    if (when := saving.strategy(sheet, "eval_strategy", "steps" if sheet.peek("eval_steps") else "epoch")) == "no":
        return {}
    found = saving.evaluating(sheet, sized, when)
    batches.check_evaluation(sheet, found["eval_group_size"])
    if listed := _listed(sheet, "test_datasets"):
        return found | {"eval_data": listed}
    if "eval_data" in sheet.overrides:
        return found
    return found | {"data": keys["data"] | {"holdout": sources.holdout(sheet["holdout"])}}


AXOLOTL = Dialect("Axolotl", OPTIONS, _training, _serving)
