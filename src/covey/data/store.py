"""Holding many rows in little memory."""

import copy
import pickle
import re
import tempfile
import threading
import weakref
import zlib
from array import array
from typing import Any

from covey.data.columns import DerivedName
from covey.errors import InputError
from covey.records import Row

_IN_MEMORY = 16 << 20
_LOCATED = ("images", "image", "dataset")  # columns that may hold paths
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")


class RespeltRow(dict[str, Any]):
    """A row whose messages or tools were respelt. Its checksum is that of the row as its source spells it."""

    def __init__(self, cells: Row, original: Row) -> None:
        super().__init__(cells)
        self.original = original


class Store:
    """Rows are pickled, past 16 MiB into a private temporary file. Each read is a copy that user code may alter."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self.checksums = array("I")  # of each row, but for what depends on where files or objects lie
        self._unpicklable: dict[int, tuple[str, Row]] = {}
        self._at_end = True
        self._lock = threading.Lock()

    def append(self, where: str, row: Row) -> None:
        summed, row = row.original if isinstance(row, RespeltRow) else row, dict(row)
        try:
            packed = pickle.dumps((where, row), pickle.HIGHEST_PROTOCOL)
        except Exception:  # rows made in Python can hold functions and the like
            self._unpicklable[len(self)], packed = (where, row), b""
        with self._lock:
            try:
                if not self._at_end:
                    self._file.seek(self._offsets[-1])
                self._file.write(packed)
            except OSError as error:
                raise InputError(
                    f"Cannot keep the rows in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with "
                    "room for them, or use `stream: true`."
                ) from None
            self._at_end = True
            names = [name for name in summed if name not in _LOCATED and not isinstance(name, DerivedName)]
            text = _ADDRESS.sub("", repr([summed[name] for name in names]))
            self.checksums.append(zlib.crc32(text.encode(errors="replace")))
            self._offsets.append(self._offsets[-1] + len(packed))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> tuple[str, Row]:
        if index in self._unpicklable:
            return copy.deepcopy(self._unpicklable[index])
        with self._lock:
            self._at_end = False
            self._file.seek(self._offsets[index])
            packed = self._file.read(self._offsets[index + 1] - self._offsets[index])
        return pickle.loads(packed)  # type: ignore[no-any-return]
