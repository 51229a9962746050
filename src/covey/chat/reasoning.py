"""How a model marks its reasoning: `<think>` tags, gpt-oss's channels, or whatever its chat template writes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from covey.chat.call_syntax import Call
from covey.chat.probing import QUESTION, TAG, assistant_message, render_replies

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # under which templates read a message's reasoning

_REASONING, _ANSWER = "zq_reasoning", "zq_answer"
_SWITCHES = ("enable_thinking", "thinking")
# For templates that drop a message's reasoning, and so cannot show how it is written.
_KNOWN_TAGS = (("<|channel>thought\n", "\n<channel|>"), ("<seed:think>", "</seed:think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ReasoningFormat:
    """How a model writes a reply with reasoning: `opening` REASONING `closing` ANSWER. The default is `<think>`."""

    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"  # all between the reasoning and the answer, which closes it when it is forced
    turn_header: str = ""  # what opens an assistant's turn, before either
    is_inline: bool = True  # whether the template shows a message's reasoning only if that is within its content
    switch: str | None = None  # the template's variable that turns thinking off when it is false

    @classmethod
    def detect(cls, tokenizer: Any, chat_template: str | None = None) -> ReasoningFormat:
        """Detects the format by having the template render a reply with reasoning."""
        render = partial(render_replies, tokenizer, chat_template)
        reply = assistant_message(content=_ANSWER) | dict.fromkeys(REASONING_KEYS, _REASONING)
        header, written = (text.rpartition(QUESTION)[2] for text in (render(), render(reply)))
        opening, closing = _written_tags(header, written) or _declared_tags(tokenizer, chat_template)
        for tag in (opening.strip(), cls(opening, closing).closing_tag):
            header = header.partition(tag)[0] if header.partition(tag)[0].strip() else header
        start = max((tag.start() for tag in TAG.finditer(header)), default=0)  # past the end of the user's turn
        has_key = _REASONING in written + render(reply | assistant_message(Call("f", {})))
        inline = render(assistant_message(content=f"{opening}{_REASONING}{closing}{_ANSWER}"))
        is_dropped = _ANSWER in inline and _REASONING not in inline
        switches = (name for name in _SWITCHES if render(**{name: True}) != render(**{name: False}))
        turn_header, is_inline = header[start:].strip(), not (has_key or is_dropped)
        return cls(opening, closing, turn_header=turn_header, is_inline=is_inline, switch=next(switches, None))

    @property
    def opening_tag(self) -> str:
        return self.opening.strip()

    @property
    def closing_tag(self) -> str:
        """The tag that ends the reasoning."""
        return found[0] if (found := TAG.search(self.closing)) else self.closing.strip()

    @property
    def answer_header(self) -> str:
        """What a model with channels writes between the closing tag and its answer."""
        return self.closing.partition(self.closing_tag)[2].strip()

    @property
    def has_channels(self) -> bool:
        """Whether the answer has a header of its own, as gpt-oss's `final` channel does."""
        return TAG.search(self.answer_header) is not None

    @property
    def body_tag(self) -> str:
        """The tag that ends a message's header, where there are channels."""
        return str(TAG.findall(self.answer_header)[-1])


def response_fields(tokenizer: Any, chat_template: str | None) -> dict[str, Any]:
    """Returns the fields of the tokenizer's `response_template`, which holds only for its own chat template."""
    return {} if chat_template else (getattr(tokenizer, "response_template", None) or {}).get("fields", {})


def _written_tags(header: str, written: str) -> tuple[str, str] | None:
    """Finds the text before and after the reasoning in a rendered reply, given the generation prompt `header`."""
    before, found, after = written.partition(_REASONING)
    closing, answered, _ = after.partition(_ANSWER)
    if not (found and answered and TAG.search(closing)):
        return None
    shared = next(at for at in count() if at == len(before) or header[at : at + 1] != before[at])
    shared = min([shared, *(tag.start() for tag in TAG.finditer(before) if tag.start() < shared < tag.end())])
    if before[shared:].strip():
        return before[shared:], closing
    tags = list(TAG.finditer(before))  # the generation prompt has the opening too
    return (before[tags[-1].start() :], closing) if tags else None


def _declared_tags(tokenizer: Any, chat_template: str | None) -> tuple[str, str]:
    """Returns the tags of the tokenizer's `response_template`, or else known tags that its chat template mentions."""
    fields = response_fields(tokenizer, chat_template)
    for field in (fields[key] for key in REASONING_KEYS if key in fields):
        opening, closing = (_plain_delimiter(field, end) for end in ("open", "close"))
        if opening and closing and opening.strip() != "<think>":
            return opening, closing
    source = str(chat_template or tokenizer.chat_template)
    known = (tags for tags in _KNOWN_TAGS if tags[1].strip() in source)
    return next(known, (ReasoningFormat.opening, ReasoningFormat.closing))


def _plain_delimiter(field: dict[str, Any], end: str) -> str | None:
    """A delimiter of a response template, if it is plain text but for optional white space."""
    if isinstance(field.get(end), str):
        return str(field[end])
    pattern = re.sub(r"\\[sn][*?+]", "", field.get(f"{end}_pattern") or "")
    text = re.sub(r"\\(\W)", r"\1", pattern).replace("\\n", "\n")
    return text if text and re.fullmatch(pattern, text) else None
