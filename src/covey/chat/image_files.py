"""Images in rows. A row's `images` holds absolute paths, encoded bytes or PIL images, in the order of the prompt."""

import base64
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from covey.chat.messages import content_text
from covey.errors import InputError, first_line, short_repr
from covey.records import Message, Row

if TYPE_CHECKING:
    from PIL.Image import Image

_MARKER = "<image>"


def opened(row: Row) -> list["Image"]:
    """The row's images in RGB, upright, with white behind anything transparent."""
    from PIL import Image, ImageOps

    images = []
    for source in row.get("images") or ():
        with _opening(source) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.has_transparency_data:
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            images.append(upright.convert("RGB"))
    return images


def place(messages: list[Message], listed: list[Any]) -> tuple[list[Message], list[Any]]:
    """Gives every image a bare part in the messages, and lists them in that order. Without any, content is text."""
    if not listed and all(isinstance(message["content"], str) for message in messages):
        return messages, []
    messages = [{**message, "content": _parts(message["content"], marked=bool(listed))} for message in messages]
    slots = [part for message in messages for part in message["content"] if part["type"] == "image"]
    empty = sum("image" not in slot for slot in slots)
    if not slots and not listed:
        return [{**message, "content": content_text(message["content"])} for message in messages], []
    if not slots:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"][:0] = [{"type": "image"} for _ in listed]
        return messages, listed
    if empty != len(listed):
        raise InputError(
            f"the prompt has {empty} place(s) for images, but the row lists {len(listed)}. Give each image one "
            f"{_MARKER} marker or image part, or use none."
        )
    waiting = iter(listed)
    return messages, [slot.pop("image") if "image" in slot else next(waiting) for slot in slots]


def checked(source: Any, folder: Path) -> Any:
    """The image in one of the three forms, once its header has been read."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, str | os.PathLike):
        source = _located(str(source), folder)
    with _opening(source):
        return source


def _located(text: str, folder: Path) -> str | bytes:
    if text.startswith("data:"):
        try:
            return base64.b64decode(text.partition(";base64,")[2])
        except ValueError:
            raise InputError(f"the image {short_repr(text)} is not valid base64. Was it cut short?") from None
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif re.match(r"\w{2,}://", text):
        raise InputError(
            f"the image {short_repr(text)} is a URL, which covey does not fetch. Save it, and give its path."
        )
    path = folder / os.path.expanduser(text)
    return os.path.abspath(path if os.path.exists(path) else folder / text.strip().replace("\\", "/"))


def _parts(content: Any, marked: bool) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "text" and marked and _MARKER in part["text"]:
            pieces = filter(None, re.split(f"({_MARKER})", part["text"]))
            parts += [{"type": "image"} if text == _MARKER else {"type": "text", "text": text} for text in pieces]
        else:
            parts.append(dict(part))
    return parts


@contextmanager
def _opening(source: Any) -> Iterator["Image"]:
    from PIL import Image

    if not isinstance(source, str | bytes | Image.Image):
        raise InputError(f"an image must be a path, bytes or a PIL image, not {short_repr(source)}.")
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(source if isinstance(source, str) else io.BytesIO(source)) as image:
                yield image
    except FileNotFoundError:
        raise InputError(
            f"there is no image {source!s}. Paths are relative to the data file. If the column holds no pictures, "
            "rename it with `columns`."
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = source if isinstance(source, str) else "given in the row"
        raise InputError(f"cannot read the image {name}: {first_line(error)}. Replace it or remove the row.") from None
