"""Opens text files, whatever their encoding, line endings and compression."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, TextIO

import chardet

from covey.errors import InputError, short_repr
from covey.notices import warn_once

MAX_ROW_CHARACTERS = 32_000_000  # in one row: room for photographs as data: URIs

# What editors and spreadsheets save. Offered rarer code pages too, chardet takes "½" in Windows-1252 for "œ".
_ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 "
    "cp1256 cp1257 cp1258 cp874 cp932 cp949 gb18030 big5hkscs euc_jis_2004 koi8-r iso8859-1 iso8859-2 mac_roman cp850"
).split()
_MIN_CONFIDENCE = 0.01  # below this chardet is often wrong, and the file is refused unless it is UTF-8
_BLOCK_BYTES, _SAMPLED_BLOCKS = 64, 32
_REMEDY = "save the file as UTF-8, or for data name its encoding, such as `encoding: cp1250`."


def read_text(path: Path) -> str:
    """Reads the whole of a text file."""
    with open_text(path) as text:
        return text.read()


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Opens a seekable text file in which every line ends in \\n. `encoding` is used if the file is not Unicode."""
    try:
        with path.open("rb") as file:
            raw: Any = file if file.seekable() else io.BytesIO(file.read())
            if path.suffix.lower() == ".gz":
                raw = io.BufferedReader(gzip.GzipFile(fileobj=raw))
            text = io.TextIOWrapper(raw, _detect_encoding(raw, path, encoding))
            text.seek(0)
            try:
                yield text
            except UnicodeError:
                raise _decoding_error(raw, path, text.encoding) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def row_too_large(where: str) -> InputError:
    """Builds the error for a row of more than `MAX_ROW_CHARACTERS`."""
    return InputError(
        f"{where}: this row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Close any open quote or bracket, "
        "keep images in files, and save many rows as one array or one a line."
    )


def _detect_encoding(raw: Any, path: Path, given: str | None) -> str:
    # A large file is never in memory whole. Its start and the parts that are not ASCII, however late, stand for it.
    blocks = iter(partial(raw.read, _BLOCK_BYTES), b"")
    sample = b"".join([*islice(blocks, 1), *islice(filterfalse(bytes.isascii, blocks), _SAMPLED_BLOCKS)])
    found = chardet.detect(sample, include_encodings=_ENCODINGS, prefer_superset=True, no_match_encoding=None)
    name = found["encoding"] if found["confidence"] >= _MIN_CONFIDENCE else None
    if name is not None and name.lower().startswith("utf"):
        return name
    if given or name is None or sample.isascii():
        return given or "utf-8"
    example = next(filterfalse(str.isascii, sample.decode(name, "replace").split()), "")
    warn_once(f"{path} is not UTF-8, and is read as {name}. If {short_repr(example)} is wrong, {_REMEDY}")
    return name


def _decoding_error(raw: Any, path: Path, encoding: str) -> InputError:
    raw.seek(0)
    lenient = io.TextIOWrapper(raw, encoding, errors="replace")
    line = 1
    with suppress(UnicodeError):  # UTF-16 was named, but not its byte order
        for piece in iter(partial(lenient.readline, 1 << 16), ""):
            if "\ufffd" in piece:
                break
            line += piece.endswith("\n")
    return InputError(
        f"{path}, line {line}: this is not {encoding.upper()} text. If it is a workbook, end its name in .xlsx. "
        f"Otherwise {_REMEDY}"
    )
