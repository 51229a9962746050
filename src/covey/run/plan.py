"""Everything about a run that can be checked and decided before its weights load."""

import math
import secrets
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from covey.data.prompts import Prompts
from covey.data.rows import Rows
from covey.data.template import Template
from covey.engines.base import Sampling
from covey.errors import InputError
from covey.model.hardware import bfloat16_is_fast, choose_device, choose_dtype
from covey.model.loading import Blueprint
from covey.observe.folder import RunFolder
from covey.rewards import reward
from covey.rewards.context import Context
from covey.rewards.reward import Scorer
from covey.run.local_chat import LocalChat
from covey.run.settings import Run


@dataclass(frozen=True)
class Plan:
    run: Run
    folder: RunFolder
    scorers: list[Scorer]
    blueprint: Blueprint
    prompts: Prompts
    eval_prompts: Prompts | None
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, run: Run) -> "Plan":
        """Cheap checks come first, so that a mistake is reported before anything is downloaded."""
        device = choose_device(run.device)
        folder = RunFolder(Path(run.out) if run.out else new_folder(), run.log_rollouts)
        dtype = choose_dtype(run.dtype, device)
        scorers = reward.load(
            run.rewards, Context(run.sampling.max_tokens, device, dtype, partial(LocalChat, device, dtype))
        )
        rows = Rows(run.data)
        eval_rows = None
        if run.eval_data is not None:
            eval_rows = Rows(run.eval_data.like(run.data))
        for scorer in scorers:
            for source in filter(None, (rows, eval_rows)):
                scorer.check_columns(source.columns, source.name)
        blueprint = Blueprint.of(run.model, run.tokenizer)
        template = Template(blueprint.tokenizer, blueprint.embedded)
        prompts = Prompts(rows, template, _room(blueprint, run.sampling, "sampling"))
        eval_prompts = None
        if eval_rows is not None:
            eval_prompts = Prompts(
                eval_rows, template, _room(blueprint, run.eval_sampling or run.sampling, "eval_sampling")
            )
        return cls(run, folder, scorers, blueprint, prompts, eval_prompts, device, dtype)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def total_prompts(self) -> int | None:
        """How many prompts the epochs come to; None for a run that is given in steps."""
        return None if self.run.steps else math.ceil((self.run.epochs or 1) * len(self.prompts))

    @property
    def steps(self) -> int:
        return self.run.steps or math.ceil((self.total_prompts or 0) / self.run.prompts_per_step)

    def warnings(self) -> list[str]:
        run, found = self.run, []
        for prompts in filter(None, (self.prompts, self.eval_prompts)):
            if skipped := prompts.skipped:
                found.append(
                    f"Skipping {len(skipped)} prompt(s) of over {prompts.limit} tokens; the first is {skipped[0]}."
                )
        if (
            self.blueprint.tokenizer.chat_template
            and isinstance(next(iter(self.prompts)).row["prompt"], str)
            and run.data.chat is None
        ):
            found.append(
                "Text prompts go to the model as they are. To send them as a user's message, set data.chat: true."
            )
        if run.optimizer.warmup > self.steps:
            found.append(f"The run ends before optimizer.warmup does, so the rate never reaches {run.optimizer.lr:g}.")
        if any("\\n" in stop for stop in run.sampling.stop):
            found.append('A stop string holds a backslash and an n. For a line break, write ["\\n"] in double quotes.')
        if run.sampling.distorts:
            found.append("top_k, top_p, min_p or repetition_penalty is on, which biases the gradient.")
        if self.dtype == torch.bfloat16 and not bfloat16_is_fast(self.device):
            found.append("This machine has no fast bfloat16; float32 may be several times faster.")
        if self.eval_prompts is None:
            unused = {
                "eval_every": run.eval_every,
                "eval_sampling": run.eval_sampling,
                "eval_group_size": run.eval_group_size > 1,
            }
            found += [f"{key} has no effect without eval_data." for key, value in unused.items() if value]
        return found


def new_folder(prefix: str = "") -> Path:
    # The suffix keeps apart the runs of a sweep that start in the same second.
    return Path("runs", f"{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()


def _room(blueprint: Blueprint, sampling: Sampling, key: str) -> int | None:
    if blueprint.context is None:
        return None
    if sampling.max_tokens >= blueprint.context:
        raise InputError(
            f"{key}.max_tokens is {sampling.max_tokens}, but the model's whole context is {blueprint.context}."
        )
    return blueprint.context - sampling.max_tokens
