"""Finding the newest weights in a run's folder, for `covey export`, `eval` and `serve`."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from covey.errors import InputError
from covey.model.adapters import Lora
from covey.model.loading import Blueprint
from covey.model.vision import Vision, processor_of
from covey.model.weights import Setup, Weights
from covey.observe.folder import RunFolder
from covey.parallel.ranks import Ranks
from covey.parts import Located, build
from covey.relocation import MARKER, relocated
from covey.training.checkpoints import STATE, Checkpoint, Shelf
from covey.training.state import check_fit, named_weights

_COMPARED = 16  # tensors, to tell which checkpoint a model of format 1 came from


@dataclass(frozen=True)
class Trained:
    """The weights that a run had after some step: its `model/`, or one of its checkpoints."""

    run: Path
    step: int
    dtype: torch.dtype  # in which the run sampled and evaluated
    checkpoint: Checkpoint | None = None

    @classmethod
    def at(cls, folder: Path, warn: Callable[[str], None], masters: bool = False) -> "Trained | None":
        """The newest weights of a run's folder, or those of a checkpoint's. None for any other folder.

        With `masters`, a checkpoint is preferred to the `model/` of the same step, which is rounded.
        """
        folder = folder.absolute()
        if (folder / STATE).exists() and not (folder / MARKER).exists():
            checkpoint = Checkpoint.at(folder)
            if checkpoint is None or not checkpoint.is_whole(Ranks()):
                raise InputError(f"The checkpoint {folder} is damaged. Name an earlier one.")
            return cls._of(checkpoint)
        if not (folder / MARKER).exists():
            return None
        run, shelf = RunFolder(folder), Shelf(folder / "checkpoints", 0, Ranks())
        step = (run.model_step() or _unrecorded_step(run, shelf)) if run.has_model() else 0
        if checkpoint := shelf.newest(warn, after=step - 1 if masters else step, or_none=run.has_model()):
            return cls._of(checkpoint)
        if not run.has_model():
            raise InputError(f"The run in {folder} has saved neither a model nor a checkpoint yet.")
        return cls(folder, step, _dtype(run.identity()))

    @classmethod
    def _of(cls, checkpoint: Checkpoint) -> "Trained":
        return cls(checkpoint.folder.parent.parent, checkpoint.step, _dtype(checkpoint.state["identity"]), checkpoint)

    def __str__(self) -> str:
        place = self.checkpoint.folder if self.checkpoint else self.run / "model"
        return f"the weights of {f'step {self.step}' if self.step else 'an unknown step'}, from {place}"

    @contextmanager
    def as_model(self, remote_code: bool, base: str | None = None) -> Iterator[Path]:
        """A folder that transformers or peft loads. A checkpoint is written to a temporary one, unrounded."""
        if self.checkpoint is None:
            yield self.run / "model"
            return
        beside = self.checkpoint.folder.parent  # the system's temporary folder is often too small for a model
        with tempfile.TemporaryDirectory(prefix=".unpacked-", dir=beside if os.access(beside, os.W_OK) else None) as to:
            self._unpack(self.checkpoint, Path(to), remote_code, base)
            yield Path(to)

    def _unpack(self, checkpoint: Checkpoint, folder: Path, remote_code: bool, base: str | None) -> None:
        stored = relocated(checkpoint.state["model"], checkpoint.state["identity"]["settings"]["out"], self.run)
        if (model := Located().resolve(base) or stored["model"]).startswith("<"):
            raise InputError(
                f"This run's model was passed as an object, and {checkpoint.folder} holds only what was trained. "
                "Make a model of it with `covey export --base`, which names the folder or hub id it started from."
            )
        tokenizer = None if str(stored["tokenizer"]).startswith("<") else stored["tokenizer"]
        blueprint, vision = Blueprint.of(model, tokenizer, remote_code), build(Vision, stored["vision"])
        lora = stored["lora"] and build(Lora, stored["lora"])
        weights = Weights(blueprint, Setup(torch.device("cpu"), torch.float32, lora, stored["quantize"], vision))
        check_fit(weights, checkpoint)
        checkpoint.read_into(named_weights(weights), Ranks())
        weights.save(folder)
        preprocessor = processor_of(blueprint, None, vision.processor) if blueprint.sees_images else blueprint.tokenizer
        preprocessor.save_pretrained(folder)


def _dtype(identity: dict[str, Any]) -> torch.dtype:
    return torch.bfloat16 if identity.get("settings", {}).get("dtype") == "bfloat16" else torch.float32


def _unrecorded_step(run: RunFolder, shelf: Shelf) -> int:
    """The step of a `model/` of format 1, which the run may have been extended past. 0 if it cannot be told."""
    checkpoints = filter(None, map(Checkpoint.at, shelf.folders()))
    steps = []
    for checkpoint in checkpoints:
        if checkpoint.is_whole(Ranks()) and _has_weights_of(run.path / "model", checkpoint):
            return checkpoint.step
        steps.append(checkpoint.step)
    logged = run.logged_steps()
    ended_unsaved = logged == run.identity().get("settings", {}).get("steps") and logged not in steps
    return logged if ended_unsaved or not steps else 0


def _has_weights_of(model: Path, checkpoint: Checkpoint) -> bool:
    saved: dict[str, Path] = {}
    for file in model.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            saved |= dict.fromkeys(tensors.keys(), file)
    shapes, names = checkpoint.shapes(), {}
    for key in shapes:
        plain = key.removeprefix("weights/").replace(".modules_to_save", "").replace(".default", "")
        for name in {plain, f"base_model.model.{plain}"} & saved.keys():
            names[key] = name
    chosen = list(names)[:: len(names) // _COMPARED + 1]
    stored = {key: torch.empty(shapes[key].size) for key in chosen}
    checkpoint.read_into(stored, Ranks())
    for key, tensor in stored.items():
        with safe_open(saved[names[key]], "pt") as tensors:
            if not torch.equal(tensors.get_tensor(names[key]).float(), tensor):
                return False
    return bool(stored)
