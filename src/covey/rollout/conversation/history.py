"""Encodes messages so that the model's earlier replies keep their sampled ids, and are not tokenised again."""

import hashlib
import json
import secrets
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from covey.chat.control_tokens import unescape
from covey.chat.messages import content_text
from covey.chat.template import Template
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError
from covey.records import ImageInput, Media, Message, Row
from covey.rollout.conversation.images import message_images

_MOST_BYTES = 32 << 20  # of cached replies; the oldest are evicted first
_ENTRY_BYTES = 512  # what a cached reply takes besides its ids
_MARKER = f"mark{secrets.token_hex(8)}"
_REASONING_MARKER = f"mark{secrets.token_hex(8)}"
_REASONING = "reasoning_content"

Encoding = tuple[tuple[int, ...], Media | None]


@dataclass(frozen=True)
class EncodedPrompt:
    """A request's token ids, with what identifies it when its reply comes back in a later request."""

    tokens: tuple[int, ...]
    media: Media | None = None
    key: bytes = b""  # a hash of its messages, with their reasoning
    text_length: int = 0
    text_hash: bytes = b""


@dataclass(frozen=True, slots=True)
class _CachedReply:
    """A sampled reply, and the prompt that it followed."""

    tokens: Sequence[int]  # the prompt's, and then the reply's
    media: Media | None  # without its images, which are large, and which a request with this reply has too
    prompt_length: int  # in characters
    prompt_hash: bytes
    reasoning: str | None
    visible_key: bytes  # its key if it had no reasoning
    call_id: str | None  # of its first tool call

    @property
    def size(self) -> int:
        reasoning_bytes = sys.getsizeof(self.reasoning) + _ENTRY_BYTES if self.reasoning else 0
        return (44 if self.media else 4) * len(self.tokens) + _ENTRY_BYTES + reasoning_bytes


class TokenHistory:
    """A cache of sampled replies, keyed by a hash of the messages up to and including each.

    A request that holds a cached reply is encoded as that reply's ids, followed by the ids of the text after it.
    Unless `append_only`, that is done only while the chat template still renders the earlier messages unchanged.
    """

    def __init__(self, template: Template, vocabulary: Vocabulary, append_only: bool) -> None:
        self._template, self._vocabulary, self._append_only = template, vocabulary, append_only
        call_end = template.parser.call_end
        self._end_tokens = vocabulary.end_tokens | set(template.tokenize(call_end)[:1] if call_end else ())
        self._replies: OrderedDict[bytes, _CachedReply] = OrderedDict()
        self._reasoning_keys: dict[bytes, set[bytes]] = {}  # the keys of replies that have reasoning, by visible key
        self._bytes, self._lock = 0, threading.Lock()

    def restore_reasoning(self, row: Row) -> Row:
        """Puts the sampled reasoning back into replies that came without it, since most clients drop that field."""
        if not self._reasoning_keys:
            return row
        key, messages = _root_key(row), []
        for message in row["prompt"]:
            if _REASONING not in message and (reasoning := self._find_reasoning(_visible_key(key, message), message)):
                message = message | {_REASONING: reasoning}
            messages.append(message)
            key = _next_key(key, message)
        return row | {"prompt": messages}

    def render(self, row: Row) -> str:
        """Renders the conversation as escaped text."""
        return self._template.render(self._inline_reasoning(row))

    def encode(self, row: Row, text: str, known: Encoding | None = None) -> EncodedPrompt:
        """Encodes a row, rendered as `text`. If it holds no cached reply, `known` is its encoding, when given."""
        messages = row["prompt"]
        keys = list(accumulate(messages, _next_key, initial=_root_key(row)))
        extended = (self._extend_reply(row, text, at, keys[at + 1]) for at in reversed(range(len(messages))))
        tokens, media = next(filter(None, extended), None) or known or self._encode_whole(row, text)
        return EncodedPrompt(tokens, media, keys[-1], len(text), _hash(text))

    def remember(self, prompt: EncodedPrompt, tokens: tuple[int, ...], reply: Message) -> None:
        """Caches a reply. `tokens` are the prompt's ids and then the reply's."""
        key, visible_key = _next_key(prompt.key, reply), _visible_key(prompt.key, reply)
        ids = array("i", tokens)  # 4 bytes for an id, where a tuple takes up to 40
        reasoning = reply.get(_REASONING)
        media = prompt.media and replace(prompt.media, images=(), chat=None)
        cached = _CachedReply(ids, media, prompt.text_length, prompt.text_hash, reasoning, visible_key, _call_id(reply))
        with self._lock:
            self._evict(key)
            self._replies[key] = cached
            self._bytes += cached.size
            if key != visible_key:
                self._reasoning_keys.setdefault(visible_key, set()).add(key)
            while self._bytes > _MOST_BYTES:
                self._evict(next(iter(self._replies)))

    def _encode_whole(self, row: Row, text: str) -> Encoding:
        if images := message_images(row["prompt"]):
            tokens, media = self._template.encode_with_images(text, images)
            return tuple(tokens), media
        return self._template.encode(self._inline_reasoning(row)), None

    def _extend_reply(self, row: Row, text: str, at: int, key: bytes) -> Encoding | None:
        """The cached ids up to message `at`, and then those of the text after it. None if they cannot be reused."""
        template, cached = self._template, self._replies.get(key)
        if cached is None or not (self._append_only or _hash(text[: cached.prompt_length]) == cached.prompt_hash):
            return None
        rest, shows_reasoning = self._render_after(row, at, has_reasoning=cached.reasoning is not None)
        if rest is None:
            return None
        shown = text[cached.prompt_length : len(text) - len(rest)]
        if not cached.reasoning:  # some templates write an empty block in place of any reasoning
            shows_reasoning |= cached.reasoning is None or template.parser.format.closing_tag in shown
        is_shown = text.endswith(rest) and shows_reasoning and _squash(row["prompt"][at]["content"]) in _squash(shown)
        if not (self._append_only or is_shown):
            return None
        rest, images = template.after_end_string(cached.tokens, rest), message_images(row["prompt"][at + 1 :])
        ids, added = template.encode_with_images(rest, images) if images else (template.tokenize(rest), None)
        if template.vocab_size and max(ids, default=0) >= template.vocab_size:
            return None  # so that the template's `encode` refuses it
        repeats_end = ids[:1] == [cached.tokens[-1]] and ids[0] in self._end_tokens
        has_other_end = cached.tokens[-1] in self._vocabulary.end_tokens and not repeats_end
        if has_other_end and template.parser.format.has_channels and not self._append_only:
            return None  # gpt-oss ends an answer with <|return|>, which its template never shows it again
        start = len(cached.tokens) - repeats_end
        media = _join_media(cached.tokens[:start], cached.media, added, message_images(row["prompt"]))
        return (*cached.tokens[:start], *ids), media

    def _render_after(self, row: Row, at: int, has_reasoning: bool) -> tuple[str | None, bool]:
        """Finds, with markers, what the template writes after message `at`, and whether it shows its reasoning."""
        messages, calls = list(row["prompt"]), row["prompt"][at].get("tool_calls")
        if has_calls := bool(calls and self._template.call_format and self._template.call_format.is_native):
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"key": _MARKER}}}
            messages[at] = messages[at] | {"tool_calls": [*calls[:-1], last]}
        else:
            messages[at] = {"role": "assistant", "content": _MARKER}
        if has_reasoning:
            messages[at] = messages[at] | {_REASONING: _REASONING_MARKER}
        try:
            before, found, rest = self.render(row | {"prompt": messages}).rpartition(_MARKER)
        except InputError:
            return None, False
        if not (found and has_calls):
            return rest if found else None, _REASONING_MARKER in before
        ends = [rest.find(self._vocabulary.decode([end], special=True)) for end in self._end_tokens]
        end = min((end for end in ends if end >= 0), default=None)
        return None if end is None else rest[end:], _REASONING_MARKER in before

    def _inline_reasoning(self, row: Row) -> Row:
        """Moves earlier turns' reasoning into their content, if the template has no key for it."""
        form = self._template.parser.format
        if not form.is_inline:
            return row
        messages = list(map(dict, row["prompt"]))
        for message in messages[:-1]:
            if message.get(_REASONING) and isinstance(message["content"], str):
                message["content"] = f"{form.opening}{message.pop(_REASONING)}{form.closing}{message['content']}"
        return row | {"prompt": messages}

    def _find_reasoning(self, visible_key: bytes, message: Message) -> str | None:
        """The reasoning of the cached reply that matches the message. A tool call's id decides between several."""
        with self._lock:
            keys = (visible_key, *self._reasoning_keys.get(visible_key, ()))
            replies = [self._replies[key] for key in keys if key in self._replies]
        replies = [each for each in replies if each.call_id == _call_id(message)] or replies
        return replies[0].reasoning if len(replies) == 1 else None

    def _evict(self, key: bytes) -> None:
        if (cached := self._replies.pop(key, None)) is None:
            return
        self._bytes -= cached.size
        if key != cached.visible_key:
            self._reasoning_keys[cached.visible_key].remove(key)
            if not self._reasoning_keys[cached.visible_key]:
                del self._reasoning_keys[cached.visible_key]


def _join_media(
    tokens: Sequence[int], earlier: Media | None, added: Media | None, images: tuple[ImageInput, ...]
) -> Media | None:
    """Returns the media of `tokens`, which have the `earlier`, and of the ids after them, which have the `added`."""
    if added is None:
        return earlier and replace(earlier, images=images)
    earlier = earlier or Media((), ())
    places = tuple(tuple(len(tokens) + at for at in each) for each in added.places)
    raw_tokens = (*earlier.raw_tokens, *tokens[earlier.length :], *added.raw_tokens)
    return Media(images, earlier.places + places, len(tokens) + added.length, raw_tokens)


def _root_key(row: Row) -> bytes:
    return _hash(json.dumps([row["tools"], row["chat_template_kwargs"]], default=str))


def _next_key(key: bytes, message: Message) -> bytes:
    """The key of the conversation `key` with this message added."""
    visible_key, reasoning = _visible_key(key, message), str(message.get(_REASONING) or "").strip()
    return _hash(visible_key.hex() + reasoning) if reasoning else visible_key


def _visible_key(key: bytes, message: Message) -> bytes:
    """Like `_next_key`, without the reasoning. Both ignore what a client may change: outer spaces and call ids."""
    is_reply = message["role"] == "assistant" and not message_images([message])
    content = content_text(message["content"]).strip() if is_reply else message["content"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return _hash(json.dumps([key.hex(), message["role"], content, calls], sort_keys=True, default=str))


def _call_id(message: Message) -> str | None:
    return next((call.get("id") for call in message.get("tool_calls", ())), None)


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _squash(content: object) -> str:
    """A message's text, unescaped and without whitespace, which templates may change."""
    return "".join(unescape(content_text(content)).split())
