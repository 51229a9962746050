"""Splitting a decoded reply into its reasoning and the rest, by tags or by channels. Both take linear time."""

import re
from dataclasses import dataclass, field

from covey.chat.calls import CallFormat
from covey.chat.reasoning import TAG, ReasoningFormat

_FENCE = "```"
_LOOK_AROUND = 64  # characters on each side of a tag, which tell whether it is only quoted
_RECIPIENT = "to="  # in the header of a message to a tool


@dataclass
class Parts:
    """A reply's text, divided. Tool calls are still text."""

    reasoning: list[str] = field(default_factory=list)  # each block, without its tags
    is_closed: bool = True
    reasoning_end: int = 0  # the place in the text just after the last block
    answer: str = ""
    preamble: str = ""  # of a model with channels: what it tells the user before a call
    calls: list[str] = field(default_factory=list)  # of a model with channels: its messages to tools


def split_at_tags(text: str, form: ReasoningFormat, is_open: bool, calls: CallFormat | None, is_token: bool) -> Parts:
    """For reasoning between two tags. `is_open` says that the prompt wrote the first.

    Outside the reasoning, a tag in a tool call, in code or in quotation marks is text. So is an opening tag that is
    used as a word and never closed, unless the tokenizer has it as a token (`is_token`).
    """
    opening, closing = form.opening_tag, form.closing_tag
    if not (is_open or opening in text or closing in text):
        return Parts(answer=text)
    marks = re.compile("|".join(re.escape(each) for each in (opening, closing, _FENCE, calls and calls.marker) if each))
    parts, outside = Parts(), list[str]()
    start = at = 0  # where the present stretch of text starts, and how far it has been read
    is_code, last_closing = False, text.rfind(closing)
    while True:
        if is_open:
            end = text.find(closing, start)
            block = text[start : None if end < 0 else end]
            parts.reasoning.append(block.lstrip().removeprefix(opening))  # a model may repeat the prompt's tag
            if end < 0:  # what came before is no answer either, since the model went on thinking
                return Parts(parts.reasoning, is_closed=False)
            start = at = parts.reasoning_end = end + len(closing)
            is_open = False
        if calls and not calls.marker and at == start:
            at = calls.end_of_call(text, at) or at
        if (found := marks.search(text, at)) is None:
            parts.answer = "".join(outside) + text[start:]
            return parts
        at, before = found.end(), text[max(start, found.start() - _LOOK_AROUND) : found.start()]
        if found[0] == _FENCE:
            is_code = not is_code
        elif found[0] not in (opening, closing):
            end_of_call = calls.end_of_call(text, found.start()) if calls else None
            if end_of_call:
                at = end_of_call
            else:
                calls = None  # one unreadable call voids the others, so none need be read again
        elif is_code or _is_quoted(before, text[at : at + _LOOK_AROUND]):
            continue
        elif found[0] == opening and (is_token or last_closing >= at or not is_a_word(before, text[at : at + 2])):
            outside.append(text[start : found.start()])
            start, is_open = at, True
        elif found[0] == closing:
            parts.reasoning.append(text[start : found.start()])  # models leave the opening tag out, or close twice
            start = parts.reasoning_end = at


def split_channels(text: str, form: ReasoningFormat, start: str, calls: CallFormat | None) -> Parts:
    """For a reply of several messages, each with a header that says what it is, as gpt-oss writes.

    `start` is the header of the first message, if the prompt wrote that.
    """
    body_tag = form.body_tag
    reasoning_name = form.opening_tag.removesuffix(body_tag)
    answer_name = form.answer_header.removeprefix(form.turn_header).removesuffix(body_tag).strip()
    marker = calls.marker if calls and calls.is_native else ""
    parts, answers, preambles, end = Parts(), list[str](), list[str](), -len(start)
    messages = (start + text).split(form.closing_tag)
    for number, whole in enumerate(messages, 1):
        end += len(whole) + len(form.closing_tag)
        message = whole.lstrip().removeprefix(form.turn_header).lstrip()
        header, has_body, body = message.partition(body_tag)
        is_reasoning = message.startswith(form.opening_tag)
        if is_reasoning:
            body = message.removeprefix(form.opening_tag)
        elif marker and (marker in header or (body.lstrip().startswith(marker) and answer_name not in header)):
            parts.calls.append(message)
            continue
        if is_reasoning or (has_body and header.startswith(reasoning_name)):
            parts.reasoning.append(body)
            if number == len(messages):
                return Parts(parts.reasoning, is_closed=False)
            parts.reasoning_end, preambles = end, []
        elif has_body and answer_name in header:
            answers.append(body)
        elif has_body and _RECIPIENT not in header:
            preambles.append(body)
        elif number == 1 and not _is_header(message):
            preambles.append(whole)  # it has no header at all
    parts.answer, parts.preamble = "\n\n".join(answers), "\n\n".join(preambles)
    return parts


def _is_header(text: str) -> bool:
    return text.startswith(_RECIPIENT) or _RECIPIENT.startswith(text) or TAG.match(text) is not None


def _is_quoted(before: str, after: str) -> bool:
    """Whether what stands between these is in inline code, or alone in quotation marks."""
    left, right = before.rpartition("\n")[2].replace(_FENCE, ""), after.partition("\n")[0]
    return (left.count("`") % 2 == 1 and "`" in right) or (left.endswith(('"', "'")) and right.startswith(left[-1]))


def is_a_word(before: str, after: str) -> bool:
    """Whether a tag between these is only mentioned, as in "Think inside <think> tags." """
    return bool(re.search(r"\w,? $", before[-3:]) and re.match(r" [a-z]|[.,;:]", after))
