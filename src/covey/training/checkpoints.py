"""Checkpoints on disk. A folder has its final name only once it is whole."""

import json
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from covey.errors import InputError, first_line
from covey.parallel.ranks import Ranks
from covey.redaction import redacted_flat, scrubbed
from covey.training.tensor_files import SafeReader

FORMAT = 2
STATE, _AHEAD = "state.json", "ahead.json"
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint | None":
        """None if its `state.json` is damaged."""
        try:
            stored = json.loads((folder / STATE).read_bytes())
            version, state = stored["format"], stored["state"]
            if version > FORMAT:
                raise InputError(f"{folder} was written by a newer covey, in format {version}. Upgrade covey.")
            return cls(folder, state) if stored["checksum"] == zlib.crc32(json.dumps(state).encode()) else None
        except InputError:
            raise
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        except OSError as error:
            raise _unreadable(folder / STATE, error) from None

    @property
    def step(self) -> int:
        return int(self.state["step"])

    def is_whole(self, ranks: Ranks) -> bool:
        files = list(self.state["files"].items())[ranks.rank :: ranks.size]
        return all(ranks.together(lambda: all(_checksum(self.folder / name) == checksum for name, checksum in files)))

    def ahead(self) -> list[Any]:
        """The batches that had been sampled ahead."""
        return list(json.loads((self.folder / _AHEAD).read_bytes())) if _AHEAD in self.state["files"] else []

    def shapes(self) -> dict[str, Any]:
        """The size and dtype of each tensor, by name."""
        return dict(SafeReader(self.folder).read_metadata().state_dict_metadata)

    def read_into(self, tensors: dict[str, Tensor], ranks: Ranks) -> None:
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            reader = SafeReader(self.folder)
            dcp.load(tensors, storage_reader=reader, process_group=ranks.host_group, no_dist=ranks.size == 1)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Shelf:
    """A run's `checkpoints/`."""

    folder: Path
    keep: int
    ranks: Ranks

    def folders(self, after: int = 0) -> list[Path]:
        """Those of the steps after this one, newest first."""
        found = {int(m[1]): path for path in self.folder.glob("step-*") if (m := _NAME.fullmatch(path.name))}
        return [found[step] for step in sorted(found, reverse=True) if step > after]

    def newest(self, warn: Callable[[str], None], after: int = 0, or_none: bool = False) -> Checkpoint | None:
        """The newest one that is whole. That all are damaged is an error, unless `or_none`."""
        folders = self.ranks.first_does(lambda: self.folders(after))
        for folder in folders:
            checkpoint = self.ranks.first_does(lambda: Checkpoint.at(folder))  # noqa: B023
            if checkpoint and checkpoint.is_whole(self.ranks):
                return checkpoint
            warn(f"The checkpoint {folder} is damaged, and is passed over.")
        if folders and not or_none:
            raise InputError(f"Every checkpoint in {self.folder} is damaged. To start afresh, move that folder away.")
        return None

    def write(self, tensors: dict[str, Tensor], state: dict[str, Any], ahead: Sequence[Any] = ()) -> Path:
        """Raises `InputError`, on every rank, if the disk refuses. The earlier ones are then as they were."""
        final, draft, ranks = self.folder / f"step-{state['step']:06d}", self.folder / "partial", self.ranks
        try:
            ranks.first_does(lambda: _refusals(lambda: self._clear(draft)))
            try:
                with warnings.catch_warnings(action="ignore"):
                    dcp.save(tensors, checkpoint_id=draft, process_group=ranks.host_group, no_dist=ranks.size == 1)  # type: ignore[attr-defined]
            except dcp.CheckpointException as error:  # type: ignore[attr-defined]
                raise InputError(_cause(next(iter(error.failures.values()))[0])) from None
            if ahead:
                ranks.first_does(lambda: _refusals(lambda: _write_json(draft / _AHEAD, scrubbed(list(ahead)))))
            names = ranks.first_does(lambda: sorted(path.name for path in draft.iterdir()))
            sums = ranks.together(lambda: {name: _checksum(draft / name) for name in names[ranks.rank :: ranks.size]})
            state = state | {"files": {name: checksum for some in sums for name, checksum in some.items()}}
            ranks.first_does(lambda: _refusals(lambda: self._commit(draft, final, state)))
        except InputError:
            ranks.first_does(lambda: shutil.rmtree(draft, ignore_errors=True))
            raise
        return final

    def amend(self, checkpoint: Checkpoint, changes: dict[str, Any]) -> None:
        """Changes entries of a checkpoint's state."""
        self.ranks.first_does(lambda: _refusals(lambda: _write_state(checkpoint.folder, checkpoint.state | changes)))

    def redact(self) -> None:
        """Takes the secret settings out of checkpoints of format 1, which stored them."""
        for checkpoint in filter(None, map(Checkpoint.at, self.folders())):
            identity = checkpoint.state["identity"]
            if (settings := redacted_flat(identity["settings"])) != identity["settings"]:
                _write_state(checkpoint.folder, checkpoint.state | {"identity": identity | {"settings": settings}})

    def _clear(self, draft: Path) -> None:
        for leftover in (draft, self.folder / "removed"):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(parents=True)

    def _commit(self, draft: Path, final: Path, state: dict[str, Any]) -> None:
        _write_state(draft, state)
        flush(draft)
        draft.rename(final)
        flush(self.folder)
        folders = self.folders()
        best = max(self._scored(folders), default=(0, None))[-1]
        for folder in folders[self.keep :]:
            if folder != best:
                self._remove(folder)

    def _scored(self, folders: list[Path]) -> Iterator[tuple[float, Path]]:
        for folder in folders:
            if (checkpoint := Checkpoint.at(folder)) and checkpoint.state["score"] is not None:
                yield checkpoint.state["score"], folder

    def _remove(self, folder: Path) -> None:
        shutil.rmtree(self.folder / "removed", ignore_errors=True)
        shutil.rmtree(folder.rename(self.folder / "removed"))


def flush(path: Path) -> None:
    """Makes a file, or a folder's list of names, outlast a loss of power."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write_state(folder: Path, state: dict[str, Any]) -> None:
    stored = {"format": FORMAT, "checksum": zlib.crc32(json.dumps(state).encode()), "state": state}
    _write_json(folder / ".draft", stored)
    (folder / ".draft").replace(folder / STATE)


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, default=str), encoding="utf-8")
    flush(file)


def _refusals(work: Callable[[], None]) -> None:
    try:
        work()
    except OSError as error:
        raise InputError(_cause(error)) from None


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return _cause(error.__context__) if error.__context__ else f"{first_line(error)} (is the disk full?)"


def _checksum(file: Path) -> int | None:
    checksum = 0
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unreadable(file, error) from None
    return checksum


def _unreadable(file: Path, error: OSError) -> InputError:
    """This may pass, so it must not count as damage, for which a checkpoint is passed over."""
    return InputError(f"Cannot read {file}: {error.strerror}")
