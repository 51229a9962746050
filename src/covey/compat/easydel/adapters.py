"""Adapts a script's rewards and its `data_tokenize_fn` to be called as EasyDeL calls them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from covey.chat.control_tokens import unescape
from covey.chat.template import Template
from covey.compat.script_rewards import call_reward
from covey.data.rows import Rows
from covey.data.source import Data
from covey.errors import InputError, user_code
from covey.records import Row
from covey.rewards.scorer import to_columns

_ROW_COLUMN = "easydel_row"  # the column that holds the original row, so that covey reads the ids and not its prompt
_BATCH_SIZE = 1000  # rows, as `datasets` maps them


def as_reward(name: str, function: Callable[..., Any], template: Template, max_length: int) -> dict[str, Any]:
    """Returns a run's entry for the reward. It runs in process, since a script's functions may keep state."""

    def call(completions: list[Any], completion: list[str], row: list[Row]) -> Any:
        rows = [each.get(_ROW_COLUMN, each) for each in row]
        batch = to_columns(rows)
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
        return call_reward(name, function, offered)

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
        """Returns the run's `data`: a list of the rows, or a stream if the source is one."""
        path: Iterable[Row] = list(self) if isinstance(self.data.path, Sized) else self
        return Data(path, max_prompt_tokens=self.data.max_prompt_tokens, overlong=self.data.overlong)

    def __iter__(self) -> Iterator[Row]:
        shaped = (row for _, row in Rows(self.data))
        while rows := list(islice(shaped, _BATCH_SIZE)):
            batch = to_columns(rows) | {"prompt": [unescape(self.template.render(row)) for row in rows]}
            with user_code("data_tokenize_fn"):
                output = self.function(batch, tokenizer=self.tokenizer, tools=self.tools)
            if "input_ids" not in output or any(len(cells) != len(rows) for cells in output.values()):
                raise InputError("data_tokenize_fn must return `input_ids`, and in each column an entry for every row.")
            id_columns = [key for key in ("input_ids", "attention_mask") if key in output]
            for i, row in enumerate(rows):
                ids = {key: np.asarray(output[key][i]).tolist() for key in id_columns}
                yield ids | {_ROW_COLUMN: row | {key: output[key][i] for key in output if key != "prompt"}}


def _stacked(cells: list[Any]) -> Any:
    is_array = all(isinstance(cell, np.ndarray) and cell.shape == cells[0].shape for cell in cells)
    return np.stack(cells) if is_array else cells
