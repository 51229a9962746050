"""The reward that a trained sequence classifier gives."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar

from covey import plugins
from covey.chat.control_tokens import ControlTokens
from covey.chat.template import added_special_ids
from covey.errors import InputError, first_line, short_repr
from covey.parts import Count, PathField, PathOrName
from covey.records import Message, Reply, RewardResult, Row
from covey.rewards.builtin import Builtin
from covey.rewards.classifier import Classifier, Tokens
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer
from covey.text_files import read_text

_BATCH_SIZE = 8
_ScoreRows = Callable[[list[Row]], Any]


@dataclass(frozen=True)
class RewardModel(Builtin):
    model: Annotated[str, PathField()]
    chat_template: Annotated[str | None, PathField()] = None  # Jinja text or a file of it
    max_len: Count | None = None  # longer inputs lose their start; if None, one over the model's context fails
    batch_size: Count | None = None
    plugin: PathOrName = None
    include_reasoning: bool = False  # show the model the policy's reasoning too

    holds_state: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.plugin is not None and (self.max_len or self.batch_size):
            raise InputError("a plugin does its own cutting and batching. Remove max_len and batch_size.")

    def scorer(self, context: RewardContext) -> Scorer:
        classifier = Classifier(self.model, context.device, context.dtype)
        if self.chat_template is not None:
            classifier.tokenizer.chat_template = _template_text(self.chat_template)
            _render(classifier.tokenizer, _exchange("question", "answer"))
        score_rows = self._first_logit(classifier) if self.plugin is None else self._plugged_in(classifier)

        def score(
            completions: list[Any],
            completion: list[str],
            messages: list[list[Message]],
            row: list[Row],
            _reply: list[Reply],
            _final_messages: list[list[Message]],
        ) -> Any:
            if self.include_reasoning:
                messages = list(map(_undivided, messages, completions))
            else:
                completion, messages = [reply.text for reply in _reply], _final_messages
            return score_rows(
                [
                    cells | {"completion": text, "messages": _conversation(cells["prompt"], text, turns)}
                    for cells, text, turns in zip(row, completion, messages, strict=True)
                ]
            )

        return replace(self._calling(score), needs_answer=not self.include_reasoning)

    def _first_logit(self, classifier: Classifier) -> _ScoreRows:
        tokenizer, limit = classifier.tokenizer, self.max_len or classifier.context
        if self.max_len and classifier.context and self.max_len > classifier.context:
            raise InputError(f"reward_model: max_len is {limit}, but the model reads at most {classifier.context}.")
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
                return ()  # a score of the end alone would let the policy hide what comes before it
            return (*before, *ids[max(0, excess) :], *after)  # the completion, which is being scored, comes last

        def score_rows(rows: list[Row]) -> list[RewardResult]:
            logits = classifier.logits([encode(row) for row in rows], self.batch_size or _BATCH_SIZE)
            return list(map(_result, logits))

        return score_rows

    def _plugged_in(self, classifier: Classifier) -> _ScoreRows:
        kind = plugins.load(self.plugin) if isinstance(self.plugin, str) else self.plugin
        if not callable(kind):
            raise InputError(
                f"reward_model: plugin {short_repr(self.plugin)} is not a class that takes (model, tokenizer)."
            )
        built = cache(lambda: kind(classifier.model, classifier.tokenizer))
        return lambda rows: built()(rows)


def _result(logit: float | None) -> RewardResult:
    if logit is None:
        return RewardResult(failure="the input is empty, or longer than the model's context. `max_len` cuts it instead")
    return RewardResult(logit) if math.isfinite(logit) else RewardResult(failure=f"the model gave {logit}")


def _template_text(setting: str) -> str:
    if os.path.isfile(setting):
        return read_text(Path(setting))
    if "{{" not in setting:
        raise InputError(f"reward_model: chat_template {setting!r} is neither a file nor a Jinja template.")
    return setting


def _undivided(messages: list[Message], turns: str | list[Message]) -> list[Message]:
    """The conversation with its reasoning within `content`, since most templates ignore `reasoning_content`."""
    if isinstance(turns, str):
        return messages
    whole = [{key: value for key, value in turn.items() if key != "reasoning_content"} for turn in turns]
    return messages[: len(messages) - len(turns)] + whole


def _conversation(prompt: Any, completion: str, messages: list[Message]) -> list[Message]:
    return _exchange(prompt, completion) if isinstance(prompt, str) else messages


def _exchange(prompt: str, completion: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]


def _render(tokenizer: Any, messages: list[Message]) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # templates are programs, and raise what they like
        raise InputError(
            f"reward_model: the chat template failed: {first_line(error)}. Give another with `chat_template`."
        ) from None
