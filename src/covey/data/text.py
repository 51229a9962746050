"""Decoding a text file, however it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from covey.errors import InputError

MOST_CHARACTERS = 32_000_000  # in one row: room for photographs as data: URIs
_CHUNK = 1 << 20

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_NOT_TEXT = {b"PK\x03\x04": "a workbook or a zip archive", b"\xd0\xcf\x11\xe0": "a workbook", b"%PDF": "a PDF"}
# Almost any bytes decode as Windows-1252, so it is assumed only when nothing speaks against it.
_NO_MARK = rb"(?![\x85\x91-\x97\xa0\xab\xbb])"  # its quotes, dashes and no-break space stand beside anything
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]"  # bytes that it lacks
    rb"|[\xc2\xc3][\x80-\xbf]|[\xe0-\xf4]%b[\x80-\xbf]{2}"  # UTF-8 with a damaged part
    rb"|(?:%b[\x80-\xff]){4}|(?:%b[\x81-\x9f][\x40-\xfc]){3}"  # whole words in another script
    rb"|[a-z][\x82-\x84\x86-\x8c\x8e\x9f]" % (_NO_MARK, _NO_MARK, _NO_MARK)  # the accents of DOS and old Macs
)


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """A seekable file in which every line ends in \\n. Without `encoding`, it is worked out."""
    try:
        with path.open("rb") as file:
            raw: Any = file if file.seekable() else io.BytesIO(file.read())
            if path.suffix.lower() == ".gz":
                raw = gzip.GzipFile(fileobj=raw)
            encoding = _encoding(raw, path, encoding)
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: this row is over the limit of {MOST_CHARACTERS:,} characters. Close any open quote or bracket, "
        "keep images in files, and save many rows as one array or one a line."
    )


def _encoding(raw: Any, path: Path, given: str | None) -> str:
    head = raw.read(4096)
    for mark, kind in _NOT_TEXT.items():
        if head.startswith(mark):
            raise InputError(f"{path} is {kind}, not text. Save the rows as CSV or JSON Lines.")
    known = next((name for mark, name in _MARKS if head.startswith(mark)), None) or given or _unmarked_utf16(head)
    line = _first_bad_line(raw, known or "utf-8")
    if line is None:
        return known or "utf-8"
    raw.seek(0)
    if not known and not any(map(_NOT_WESTERN.search, iter(lambda: raw.read(_CHUNK), b""))):
        return "cp1252"
    raise InputError(
        f"{path}, line {line}: this is not {known or 'UTF-8 or Windows-1252'} text. Save the file as UTF-8, or for "
        "data name its encoding, such as `encoding: cp1251`."
    )


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 100, 4 * min(even, odd), 3):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _first_bad_line(raw: Any, encoding: str) -> int | None:
    raw.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        while chunk := raw.read(_CHUNK):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:  # UTF-16 was named, but not its byte order
        return line
    return None
