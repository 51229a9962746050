"""Encodes prompts that skip the chat template, so that the model's earlier completions in them keep their ids."""

import hashlib
import threading
from array import array
from collections.abc import Iterator, Sequence

from cachetools import LRUCache

from covey.chat.template import Template
from covey.engines.base import Sampling
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError
from covey.rollout.conversation.request import Turn

_MAX_BYTES = 32 << 20
_ENTRY_BYTES = 512  # what an entry takes besides its ids
_ANCHOR_TOKENS = 4  # of the prompt, which a completion is decoded after

_Key = tuple[int, bytes]  # a text's length and its hash


def completion_text(vocabulary: Vocabulary, prompt: Sequence[int], tokens: list[int], sampling: Sampling) -> str:
    """Returns the text that the tokens add to a prompt, with special tokens but no end token or stop string."""
    text = _decode_after(vocabulary, prompt, tokens[:-1] if tokens[-1] in vocabulary.stop_tokens(sampling) else tokens)
    return text[: min((text.index(stop) for stop in sampling.stop if stop in text), default=None)]


class RawHistory:
    """A cache of sampled ids, keyed by the text of a prompt and its completion.

    A prompt that starts with such a text is encoded as those ids, followed by the ids of the rest. It gets the end
    token or stop string only if it spells that too, unless `append_only`.
    """

    def __init__(self, template: Template, vocabulary: Vocabulary, append_only: bool) -> None:
        self._template, self._vocabulary, self._append_only = template, vocabulary, append_only
        self._ids = LRUCache[_Key, Sequence[int]](_MAX_BYTES, getsizeof=lambda ids: 4 * len(ids) + _ENTRY_BYTES)
        self._lock = threading.Lock()

    def encode(self, prompt: str | tuple[int, ...]) -> tuple[int, ...]:
        """Encodes a text, in which a special token's spelling is that token. Ids are only checked."""
        tokens = self._extend_cached(prompt) if isinstance(prompt, str) else prompt
        tokens = self._template.encode({"prompt": "", "input_ids": tokens} if tokens else {"prompt": prompt})
        if not set(self._vocabulary.banned).isdisjoint(tokens):
            raise InputError("the prompt has an image's placeholder, and no image. Send images to a chat API.")
        return tokens

    def remember(self, turn: Turn) -> None:
        """Caches the ids of a completion of a text, with and without what ended it."""
        if not isinstance(prompt := turn.request.raw_prompt, str):
            return
        vocabulary, context, tokens = self._vocabulary, turn.context, turn.completion.tokens
        returned = completion_text(vocabulary, context, tokens, turn.request.sampling)
        kept, text = list(tokens), _decode_after(vocabulary, context, tokens)
        entries = {text: tokens}
        if self._append_only:
            entries[returned] = tokens
        else:
            while not returned.startswith(text):
                kept.pop()
                text = _decode_after(vocabulary, context, kept)
            entries[text] = kept
        for text, ids in entries.items():
            if text:  # or the same prompt, sent again, would continue this completion
                (key,) = _prefix_keys(prompt + text, [len(prompt) + len(text)])
                with self._lock:
                    self._ids[key] = array("i", (*context, *ids))

    def _extend_cached(self, prompt: str) -> tuple[int, ...]:
        """Encodes the prompt from the longest cached text that it starts with. Empty if there is none."""
        with self._lock:
            lengths = sorted({length for length, _ in self._ids if length <= len(prompt)})
        keys = list(_prefix_keys(prompt, lengths))
        with self._lock:
            if (key := next((key for key in reversed(keys) if key in self._ids), None)) is None:
                return ()
            ids = self._ids[key]
        rest = prompt[key[0] :]
        return (*ids, *(self._template.controls.encode_continuation(rest) if rest else ()))


def _prefix_keys(text: str, lengths: list[int]) -> Iterator[_Key]:
    """Yields the key of each of the text's prefixes with these ascending lengths, reading the text once."""
    hasher = hashlib.blake2b(digest_size=16)
    for start, end in zip([0, *lengths], lengths, strict=False):
        hasher.update(text[start:end].encode())
        yield end, hasher.digest()


def _decode_after(vocabulary: Vocabulary, prompt: Sequence[int], tokens: list[int]) -> str:
    """Decodes tokens in the middle of a text, since some tokenizers drop a space at the start of one."""
    anchor = list(prompt[-_ANCHOR_TOKENS:])
    before, both = (vocabulary.decode(each, special=True) for each in (anchor, anchor + tokens))
    return both[len(before) :] if both.startswith(before) else vocabulary.decode(tokens, special=True)
