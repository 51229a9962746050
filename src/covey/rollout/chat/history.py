"""From messages to ids, with the model's earlier replies as it sampled them and not as their text would be encoded."""

import hashlib
import json
import secrets
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from covey.control_tokens import unescape
from covey.data.messages import text_of
from covey.data.template import Template
from covey.engines.draft import Vocabulary
from covey.errors import InputError
from covey.records import Message, Row

_MOST_BYTES = 32 << 20  # of remembered replies; the oldest go first
_ENTRY_BYTES = 512  # what a remembered reply takes besides its ids
_MARK = f"mark{secrets.token_hex(8)}"


@dataclass(frozen=True)
class Context:
    tokens: tuple[int, ...]
    key: bytes  # of its messages
    length: int  # of its text
    text: bytes  # a digest


@dataclass(frozen=True)
class _Known:
    """A remembered reply: the ids up to its end, and the length and digest of the text before it."""

    tokens: Sequence[int]
    length: int
    text: bytes


class History:
    """With `appends` false, a conversation is continued only while the template shows its past unchanged."""

    def __init__(self, template: Template, vocabulary: Vocabulary, appends: bool) -> None:
        self._template, self._vocabulary, self._appends = template, vocabulary, appends
        self._known: OrderedDict[bytes, _Known] = OrderedDict()  # by the messages up to a reply
        self._held, self._lock = 0, threading.Lock()

    def context(self, row: Row, text: str, opening: tuple[int, ...] | None = None) -> Context:
        """`text` is the row rendered. `opening` stands in for its encoding if no reply is known."""
        messages, start = row["prompt"], _digest(json.dumps([row["tools"], row["chat_template_kwargs"]], default=str))
        keys = list(accumulate(messages, _followed, initial=start))
        continued = (self._continued(row, text, at, keys[at + 1]) for at in reversed(range(len(messages))))
        tokens = next(filter(None, continued), None) or opening or self._template.encode(row)
        return Context(tokens, keys[-1], len(text), _digest(text))

    def remember(self, context: Context, tokens: tuple[int, ...], reply: Message) -> None:
        """`tokens` are the context's and then the reply's."""
        with self._lock:
            if former := self._known.pop(key := _followed(context.key, reply), None):
                self._held -= _size(former)
            # An array takes 4 bytes for an id, and a tuple up to 40.
            self._known[key] = known = _Known(array("i", tokens), context.length, context.text)
            self._held += _size(known)
            while self._held > _MOST_BYTES:
                self._held -= _size(self._known.popitem(last=False)[1])

    def _continued(self, row: Row, text: str, at: int, key: bytes) -> tuple[int, ...] | None:
        known = self._known.get(key)
        if known is None or not (self._appends or _digest(text[: known.length]) == known.text):
            return None
        if (rest := self._after(row, at)) is None:
            return None
        shown = text[known.length : len(text) - len(rest)]
        if not (self._appends or (text.endswith(rest) and _bare(row["prompt"][at]["content"]) in _bare(shown))):
            return None
        ids = self._template.ids(rest)
        if self._template.embedded and max(ids, default=0) >= self._template.embedded:
            return None  # so that `encode` refuses it
        is_closed = ids[:1] == [known.tokens[-1]] and ids[0] in self._vocabulary.end_tokens
        return (*known.tokens, *ids[is_closed:])

    def _after(self, row: Row, at: int) -> str | None:
        """What the template writes after the reply at that place, found by putting a mark there."""
        messages, calls = list(row["prompt"]), row["prompt"][at].get("tool_calls")
        if has_calls := bool(calls and self._template.calls and self._template.calls.is_native):
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"key": _MARK}}}
            messages[at] = messages[at] | {"tool_calls": [*calls[:-1], last]}
        else:
            messages[at] = {"role": "assistant", "content": _MARK}
        try:
            _, found, rest = self._template.render(row | {"prompt": messages}).rpartition(_MARK)
        except InputError:
            return None
        if not has_calls:
            return rest if found else None
        ends = [rest.find(self._vocabulary.text([end], special=True)) for end in self._vocabulary.end_tokens]
        return rest[min(end for end in ends if end >= 0) :] if found and max(ends, default=-1) >= 0 else None


def _size(known: _Known) -> int:
    return 4 * len(known.tokens) + _ENTRY_BYTES


def _followed(key: bytes, message: Message) -> bytes:
    """A client may strip a reply, and give its calls other ids."""
    content = message["content"]
    said = text_of(content).strip() if message["role"] == "assistant" else content
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return _digest(json.dumps([key.hex(), message["role"], said, calls], sort_keys=True, default=str))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _bare(content: object) -> str:
    return "".join(unescape(text_of(content)).split())
