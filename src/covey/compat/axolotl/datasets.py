"""Translates Axolotl's lists of datasets."""

import os
import re
from typing import Any

from covey import parts
from covey.compat.reader import Keys, OptionReader, present
from covey.compat.shared import inputs
from covey.compat.shared.options import REVISION

_TRANSFORM = "covey.compat.axolotl.transform.Transform"
_CHAT = ("chat_template", "chat_template.default")
_AS_THEY_ARE = (None, "passthrough", "passthrough.default")
_FOR_PREFERENCES = re.compile(r"(chatml|llama3|zephyr|user_defined|chat_template)\.")
_LOADING = ("type", "ds_type", "trust_remote_code", "revision")
# Keys that say how a row's messages are laid out, each with the values that covey reads unaided.
_LAYOUT: dict[str, tuple[Any, ...]] = {
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "message_property_mappings": ("role", "from", "content", "value"),
    "roles": ("system", "user", "human", "assistant", "gpt", "bot", "tool", "observation"),
    "chat_template": ("tokenizer_default",),
    "chat_template_jinja": (),
}
_SUPERVISED = """input_transform shards shards_idx preprocess_shards conversation input_format field field_human
field_model field_tools field_thinking template_thinking_key message_field_training message_field_training_detail
split_thinking logprobs_field temperature roles_to_train train_on_eos train_on_eot drop_system_message field_chosen
field_rejected step_separator max_completion_length train_on_last_step_only""".split()


def dataset_keys(opts: OptionReader, role: str) -> Keys:
    """Translates a list of datasets. A single one's transform goes beside the list, so that --data keeps it."""
    entries = inputs.dataset_entries(opts, role, opts[role])
    shapes = [_row_keys(opts, role, present(**entry), index) for index, entry in enumerate(entries)]
    sources = [_sources(opts, role, entry) for entry in entries]
    if len(entries) == 1 and sources[0]:
        return {"path": sources[0]} | shapes[0]
    return present(
        path=[each | shape for listed, shape in zip(sources, shapes, strict=True) for each in listed] or None
    )


def _sources(opts: OptionReader, role: str, entry: Keys) -> list[Keys]:
    if entry.get("revision") not in (None, "main"):
        opts.refuse_key(role, "revision", f"{REVISION}.")
    names = entry["name"] if isinstance(entry.get("name"), list) else [entry.get("name")]
    others = (*_LOADING, "field_messages", *_LAYOUT, *_SUPERVISED)
    return [each for name in names for each in inputs.to_sources(opts, role, entry | {"name": name}, others)]


def _row_keys(opts: OptionReader, role: str, entry: Keys, index: int) -> Keys:
    """Translates how a dataset's rows become prompts: by the user's own transform, or by their shape."""
    kind = entry.get("type")
    if kind not in (*_CHAT, *_AS_THEY_ARE):
        if not isinstance(kind, str) or "." not in kind or _is_axolotl_s_own(kind):
            why = "it must be chat_template, or your own transform's dotted path. Without it, rows go by their shape."
            opts.refuse_key(role, "type", why)
            return {}
        return {"transform": {"use": _TRANSFORM, "factory": kind, "index": index, "config": _config(opts)}}
    for key in (key for key in entry if key in _SUPERVISED):
        opts.no_effect[f"{opts.name(role)}.{key}"] = "Axolotl does not apply it to GRPO's rows either"
    for key, usual in _LAYOUT.items():
        if any(name not in usual for name in _leaves(entry.get(key, []))):
            opts.refuse_key(role, key, "covey reads the usual layouts, in the run's one template. Write a transform.")
    column = entry.get("field_messages", "messages")
    # Without a `type` Axolotl reads the column `prompt`, which also wins over `messages` here.
    columns = None if column in ("prompt", "messages") else {column: "prompt" if kind in _CHAT else "messages"}
    return present(columns=columns, chat=kind in _CHAT or None)


def _is_axolotl_s_own(kind: str) -> bool:
    """Whether a `type` is one of Axolotl's formats for preference pairs, and not a module of the user's."""
    return bool(_FOR_PREFERENCES.match(kind)) and not os.path.exists(f"{kind.partition('.')[0]}.py")


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list):
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(each)]
    return [value]


def _config(opts: OptionReader) -> Keys:
    """Returns the config in its sections, as a transform is given it."""
    config: Keys = {}
    for name, value in parts.dump(opts.given_values).items():
        *sections, key = name.split(".")
        inner = config
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[key] = value
    return config | {"base_model": "${model}"}
