"""Started turns: prompts whose last message is the start of the assistant's reply, which the model continues."""

import re

from covey.chat.messages import content_text, message_reasoning
from covey.chat.reasoning import ReasoningFormat
from covey.chat.replies import is_mentioned
from covey.errors import InputError
from covey.records import Message, Row

CONTINUE = "continue_final_message"  # among a row's `chat_template_kwargs`, as transformers and vLLM name it

_THINK = ReasoningFormat()  # rows may use these tags for any model


def started_turn(row: Row) -> Message | None:
    """Returns the row's last message if the model is to continue it, and otherwise None."""
    prompt = row["prompt"]
    if not (prompt and isinstance(prompt, list) and (row.get("chat_template_kwargs") or {}).get(CONTINUE)):
        return None
    return prompt[-1] if prompt[-1]["role"] == "assistant" else None


def append_reply(row: Row, messages: list[Message], reply: Message) -> list[Message]:
    """Returns the messages and then the reply. The reply replaces a started turn, and begins with its text."""
    if (started := started_turn(row)) is None:
        return [*messages, reply]
    return [*messages[:-1], reply | {"content": _inline_reasoning(started, _THINK) + reply["content"]}]


def started_reasoning(message: Message, form: ReasoningFormat) -> str | None:
    """Writes a started turn that has reasoning as the model would have. Returns None if it is only an answer."""
    if message.get("tool_calls"):
        raise InputError(f"{CONTINUE}: the last message has tool calls, which cannot be continued.")
    text = _inline_reasoning(message, form)
    for tags in (form, _THINK):
        is_opened = text.lstrip().startswith(tags.opening_tag)
        reasoning, closing, answer = text.lstrip().removeprefix(tags.opening_tag).partition(tags.closing_tag)
        if is_opened and tags.opening_tag == form.opening_tag:
            return text.lstrip()
        if not (is_opened or closing) and (at := find_opening(text, tags)) is not None:  # after a preamble
            if tags.opening_tag == form.opening_tag:
                return text.lstrip()
            return form.opening.lstrip() + (text[:at] + text[at + len(tags.opening_tag) :]).lstrip()
        if is_opened or closing:
            rest = reasoning.strip() + form.closing + answer.lstrip() if closing else reasoning.lstrip()
            return form.opening.lstrip() + rest
    return None


def find_opening(text: str, form: ReasoningFormat) -> int | None:
    """Returns where a started turn opens its reasoning, or None if it does not."""
    before, tag, after = text.partition(form.opening_tag)
    return len(before) if tag and not is_mentioned(before, after) else None


def strip_reasoning_tags(generation_prompt: str, form: ReasoningFormat) -> str:
    """Removes the reasoning tags that a template has written at the end of its generation prompt."""
    tags = rf"(?:{re.escape(form.opening_tag)}\s*)?(?:{re.escape(form.closing_tag)}\s*)?\Z"
    found = re.search(tags, tail := generation_prompt[-100:])
    assert found is not None  # both tags are optional
    text = generation_prompt.removesuffix(tail[found.start() :])
    space = form.opening.removesuffix(form.opening.lstrip())
    return text.removesuffix(space) + space


def _inline_reasoning(message: Message, form: ReasoningFormat) -> str:
    """Returns a message's text with its reasoning before it. The reasoning is closed only if an answer follows."""
    text = content_text(message["content"])
    if reasoning := message_reasoning(message):
        return f"{form.opening.lstrip()}{reasoning}{form.closing if text else ''}{text}"
    return text
