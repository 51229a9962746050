"""What the trainer classes of TRL and EasyDeL have in common, for scripts that were written for them."""

import copy
import os
import signal
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers

from covey.api import evaluate as evaluation
from covey.api import train
from covey.compat.translation import Dialect
from covey.config.settings import Run
from covey.errors import Interrupted
from covey.model import loading
from covey.model.adapters import load_adapter
from covey.observe.console import Console
from covey.observe.observers import Observer
from covey.parallel.ranks import Ranks, init_distributed
from covey.records import Metrics
from covey.relocation import MARKER
from covey.training.checkpoints.storage import CheckpointStore

_OF_A_RUN = (MARKER, "run.yaml", "metrics.jsonl", "model", "checkpoints")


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


def held_out(dataset: Any) -> dict[str, Any]:
    """One source or several, as `eval_data`. An iterable one is read to its end."""
    sources = dataset.values() if isinstance(dataset, Mapping) else [dataset]
    paths = [{"path": rows if isinstance(rows, Sized) else list(rows)} for rows in sources]
    return paths[0] if len(paths) == 1 else {"path": paths}


def loaded(source: Any, tokenizer: Any, remote_code: bool = False, /, **keywords: Any) -> tuple[Any, Any]:
    """The model and its tokenizer or processor. A script expects to hold them before, during and after training."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    spec = loading.ModelSpec.resolve(source, tokenizer, remote_code)
    if tokenizer is None and spec.has_vision:
        name = spec.config.name_or_path
        with loading.explain_load_errors("processing_class", name):
            tokenizer = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=remote_code)
    if isinstance(source, str):
        kind = transformers.AutoModelForImageTextToText if spec.has_vision else transformers.AutoModelForCausalLM
        if keywords.get("quantization_config"):
            loading.require_bitsandbytes("quantization_config")
            place = int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.is_available() else "cpu"
            keywords.setdefault("device_map", {"": place})
        with loading.explain_load_errors("model", source), loading.no_progress_bars():
            model = kind.from_pretrained(spec.source, **{"trust_remote_code": remote_code, **keywords})
        source = load_adapter(spec.with_resized_embeddings(model), spec.adapter, "model") if spec.adapter else model
    for module in source.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack for inference, for good
            module.support_avx512bf16_for_cpu = False
    return source, spec.tokenizer if tokenizer is None else tokenizer


def save(model: Any, tokenizer: Any, folder: str | os.PathLike[str]) -> None:
    if is_first():
        loading.save_model(model, Path(folder))
        tokenizer.save_pretrained(folder)


def runs_in(root: Path) -> tuple[list[Path], Path]:
    """The runs that a script has made there, oldest first, and the folder for its next."""
    folders = (root / f"run-{number}" if number > 1 else root for number in count(1))
    made = list(takewhile(lambda folder: any((folder / name).exists() for name in _OF_A_RUN), folders))
    return made, root / f"run-{len(made) + 1}" if made else root


def checkpoints_of(folder: Path) -> list[Path]:
    """Newest first."""
    return CheckpointStore(folder / "checkpoints", 0, Ranks()).folders()


def execute(run: Run, observers: Sequence[Observer] = ()) -> train.Result | None:
    """None if an observer ended the run."""
    try:
        return train.run_training(run, observers)
    except Interrupted as stop:
        if not stop.signal:
            return None
        raise KeyboardInterrupt() if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None


def evaluate(run: Run) -> Metrics:
    trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    try:
        metrics = evaluation.evaluate(replace(run, lag=0))
    finally:  # an evaluation freezes the model, and the script may go on to train it
        for parameter in trained:
            parameter.requires_grad_()
    with init_distributed(run.device) as ranks:  # the script reads them in every process
        return ranks.all_gather(metrics or {})[0]
