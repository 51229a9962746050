"""Keeps the text of messages from being tokenised as control tokens, such as `<|im_end|>`.

A chat template joins its own markup and the messages into one string, in which a tokenizer cannot tell them apart.
So messages are *escaped* before they are rendered: a random marker goes inside each control token that they spell.
`ControlTokens.encode` drops the markers, and encodes those spellings as ordinary text.

transformers' `sanitize_control_tokens` cannot do this job. It gives no text to continue a conversation from, skips
the keys of tool arguments, escapes `<think>` too, and raises where the vocabulary has the token, as Unigram's does.
"""

import copy
import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any

from covey.errors import InputError

# Digits come through a template's `tojson`, `string`, `trim` and `upper` unchanged.
_MARKER = str(10**19 + secrets.randbelow(9 * 10**19))

_BRACKET = re.compile(r"[<>\[\]|\uff5c]")
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # how most families spell control tokens, flagged special or not
_FALLBACK_MARKUP = "<tool_call></tool_call><tool_response></tool_response>"  # written by covey.chat.calls

# Tags with which a model structures its own reply. None opens or ends a turn, and prompts name them on purpose.
_REPLY_TAG = re.compile(
    r"</?(\w+:)?(think|thinking|thought|reasoning|answer)>|\[/?think\]|<\|think\|>|<\|channel>|<channel\|>"
    r"|<\|(start|begin|end)_(of_)?(thinking|thought|solution|box)\|>|<\|(box|quad|object_ref)_(start|end)\|>",
    re.IGNORECASE,
)
_CALL_TAG = re.compile(r"tool.?(call|sep)|arg_(key|value)", re.IGNORECASE)
_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "thinking")
_CANNOT_ESCAPE = "a message spells a special token, and this tokenizer cannot encode that as plain text."


class ControlTokens:
    """The tokens that only a chat template may write: the tokenizer's special tokens, and added tokens that are markup.

    Other added tokens, such as runs of spaces or a user's new words, are ordinary vocabulary.
    """

    def __init__(self, tokenizer: Any, chat_template: str | None = None) -> None:
        self._tokenizer = tokenizer
        markup = f"{chat_template} {tokenizer.chat_template} {_FALLBACK_MARKUP}"
        added = tokenizer.added_tokens_decoder
        special = {token.content for token in added.values() if token.special} | set(tokenizer.all_special_tokens)
        self._spellings: dict[int, str] = {
            token_id: text
            for token_id, token in added.items()
            if len((text := token.content).strip()) > 1  # a tokenizer may use "\n" or "!" to end or pad a text
            and (text in special or _BARRED.fullmatch(text) or (text in markup and _BRACKET.search(text)))
        }
        spellings = set(self._spellings.values())
        self._ids = self._spellings.keys() - {tokenizer.unk_token_id}
        self._whole, self._starts = any_of(spellings), _first_characters(spellings)
        self._prefixes = {text[:end] for text in spellings if not text[0].isalnum() for end in range(1, len(text))}
        self._initial = any_of({text[0] for text in spellings})
        self._longest = max(map(len, spellings), default=0)
        reply_tags = set(filter(_REPLY_TAG.fullmatch, spellings))
        # A decoded reply shows call tags that are not special, so there they stand for the tokens that were sampled.
        call_tags = set(filter(_CALL_TAG.search, spellings - special))
        self._kept = {"user": any_of(reply_tags)}
        self._kept |= dict.fromkeys(("system", "developer", "assistant"), any_of(reply_tags | call_tags))

    def escape(self, value: Any, role: str | None = None) -> Any:
        """Escapes a string, or those in nested lists and mappings, except the reply tags that `role` may use."""
        if isinstance(value, str):
            return self._escape_text(value, role) if self._initial.search(value) else value
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each, role) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(each, role) for each in value]
        return value

    def escape_messages(self, messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Escapes a conversation. A user's message after the first reply is an observation, and keeps no tags."""
        escaped, has_replied = [], False
        for message in messages:
            role = None if has_replied and message["role"] == "user" else message["role"]
            escaped.append({k: self.escape(v, role if k in _TEXT_KEYS else None) for k, v in message.items()})
            if message["role"].isalpha():  # a tokenizer may have `user` itself as a special token
                escaped[-1]["role"] = message["role"]
            has_replied = has_replied or role == "assistant"
        return escaped

    def encode(self, escaped: str) -> list[int]:
        """Encodes escaped text, adding no start or end token. Most text needs only the stock tokenizer."""
        written = len(self._whole.findall(escaped))
        if not self.is_spelt_in(escaped):
            ids = _encode(self._tokenizer, unescape(escaped))
            if self._count(ids) <= written:  # else a normaliser has made one of look-alike characters
                return ids
        if self._tokenizer.is_fast:
            ids = _encode(self.escaping_tokenizer, escaped)
        else:
            first, *others = escaped.split(_MARKER)
            ids = _encode(self._tokenizer, first)
            for piece in others:
                ids += _encode_mid_text(lambda text: _encode(self._tokenizer, text), piece)
        if self._count(ids) > written:
            raise InputError(_CANNOT_ESCAPE)
        return ids

    def encode_continuation(self, escaped: str) -> list[int]:
        """Encodes escaped text that continues a message, so that no space is put before it."""
        return _encode_mid_text(self.encode, escaped)

    def decode(self, ids: Sequence[int]) -> str:
        """Decodes ids to escaped text, in which only the control tokens among the ids are left unescaped."""
        starts = [at for at, token in enumerate(ids) if at == 0 or token in self._spellings]
        pieces = []
        for start, end in pairwise([*starts, len(ids)]):
            # Without the token before it, some tokenizers would drop the text's leading space.
            control = self._spellings.get(ids[start], "")
            text = self._tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)
            pieces += [control, self.escape(text.removeprefix(control))]
        return "".join(pieces)

    def is_spelt_in(self, escaped: str) -> bool:
        """Whether the text would have other control tokens without its markers."""
        if _MARKER not in escaped:
            return False
        return list(map(unescape, self._whole.split(escaped))) != self._whole.split(unescape(escaped))

    @cached_property
    def escaping_tokenizer(self) -> Any:
        """A copy of the tokenizer that reads escaped text. Copying a large one takes a second or more."""
        if not self._tokenizer.is_fast:
            raise InputError(_CANNOT_ESCAPE)
        spec, spellings = json.loads(self._tokenizer.backend_tokenizer.to_str()), set(self._spellings.values())
        # Control tokens are matched in the raw text, where a marker breaks them. Then the normaliser drops the marker.
        for token in spec["added_tokens"]:
            token["normalized"] = token["normalized"] and token["content"] not in spellings
        drop = {"type": "Replace", "pattern": {"String": _MARKER}, "content": ""}
        spec["normalizer"] = _chain("normalizers", drop, spec["normalizer"])
        # The vocabulary could still assemble them, if it comes from sentencepiece.
        model = spec["model"]
        if model["type"] == "BPE":
            model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in spellings]
        else:
            cut = {"pattern": {"Regex": self._starts.pattern}, "behavior": "MergedWithPrevious", "invert": False}
            spec["pre_tokenizer"] = _chain("pretokenizers", spec["pre_tokenizer"], {"type": "Split", **cut})
        tokenizer = copy.copy(self._tokenizer)
        tokenizer._tokenizer = tokenizer.backend_tokenizer.from_str(json.dumps(spec))  # the property has no setter
        return tokenizer

    def _escape_text(self, text: str, role: str | None) -> str:
        pieces = self._kept[role].split(text) if role in self._kept else [text]
        pieces[::2] = [self._escape_end(self._starts.sub(rf"\g<0>{_MARKER}", piece)) for piece in pieces[::2]]
        return "".join(pieces)

    def _escape_end(self, text: str) -> str:
        """Breaks a token that is only begun. A template may trim the text and join it to the token's rest."""
        end = len(text.rstrip())
        for at in range(max(0, end - self._longest), end):
            if text[at:end] in self._prefixes:
                return text[:end] + _MARKER + text[end:]
        return text

    def _count(self, ids: list[int]) -> int:
        return sum(map(self._ids.__contains__, ids))


def unescape(escaped: str) -> str:
    """Removes the markers, which leaves the characters that the model reads."""
    return escaped.replace(_MARKER, "")


def cut_at(escaped: str, length: int) -> str:
    """Cuts escaped text after `length` characters, not counting its markers."""
    markers = accumulate(map(len, escaped.split(_MARKER)[:-1]))
    return escaped[: length + len(_MARKER) * sum(place < length for place in markers)]


def cut_at_stop(escaped: str, stop: Sequence[str], start: int = 0) -> str:
    """Cuts escaped text before the first stop string that begins at or after its character `start`."""
    plain = unescape(escaped)
    ends = [end for string in stop if (end := plain.find(string, start)) >= 0]
    return cut_at(escaped, min(ends)) if ends else escaped


def replace_last(escaped: str, old: str, new: str) -> str | None:
    """Replaces the last occurrence of the unescaped text `old` with the escaped text `new`. None if there is none."""
    if (start := unescape(escaped).rfind(old)) < 0:
        return None
    markers = list(accumulate(map(len, escaped.split(_MARKER)[:-1])))  # their places in the unescaped text
    start, end = (at + len(_MARKER) * sum(place <= at for place in markers) for at in (start, start + len(old)))
    return escaped[:start] + new + escaped[end:]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compiles a pattern that matches the longest of the texts, as a group, so that `split` keeps it."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each occurrence of the texts, even where they overlap."""
    groups = groupby(sorted(texts), key=lambda text: text[0])
    options = [f"{re.escape(first)}(?={'|'.join(re.escape(text[1:]) for text in group)})" for first, group in groups]
    return re.compile("|".join(options) or "(?!)")


def _chain(key: str, *steps: dict[str, Any] | None) -> dict[str, Any]:
    """Chains normalisers or pre-tokenizers, in the format of tokenizer.json."""
    return {"type": "Sequence", key: [step for step in steps if step]}


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _encode_mid_text(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Encodes the text after a line break, since sentencepiece puts a space before a text that stands alone."""
    line, after = encode("\n"), encode(f"\n{text}")
    return after[len(line) :] if after[: len(line)] == line else encode(text)
