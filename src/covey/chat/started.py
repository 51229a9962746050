"""A prompt that ends in a started assistant turn, which the model continues."""

import re

from covey.chat.messages import content_text
from covey.chat.reasoning import REASONING_KEYS, ReasoningFormat
from covey.chat.splitting import is_a_word
from covey.errors import InputError
from covey.records import Message, Row

CONTINUE = "continue_final_message"  # among a row's `chat_template_kwargs`, as transformers and vLLM name it

_THINK = ReasoningFormat()  # rows may use these tags for any model


def started_turn(row: Row) -> Message | None:
    """The row's last message, if the model is to continue it."""
    prompt = row["prompt"]
    if not (prompt and isinstance(prompt, list) and (row.get("chat_template_kwargs") or {}).get(CONTINUE)):
        return None
    return prompt[-1] if prompt[-1]["role"] == "assistant" else None


def append_reply(row: Row, messages: list[Message], reply: Message) -> list[Message]:
    """The prompt's messages and then the reply, which takes the place of a started turn and begins with its text."""
    if (started := started_turn(row)) is None:
        return [*messages, reply]
    return [*messages[:-1], reply | {"content": _as_text(started, _THINK) + reply["content"]}]


def started_reasoning(message: Message, form: ReasoningFormat) -> str | None:
    """A started turn that has reasoning, as the model would have written it. None if it is only an answer."""
    if message.get("tool_calls"):
        raise InputError(f"{CONTINUE}: the last message has tool calls, which cannot be continued.")
    text = _as_text(message, form)
    for tags in (form, _THINK):
        is_opened = text.lstrip().startswith(tags.opening_tag)
        reasoning, closing, answer = text.lstrip().removeprefix(tags.opening_tag).partition(tags.closing_tag)
        if is_opened and tags.opening_tag == form.opening_tag:
            return text.lstrip()
        if not (is_opened or closing) and (at := opening_in(text, tags)) is not None:  # after a preamble
            if tags.opening_tag == form.opening_tag:
                return text.lstrip()
            return form.opening.lstrip() + (text[:at] + text[at + len(tags.opening_tag) :]).lstrip()
        if is_opened or closing:
            rest = reasoning.strip() + form.closing + answer.lstrip() if closing else reasoning.lstrip()
            return form.opening.lstrip() + rest
    return None


def opening_in(text: str, form: ReasoningFormat) -> int | None:
    """Where a started turn opens its reasoning, if it does."""
    before, tag, after = text.partition(form.opening_tag)
    return len(before) if tag and not is_a_word(before, after) else None


def before_reply(generation_prompt: str, form: ReasoningFormat) -> str:
    """The text up to where reasoning would open, without any tags that the template has written for the model."""
    tags = rf"(?:{re.escape(form.opening_tag)}\s*)?(?:{re.escape(form.closing_tag)}\s*)?\Z"
    found = re.search(tags, tail := generation_prompt[-100:])
    assert found is not None  # both tags are optional
    text = generation_prompt.removesuffix(tail[found.start() :])
    space = form.opening.removesuffix(form.opening.lstrip())
    return text.removesuffix(space) + space


def _as_text(message: Message, form: ReasoningFormat) -> str:
    """Reasoning under a key of its own is closed if an answer follows it."""
    text = content_text(message["content"])
    if reasoning := next((message[key] for key in REASONING_KEYS if message.get(key)), None):
        return f"{form.opening.lstrip()}{reasoning}{form.closing if text else ''}{text}"
    return text
