"""EasyDeL's `GRPOConfig` and `GRPOTrainer`, for a torch model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from covey.chat.template import Template
from covey.compat import script_rewards, trainers
from covey.compat.easydel.adapters import Tokenized, as_reward
from covey.compat.easydel.options import GSPO_DEFAULTS
from covey.compat.easydel.translate import EASYDEL
from covey.compat.translation import Translation
from covey.config.settings import Run
from covey.data.source import Data
from covey.errors import InputError
from covey.records import Metrics


class GRPOConfig(trainers.ConfigBase):
    """EasyDeL's options, by keyword. They are checked when a trainer is made, and read again when it trains."""

    _dialect = EASYDEL
    resume_if_possible = True


class GSPOConfig(GRPOConfig):
    """`GRPOConfig` with GSPO's defaults: a ratio for the whole sequence, narrow clipping and no KL."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**GSPO_DEFAULTS | options)


@dataclass(frozen=True)
class TrainerOutput:
    """What `GRPOTrainer.train` returns."""

    checkpoint_path: str  # of the final weights, which transformers loads
    model: Any = field(repr=False)
    metrics: list[Metrics] = field(repr=False)


class GRPOTrainer:
    """EasyDeL's trainer. `model` is a transformers model or its id, which is loaded at once and trained in place."""

    def __init__(
        self,
        arguments: GRPOConfig,
        model: Any,
        reward_funcs: Any,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        data_tokenize_fn: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(arguments, GRPOConfig):
            raise InputError("arguments must be a GRPOConfig from covey.compat.easydel.")
        if not (isinstance(model, str | os.PathLike) or hasattr(model, "named_parameters")):
            raise InputError(
                f"model is a {type(model).__name__}. covey uses torch: pass a transformers model or its id."
            )
        if train_dataset is None and eval_dataset is None:
            raise InputError("There are no rows. Pass a train_dataset.")
        self.arguments, self.train_dataset, self.eval_dataset = arguments, train_dataset, eval_dataset
        self._rewards = script_rewards.load_rewards(reward_funcs, reward_processing_classes)
        self._tokenize, self.model, self.processing_class = data_tokenize_fn, model, processing_class
        self._translate([function for _, function in self._rewards], evaluates=False).to_run()  # to fail early
        self.model, self.processing_class = trainers.load_model(model, processing_class)

    def train(self) -> TrainerOutput:
        """Trains, resuming the newest run in `save_directory` if `resume_if_possible` is set."""
        if self.train_dataset is None:
            raise InputError("There is nothing to train on. Pass a train_dataset.")
        run = self._build_run(evaluates=self.eval_dataset is not None and bool(self.arguments.do_eval))
        runs, fresh = trainers.find_runs(Path(run.out or self.arguments.save_directory).absolute())
        resumes = runs and self.arguments.resume_if_possible and trainers.list_checkpoints(runs[-1])
        result = trainers.train(replace(run, out=str(runs[-1] if resumes else fresh)))
        assert result is not None
        self.model = result.model
        return TrainerOutput(str(result.out / "model"), result.model, result.metrics)

    def eval(self) -> list[Metrics]:
        """Evaluates on `eval_dataset`. EasyDeL returns each batch's metrics; here all rows are one batch."""
        if self.eval_dataset is None:
            raise InputError("There is nothing to evaluate on. Pass an eval_dataset.")
        return [trainers.evaluate(self._build_run(evaluates=True))]

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Saves the model and its tokenizer."""
        trainers.save_model(self.model, self.processing_class, save_directory)

    def _translate(self, rewards: list[Any], evaluates: bool) -> Translation:
        options = self.arguments.to_dict() | {"model.name_or_path": self.model, "reward_funcs": rewards}
        options.pop("resume_if_possible", None)  # `train` acts on it
        rows = trainers.to_eval_data(self.eval_dataset) if self.train_dataset is None else {"path": self.train_dataset}
        overrides = {"data": rows, "tokenizer": self.processing_class, "reward_timeout": None}
        if evaluates:
            options["do_eval"], overrides["eval_data"] = True, trainers.to_eval_data(self.eval_dataset)
        return EASYDEL.translate(options, overrides)

    def _build_run(self, evaluates: bool) -> Run:
        template = Template(getattr(self.processing_class, "tokenizer", self.processing_class))
        unwrapped = self._translate([function for _, function in self._rewards], evaluates).to_run()
        max_length = (unwrapped.data.max_prompt_tokens or 0) + unwrapped.sampling.max_tokens
        translation = self._translate([as_reward(*each, template, max_length) for each in self._rewards], evaluates)
        run = translation.to_run()
        translation.print_summary(trainers.console())
        if (tokenize := self._tokenize) is None:
            return run

        def tokenized(data: Data) -> Data:
            return Tokenized(data, template, tokenize, self.processing_class, self.arguments.tools).as_data()

        held_out = run.eval_data and tokenized(run.eval_data.with_row_settings(run.data))
        return replace(run, data=tokenized(run.data), eval_data=held_out)


class GSPOTrainer(GRPOTrainer):
    """The trainer for a `GSPOConfig`. As in EasyDeL, only the config's defaults differ."""
