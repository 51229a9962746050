"""Renders test messages with a chat template, to detect how the template writes things."""

import re
from contextlib import suppress
from typing import Any

from covey.chat.call_syntax import Call
from covey.records import Message

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")  # markup such as `<|im_end|>` or `[/INST]`
QUESTION = "zq_question"  # the test texts start with "zq_", which no template has of its own


def try_render(tokenizer: Any, chat_template: str | None, messages: list[Message], **options: Any) -> str:
    """Renders the messages. The text is empty if there is no template, or if it refuses them."""
    with suppress(Exception):  # a template is a program, and may raise any error
        return str(tokenizer.apply_chat_template(messages, chat_template=chat_template, tokenize=False, **options))
    return ""


def render_replies(tokenizer: Any, chat_template: str | None, *replies: Message, **options: Any) -> str:
    """Renders `QUESTION` with these replies after it, or with the generation prompt if there are none."""
    messages = [{"role": "user", "content": QUESTION}, *replies]
    return try_render(tokenizer, chat_template, messages, add_generation_prompt=not replies, **options)


def assistant_message(*calls: Call, content: str = "") -> Message:
    """Builds a test reply. The ids of its calls have nine characters, which Mistral's templates need."""
    listed = [{"id": f"probe{at:04}", "type": "function", "function": vars(call)} for at, call in enumerate(calls)]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})


def probe_tool(name: str, types: dict[str, str]) -> dict[str, Any]:
    """Builds the schema of a test tool, given the JSON type of each parameter."""
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": parameters}}
