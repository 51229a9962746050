"""Translates Axolotl's options into run-file keys."""

from covey.compat.axolotl.datasets import dataset_keys
from covey.compat.axolotl.options import OPTIONS
from covey.compat.reader import Keys, OptionReader, present
from covey.compat.shared import batches, inputs, outputs, rewards, sampling, training
from covey.compat.shared.options import KERNELS
from covey.compat.translation import Dialect
from covey.compat.trl.translate import trainer_keys

_METHODS = {"grpo": False, "gdpo": True}
_ADAPTERS = {"lora": True, "qlora": True}
_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_UNUSED_BY_4_BITS = ("bnb_4bit_compute_dtype", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage")
_WARMUP_SHARE, _MAX_WARMUP = 0.03, 100


def _training(opts: OptionReader) -> Keys:
    if "rlhf_type" not in opts:
        opts.refuse("rlhf_type", "covey runs Axolotl's `rl: grpo` and `rl: gdpo`.")
    _derive_defaults(opts)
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
    keys |= outputs.best_keys(opts, keys) | outputs.track_keys(opts, project_enables=True)
    return keys | (outputs.resume_keys(opts) or {"out": opts["output_dir"]})


def _derive_defaults(opts: OptionReader) -> None:
    """Sets the defaults that Axolotl works out from other options."""
    if "num_processes" not in opts and opts["use_ray"]:
        opts.set_defaults(num_processes=opts["ray_num_workers"])
    if "gradient_accumulation_steps" not in opts and (size := opts["batch_size"]):
        opts.set_defaults(gradient_accumulation_steps=max(size // opts.peek("per_device_train_batch_size"), 1))
    if "shuffle" not in opts and opts["curriculum_sampling"]:
        opts.set_defaults(shuffle=False)
    for role in ("host", "port"):  # of the nested section, where the trainer looks next for its server
        if opts.peek("use_vllm") and f"vllm_server_{role}" not in opts and opts.name(role).startswith("trl."):
            opts.set_defaults(**{f"vllm_server_{role}": (opts[role],)})


def _serving(opts: OptionReader) -> Keys:
    """Translates what `axolotl vllm-serve` would start."""
    keys = inputs.model_keys(opts) | _adapter(opts) | sampling.serve_keys(opts)
    return keys | {"sampling": sampling.sampling_keys(opts)}


def _adapter(opts: OptionReader) -> Keys:
    if opts.choice("tuner_type", _ADAPTERS, False):
        if opts.peek("load_in_4bit") and (given := opts["bnb_config_kwargs"]):
            unused = dict.fromkeys(_UNUSED_BY_4_BITS, KERNELS)
            opts.check_keys("bnb_config_kwargs", given, ["bnb_4bit_quant_type"], **unused)
            return inputs.lora_keys(opts, ("usual",)) | present(quantize=given.get("bnb_4bit_quant_type"))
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
    keys = dataset_keys(opts, "datasets")
    return {"chat": False} | keys | present(chat_template=template, template_args=opts["chat_template_kwargs"])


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


def _evaluation(opts: OptionReader, keys: Keys, batch: batches.Batches) -> Keys:
    if not (opts.peek("holdout") or opts.peek("test_datasets") or "eval_data" in opts.overrides):
        return {}
    if (when := outputs.strategy(opts, "eval_strategy", "steps" if opts.peek("eval_steps") else "epoch")) == "no":
        return {}
    found = outputs.eval_keys(opts, batch, when)
    if listed := dataset_keys(opts, "test_datasets"):
        return found | {"eval_data": listed}
    if "eval_data" not in opts.overrides:
        found["data"] = keys["data"] | {"holdout": inputs.holdout(opts["holdout"])}
    return found


AXOLOTL = Dialect("Axolotl", OPTIONS, _training, _serving)
