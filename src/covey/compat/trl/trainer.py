"""TRL's `GRPOTrainer`, on covey's training loop."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerState, set_seed
from transformers.trainer_utils import TrainOutput

from covey import parts
from covey.compat import script_rewards, trainers
from covey.compat.trl.adapters import as_reward
from covey.compat.trl.config import GRPOConfig, eval_strategy, model_init_kwargs, options_to_translate
from covey.compat.trl.episodes import EnvironmentPool, ToolLoop
from covey.compat.trl.progress import EPISODE, Callbacks, Progress
from covey.compat.trl.translate import TRL
from covey.config.settings import Run
from covey.errors import InputError
from covey.observe import logs
from covey.records import Metrics
from covey.rewards.settings import Reward

logger = logging.getLogger(__name__)

# Methods of TRL's loop that a subclass may override.
_LOOP_METHODS = """compute_loss training_step prediction_step create_optimizer create_scheduler get_train_dataloader log
_compute_loss _prepare_inputs _generate _generate_single_turn _generate_and_score_completions _calculate_rewards
_get_per_token_logps _get_per_token_logps_and_entropies _get_train_sampler""".split()
_NO_DATA = [{"prompt": [{"role": "user", "content": ""}]}]  # `reset` writes the prompt


class GRPOTrainer:
    """TRL's trainer, with the same arguments and methods. `model` is loaded at once, and trained in place."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: Sequence[Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        _check_supported(type(self), args, optimizers, rollout_func)
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
        self.args = GRPOConfig(f"{Path(name).name}-GRPO") if args is None else args
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        set_seed(parts.build(parts.CountOrZero, self.args.seed, "seed"))
        self._environments = None if environment_factory is None else EnvironmentPool(environment_factory)
        self._tool_loop = ToolLoop(tools or (), self._environments) if tools or self._environments else None
        self._rewards = script_rewards.load_rewards(reward_funcs, reward_processing_classes)
        self._callbacks, self._has_printed = Callbacks(self), False
        self._progress: Progress | None = None
        self.model, self.processing_class = model, processing_class
        self._build_run(None)  # so that a mistake is reported before the model loads
        loaded = _load_model(model, processing_class, self.args, quantization_config, peft_config)
        self.model, self.processing_class = loaded
        for callback in callbacks or ():
            self.add_callback(callback)
        self._callbacks.fire("on_init_end")

    @property
    def state(self) -> TrainerState:
        return self._callbacks.state

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainOutput:
        """Trains in a new folder under `output_dir`, or resumes from a run's newest checkpoint."""
        evaluates = eval_strategy(self.args) is not None
        if evaluates and self.eval_dataset is None:
            raise InputError("eval_strategy needs an eval_dataset. Pass one, or set eval_strategy='no'.")
        run = self._build_run(self.eval_dataset if evaluates else None, print_summary=True)
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        folder = _choose_folder(self._root, resume)
        run = replace(run, out=str(folder))
        self._callbacks.reset()
        self._progress = progress = Progress(self._callbacks, self.args, run, _checkpointed_metrics(folder))
        self._callbacks.fire("on_train_begin")
        try:
            with self._tool_thread():
                result = trainers.train(run, [progress])
        finally:
            self._progress = None
        if result:
            self.model = result.model
            progress.catch_up(result.metrics)  # only the first process observes
        summary = progress.finish()
        return TrainOutput(self.state.global_step, summary["train_loss"], summary)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Metrics:
        """Evaluates a dataset, or each of a mapping. `ignore_keys` has no effect, as GRPO gathers no predictions."""
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if rows is None:
            raise InputError("There is nothing to evaluate on. Pass an eval_dataset.")
        if self._progress:
            raise InputError("evaluate cannot be called while the trainer trains. Set eval_strategy and eval_steps.")
        if isinstance(rows, Mapping):
            scored = (self.evaluate(each, None, f"{metric_key_prefix}_{name}") for name, each in rows.items())
            return {key: value for metrics in scored for key, value in metrics.items()}
        run = self._build_run(self.eval_dataset[rows] if isinstance(rows, str) else rows, print_summary=True)
        with self._tool_thread():
            found = trainers.evaluate(run)
        self._callbacks.log({metric_key_prefix + key.removeprefix("eval"): value for key, value in found.items()})
        metrics = {key: value for key, value in self.state.log_history[-1].items() if key != "step"}
        self._callbacks.fire("on_evaluate", metrics=metrics)
        return metrics

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Saves the weights or the adapter, with the tokenizer."""
        trainers.save_model(self.model, self.processing_class, output_dir or self._root)

    def push_to_hub(self, *_: Any, **__: Any) -> None:
        """Raises, since covey uploads nothing."""
        raise InputError("covey uploads nothing. Call trainer.model.push_to_hub(ID), and the same on the tokenizer.")

    def add_callback(self, callback: Any) -> None:
        """Adds a `TrainerCallback`, given as an instance or a class."""
        self._callbacks.add(callback)

    def remove_callback(self, callback: Any) -> None:
        """Removes a callback, or all those of a class."""
        self._callbacks.members = [each for each in self._callbacks.members if callback not in (each, type(each))]

    def is_world_process_zero(self) -> bool:
        """Whether this is rank 0."""
        return trainers.is_rank0()

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Prints the metrics as a table."""
        trainers.console().table({f"{split} metrics": ""} | {f"  {key}": str(metrics[key]) for key in sorted(metrics)})

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Writes the metrics to `<split>_results.json`, and if `combined` also to `all_results.json`."""
        if trainers.is_rank0():
            self._file(f"{split}_results.json").write_text(json.dumps(metrics, indent=4, sort_keys=True))
            if combined:
                file = self._file("all_results.json")
                earlier = json.loads(file.read_text()) if file.exists() else {}
                file.write_text(json.dumps(earlier | dict(metrics), indent=4, sort_keys=True))

    def save_state(self) -> None:
        """Writes `trainer_state.json`."""
        if trainers.is_rank0():
            self.state.save_to_json(str(self._file("trainer_state.json")))

    @property
    def _root(self) -> Path:
        return Path(self.args.output_dir or "trainer_output").absolute()

    def _file(self, name: str) -> Path:
        self._root.mkdir(parents=True, exist_ok=True)
        return self._root / name

    def _build_run(self, held_out: Any, print_summary: bool = False) -> Run:
        own = self._environments.rewards() if self._environments else []
        if not (self._rewards or own):
            raise InputError("There is no reward. Pass reward_funcs, or an environment with a method `get_reward`.")
        rewards = [as_reward(*each, self._state_at, self._environments) for each in (*self._rewards, *own)]
        weighted, unweighted = rewards[: len(self._rewards)], rewards[len(self._rewards) :]
        options = options_to_translate(self.args) | {"model_name_or_path": self.model, "reward_funcs": weighted}
        overrides = {"data": {"path": self._rows()}, "tokenizer": self.processing_class, "reward_timeout": None}
        if held_out is not None:
            overrides["eval_data"] = trainers.to_eval_data(held_out)
        if self._tool_loop:
            self._tool_loop.max_rounds = self.args.max_tool_calling_iterations
            overrides["episode"] = {"use": self._tool_loop.run_episode, "name": EPISODE, "weight": 0}
            overrides["data"] |= {"chat": True, "tools": None if self._environments else self._tool_loop.schemas[None]}
        translation = TRL.translate(options, overrides)
        run = translation.to_run()
        if print_summary and not self._has_printed:
            self._has_printed = True
            translation.print_summary(trainers.console())
        if self._environments:
            self._environments.begin(len(rewards))
        # The environments' rewards are added after translation, since reward_weights does not count them.
        return replace(run, rewards=(*run.rewards, *(parts.build(Reward, each) for each in unweighted)))

    def _rows(self) -> Any:
        if self.train_dataset is not None:
            return self.train_dataset
        if self._environments is None or self._environments.by_row:
            raise InputError("train_dataset is required, unless a single environment_factory writes the prompts.")
        if self.args.max_steps <= 0:
            raise InputError("Without a train_dataset there are no epochs. Set max_steps.")
        return _NO_DATA

    def _state_at(self, reward_state: Any) -> TrainerState:
        return self._progress.state_at(reward_state) if self._progress else self.state

    def _tool_thread(self) -> AbstractContextManager[Any]:
        return closing(self._tool_loop.thread) if self._tool_loop else nullcontext()


def _check_supported(kind: type, args: Any, optimizers: Sequence[Any], rollout_func: Any) -> None:
    if not isinstance(args, GRPOConfig | None):
        raise InputError(f"args is from {type(args).__module__}. Import GRPOConfig from covey.compat.trl as well.")
    if any(each is not None for each in optimizers or ()):
        raise InputError(
            "optimizers: covey makes its own, over float32 copies of the weights. Choose it with `optim`, "
            "`learning_rate` and `lr_scheduler_type` in GRPOConfig."
        )
    if rollout_func is not None:
        raise InputError(
            "rollout_func samples through the insides of TRL's trainer, which covey lacks. Use `tools` or "
            "`environment_factory`, or write the loop as an `episode` for covey.train."
        )
    if name := next((name for name in _LOOP_METHODS if hasattr(kind, name)), None):
        raise InputError(
            f"{kind.__name__}.{name} would never be called, as covey runs its own loop. For a loss or an advantage of "
            "your own, give covey.train a covey.Term or a covey.Advantage; for logging, use a callback."
        )


def _load_model(model: Any, tokenizer: Any, args: GRPOConfig, quantization: Any, adapter: Any) -> tuple[Any, Any]:
    """Loads the model and its tokenizer, quantised and with an adapter if the script asks for that."""
    keywords = model_init_kwargs(args)
    if quantization is not None:
        if keywords.get("quantization_config") is not None:
            raise InputError("quantization_config is in model_init_kwargs too. Give it once.")
        keywords["quantization_config"] = quantization
    if keywords and not isinstance(model, str | os.PathLike):
        logger.warning(f"The model is already loaded, so these have no effect: {', '.join(keywords)}.")
    if adapter is not None and getattr(adapter, "peft_type", None) != "LORA":
        raise InputError(f"peft_config is a {type(adapter).__name__}. covey trains LoRA only: pass a peft.LoraConfig.")
    remote_code = bool(args.trust_remote_code or keywords.get("trust_remote_code"))
    model, tokenizer = trainers.load_model(model, tokenizer, remote_code, **keywords)
    return (model if adapter is None else _add_adapter(model, adapter)), tokenizer


def _add_adapter(model: Any, adapter: Any) -> Any:
    import peft

    if isinstance(model, peft.PeftModel):
        raise InputError(
            "The model has an adapter already. Leave out peft_config to train that one, or merge it first with "
            "`merge_and_unload()`."
        )
    if adapter.lora_dropout:
        logger.warning("peft_config.lora_dropout has no effect: covey samples and trains without dropout.")
    return peft.get_peft_model(model, adapter)


def _choose_folder(root: Path, resume: str | os.PathLike[str] | bool | None) -> Path:
    """Chooses the run's folder. TRL resumes only when told to, and covey whenever `out` holds a run."""
    runs, fresh = trainers.find_runs(root)
    if not resume:
        if runs:
            trainers.console().say(f"{root} already holds a run, which is kept. This one goes in {fresh}.")
        return fresh
    named = (runs or [root])[-1] if resume is True else Path(resume).absolute()
    folder = named.parent.parent if named.parent.name == "checkpoints" else named
    if not (saved := trainers.list_checkpoints(folder)):
        raise InputError(
            f"resume_from_checkpoint: {named} holds no checkpoint of covey's. To start from the weights in one of "
            "TRL's, pass its folder as `model`."
        )
    if named not in (folder, saved[0]):
        raise InputError(
            f"resume_from_checkpoint: a run resumes from its newest checkpoint, {saved[0]}. To go back to an earlier "
            "one, move the later ones away."
        )
    return folder


def _checkpointed_metrics(folder: Path) -> list[Metrics]:
    """Reads a run's metrics up to its newest checkpoint."""
    saved = trainers.list_checkpoints(folder)
    last = int(saved[0].name.removeprefix("step-")) if saved else -1
    lines = (line for line in logs.lines(folder / "metrics.jsonl") if line["step"] <= last)
    return [{name: value for name, value in line.items() if value is not None} for line in lines]
