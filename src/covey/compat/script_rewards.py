"""The rewards that a TRL or EasyDeL script passes: functions and classifiers."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from covey.chat.control_tokens import ControlTokens
from covey.errors import InputError, short_repr, suggest
from covey.model import loading
from covey.model.hardware import choose_device
from covey.plugins import callable_name
from covey.rewards.classifier import Classifier
from covey.rewards.replies import parse_text, without_reasoning

_SCORED_AT_ONCE = 8


def load_rewards(functions: Any, tokenizers: Any) -> list[tuple[str, Callable[..., Any]]]:
    """Each reward's logged name, and a function of `prompts` and `completions` where it was a model."""
    functions = _listed(functions)
    tokenizers = _listed(tokenizers) or [None] * len(functions)
    if len(tokenizers) != len(functions):
        raise InputError(f"reward_processing_classes needs {len(functions)} entries: a tokenizer or None per reward.")
    found: list[tuple[str, Callable[..., Any]]] = []
    for given, tokenizer in zip(functions, tokenizers, strict=True):
        if isinstance(given, str | os.PathLike | transformers.PreTrainedModel) or hasattr(given, "get_base_model"):
            found.append(_reward_model(given, tokenizer))
        elif callable(given):
            found.append((callable_name(given).strip("<>"), given))
        else:
            raise InputError(f"reward_funcs: {short_repr(given)} is not a function, a classifier or a classifier's id.")
    return found


def accepted_keywords(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keywords that the function takes, and that a `partial` has not fixed."""
    parameters, fixed = inspect.signature(function).parameters, getattr(function, "keywords", ())
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if (takes_all or name in parameters) and name not in fixed}


def check_parameters(name: str, function: Callable[..., Any], offered: Collection[str]) -> None:
    for each in inspect.signature(function).parameters.values():
        is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if is_named and each.default is each.empty and each.name not in offered:
            raise InputError(
                f"Reward '{name}' takes '{each.name}', which it is not given. {suggest(each.name, offered)}"
            )


def columns_of(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    rows = list(rows)
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _reward_model(given: Any, tokenizer: Any) -> tuple[str, Callable[..., Any]]:
    if isinstance(given, str | os.PathLike):
        stored = Classifier(os.fspath(given), torch.device("cpu"), torch.float32)
        model, tokenizer, moves = stored.model, tokenizer or stored.tokenizer, True
    else:
        model, moves = given.eval(), False
        with loading.explain_load_errors("reward_processing_classes", model.name_or_path):
            tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # by which it finds the last token
    controls = ControlTokens(tokenizer)

    def encode(prompt: Any, completion: Any) -> dict[str, list[int]]:
        if isinstance(prompt, str):  # the user may have formatted it with control tokens
            text = prompt + controls.escape(parse_text(completion).text, "assistant")
        else:
            messages = prompt + without_reasoning(completion)
            text = tokenizer.apply_chat_template(controls.escape_messages(messages), tokenize=False)
        return {"input_ids": controls.encode(text)}

    @torch.no_grad()
    def score(prompts: list[Any], completions: list[Any]) -> list[float]:
        if moves:  # only now has the process been given its device
            model.to(choose_device("auto"))
        inputs = [encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        batches = (
            tokenizer.pad(inputs[at : at + _SCORED_AT_ONCE], padding_side="right", return_tensors="pt")
            for at in range(0, len(inputs), _SCORED_AT_ONCE)
        )
        values = [value for batch in batches for value in model(**batch.to(model.device)).logits[:, 0].tolist()]
        lowest = min(0.0, *values)  # an empty answer must not outrank a wrong one
        return [value if _has_answer(each) else lowest for value, each in zip(values, completions, strict=True)]

    return Path(model.name_or_path).name or "reward_model", score


def _has_answer(completion: Any) -> bool:
    last = completion if isinstance(completion, str) else completion[-1].get("content")
    return not isinstance(last, str) or parse_text(last).is_closed


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
