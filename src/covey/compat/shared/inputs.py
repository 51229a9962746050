"""Translates what a run starts from: the model, its adapter, and datasets as `datasets.load_dataset` takes them."""

import glob
import os
from typing import Any

from covey.compat.reader import Keys, OptionReader, present

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("auto", "bfloat16", "bf16"), "auto"),
}
_BIASES = {"none": None, "false": None, "all": "all", "lora_only": "lora_only"}
_LORA_SHAPE = ("lora_rank", "lora_alpha", "target_modules", "lora_bias")
_BUILDERS = ("json", "jsonl", "csv", "parquet", "text", "arrow")


def model_keys(opts: OptionReader) -> Keys:
    """Translates the model, the tokenizer, the device, the precision and gradient checkpointing."""
    checkpointing = opts["gradient_checkpointing"]
    return present(
        model=opts["model"],
        tokenizer=opts["tokenizer"],
        trust_remote_code=opts["trust_remote_code"] or None,
        device="cpu" if opts["use_cpu"] else None,
        dtype=_dtype(opts),
        gradient_checkpointing=("gradient_checkpointing" in opts or "auto") if checkpointing else None,
    )


def _dtype(opts: OptionReader) -> str | None:
    """Returns the dtype to compute in, or None for `auto`. Mixed precision wins over the dtype of the weights."""
    bf16, fp16 = opts["bf16"], opts["fp16"]
    stored = opts.choice("torch_dtype", _DTYPES, "float32" if bf16 is False else "auto")
    if opts["float32"] and not (fp16 or bf16 is True):
        return "float32"
    if opts.given("bf16") is not True and (fp16 or (stored == "float16" and not bf16)):
        if not opts.is_live or _has_cuda(opts):
            return "float16"
        opts.remarks.append("float16 is for GPUs, so the dtype is `auto`. --dtype float16 insists on it.")
        return None
    return "float32" if stored == "float32" and not (bf16 or fp16) else None


def _has_cuda(opts: OptionReader) -> bool:
    import torch  # converting needs no torch

    wanted = opts.overrides.get("device") or ("cpu" if opts.peek("use_cpu") else "auto")
    return wanted in ("auto", "cuda") and torch.cuda.is_available()


def lora_keys(opts: OptionReader, default_targets: tuple[str, ...] = ()) -> Keys:
    """Translates `lora` and `quantize`."""
    keys = present(quantize=opts["bnb_4bit_quant_type"] or "nf4") if opts["load_in_4bit"] else {}
    if start := one_adapter(opts, "adapters"):
        opts.mark_no_effect("the adapter that training starts from decides", *_LORA_SHAPE)
        return keys | {"lora": {"start": start}}
    targets = ["all-linear"] if opts["target_linear"] else []
    targets += [*(opts["target_modules"] or ()), *(opts["target_parameters"] or ())]
    lora = present(
        rank=opts["lora_rank"],
        alpha=opts["lora_alpha"],
        targets=targets or default_targets,
        modules_to_save=opts["modules_to_save"],
        rslora=opts["use_rslora"] or None,
        bias=opts.choice("lora_bias", _BIASES),
    )
    return keys | {"lora": lora}


def one_adapter(opts: OptionReader, role: str) -> str | None:
    """Returns the adapter that an option names, and refuses a list of several."""
    named: tuple[str, ...] = opts[role] or ()
    if len(named) > 1:
        opts.refuse(role, "covey puts one adapter on a model. Merge the others with `covey export`.")
    return named[0] if named else None


def dataset_entries(opts: OptionReader, role: str, given: Any) -> list[Keys]:
    """Returns copies of the entries of a list of datasets, and refuses anything else."""
    if isinstance(given or [], list) and all(isinstance(each, dict) for each in given or ()):
        return [dict(each) for each in given or ()]
    opts.refuse(role, "its datasets must be a list of mappings.")
    return []


def to_sources(opts: OptionReader, role: str, entry: Any, others: tuple[str, ...] = ()) -> list[Keys]:
    """Translates one `{path, name, split, data_files, data_dir}` into sources. The caller reads the `others`."""
    entry = {key: value for key, value in entry.items() if value is not None} if isinstance(entry, dict) else {}
    if "path" not in entry:
        opts.refuse(role, "each dataset needs a path.")
        return []
    for key in sorted(entry.keys() - {"path", "name", "split", "data_files", "data_dir", *others}):
        opts.refuse_key(role, _entry_key(role, key), "covey does not know this key of a dataset.")
    path, files, split = str(entry["path"]), entry.get("data_files"), entry.get("split")
    if not files:
        return [present(path=path, subset=entry.get("name") or entry.get("data_dir"), split=split)]
    if isinstance(files, dict):
        name, bracket, rest = (split or "train").partition("[")
        files, split = files.get(name, []), f"train[{rest}" if bracket else None
    files = files if isinstance(files, list) else [files]
    if not all(isinstance(each, str) for each in files):
        opts.refuse(role, "data_files must name a file, or list several.")
        return []
    folder = "" if path in _BUILDERS else path
    if folder and opts.is_live and not os.path.isdir(folder) and "data" not in opts.overrides:
        opts.refuse(role, f"data_files must be on this machine. Download those of {path}, and name their folder.")
    patterns = [os.path.join(folder, entry.get("data_dir", ""), each) for each in files]
    return [present(path=file, split=split) for each in patterns for file in sorted(glob.glob(each)) or [each]]


def _entry_key(role: str, key: str) -> str:
    """Returns the path from an option to a key of its datasets, whose list may be one level down."""
    return {"dataset_mixture": "datasets.", "mixture": "informs."}.get(role, "") + key


def holdout(amount: float | None) -> float | None:
    """Converts the size of a test split, which is a share below 1 and otherwise a number of rows."""
    return (amount if amount < 1 else int(amount)) if amount else None


def prompt_keys(opts: OptionReader) -> Keys:
    """Translates the limit on a prompt's length, and `remove_unused_columns`."""
    limit = opts["max_prompt_length"]
    transform = "covey.compat.transforms.only_the_prompt" if opts["remove_unused_columns"] else None
    return present(max_prompt_tokens=limit, overlong="cut" if limit else None, transform=transform)
