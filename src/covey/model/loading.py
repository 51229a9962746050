"""Reading a model, and the facts about it that are needed before its weights."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.utils import logging
from transformers.utils.import_utils import is_bitsandbytes_available
from transformers.utils.peft_utils import find_adapter_config_file

from covey.errors import InputError, brief, first_line
from covey.relocation import relocated, run_origin

Quantize = Literal["nf4", "fp4"]
BASE_NOTES = "covey_base.json"


@dataclass(frozen=True)
class Blueprint:
    """A model's configuration and tokenizer, which load quickly."""

    source: Any  # a name, a folder or a loaded model; for an adapter's folder, its base
    config: Any
    tokenizer: Any
    end_tokens: frozenset[int]
    adapter: str | None = None
    remote_code: bool = False

    @classmethod
    def of(cls, source: Any, tokenizer: Any = None, remote_code: bool = False, base: str | None = None) -> "Blueprint":
        """`base` replaces the one that an adapter names."""
        adapter, generation = None, None
        if isinstance(source, str):
            if _is_adapter(source):
                adapter, source = source, base or _base_of(source)
                if not source or (os.path.isabs(source) and not os.path.isdir(source)):
                    raise InputError(
                        f"model: cannot find the base of the adapter {adapter}{f', {source}' if source else ''}. Name "
                        "the base as `model` and the adapter as `lora.start`, or for `covey export` pass --base."
                    )
            config = _config(source, remote_code)
            with suppress(OSError):  # many models have no such file
                generation = GenerationConfig.from_pretrained(source)
        elif isinstance(inner := _without_peft(source), PreTrainedModel):
            if inner is source and any(hasattr(module, "lora_A") for module in inner.modules()):
                raise InputError(
                    "model: it holds an adapter's layers. Pass the peft model around it (an earlier result's `model`) "
                    "to go on training them, or call that one's `merge_and_unload()` first."
                )
            config, generation = inner.config, getattr(inner, "generation_config", None)
        else:
            raise InputError(f"model: expected a hub id, a folder or a transformers model, not {brief(source)}.")
        if tokenizer is None and adapter and os.path.isfile(os.path.join(adapter, "tokenizer_config.json")):
            tokenizer = adapter
        if tokenizer is None:
            tokenizer = source if isinstance(source, str) else config.name_or_path
        tokenizer = _tokenizer(tokenizer, remote_code)
        ends = _end_tokens(tokenizer, generation or config.get_text_config())
        return cls(source, config, tokenizer, ends, adapter, remote_code)

    @property
    def name(self) -> str:
        return self.adapter or (self.source if isinstance(self.source, str) else type(self.source).__name__)

    @property
    def notes(self) -> dict[str, Any]:
        return notes_on(self.adapter)

    @property
    def is_adapted(self) -> bool:
        return self.adapter is not None or _without_peft(self.source) is not self.source

    @property
    def is_quantized(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    @property
    def sees_images(self) -> bool:
        return _sees_images(self.config)

    @property
    def placeholders(self) -> frozenset[int]:
        """The ids that stand for a piece of an image, a video or a sound."""
        ids = (getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return frozenset(token for token in ids if isinstance(token, int))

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

    def count_parameters(self) -> int | None:
        with suppress(Exception), torch.device("meta"):  # an estimate can do without
            return int(
                self._loader.from_config(
                    copy.deepcopy(self.config), trust_remote_code=self.remote_code
                ).num_parameters()
            )
        return None

    @property
    def _loader(self) -> Any:
        return transformers.AutoModelForImageTextToText if self.sees_images else transformers.AutoModelForCausalLM

    def load(
        self, device: torch.device, dtype: torch.dtype, exact: bool = True, quantize: Quantize | None = None
    ) -> Any:
        """The model without its adapter. With `exact`, in no less precision than it was stored in. Dropout is off."""
        if not isinstance(self.source, str):
            return _without_peft(self.source).to(device).eval()
        options: dict[str, Any] = {"output_loading_info": True, "trust_remote_code": self.remote_code}
        options["use_kernels"] = False  # those from the hub are chosen for inference, and may have no backward pass
        options["dtype"] = torch.float32 if exact and self.config.dtype in (torch.float32, torch.float16) else dtype
        if quantize:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type=quantize, bnb_4bit_compute_dtype=dtype
            )
        if quantize or self.is_quantized:
            options["device_map"] = {"": device}
        with reading("model", self.source), quietly():
            model, report = self._loader.from_pretrained(self.source, **options)
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"model: {self.source} lacks {len(missing)} of its weights, such as {missing[0]}.")
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack for inference, for good
                module.support_avx512bf16_for_cpu = False
        return (model if "device_map" in options else model.to(device)).eval()


def adapter_settings(source: str, key: str) -> dict[str, Any]:
    with reading(key, source):
        file = find_adapter_config_file(source) if os.path.isdir(source) or not os.path.isabs(source) else None
        settings: dict[str, Any] = json.loads(Path(file).read_text(encoding="utf-8")) if file else {}
    if not settings:
        raise InputError(f"{key}: {source} has no adapter_config.json. For a run's adapter, name its `model` folder.")
    if settings.get("peft_type") != "LORA":
        raise InputError(f"{key}: {source} is a {settings.get('peft_type')} adapter. covey trains LoRA adapters only.")
    if settings.get("megatron_config"):  # peft would import whichever module the file names
        raise InputError(f"{key}: {source} is an adapter for Megatron's layers, which covey does not load.")
    return settings


def _base_of(adapter: str) -> str | None:
    """The base that an adapter names, followed if the two have moved together."""
    base: str | None = adapter_settings(adapter, "model").get("base_model_name_or_path")
    before = notes_on(adapter).get("saved_in")
    if before is None and (out := run_origin(Path(adapter).parent)):  # format 1
        before = os.path.join(out, "model")
    return base and relocated(base, before, Path(adapter))


def notes_on(adapter: str | None) -> dict[str, Any]:
    """What covey noted beside an adapter about the base that it was trained on."""
    if adapter is None or not (file := Path(adapter, BASE_NOTES)).is_file():
        return {}
    with reading("model", str(file)):
        return dict(json.loads(file.read_text(encoding="utf-8")))


def need_bitsandbytes(key: str) -> None:
    if not is_bitsandbytes_available():
        raise InputError(
            f"{key} needs bitsandbytes. Install covey's `quantize` extra, or run: pip install bitsandbytes"
        )


def save(model: Any, folder: Path) -> None:
    """transformers refuses to save generation defaults that contradict each other, which must not cost the weights."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        kept = {key: getattr(model.generation_config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.generation_config = GenerationConfig(**kept)
    with quietly():
        model.save_pretrained(folder)
    open_like(folder / "config.json", "model*.safetensors")


def open_like(neighbour: Path, weights: str) -> None:
    """safetensors lets only the owner read, which locks out a server that runs as another user."""
    for file in neighbour.parent.glob(weights):
        with suppress(OSError):  # some file systems have no modes
            file.chmod(neighbour.stat().st_mode)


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
def reading(key: str, source: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, safetensors and tokenizers each have error types of their own
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{key}: {source} needs code of its own to be run. If you trust it, pass --trust-remote-code, or set "
                "`trust_remote_code: true` in a run file of your own."
            ) from None
        hint = "" if os.path.isabs(source) else " Give a folder, or a hub id that this machine can reach."
        raise InputError(f"{key}: could not load {source}: {first_line(error)}{hint}") from None


def _is_adapter(source: str) -> bool:
    if os.path.isabs(source):
        return os.path.isfile(os.path.join(source, "adapter_config.json"))
    with suppress(OSError, ValueError):
        return find_adapter_config_file(source) is not None
    return False


def _without_peft(source: Any) -> Any:
    return source.get_base_model() if hasattr(source, "get_base_model") else source


def _config(source: str, remote_code: bool) -> Any:
    if os.path.isabs(source) and not os.path.isfile(os.path.join(source, "config.json")):
        hint = f" Did you mean {source}/model?" if os.path.isdir(os.path.join(source, "model")) else ""
        raise InputError(f"model: {source} is not a folder with a config.json in it.{hint}")
    with reading("model", source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=remote_code)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _sees_images(config)
    if not (is_causal or "AutoModelForCausalLM" in getattr(config, "auto_map", ())) or config.is_encoder_decoder:
        raise InputError(f"model: {source} is a '{config.model_type}' model, not a causal language model.")
    return config


def _sees_images(config: Any) -> bool:
    has_tower = getattr(config, "vision_config", None) is not None
    return has_tower and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _tokenizer(source: Any, remote_code: bool) -> Any:
    if isinstance(source, str):
        if not source:
            raise InputError("This model was not loaded from anywhere, so pass `tokenizer` as well.")
        with reading("tokenizer", source):
            source = AutoTokenizer.from_pretrained(source, trust_remote_code=remote_code)
    tokenizer: Any = getattr(source, "tokenizer", source) if isinstance(source, transformers.ProcessorMixin) else source
    if not hasattr(tokenizer, "apply_chat_template"):
        raise InputError(f"tokenizer: expected a hub id, a folder or a tokenizer, not {brief(tokenizer)}.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
        raise InputError(f"{tokenizer.name_or_path} has no tokenizer files. Name them with `tokenizer`.")
    return tokenizer


def _end_tokens(tokenizer: Any, generation: Any) -> frozenset[int]:
    listed = getattr(generation, "eos_token_id", None)
    ends = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed]), _end_of_turn(tokenizer)}
    return frozenset(token for token in ends if token is not None)


def _end_of_turn(tokenizer: Any) -> int | None:
    """The special token with which the chat template closes an assistant's turn; some configs omit it."""
    mark = "\N{SECTION SIGN}"
    for content in (mark, [{"type": "text", "text": mark}]):
        turns = [{"role": "user", "content": content}, {"role": "assistant", "content": content}]
        with suppress(Exception):  # no template, or one that will not take these turns
            after = tokenizer.apply_chat_template(turns, tokenize=False).rsplit(mark, 1)[1]
            token = tokenizer.encode(after.strip(), add_special_tokens=False)[0]
            if tokenizer.added_tokens_decoder[token].special:
                return int(token)
    return None
