"""From messages to ids, with the model's earlier replies as it sampled them and not as their text would be encoded."""

import hashlib
import json
import secrets
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from covey.chat.control_tokens import unescape
from covey.chat.messages import content_text
from covey.chat.template import Template
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError
from covey.records import Message, Row

_MOST_BYTES = 32 << 20  # of remembered replies; the oldest go first
_ENTRY_BYTES = 512  # what a remembered reply takes besides its ids
_MARK = f"mark{secrets.token_hex(8)}"
_REASONING_MARK = f"mark{secrets.token_hex(8)}"
_REASONING = "reasoning_content"


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: tuple[int, ...]
    key: bytes  # of its messages, with their reasoning
    length: int  # of its text
    text: bytes  # a digest


@dataclass(frozen=True, slots=True)
class _Known:
    """A remembered reply: the ids up to its end, and the length and digest of the text before it."""

    tokens: Sequence[int]
    length: int
    text: bytes
    reasoning: str | None
    said: bytes  # its key, were it not for its reasoning
    call_id: str | None  # of its first tool call


class TokenHistory:
    """With `appends` false, a conversation is continued only while the template shows its past unchanged."""

    def __init__(self, template: Template, vocabulary: Vocabulary, appends: bool) -> None:
        self._template, self._vocabulary, self._appends = template, vocabulary, appends
        self._ends = vocabulary.end_tokens | set(
            template.tokenize(end)[:1] if (end := template.parser.call_end) else ()
        )
        self._known: OrderedDict[bytes, _Known] = OrderedDict()  # by the messages up to a reply
        self._reasoned: dict[bytes, set[bytes]] = {}  # the keys of the replies that have reasoning, by `said`
        self._held, self._lock = 0, threading.Lock()

    def restore_reasoning(self, row: Row) -> Row:
        """Gives each reply that has come back without its reasoning the one that it was sampled with.

        Most clients drop what OpenAI's API does not have. Whether the model reads it again is up to the template.
        """
        if not self._reasoned:
            return row
        key, messages = _first_key(row), []
        for message in row["prompt"]:
            if _REASONING not in message and (reasoning := self._reasoning_of(_said(key, message), message)):
                message = message | {_REASONING: reasoning}
            messages.append(message)
            key = _followed(key, message)
        return row | {"prompt": messages}

    def render(self, row: Row) -> str:
        """The conversation as escaped text."""
        return self._template.render(self._for_template(row))

    def encode(self, row: Row, text: str, opening: tuple[int, ...] | None = None) -> EncodedPrompt:
        """`text` is the row rendered. `opening` stands in for its encoding if no reply is known."""
        messages = row["prompt"]
        keys = list(accumulate(messages, _followed, initial=_first_key(row)))
        continued = (self._continued(row, text, at, keys[at + 1]) for at in reversed(range(len(messages))))
        tokens = next(filter(None, continued), None) or opening or self._template.encode(self._for_template(row))
        return EncodedPrompt(tokens, keys[-1], len(text), _digest(text))

    def remember(self, context: EncodedPrompt, tokens: tuple[int, ...], reply: Message) -> None:
        """`tokens` are the context's and then the reply's."""
        key, said = _followed(context.key, reply), _said(context.key, reply)
        # An array takes 4 bytes for an id, and a tuple up to 40.
        known = _Known(array("i", tokens), context.length, context.text, reply.get(_REASONING), said, _call_id(reply))
        with self._lock:
            self._forget(key)
            self._known[key] = known
            self._held += _size(known)
            if key != said:
                self._reasoned.setdefault(said, set()).add(key)
            while self._held > _MOST_BYTES:
                self._forget(next(iter(self._known)))

    def _continued(self, row: Row, text: str, at: int, key: bytes) -> tuple[int, ...] | None:
        known = self._known.get(key)
        if known is None or not (self._appends or _digest(text[: known.length]) == known.text):
            return None
        rest, shows_reasoning = self._after(row, at, has_reasoning=known.reasoning is not None)
        if rest is None:
            return None
        shown = text[known.length : len(text) - len(rest)]
        if not known.reasoning:  # some templates write an empty block in place of any reasoning
            shows_reasoning |= known.reasoning is None or self._template.parser.format.closing_tag in shown
        is_shown = text.endswith(rest) and shows_reasoning and _bare(row["prompt"][at]["content"]) in _bare(shown)
        if not (self._appends or is_shown):
            return None
        ids = self._template.tokenize(self._template.after_end_string(known.tokens, rest))
        if self._template.vocab_size and max(ids, default=0) >= self._template.vocab_size:
            return None  # so that `encode` refuses it
        is_closed = ids[:1] == [known.tokens[-1]] and ids[0] in self._ends
        has_other_end = known.tokens[-1] in self._vocabulary.end_tokens and not is_closed
        if has_other_end and self._template.parser.format.has_channels and not self._appends:
            return None  # gpt-oss ends an answer with <|return|>, which its template never shows it again
        return (*known.tokens, *ids[is_closed:])

    def _after(self, row: Row, at: int, has_reasoning: bool) -> tuple[str | None, bool]:
        """What the template writes after the reply at that place, and whether it shows that reply's reasoning.

        Both are found by putting marks there.
        """
        messages, calls = list(row["prompt"]), row["prompt"][at].get("tool_calls")
        if has_calls := bool(calls and self._template.call_format and self._template.call_format.is_native):
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"key": _MARK}}}
            messages[at] = messages[at] | {"tool_calls": [*calls[:-1], last]}
        else:
            messages[at] = {"role": "assistant", "content": _MARK}
        if has_reasoning:
            messages[at] = messages[at] | {_REASONING: _REASONING_MARK}
        try:
            before, found, rest = self.render(row | {"prompt": messages}).rpartition(_MARK)
        except InputError:
            return None, False
        if not (found and has_calls):
            return rest if found else None, _REASONING_MARK in before
        ends = [rest.find(self._vocabulary.decode([end], special=True)) for end in self._ends]
        end = min((end for end in ends if end >= 0), default=None)
        return None if end is None else rest[end:], _REASONING_MARK in before

    def _for_template(self, row: Row) -> Row:
        """A template with no key for reasoning expects it within the content of earlier turns."""
        form = self._template.parser.format
        if not form.is_inline:
            return row
        messages = list(row["prompt"])
        for at, message in enumerate(messages[:-1]):
            if message.get(_REASONING) and isinstance(message["content"], str):
                content = f"{form.opening}{message[_REASONING]}{form.closing}{message['content']}"
                messages[at] = {key: value for key, value in message.items() if key != _REASONING} | {
                    "content": content
                }
        return row | {"prompt": messages}

    def _reasoning_of(self, said: bytes, message: Message) -> str | None:
        """None if no reply said that, or if several did and the id of its call does not tell which this is."""
        with self._lock:
            replies = [self._known[key] for key in (said, *self._reasoned.get(said, ())) if key in self._known]
        replies = [each for each in replies if each.call_id == _call_id(message)] or replies
        return replies[0].reasoning if len(replies) == 1 else None

    def _forget(self, key: bytes) -> None:
        if (known := self._known.pop(key, None)) is None:
            return
        self._held -= _size(known)
        if key != known.said:
            self._reasoned[known.said].remove(key)
            if not self._reasoned[known.said]:
                del self._reasoned[known.said]


def _size(known: _Known) -> int:
    return (
        4 * len(known.tokens) + _ENTRY_BYTES + (sys.getsizeof(known.reasoning) + _ENTRY_BYTES if known.reasoning else 0)
    )


def _first_key(row: Row) -> bytes:
    return _digest(json.dumps([row["tools"], row["chat_template_kwargs"]], default=str))


def _followed(key: bytes, message: Message) -> bytes:
    """The key of a conversation that goes on with this message."""
    said, reasoning = _said(key, message), str(message.get(_REASONING) or "").strip()
    return _digest(said.hex() + reasoning) if reasoning else said


def _call_id(message: Message) -> str | None:
    return next((call.get("id") for call in message.get("tool_calls", ())), None)


def _said(key: bytes, message: Message) -> bytes:
    """Like `_followed`, but blind to the reasoning. A client may strip a reply, and give its calls other ids."""
    content = message["content"]
    said = content_text(content).strip() if message["role"] == "assistant" else content
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return _digest(json.dumps([key.hex(), message["role"], said, calls], sort_keys=True, default=str))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _bare(content: object) -> str:
    return "".join(unescape(content_text(content)).split())
