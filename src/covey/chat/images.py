"""Prompts with images. A row's `images` holds absolute paths, encoded bytes or PIL images, in the prompt's order."""

import base64
import copy
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from covey.chat.control_tokens import ControlTokens, unescape
from covey.chat.messages import content_parts, content_text
from covey.chat.template import Template
from covey.errors import InputError, first_line, short_repr
from covey.records import Media, Message, RawImagePrompt, Row

if TYPE_CHECKING:
    from PIL.Image import Image

_MARKER = "<image>"
_TEXT_INPUTS = ("input_ids", "attention_mask")


@dataclass(frozen=True)
class ImageTemplate(Template):
    """The template of a vision-language model, whose processor expands each image into placeholder tokens."""

    processor: Any = field(kw_only=True)

    def render(self, row: Row) -> str:
        if isinstance(row["prompt"], str):
            return super().render(row)
        # Some of these templates read only parts, and silently drop plain text.
        return super().render(row | {"prompt": _messages_in_parts(row)})

    def encode(self, row: Row) -> tuple[int, ...]:
        return tuple(self._process(row)["input_ids"][0].tolist()) if row.get("images") else super().encode(row)

    def media(self, row: Row, length: int) -> Media | None:
        return Media(partial(self._inputs, row), length, partial(self._raw, row)) if row.get("images") else None

    def _raw(self, row: Row) -> RawImagePrompt:
        tools = self.inputs.tools(self.inputs.schemas(row.get("tools")))
        keys = dict(row.get("chat_template_kwargs") or {}) | ({"tools": tools} if tools else {})
        return RawImagePrompt(_messages_in_parts(row), keys, self.tokenize(self.render(row)), open_images(row))

    def _inputs(self, row: Row) -> dict[str, Any]:
        return {name: value for name, value in self._process(row).items() if name not in _TEXT_INPUTS}

    def _process(self, row: Row) -> Any:
        if self.is_plain:
            raise InputError("the model has no chat template to place the images. Give one as `data.chat_template`.")
        text, images = self.render(row), open_images(row)
        if self.controls.is_spelt_in(text):
            processor = self._escaping_processor
        else:
            processor, text = self.processor, unescape(text)
        try:
            return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        except Exception as error:  # each model has a processor of its own
            raise InputError(f"the model's processor rejects this prompt: {first_line(error)}") from None

    @cached_property
    def _escaping_processor(self) -> Any:
        """A copy of the processor that reads escaped text, in which a message's `<image>` is no placeholder."""
        processor = copy.copy(self.processor)
        processor.tokenizer = ControlTokens(processor.tokenizer, self.chat_template).escaping_tokenizer
        return processor


def _messages_in_parts(row: Row) -> list[Message]:
    return [message | {"content": content_parts(message["content"])} for message in row["prompt"]]


def open_images(row: Row) -> list["Image"]:
    """Opens the row's images in RGB, upright, with white behind anything transparent."""
    from PIL import Image, ImageOps

    images = []
    for source in row.get("images") or ():
        with _open(source) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.has_transparency_data:
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            images.append(upright.convert("RGB"))
    return images


def place_images(messages: list[Message], listed: list[Any]) -> tuple[list[Message], list[Any]]:
    """Gives every image an empty part in the messages, and lists the images in that order.

    `listed` are those of the row's image column. Where there is no image, each content becomes a string.
    """
    if not listed and all(isinstance(message["content"], str) for message in messages):
        return messages, []
    messages = [each | {"content": _split_at_markers(each["content"], marked=bool(listed))} for each in messages]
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
    unplaced = iter(listed)
    return messages, [slot.pop("image") if "image" in slot else next(unplaced) for slot in slots]


def check_image(source: Any, folder: Path) -> Any:
    """Checks that an image can be opened, and returns it as an absolute path, bytes or a PIL image."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, str | os.PathLike):
        source = _resolve(str(source), folder)
    with _open(source):
        return source


def _resolve(text: str, folder: Path) -> str | bytes:
    if text.startswith("data:"):
        try:
            return base64.b64decode(text.partition(";base64,")[2])
        except ValueError:
            raise InputError(f"the image {short_repr(text)} is not valid base64. Was it cut short?") from None
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif re.match(r"\w{2,}://", text):
        shown = short_repr(text)
        raise InputError(f"the image {shown} is a URL, which covey does not fetch. Save it, and give its path.")
    path = folder / os.path.expanduser(text)
    return os.path.abspath(path if os.path.exists(path) else folder / text.strip().replace("\\", "/"))


def _split_at_markers(content: Any, marked: bool) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in content_parts(content):
        if part["type"] == "text" and marked and _MARKER in part["text"]:
            pieces = filter(None, re.split(f"({_MARKER})", part["text"]))
            parts += [{"type": "image"} if text == _MARKER else {"type": "text", "text": text} for text in pieces]
        else:
            parts.append(dict(part))
    return parts


@contextmanager
def _open(source: Any) -> Iterator["Image"]:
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
