"""How a model marks its reasoning: `<think>` tags, gpt-oss's channels, or whatever its chat template writes."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # under which templates read a message's reasoning

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")
_QUESTION, _REASONING, _ANSWER = "zq_question", "zq_reasoning", "zq_answer"
_SWITCHES = ("enable_thinking", "thinking")
# For templates that drop a message's reasoning, and so cannot show how it is written.
_KNOWN = (("<|channel>thought\n", "\n<channel|>"), ("<seed:think>", "</seed:think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply is written `opening` REASONING `closing` ANSWER. Without a better source, the tags are `<think>`'s."""

    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"  # all between the reasoning and the answer, which closes it when it is forced
    turn_header: str = ""  # what opens an assistant's turn, before either
    is_inline: bool = True  # whether the template shows a message's reasoning only if that is within its content
    switch: str | None = None  # the template's variable that turns thinking off when it is false

    @classmethod
    def detect(cls, tokenizer: Any, chat_template: str | None = None) -> ReasoningFormat:
        """Learns the format by having the template write a reply with reasoning."""
        render = partial(_rendered, tokenizer, chat_template)
        reply = {"role": "assistant", "content": _ANSWER, **dict.fromkeys(REASONING_KEYS, _REASONING)}
        header, written = (render(replies).rpartition(_QUESTION)[2] for replies in ([], [reply]))
        opening, closing = _written_tags(header, written) or _declared_tags(tokenizer, chat_template)
        for tag in (opening.strip(), cls(opening, closing).closing_tag):
            header = header.partition(tag)[0] if header.partition(tag)[0].strip() else header
        start = max((tag.start() for tag in TAG.finditer(header)), default=0)  # past the end of the user's turn
        call = {"id": "c00000000", "type": "function", "function": {"name": "f", "arguments": {}}}
        has_key = _REASONING in written + render([reply | {"content": "", "tool_calls": [call]}])
        inline = render([{"role": "assistant", "content": f"{opening}{_REASONING}{closing}{_ANSWER}"}])
        is_dropped = _ANSWER in inline and _REASONING not in inline
        switches = (name for name in _SWITCHES if render([], **{name: True}) != render([], **{name: False}))
        return cls(
            opening,
            closing,
            turn_header=header[start:].strip(),
            is_inline=not (has_key or is_dropped),
            switch=next(switches, None),
        )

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


def _rendered(tokenizer: Any, chat_template: str | None, replies: list[dict[str, Any]], **variables: bool) -> str:
    """A question and these replies to it, or else the opening of one."""
    messages = [{"role": "user", "content": _QUESTION}, *replies]
    options = {"chat_template": chat_template, "add_generation_prompt": not replies, "tokenize": False}
    with suppress(Exception):  # there may be no template, or one that refuses these messages
        return str(tokenizer.apply_chat_template(messages, **options, **variables))
    return ""


def _written_tags(header: str, written: str) -> tuple[str, str] | None:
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
    """Those of the tokenizer's `response_template`, or known ones that its template mentions."""
    fields = {} if chat_template else (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for field in (fields[key] for key in REASONING_KEYS if key in fields):
        opening, closing = (_literal(field, end) for end in ("open", "close"))
        if opening and closing and opening.strip() != "<think>":
            return opening, closing
    source = str(chat_template or tokenizer.chat_template)
    known = (tags for tags in _KNOWN if tags[1].strip() in source)
    return next(known, (ReasoningFormat.opening, ReasoningFormat.closing))


def _literal(field: dict[str, Any], end: str) -> str | None:
    """A delimiter of a response template, if it is plain text but for optional white space."""
    if isinstance(field.get(end), str):
        return str(field[end])
    pattern = re.sub(r"\\[sn][*?+]", "", field.get(f"{end}_pattern") or "")
    text = re.sub(r"\\(\W)", r"\1", pattern).replace("\\n", "\n")
    return text if text and re.fullmatch(pattern, text) else None
