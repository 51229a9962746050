"""From a prompt to its token ids."""

import json
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from covey.chat.calls import CallFormat, spelt_out
from covey.chat.control_tokens import ControlTokens, cut_at, unescape
from covey.chat.messages import content_text
from covey.chat.replies import ReplyParser
from covey.chat.started import CONTINUE, before_reply, opening_in, started_reasoning, started_turn
from covey.chat.template_inputs import TemplateInputs
from covey.errors import InputError, first_line, short_repr
from covey.records import Media, Message, Reply, Row
from covey.text_files import read_text

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_THOUGHT, _END_OF_THOUGHT = "<think>", "</think>"
_CLOSING_TOKENS = 3  # an end token may have a line break after it

# A chat template for messages that the user has already formatted. Like a plain-text prompt, they are not escaped.
PREFORMATTED = "{% for m in messages %}{{ m.content }}{% endfor %}"


@dataclass(frozen=True)
class Template:
    """A model's chat template and tokenizer. Only the template writes control tokens; a message's text stays text."""

    tokenizer: Any
    vocab_size: int | None = None  # how many ids the model has embeddings for
    chat_template: str | None = None  # Jinja text to use instead of the tokenizer's
    call_format: CallFormat | None = None  # given if replies are read for tool calls
    end_strings: tuple[str, ...] = ()  # text that ends the model's turn, where no single token does

    takes_images: ClassVar[bool] = False

    @cached_property
    def controls(self) -> ControlTokens:
        """This model's control tokens."""
        return ControlTokens(self.tokenizer, self.chat_template)

    @cached_property
    def parser(self) -> ReplyParser:
        """The parser of this model's replies."""
        return ReplyParser(self.tokenizer, self.chat_template, self.controls, self.call_format)

    @cached_property
    def inputs(self) -> TemplateInputs:
        """What respells messages and tools for this template."""
        return TemplateInputs(self.tokenizer, self.chat_template)

    def render(self, row: Row) -> str:
        """The prompt as escaped text, for `ids`. Pass it through `unescape` before showing it to anyone."""
        if isinstance(row["prompt"], str):
            return row["prompt"] or str(self.tokenizer.decode(row["input_ids"]))
        row = self._escaped(row | {"tools": self.inputs.schemas(row.get("tools"))})
        if (started := started_turn(row)) is None:
            return self._applied(row)
        form, earlier = self.parser.format, row | {"prompt": row["prompt"][:-1]}
        # Templates close or drop the reasoning of a last turn, so transformers cannot continue that.
        if (reasoning := started_reasoning(started, form)) is not None:
            return before_reply(self._applied(earlier), form) + (" " if self.is_plain else "") + reasoning
        if not (text := content_text(started["content"])).strip():
            return self._applied(earlier) + text
        if self.is_plain:
            return f"{self._applied(earlier)} {text}"
        return self._applied(row, add_generation_prompt=False, continue_final_message=True)

    def parse_reply(
        self,
        row: Row,
        prompt: tuple[int, ...],
        ids: Sequence[int],
        stop: Sequence[str] = (),
        tools: Sequence[dict[str, Any]] = (),
    ) -> Reply:
        """Like `replies.parse`, but the reply to a row with a started turn includes that turn's text."""
        sampled = self.parser.parse(prompt, ids, stop, tools)
        if (started := started_turn(row)) is None:
            return sampled
        form, (escaped,) = self.parser.format, self.controls.escape_messages([started])
        text = self.controls.decode(ids)
        if ends := [unescape(text).index(string) for string in stop if string in unescape(text)]:
            text = cut_at(text, min(ends))
        if (start := started_reasoning(escaped, form)) is None:
            start = content_text(escaped["content"])
            is_trimmed = not self.render(row).endswith(start)
            start = start.rstrip() if is_trimmed else start
        start = start[opening_in(start, form) or 0 :]  # a preamble before the reasoning is no part of the answer
        context = self.tokenize(before_reply(self.render(row | {"prompt": row["prompt"][:-1]}), form))
        whole = self.parser.parse(tuple(context), self.controls.encode_continuation(start + text), (), tools)
        return replace(whole, reasoning_tokens=sampled.reasoning_tokens, answer_tokens=sampled.answer_tokens)

    def after_end_string(self, sampled: Sequence[int], rest: str) -> str:
        """`rest` is what the template writes after a reply. Gives the part that the model has not written itself."""
        for end in self.end_strings:
            tail = self.tokenizer.decode(list(sampled[-len(end.encode()) - 1 :]))
            if end in tail and end in rest:
                return rest.partition(end)[2].removeprefix(tail.rpartition(end)[2])
        return rest

    def _applied(self, row: Row, **options: bool) -> str:
        if self.call_format and not self.call_format.is_native:
            row = row | {"prompt": spelt_out(row["prompt"], row.get("tools") or ()), "tools": None}
        arguments = self.arguments(row | {"tools": self.inputs.tools(row.get("tools"))}) | options
        if self.is_plain:
            return _plainly(row)
        messages = list(map(self.inputs.message, row["prompt"]))
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except Exception as error:  # templates are programs, and raise what they like
            raise InputError(f"the model's chat template rejects this prompt: {unescape(first_line(error))}") from None

    def _escaped(self, row: Row) -> Row:
        if self.chat_template == PREFORMATTED:
            return row
        escape, arguments = self.controls.escape, row.get("chat_template_kwargs") or {}
        try:
            return row | {
                "prompt": self.controls.escape_messages(row["prompt"]),
                "tools": escape(row.get("tools")),
                # Arguments such as `bos_token` tell the template which control token to write.
                "chat_template_kwargs": {
                    name: value if name.endswith("_token") else escape(value, "system")
                    for name, value in arguments.items()
                },
            }
        except RecursionError:
            raise InputError("the prompt's tools or messages are nested too deeply.") from None

    def encode_response(self, row: Row, message: Message, ends: Container[int]) -> list[int]:
        """The ids with which the model would answer the row with this message, up to one of the `ends`."""
        if started_turn(row):
            raise InputError(f"{CONTINUE}: a response from the data cannot be learnt after a started turn.")
        before, text, closing = self.render(row), content_text(message["content"]), [self.tokenizer.eos_token_id]
        if not isinstance(row["prompt"], str):
            after = self._closed(row, message)
            text = _reply_text(before, after, self._escaped(row | {"prompt": [message]})["prompt"][0])
            # Some templates end a turn only by opening the next.
            following = {"role": "tool" if "tool_calls" in message else "user", "content": "?"}
            with suppress(InputError):
                later = self._closed(row, message, following).rpartition(after[-8:])[2]
                closing += [token for token in self.tokenize(later)[:1] if token in ends]
            closing += [token for token in self.tokenize(after)[-_CLOSING_TOKENS:] if token in ends]
        context, joined = (
            self.tokenize(before),
            self.tokenize(before + text),
        )  # alone, some tokenizers would add a space
        ids = joined[len(context) :] if joined[: len(context)] == context else self.tokenize(text)
        end = next((at + 1 for at, token in enumerate(ids) if token in ends), None)
        return ids[:end] if end else ids + [token for token in closing[-1:] if token is not None]

    def _closed(self, row: Row, *added: Message) -> str:
        """The conversation with these messages, and without the opening of another reply."""
        keys = dict(row.get("chat_template_kwargs") or {}) | dict.fromkeys(
            {"add_generation_prompt"} & self._words, False
        )
        text = self.render(row | {"prompt": [*row["prompt"], *added], "chat_template_kwargs": keys})
        return text.removesuffix("\n\nAssistant:") if self.is_plain else text

    def arguments(self, row: Row) -> dict[str, Any]:
        """The keywords of `apply_chat_template` for this row. One that the template never reads is refused."""
        given = {k: v for k, v in (row.get("chat_template_kwargs") or {}).items() if k not in self.unused_switches(row)}
        given.pop(CONTINUE, None)
        if row.get("tools"):
            given["tools"] = row["tools"]
        for name in given.keys() - self._words:
            raise InputError(
                f"the chat template makes no use of '{name}'. Leave it out, rename its column with `columns`, or "
                "give a `chat_template` that reads it."
            )
        return {"add_generation_prompt": True, "chat_template": self.chat_template} | given

    def unused_switches(self, row: Row) -> list[str]:
        """Those that turn off what this template does not have."""
        given = row.get("chat_template_kwargs") or {}
        return [k for k, v in given.items() if v is False and k not in self._words and k != CONTINUE]

    @property
    def is_plain(self) -> bool:
        """Whether there is no chat template, so that conversations are written out as plain text."""
        return not (self.chat_template or self.tokenizer.chat_template)

    def encode(self, row: Row) -> tuple[int, ...]:
        if row.get("images") and not self.takes_images:
            raise InputError("the prompt has images, but this model reads only text. Use a vision-language model.")
        tokens: list[int] = row["input_ids"] if row["prompt"] == "" else self._tokenised(row)
        if not tokens:
            raise InputError("the prompt has no tokens.")
        if self.vocab_size and max(tokens) >= self.vocab_size:
            raise InputError(f"the model has no embedding for token {max(tokens)}. Is this its own tokenizer?")
        return tuple(tokens)

    def tokenize(self, text: str) -> list[int]:
        """The ids of escaped text, such as `render` gives or any part of that."""
        if broken := _HALF_CHARACTER.search(text):
            raise InputError(f"the prompt holds half of a character, {broken[0]!a}. It was probably cut short.")
        return self.controls.encode(text)

    def media(self, row: Row, length: int) -> Media | None:
        return None

    def _tokenised(self, row: Row) -> list[int]:
        tokens = self.tokenize(self.render(row))
        # A chat template writes its own start token, if its model wants one.
        if (isinstance(row["prompt"], str) or self.is_plain) and tokens[: len(self._start)] != self._start:
            return self._start + tokens
        return tokens

    @cached_property
    def _words(self) -> set[str]:
        source = self.chat_template or self.tokenizer.chat_template or "tools"
        return set(re.findall(r"\w+", str(source)))

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts after a text, such as an end token, a prompt must not have."""
        return added_special_ids(self.tokenizer)[0]


def added_special_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that `add_special_tokens=True` puts before a text, and those that it puts after."""
    bare, full = (tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
    starts = (at for at in range(len(full)) if full[at : at + len(bare)] == bare)
    return next(((full[:at], full[at + len(bare) :]) for at in starts), ([], []))


def load_chat_template(setting: str | None) -> str | None:
    """The text of the setting `chat_template`, which may name a file."""
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    if not Path(setting).is_absolute():
        raise InputError(f"chat_template must be Jinja text or a file of it, not {short_repr(setting)}.")
    if not (text := read_text(Path(setting))).strip():
        raise InputError(f"chat_template: {setting} is empty.")
    return text


def _reply_text(before: str, after: str, message: Message) -> str:
    """Some templates open a reply in a way of their own, and some leave its reasoning out."""
    said, written = content_text(message["content"]), after[len(before) :] if after.startswith(before) else None
    is_thinking = before.rstrip().endswith(_THOUGHT)
    if calls := message.get("tool_calls"):
        if written is None and is_thinking:
            written = after.removeprefix(before.rstrip().removesuffix(_THOUGHT)).lstrip().removeprefix(_THOUGHT)
        if written is None or not all(str(call.get("function", call).get("name")) in written for call in calls):
            raise InputError("the chat template does not write this tool call as the model would have to.")
    elif written is None or said.strip() not in written or _END_OF_THOUGHT in said:
        thought = message.get("reasoning_content") or message.get("thinking")
        written = f"{_THOUGHT}\n{thought}\n{_END_OF_THOUGHT}\n\n{said}" if thought and is_thinking else said
        written = written.lstrip().removeprefix(_THOUGHT).lstrip() if is_thinking else written
    return f"{_END_OF_THOUGHT}\n\n{written}" if is_thinking and _END_OF_THOUGHT not in written else written


def _plainly(row: Row) -> str:
    turns = [f"Tools: {json.dumps(row['tools'], ensure_ascii=False)}"] if row.get("tools") else []
    for message in row["prompt"]:
        calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
        turns.append(f"{message['role'].capitalize()}: {content_text(message['content'])}{calls}")
    return "\n\n".join([*turns, "Assistant:"])
