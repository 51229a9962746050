"""Turning a run's result into a plain model."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from covey.errors import InputError
from covey.model.adapters import Lora, loaded_onto
from covey.model.loading import Blueprint, need_bitsandbytes, save
from covey.model.precision import cast
from covey.model.vision import Vision, processor_of
from covey.model.weights import Setup, Weights, check_base, fingerprint
from covey.observe.folder import MARKER
from covey.parallel.ranks import Ranks
from covey.parts import Located, build
from covey.training.checkpoints import STATE, Checkpoint
from covey.training.state import check_fit, named_weights


def export(source: Path, out: Path, dtype: str, remote_code: bool, base: str | None) -> None:
    """`source` is the folder of a run, a checkpoint, a model or an adapter. An adapter is merged into its base."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"--out: {out} already exists. Name a new folder.")
    source = source.absolute()
    if (source / MARKER).exists():
        source = source / "model"
    if (source / STATE).exists():
        with tempfile.TemporaryDirectory(
            prefix=".export-", dir=source.parent if os.access(source.parent, os.W_OK) else None
        ) as folder:
            _unpack(source, Path(folder), remote_code, base)
            return export(Path(folder), out, dtype, remote_code, None)
    if not source.is_dir():
        raise InputError(f"There is no folder {source}. Name a finished run's folder, a checkpoint's or an adapter's.")
    blueprint = Blueprint.of(str(source), remote_code=remote_code, base=Located().resolve(base))
    if base and not blueprint.adapter:
        raise InputError(f"--base has no effect: {source} is not an adapter. Leave it out.")
    if quantize := blueprint.notes.get("quantize"):
        need_bitsandbytes("This run's quantised base")
    model = blueprint.load(torch.device("cpu"), torch.float32, quantize=quantize)
    check_base(blueprint, fingerprint(model))
    if quantize:  # the adapter was trained to suit the rounded weights
        model = _with_rounded_weights(blueprint.load(torch.device("cpu"), torch.float32), model)
    elif blueprint.is_quantized:
        model = model.dequantize()
    if blueprint.adapter:
        model = _merged(loaded_onto(model, blueprint.adapter, "model"))
    cast(model, getattr(torch, dtype))
    draft = out.with_name(f"{out.name}.partial")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        save(model, draft)
        (processor_of(blueprint, None, {}) if blueprint.sees_images else blueprint.tokenizer).save_pretrained(draft)
        draft.replace(out)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise InputError(f"--out: cannot write to {out}: {error.strerror}.") from None


def _unpack(source: Path, folder: Path, remote_code: bool, base: str | None) -> None:
    """Writes what the run would have saved, had it ended at this checkpoint."""
    checkpoint = Checkpoint.at(source)
    if checkpoint is None or not checkpoint.is_whole(Ranks()):
        raise InputError(f"The checkpoint {source} is damaged. Name an earlier one.")
    stored = checkpoint.state["model"]
    if (model := Located().resolve(base) or stored["model"]).startswith("<"):
        raise InputError("This run's model was passed as an object. Name its folder or hub id with --base.")
    tokenizer = None if str(stored["tokenizer"]).startswith("<") else stored["tokenizer"]
    blueprint, vision = Blueprint.of(model, tokenizer, remote_code), build(Vision, stored["vision"])
    lora = stored["lora"] and build(Lora, stored["lora"])
    weights = Weights(blueprint, Setup(torch.device("cpu"), torch.float32, lora, stored["quantize"], vision))
    check_fit(weights, checkpoint)
    checkpoint.read_into(named_weights(weights), Ranks())
    weights.save(folder)
    (processor_of(blueprint, None, vision.processor) if blueprint.sees_images else blueprint.tokenizer).save_pretrained(
        folder
    )


@torch.no_grad()
def _with_rounded_weights(plain: Any, quantized: Any) -> Any:
    from bitsandbytes.functional import dequantize_4bit

    for name, layer in quantized.named_modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            target, weight = plain.get_submodule(name), dequantize_4bit(layer.weight.data, state)
            target.weight.copy_(weight.T if isinstance(target, Conv1D) else weight)
    return plain


def _merged(adapted: Any) -> Any:
    """An adapter on only one of two tied layers makes them differ, so they are merged apart and compared."""
    model = adapted.get_base_model()
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    if was_tied:
        output = model.get_output_embeddings()
        if isinstance(layer := getattr(output, "base_layer", output), torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    with warnings.catch_warnings(action="ignore"):  # about those tied layers
        merged = adapted.merge_and_unload()
    if was_tied:
        output, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
        if is_tied := torch.equal(output.weight, embedding.weight):
            output.weight = embedding.weight
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
    return merged
