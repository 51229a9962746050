"""Translates Axolotl's options into run-file keys."""

from typing import Any

from covey import parts
from covey.compat.axolotl.options import OPTIONS
from covey.compat.reader import Keys, OptionReader, present
from covey.compat.shared import batches, inputs, outputs, rewards, sampling, training
from covey.compat.translation import Dialect
from covey.compat.trl.translate import trainer_keys

_METHODS = {"grpo": False, "gdpo": True}
_ADAPTERS = {"lora": True, "qlora": True}
_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TRANSFORM = "covey.compat.axolotl.transform.Transform"
_WARMUP_SHARE, _MAX_WARMUP = 0.03, 100


def _training(opts: OptionReader) -> Keys:
    if "rlhf_type" not in opts:
        opts.refuse("rlhf_type", "covey runs Axolotl's `rl: grpo` and `rl: gdpo`.")
    keys = inputs.model_keys(opts) | _adapter(opts) | {"data": _data(opts)}
    if not rewards.are_replaced(opts):
        listed = list(map(rewards.parse_reward, opts["reward_funcs"] or ()))
        keys |= rewards.to_run_keys(rewards.apply_weights(opts, listed))
    batch = batches.compute_batches(opts, opts["num_generations"])
    keys |= batch.keys(opts) | present(reward_workers=opts.given("reward_num_workers"))
    is_gdpo = opts.choice("rlhf_type", _METHODS, False)
    keys |= trainer_keys(opts, batch, has_lora="lora" in keys, vllm_mode="server", gdpo=is_gdpo)
    updates = opts.peek("max_steps")
    warmup = min(int(_WARMUP_SHARE * updates), _MAX_WARMUP) if updates else _WARMUP_SHARE
    keys |= {"optimizer": training.optimizer_keys(opts, warmup=warmup)} | _evaluation(opts, keys, batch)
    keys |= outputs.save_keys(opts, batch, default="steps" if opts.peek("save_steps") else "epoch")
    keys |= outputs.track_keys(opts, project_enables=True)
    return keys | (outputs.resume_keys(opts) or {"out": opts["output_dir"]})


def _serving(opts: OptionReader) -> Keys:
    """Translates what `axolotl vllm-serve` would start."""
    keys = inputs.model_keys(opts) | _adapter(opts) | sampling.serve_keys(opts)
    return keys | {"sampling": sampling.sampling_keys(opts)}


def _adapter(opts: OptionReader) -> Keys:
    if opts.choice("tuner_type", _ADAPTERS, False):
        return inputs.lora_keys(opts, ("usual",))
    if opts["load_in_4bit"]:
        opts.refuse("load_in_4bit", "quantised weights cannot be trained. Add `adapter: qlora`.")
    return {}


def _data(opts: OptionReader) -> Keys:
    name = opts.peek("chat_template")
    if name not in ("chatml", "jinja", "tokenizer_default"):
        opts.mark_no_effect("covey uses the template in the model's own files", "chat_template")
    else:
        opts.mark_translated("chat_template")
    template = opts["chat_template_jinja"] or (_CHATML if name == "chatml" else None)
    _check_special_tokens(opts, template)
    keys = _datasets(opts, "datasets")
    return keys | present(chat=False, chat_template=template, template_args=opts["chat_template_kwargs"])


def _check_special_tokens(opts: OptionReader, template: str | None) -> None:
    """Refuses a start or end token that would change the prompts, or where a completion stops."""
    tokens = opts.peek("special_tokens") or {}
    opts.mark_no_effect("covey pads nothing, and takes the tokenizer's own start and end tokens", "special_tokens")
    if not (opts.is_live and tokens.keys() & {"bos_token", "eos_token"}):
        return
    from covey.model.loading import ModelSpec

    source = opts.overrides.get("tokenizer") or opts.peek("tokenizer")
    tokenizer = ModelSpec.resolve(opts.model, source, remote_code=bool(opts.peek("trust_remote_code"))).tokenizer
    template = template or str(tokenizer.chat_template)
    for name in ("bos_token", "eos_token"):
        token = tokens.get(name)
        if token in (None, getattr(tokenizer, name)):
            continue
        # covey stops at the token with which the template ends a turn, whatever the tokenizer calls its end.
        if name in template or (name == "eos_token" and str(token) not in template):
            opts.refuse("special_tokens", f"the tokenizer has another {name}. Change it in the tokenizer's own files.")


def _datasets(opts: OptionReader, role: str) -> Keys:
    """Translates a list of datasets. A single one's transform goes beside the list, so that --data keeps it."""
    entries = opts[role] or []
    listed = [
        source | _transform(opts, entry.get("type"), index)
        for index, entry in enumerate(entries)
        for source in inputs.to_sources(opts, role, entry, ("type", "ds_type", "trust_remote_code"))
    ]
    if len(entries) == 1 and listed:
        without_transform = [present(**each | {"transform": None}) for each in listed]
        return present(path=without_transform, transform=listed[0].get("transform"))
    return present(path=listed or None)


def _transform(opts: OptionReader, factory: Any, index: int) -> Keys:
    if factory is None:
        return {}
    if not isinstance(factory, str) or "." not in factory:
        opts.refuse("datasets", "a dataset's `type` must be the dotted path of a transform of your own.")
    config: dict[str, Any] = {}
    for name, value in parts.dump(opts.given_values).items():
        section, _, key = name.rpartition(".")
        (config.setdefault(section, {}) if section else config)[key] = value
    config["base_model"] = "${model}"
    return {"transform": {"use": _TRANSFORM, "factory": factory, "index": index, "config": config}}


def _evaluation(opts: OptionReader, keys: Keys, batch: batches.Batches) -> Keys:
    if not (opts.peek("holdout") or opts.peek("test_datasets") or "eval_data" in opts.overrides):
        return {}
    if (when := outputs.strategy(opts, "eval_strategy", "steps" if opts.peek("eval_steps") else "epoch")) == "no":
        return {}
    found = outputs.eval_keys(opts, batch, when)
    if listed := _datasets(opts, "test_datasets"):
        return found | {"eval_data": listed}
    if "eval_data" not in opts.overrides:
        found["data"] = keys["data"] | {"holdout": inputs.holdout(opts["holdout"])}
    return found


AXOLOTL = Dialect("Axolotl", OPTIONS, _training, _serving)
