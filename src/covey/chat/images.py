"""From a prompt with images to its token ids and the model's other inputs."""

import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

from covey.chat import image_files
from covey.chat.control_tokens import ControlTokens, unescape
from covey.chat.template import Template
from covey.errors import InputError, first_line
from covey.records import Media, RawImagePrompt, Row


@dataclass(frozen=True)
class ImageTemplate(Template):
    processor: Any = field(kw_only=True)

    takes_images: ClassVar[bool] = True

    def render(self, row: Row) -> str:
        if isinstance(row["prompt"], str):
            return super().render(row)
        # Some of these templates read only parts, and drop plain text without a word.
        return super().render(row | {"prompt": [_in_parts(message) for message in row["prompt"]]})

    def encode(self, row: Row) -> tuple[int, ...]:
        return tuple(self._process(row)["input_ids"][0].tolist()) if row.get("images") else super().encode(row)

    def media(self, row: Row, length: int) -> Media | None:
        return Media(partial(self._inputs, row), length, partial(self._source, row)) if row.get("images") else None

    def _source(self, row: Row) -> RawImagePrompt:
        messages = [_in_parts(message) for message in row["prompt"]]
        tokens = self.tokenize(self.render(row))
        tools = self.inputs.tools(self.inputs.schemas(row.get("tools")))
        keys = dict(row.get("chat_template_kwargs") or {}) | ({"tools": tools} if tools else {})
        return RawImagePrompt(messages, keys, tokens, image_files.opened(row))

    def _inputs(self, row: Row) -> dict[str, Any]:
        return {name: value for name, value in self._process(row).items() if name not in _OF_THE_TEXT}

    def _process(self, row: Row) -> Any:
        if self.is_plain:
            raise InputError("the model has no chat template to place the images. Give one as `data.chat_template`.")
        text, opened = self.render(row), image_files.opened(row)
        if self.controls.is_spelt_in(text):
            processor = self._escaping_processor
        else:
            processor, text = self.processor, unescape(text)
        try:
            return processor(text=[text], images=[opened], add_special_tokens=False, return_tensors="pt")
        except Exception as error:  # each model has a processor of its own
            raise InputError(f"the model's processor rejects this prompt: {first_line(error)}") from None

    @cached_property
    def _escaping_processor(self) -> Any:
        """A copy of the processor that reads escaped text, in which a message's `<image>` is no placeholder."""
        processor = copy.copy(self.processor)
        processor.tokenizer = ControlTokens(processor.tokenizer, self.chat_template).escaping_tokenizer
        return processor


_OF_THE_TEXT = ("input_ids", "attention_mask")


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
