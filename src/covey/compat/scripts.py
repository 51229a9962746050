"""What the trainer classes of TRL and EasyDeL have in common, for scripts that were written for them."""

import copy
import inspect
import os
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers

from covey.compat.dialect import Dialect
from covey.errors import InputError, Interrupted, brief, suggest
from covey.model import loading
from covey.model.adapters import loaded_onto
from covey.model.hardware import choose_device
from covey.observe.console import Console
from covey.observe.watch import Observer
from covey.parallel.ranks import Ranks, joined
from covey.records import Metrics
from covey.rewards.classifier import Classifier
from covey.run import api
from covey.run.settings import Run
from covey.training.checkpoints import Shelf

_OF_A_RUN = ("covey.json", "run.yaml", "metrics.jsonl", "model", "checkpoints")
_SCORED_AT_ONCE = 8


class Options:
    """A dialect's options as attributes. Only those that were set are the instance's own."""

    _dialect: ClassVar[Dialect]

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)

    def __getattr__(self, name: str) -> Any:
        if name not in self._dialect.options:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        return copy.deepcopy(self._dialect.options[name].default)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def to_dict(self) -> dict[str, Any]:
        """The options that were set, here or by a subclass. A subclass's fields of its own are left out."""
        options, kind = self._dialect.options, type(self)
        subclasses = [each for each in reversed(kind.__mro__) if not each.__module__.startswith(("covey.", "builtins"))]
        given = {name: value for each in subclasses for name, value in vars(each).items() if name in options}
        added = {name for each in subclasses for name in vars(each).get("__annotations__", ())} - options.keys()
        return {name: value for name, value in (given | vars(self)).items() if name not in added}


def is_first() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def console() -> Console:
    return Console(quiet=not is_first())


def listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def held_out(dataset: Any) -> dict[str, Any]:
    """One source or several, as `eval_data`. An iterable one is read to its end."""
    sources = dataset.values() if isinstance(dataset, Mapping) else [dataset]
    paths = [{"path": rows if isinstance(rows, Sized) else list(rows)} for rows in sources]
    return paths[0] if len(paths) == 1 else {"path": paths}


def loaded(source: Any, tokenizer: Any, remote_code: bool = False, /, **keywords: Any) -> tuple[Any, Any]:
    """The model and its tokenizer or processor. A script expects to hold them before, during and after training."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    blueprint = loading.Blueprint.of(source, tokenizer, remote_code)
    if tokenizer is None and blueprint.sees_images:
        name = blueprint.config.name_or_path
        with loading.reading("processing_class", name):
            tokenizer = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=remote_code)
    if isinstance(source, str):
        kind = transformers.AutoModelForImageTextToText if blueprint.sees_images else transformers.AutoModelForCausalLM
        if keywords.get("quantization_config"):
            loading.need_bitsandbytes("quantization_config")
            place = int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.is_available() else "cpu"
            keywords.setdefault("device_map", {"": place})
        with loading.reading("model", source), loading.quietly():
            model = kind.from_pretrained(blueprint.source, **{"trust_remote_code": remote_code, **keywords})
        source = loaded_onto(model, blueprint.adapter, "model") if blueprint.adapter else model
    for module in source.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack for inference, for good
            module.support_avx512bf16_for_cpu = False
    return source, blueprint.tokenizer if tokenizer is None else tokenizer


def save(model: Any, tokenizer: Any, folder: str | os.PathLike[str]) -> None:
    if is_first():
        loading.save(model, Path(folder))
        tokenizer.save_pretrained(folder)


def runs_in(root: Path) -> tuple[list[Path], Path]:
    """The runs that a script has made there, oldest first, and the folder for its next."""
    folders = (root / f"run-{number}" if number > 1 else root for number in count(1))
    made = list(takewhile(lambda folder: any((folder / name).exists() for name in _OF_A_RUN), folders))
    return made, root / f"run-{len(made) + 1}" if made else root


def checkpoints_of(folder: Path) -> list[Path]:
    """Newest first."""
    return Shelf(folder / "checkpoints", 0, Ranks()).folders()


def execute(run: Run, observers: Sequence[Observer] = ()) -> api.Result | None:
    """None if an observer ended the run."""
    try:
        return api.execute(run, observers)
    except Interrupted as stop:
        if not stop.signal:
            return None
        raise KeyboardInterrupt() if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None


def evaluate(run: Run) -> Metrics:
    trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    try:
        metrics = api.evaluate(replace(run, lag=0))
    finally:  # an evaluation freezes the model, and the script may go on to train it
        for parameter in trained:
            parameter.requires_grad_()
    with joined(run.device) as ranks:  # the script reads them in every process
        return ranks.gather(metrics or {})[0]


def named_rewards(functions: Any, tokenizers: Any) -> list[tuple[str, Callable[..., Any]]]:
    """Each reward's logged name, and a function of `prompts` and `completions` where it was a model."""
    functions = listed(functions)
    tokenizers = listed(tokenizers) or [None] * len(functions)
    if len(tokenizers) != len(functions):
        raise InputError(f"reward_processing_classes needs {len(functions)} entries: a tokenizer or None per reward.")
    found: list[tuple[str, Callable[..., Any]]] = []
    for given, tokenizer in zip(functions, tokenizers, strict=True):
        if isinstance(given, str | os.PathLike | transformers.PreTrainedModel) or hasattr(given, "get_base_model"):
            found.append(_reward_model(given, tokenizer))
        elif callable(given):
            inner = given if hasattr(given, "__name__") else getattr(given, "func", given)
            found.append((getattr(inner, "__name__", type(inner).__name__).strip("<>"), given))
        else:
            raise InputError(f"reward_funcs: {brief(given)} is not a function, a classifier or a classifier's id.")
    return found


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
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
        with loading.reading("reward_processing_classes", model.name_or_path):
            tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # by which it finds the last token

    @torch.no_grad()
    def score(prompts: list[Any], completions: list[Any]) -> list[float]:
        if moves:  # only now has the process been given its device
            model.to(choose_device("auto"))
        wholes = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        texts = [
            each if isinstance(each, str) else tokenizer.apply_chat_template(each, tokenize=False) for each in wholes
        ]
        keys = {"return_tensors": "pt", "padding": True, "padding_side": "right", "add_special_tokens": False}
        batches = (tokenizer(texts[at : at + _SCORED_AT_ONCE], **keys) for at in range(0, len(texts), _SCORED_AT_ONCE))
        return [value for batch in batches for value in model(**batch.to(model.device)).logits[:, 0].tolist()]

    return Path(model.name_or_path).name or "reward_model", score
