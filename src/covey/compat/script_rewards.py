"""Loads and calls the rewards that a TRL or EasyDeL script passes: functions and classifiers."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from covey.chat.control_tokens import ControlTokens
from covey.errors import InputError, short_repr, suggest
from covey.model import loading
from covey.model.hardware import choose_device
from covey.plugins import callable_name
from covey.rewards.builtin.reward_model import Classifier
from covey.rewards.replies import parse_text, without_reasoning
from covey.rewards.scorer import keyword_parameters

_BATCH_SIZE = 8


def load_rewards(functions: Any, tokenizers: Any) -> list[tuple[str, Callable[..., Any]]]:
    """Returns each reward's logged name and function. A model becomes a function of `prompts` and `completions`."""
    functions = _as_list(functions)
    tokenizers = _as_list(tokenizers) or [None] * len(functions)
    if len(tokenizers) != len(functions):
        raise InputError(f"reward_processing_classes needs {len(functions)} entries: a tokenizer or None per reward.")
    found: list[tuple[str, Callable[..., Any]]] = []
    for given, tokenizer in zip(functions, tokenizers, strict=True):
        if isinstance(given, str | os.PathLike | transformers.PreTrainedModel) or hasattr(given, "get_base_model"):
            found.append(_wrap_classifier(given, tokenizer))
        elif callable(given):
            found.append((callable_name(given).strip("<>"), given))
        else:
            raise InputError(f"reward_funcs: {short_repr(given)} is not a function, a classifier or a classifier's id.")
    return found


def accepted_keywords(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the keywords that the function takes, and that a `partial` has not fixed."""
    named, has_kwargs = keyword_parameters(function)
    fixed = getattr(function, "keywords", ())
    return {name: value for name, value in offered.items() if (has_kwargs or name in named) and name not in fixed}


def call_reward(name: str, function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """Calls a script's reward with the keywords that it takes. Raises `InputError` if it requires another."""
    for key, parameter in inspect.signature(function).parameters.items():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and key not in offered:
            raise InputError(f"Reward '{name}' takes '{key}', which it is not given. {suggest(key, offered)}")
    return function(**accepted_keywords(function, offered))


def _wrap_classifier(given: Any, tokenizer: Any) -> tuple[str, Callable[..., Any]]:
    if isinstance(given, str | os.PathLike):
        classifier = Classifier(os.fspath(given), torch.device("cpu"), torch.float32)
        model, tokenizer, is_on_cpu = classifier.model, tokenizer or classifier.tokenizer, True
    else:
        model, is_on_cpu = given.eval(), False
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
        if is_on_cpu:  # only now has the process been given its device
            model.to(choose_device("auto"))
        inputs = [encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        values: list[float] = []
        for start in range(0, len(inputs), _BATCH_SIZE):
            batch = tokenizer.pad(inputs[start : start + _BATCH_SIZE], padding_side="right", return_tensors="pt")
            values += model(**batch.to(model.device)).logits[:, 0].tolist()
        lowest = min(0.0, *values)  # an empty answer must not outrank a wrong one
        return [value if _has_answer(each) else lowest for value, each in zip(values, completions, strict=True)]

    return Path(model.name_or_path).name or "reward_model", score


def _has_answer(completion: Any) -> bool:
    last = completion if isinstance(completion, str) else completion[-1].get("content")
    return not isinstance(last, str) or parse_text(last).is_closed


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
