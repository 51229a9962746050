"""Reading a model, and the facts about it that are needed before its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from covey.errors import InputError, brief, first_line


@dataclass(frozen=True)
class Blueprint:
    """A model's configuration and tokenizer, which load quickly. `source` is a name, a folder or a loaded model."""

    source: Any
    config: Any
    tokenizer: Any
    end_tokens: frozenset[int]

    @classmethod
    def of(cls, source: Any, tokenizer: Any = None) -> "Blueprint":
        if isinstance(source, str):
            if os.path.isabs(source) and not os.path.isfile(os.path.join(source, "config.json")):
                raise InputError(f"model: {source} is not a folder with a config.json in it.")
            with _reading("model", source):
                config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
                raise InputError(f"model: {source} is a '{config.model_type}' model, not a causal language model.")
            generation = None
            with suppress(OSError):  # many models have no such file
                generation = GenerationConfig.from_pretrained(source)
        elif isinstance(source, PreTrainedModel):
            config, generation = source.config, getattr(source, "generation_config", None)
        else:
            raise InputError(f"model: expected a hub id, a folder or a transformers model, not {brief(source)}.")
        if tokenizer is None:
            tokenizer = source if isinstance(source, str) else config.name_or_path
            if not tokenizer:
                raise InputError("This model was not loaded from anywhere, so pass `tokenizer` as well.")
        if isinstance(tokenizer, str):
            with _reading("tokenizer", tokenizer):
                tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
        if not hasattr(tokenizer, "apply_chat_template"):
            raise InputError(f"tokenizer: expected a hub id, a folder or a tokenizer, not {brief(tokenizer)}.")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
            raise InputError(f"{tokenizer.name_or_path} has no tokenizer files. Name them with `tokenizer`.")
        return cls(source, config, tokenizer, _end_tokens(tokenizer, generation or config.get_text_config()))

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else type(self.source).__name__

    @property
    def embedded(self) -> int | None:
        """How many ids the model has embeddings for."""
        return getattr(self.config.get_text_config(), "vocab_size", None)

    @property
    def context(self) -> int | None:
        """The longest sequence whose positions are encoded the same way from its first token to its last."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        """The weights, never in less precision than they were stored in. Dropout is off for good."""
        model = self.source
        if isinstance(model, str):
            stored = torch.float32 if self.config.dtype in (torch.float32, torch.float16) else dtype
            with _reading("model", model), quietly():
                loader: Any = AutoModelForCausalLM
                model, report = loader.from_pretrained(
                    model, dtype=stored, output_loading_info=True, trust_remote_code=False
                )
            if missing := sorted(report["missing_keys"]):
                raise InputError(f"model: {self.source} lacks {len(missing)} of its weights, such as {missing[0]}.")
        return model.to(device).eval()


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    """transformers refuses to save generation defaults that contradict each other, which must not cost the weights."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        kept = {key: getattr(model.generation_config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.generation_config = GenerationConfig(**kept)
    with quietly():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars, which would tear the console."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


@contextmanager
def _reading(key: str, source: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, safetensors and tokenizers each have error types of their own
        hint = "" if os.path.isabs(source) else " Give a folder, or a hub id that this machine can reach."
        raise InputError(f"{key}: could not load {source}: {first_line(error)}{hint}") from None


def _end_tokens(tokenizer: Any, generation: Any) -> frozenset[int]:
    listed = getattr(generation, "eos_token_id", None)
    ends = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed]), _end_of_turn(tokenizer)}
    return frozenset(token for token in ends if token is not None)


def _end_of_turn(tokenizer: Any) -> int | None:
    """The special token with which the chat template closes an assistant's turn; some configs omit it."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\N{SECTION SIGN}"}]
    with suppress(Exception):  # no template, or one that will not take these turns
        after = tokenizer.apply_chat_template(turns, tokenize=False).rsplit("\N{SECTION SIGN}", 1)[1]
        token = tokenizer.encode(after.strip(), add_special_tokens=False)[0]
        if tokenizer.added_tokens_decoder[token].special:
            return int(token)
    return None
