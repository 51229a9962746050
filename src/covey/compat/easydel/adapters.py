"""EasyDeL's conventions for a script's own functions: its rewards and its `data_tokenize_fn`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from covey.chat.control_tokens import unescape
from covey.chat.template import Template
from covey.compat import script_rewards
from covey.data.rows import Rows
from covey.data.source import Data
from covey.errors import InputError, user_code
from covey.records import Row

_WHOLE = "easydel_row"  # beside ready ids, where covey would otherwise find a prompt among the columns
_AT_ONCE = 1000  # rows, as `datasets` maps them


def as_reward(name: str, function: Callable[..., Any], template: Template, max_length: int) -> dict[str, Any]:
    """A run's reward. It stays in the trainer's process, since a script's functions may keep state or hold a model."""

    def call(completions: list[Any], completion: list[str], row: list[Row]) -> Any:
        rows = [each.get(_WHOLE, each) for each in row]
        batch = script_rewards.columns_of(rows)
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(batch["prompt"], completion, strict=True)
        ]
        offered = {
            "prompts": batch["prompt"],
            "prompt_texts": [unescape(template.render(each)) for each in rows],
            **dict.fromkeys(("completions", "raw_completions"), completions),
            **dict.fromkeys(("completion_texts", "raw_text"), completion),
            **{key: [None] * len(rows) for key in ("reasoning", "tool_calls")},  # nothing is parsed out of the text
            "batch": {key: _stacked(cells) for key, cells in batch.items()},
            "max_length": max_length,
        }
        script_rewards.check_parameters(name, function, offered)
        return function(**script_rewards.accepted_keywords(function, offered))

    return {"use": call, "name": name, "in_process": True}


@dataclass(frozen=True)
class Tokenized:
    """Rows whose ids the script's function makes, from prompts that have been through the chat template."""

    data: Data
    template: Template
    function: Callable[..., Mapping[str, Any]]
    tokenizer: Any
    tools: Any

    def as_data(self) -> Data:
        path: Iterable[Row] = list(self) if isinstance(self.data.path, Sized) else self
        return Data(path, max_prompt_tokens=self.data.max_prompt_tokens, overlong=self.data.overlong)

    def __iter__(self) -> Iterator[Row]:
        shaped = (row for _, row in Rows(self.data))
        while rows := list(islice(shaped, _AT_ONCE)):
            batch = script_rewards.columns_of(rows) | {"prompt": [unescape(self.template.render(row)) for row in rows]}
            with user_code("data_tokenize_fn"):
                made = self.function(batch, tokenizer=self.tokenizer, tools=self.tools)
            if "input_ids" not in made or any(len(cells) != len(rows) for cells in made.values()):
                raise InputError("data_tokenize_fn must return `input_ids`, and in each column an entry for every row.")
            for at, row in enumerate(rows):
                ids = {
                    key: np.asarray(made[key][at]).tolist() for key in ("input_ids", "attention_mask") if key in made
                }
                yield ids | {_WHOLE: row | {key: made[key][at] for key in made if key != "prompt"}}


def _stacked(cells: list[Any]) -> Any:
    is_array = all(isinstance(cell, np.ndarray) and cell.shape == cells[0].shape for cell in cells)
    return np.stack(cells) if is_array else cells
