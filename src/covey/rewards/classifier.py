"""Loading a sequence classifier, and reading its first logit for many texts at once."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from covey.errors import InputError, first_line
from covey.kernels.patching import MODEL_LOCK
from covey.model.loading import no_progress_bars

Tokens = tuple[int, ...]
_UNLIMITED = 10**9  # tokenizers state "no limit" as a huge number


class Classifier:
    """The configuration and tokenizer are read at once, the weights on first use."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, remote_code: bool = False) -> None:
        self._name, self._device, self._dtype, self._remote_code = name, device, dtype, remote_code
        if os.path.isabs(name) and not os.path.isfile(os.path.join(name, "config.json")):
            raise InputError(f"reward_model: {name} is not a folder with a config.json in it.")
        with self._reading():
            self._config = AutoConfig.from_pretrained(name, trust_remote_code=remote_code)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=remote_code)
        kinds = self._config.architectures
        if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise self._headless(f"it is a {kinds[0]}")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise InputError(f"reward_model: {name} has no tokenizer files. Save its tokenizer beside it.")

    @property
    def context(self) -> int | None:
        positions = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        limits = [n for n in (positions, self.tokenizer.model_max_length) if n and 0 < n < _UNLIMITED]
        return int(min(limits)) if limits else None

    @cached_property
    def model(self) -> Any:
        loader: Any = AutoModelForSequenceClassification
        with self._reading(), no_progress_bars():
            model, report = loader.from_pretrained(
                self._name,
                dtype=self._dtype,
                output_loading_info=True,
                trust_remote_code=self._remote_code,
                use_kernels=False,
            )
        if missing := sorted(report["missing_keys"]):
            raise self._headless(f"its weights lack {missing[0]}")
        return model.to(self._device).eval().requires_grad_(False)

    def logits(self, inputs: Sequence[Tokens], batch_size: int) -> list[float | None]:
        """Logit 0 of each input; None for one without tokens."""
        distinct = sorted(filter(None, dict.fromkeys(inputs)), key=len)
        found: dict[Tokens, float] = {}
        for start in range(0, len(distinct), batch_size):
            batch = distinct[start : start + batch_size]
            with MODEL_LOCK:
                found.update(zip(batch, self._forward(batch), strict=True))
        return [found.get(tokens) for tokens in inputs]

    def padded(self, batch: Sequence[Tokens]) -> dict[str, torch.Tensor]:
        """The model's inputs, for a call that follows at once."""
        # A decoder is read at its last token that is not config.pad_token_id. So pad on the right with that very id,
        # whatever the tokenizer's is; or, where there is none, with one that ends no input.
        pad = getattr(self._config.get_text_config(), "pad_token_id", None)
        if pad is None or pad < 0:
            ends = {tokens[-1] for tokens in batch}
            pad = next(token for token in count() if token not in ends)
        self.model.config.pad_token_id = self.model.config.get_text_config().pad_token_id = pad
        width = max(map(len, batch))
        ids = torch.tensor([tokens + (pad,) * (width - len(tokens)) for tokens in batch], device=self._device)
        mask = torch.tensor([[int(at < len(tokens)) for at in range(width)] for tokens in batch], device=self._device)
        return {"input_ids": ids, "attention_mask": mask}

    @torch.no_grad()
    def _forward(self, batch: Sequence[Tokens]) -> list[float]:
        values: list[float] = self.model(**self.padded(batch)).logits[:, 0].float().tolist()
        return values

    def _headless(self, reason: str) -> InputError:
        return InputError(
            f"reward_model: {self._name} has no trained classification head ({reason}), so its scores would be "
            "random. Name a sequence classifier, or use a chat model with the `judge` reward."
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the hub, safetensors and tokenizers each have error types of their own
            raise InputError(f"reward_model: could not load {self._name}: {first_line(error)}") from None
