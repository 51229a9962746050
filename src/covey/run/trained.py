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

from covey.data.template import PREFORMATTED, jinja
from covey.errors import InputError
from covey.model.adapters import Lora
from covey.model.loading import Blueprint
from covey.model.vision import Vision, processor_of
from covey.model.weights import FINGERPRINTED, Setup, Weights
from covey.observe.folder import RunFolder
from covey.parallel.ranks import Ranks
from covey.parts import Located, build
from covey.relocation import MARKER, relocated
from covey.run.model_notes import ModelNotes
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
        notes = self._notes
        if (model := Located().resolve(base) or notes.base or stored["model"]).startswith("<"):
            raise InputError(
                f"This run's model was passed as an object, and {checkpoint.folder} holds only what was trained. "
                "Make a model of it with `covey export --base`, which names the folder or hub id it started from."
            )
        vision = build(Vision, stored["vision"])
        lora = stored["lora"] and build(Lora, stored["lora"])
        blueprint = self._blueprint(checkpoint, model, stored["tokenizer"], lora.start if lora else None, remote_code)
        weights = Weights(blueprint, Setup(torch.device("cpu"), torch.float32, lora, stored["quantize"], vision))
        has_new_rows = weights.trains_embeddings or blueprint.adapter or (lora and lora.start)
        if blueprint.base_rows and not has_new_rows:
            raise InputError(
                f"This run's model was resized, and {checkpoint.folder} lacks the new rows that it did not train. "
                "Export the run once it has ended, or save the resized model and name it with --base."
            )
        # The frozen copy of a resized embedding has random rows, which a very small model's checksum covers.
        kept_rows = min(blueprint.base_rows or FINGERPRINTED, blueprint.embedded or FINGERPRINTED)
        kept = kept_rows * weights.model.get_input_embeddings().weight.shape[1]
        check_fit(weights, checkpoint, with_frozen=not blueprint.base_rows or kept >= FINGERPRINTED)
        checkpoint.read_into(named_weights(weights), Ranks())
        weights.save(folder)
        preprocessor = processor_of(blueprint, None, vision.processor) if blueprint.sees_images else blueprint.tokenizer
        preprocessor.save_pretrained(folder)

    def _blueprint(
        self, checkpoint: Checkpoint, model: str, tokenizer: str | None, start: str | None, remote_code: bool
    ) -> Blueprint:
        """The base, with the tokens, the template and the size of embedding that the run had."""
        notes, is_object = self._notes, str(tokenizer).startswith("<")
        if is_object:  # `model/` has it whole
            tokenizer = str(self.run / "model") if (self.run / "model" / "tokenizer_config.json").is_file() else None
        found = Blueprint.of(model, tokenizer, remote_code, start=start).tokenizer
        notes.restore_tokens(found)
        blueprint = Blueprint.of(model, found, remote_code, chat_template=self.chat_template, start=start)
        shapes = {key.replace("/", "."): entry.size for key, entry in checkpoint.shapes().items()}
        blueprint = blueprint.resized(notes.embedded or blueprint.embedding_rows_in(shapes))
        if (
            is_object
            and not (tokenizer or notes.tokens)
            and len(found) <= (blueprint.base_rows or 0) < (blueprint.embedded or 0)
        ):
            raise InputError(
                f"This run's tokenizer was passed as an object, and {checkpoint.folder} lacks the tokens that were "
                "added to it. Save it in a copy of the base's folder, and name that with --base."
            )
        return blueprint

    @property
    def chat_template(self) -> str | None:
        """The one that the run trained under, if that is not the one in its model's files."""
        identity = self._identity
        if "model" in identity:
            return self._notes.chat_template
        settings = identity.get("settings", {})  # format 1 has only the setting, which may name a file
        template = jinja(relocated(settings.get("data.chat_template"), settings.get("out"), self.run))
        return None if template == PREFORMATTED else template

    @property
    def _identity(self) -> dict[str, Any]:
        return self.checkpoint.state["identity"] if self.checkpoint else RunFolder(self.run).identity()

    @property
    def _notes(self) -> ModelNotes:
        return ModelNotes(**self._identity.get("model", {}))

    @property
    def unsaved_template(self) -> str | None:
        """The run's chat template, if the folder of `as_model` lacks it, as a `model/` of format 1 does."""
        return None if self.checkpoint or "model" in self._identity else self.chat_template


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
