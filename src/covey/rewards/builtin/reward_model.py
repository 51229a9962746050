"""The `reward_model` reward, and the sequence classifier that it runs."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from covey import plugins
from covey.chat.control_tokens import ControlTokens
from covey.chat.template import added_special_ids
from covey.errors import InputError, first_line, short_repr
from covey.kernels.patching import MODEL_LOCK
from covey.model.loading import no_progress_bars
from covey.parts import Count, PathField, PathOrName
from covey.records import Message, Reply, RewardResult, Row
from covey.rewards.builtin.base import Builtin
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer
from covey.text_files import read_text

Tokens = tuple[int, ...]
_ScoreRows = Callable[[list[Row]], Any]
_BATCH_SIZE = 8
_UNLIMITED = 10**9  # tokenizers state "no limit" as a huge number


class Classifier:
    """A sequence classifier. Its configuration and tokenizer are read at once, and its weights on first use."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, remote_code: bool = False) -> None:
        self._name, self._device, self._dtype, self._remote_code = name, device, dtype, remote_code
        if os.path.isabs(name) and not os.path.isfile(os.path.join(name, "config.json")):
            raise InputError(f"reward_model: {name} is not a folder with a config.json in it.")
        with self._explain_errors():
            self._config = AutoConfig.from_pretrained(name, trust_remote_code=remote_code)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=remote_code)
        architectures = self._config.architectures
        if architectures and not any(kind.endswith("ForSequenceClassification") for kind in architectures):
            raise self._no_head_error(f"it is a {architectures[0]}")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise InputError(f"reward_model: {name} has no tokenizer files. Save its tokenizer beside it.")

    @property
    def max_len(self) -> int | None:
        positions = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        limits = [n for n in (positions, self.tokenizer.model_max_length) if n and 0 < n < _UNLIMITED]
        return int(min(limits)) if limits else None

    @cached_property
    def model(self) -> Any:
        loader: Any = AutoModelForSequenceClassification
        with self._explain_errors(), no_progress_bars():
            model, report = loader.from_pretrained(
                self._name,
                dtype=self._dtype,
                output_loading_info=True,
                trust_remote_code=self._remote_code,
                use_kernels=False,
            )
        if missing := sorted(report["missing_keys"]):
            raise self._no_head_error(f"its weights lack {missing[0]}")
        return model.to(self._device).eval().requires_grad_(False)

    def logits(self, inputs: Sequence[Tokens], batch_size: int) -> list[float | None]:
        """Returns logit 0 for each input, or None for an empty one. Equal inputs are computed once."""
        distinct = sorted(filter(None, dict.fromkeys(inputs)), key=len)
        found: dict[Tokens, float] = {}
        for start in range(0, len(distinct), batch_size):
            batch = distinct[start : start + batch_size]
            with MODEL_LOCK, torch.no_grad():
                logits = self.model(**self.pad(batch)).logits[:, 0].float().tolist()
            found.update(zip(batch, logits, strict=True))
        return [found.get(tokens) for tokens in inputs]

    def pad(self, batch: Sequence[Tokens]) -> dict[str, torch.Tensor]:
        """Returns `input_ids` and `attention_mask`, [batch, length], and sets the model's pad id to fit them."""
        # A decoder is read at its last token that is not config.pad_token_id. So pad on the right with that very id,
        # whatever the tokenizer's is; or, where there is none, with one that ends no input.
        pad_id = getattr(self._config.get_text_config(), "pad_token_id", None)
        if pad_id is None or pad_id < 0:
            ends = {tokens[-1] for tokens in batch}
            pad_id = next(token for token in count() if token not in ends)
        self.model.config.pad_token_id = self.model.config.get_text_config().pad_token_id = pad_id
        width = max(map(len, batch))
        ids = torch.tensor([tokens + (pad_id,) * (width - len(tokens)) for tokens in batch], device=self._device)
        mask = torch.tensor([[int(at < len(tokens)) for at in range(width)] for tokens in batch], device=self._device)
        return {"input_ids": ids, "attention_mask": mask}

    def _no_head_error(self, reason: str) -> InputError:
        return InputError(
            f"reward_model: {self._name} has no trained classification head ({reason}), so its scores would be "
            "random. Name a sequence classifier, or use a chat model with the `judge` reward."
        )

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the hub, safetensors and tokenizers each have error types of their own
            raise InputError(f"reward_model: could not load {self._name}: {first_line(error)}") from None


@dataclass(frozen=True)
class RewardModel(Builtin):
    """Gives a sequence classifier's first logit for the conversation, or what a `plugin` computes with the model."""

    model: Annotated[str, PathField()]
    chat_template: Annotated[str | None, PathField()] = None  # Jinja text or a file of it
    max_len: Count | None = None  # longer inputs lose their start; if None, one over the model's context fails
    batch_size: Count | None = None
    plugin: PathOrName = None
    include_reasoning: bool = False  # show the model the policy's reasoning too

    def __post_init__(self) -> None:
        if self.plugin is not None and (self.max_len or self.batch_size):
            raise InputError("a plugin does its own cutting and batching. Remove max_len and batch_size.")

    def scorer(self, context: RewardContext) -> Scorer:
        classifier = Classifier(self.model, context.device, context.dtype)
        if self.chat_template is not None:
            classifier.tokenizer.chat_template = _read_template(self.chat_template)
            _render(classifier.tokenizer, _exchange("question", "answer"))
        score_rows = self._logit_scorer(classifier) if self.plugin is None else self._plugin_scorer(classifier)

        def score(
            completions: list[Any],
            completion: list[str],
            messages: list[list[Message]],
            row: list[Row],
            _reply: list[Reply],
            _final_messages: list[list[Message]],
        ) -> Any:
            if self.include_reasoning:
                messages = list(map(_inline_reasoning, messages, completions))
            else:
                completion, messages = [reply.text for reply in _reply], _final_messages
            rows = []
            for cells, text, turns in zip(row, completion, messages, strict=True):
                conversation = _exchange(cells["prompt"], text) if isinstance(cells["prompt"], str) else turns
                rows.append(cells | {"completion": text, "messages": conversation})
            return score_rows(rows)

        return self._wrap(score, needs_answer=not self.include_reasoning, in_process=True)

    def _logit_scorer(self, classifier: Classifier) -> _ScoreRows:
        tokenizer, limit = classifier.tokenizer, self.max_len or classifier.max_len
        if self.max_len and classifier.max_len and self.max_len > classifier.max_len:
            raise InputError(f"reward_model: max_len is {limit}, but the model reads at most {classifier.max_len}.")
        controls, around = ControlTokens(tokenizer), added_special_ids(tokenizer)

        def encode(row: Row) -> Tokens:
            is_text = isinstance(row["prompt"], str)
            templated = bool(self.chat_template or (tokenizer.chat_template and not is_text))
            if templated:
                text = _render(tokenizer, controls.escape_messages(row["messages"]))
            elif is_text:  # the user may have formatted the prompt with control tokens
                text = row["prompt"] + controls.escape(row["completion"], "assistant")
            else:
                text = "\n\n".join(str(turn.get("content") or "") for turn in controls.escape_messages(row["messages"]))
            before, after = ([], []) if templated else around  # a template writes its own special tokens
            ids = controls.encode(text)
            excess = len(before) + len(ids) + len(after) - limit if limit else 0
            if excess > 0 and not self.max_len:
                return ()  # scoring the end alone would let the policy hide what comes before it
            return (*before, *ids[max(0, excess) :], *after)  # the completion, which is being scored, comes last

        def score_rows(rows: list[Row]) -> list[RewardResult]:
            logits = classifier.logits([encode(row) for row in rows], self.batch_size or _BATCH_SIZE)
            return list(map(_to_result, logits))

        return score_rows

    def _plugin_scorer(self, classifier: Classifier) -> _ScoreRows:
        cls = plugins.load(self.plugin) if isinstance(self.plugin, str) else self.plugin
        if not callable(cls):
            shown = short_repr(self.plugin)
            raise InputError(f"reward_model: plugin {shown} is not a class that takes (model, tokenizer).")
        plugin = cache(lambda: cls(classifier.model, classifier.tokenizer))
        return lambda rows: plugin()(rows)


def _to_result(logit: float | None) -> RewardResult:
    if logit is None:
        return RewardResult(failure="the input is empty, or longer than the model's context. `max_len` cuts it instead")
    return RewardResult(logit) if math.isfinite(logit) else RewardResult(failure=f"the model gave {logit}")


def _read_template(setting: str) -> str:
    if os.path.isfile(setting):
        return read_text(Path(setting))
    if "{{" not in setting:
        raise InputError(f"reward_model: chat_template {setting!r} is neither a file nor a Jinja template.")
    return setting


def _inline_reasoning(messages: list[Message], turns: str | list[Message]) -> list[Message]:
    """Returns the conversation with its reasoning inside `content`: most templates ignore `reasoning_content`."""
    if isinstance(turns, str):
        return messages
    whole = [{key: value for key, value in turn.items() if key != "reasoning_content"} for turn in turns]
    return messages[: len(messages) - len(turns)] + whole


def _exchange(prompt: str, completion: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]


def _render(tokenizer: Any, messages: list[Message]) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # templates are programs, and raise what they like
        raise InputError(
            f"reward_model: the chat template failed: {first_line(error)}. Give another with `chat_template`."
        ) from None
