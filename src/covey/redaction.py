"""Keeps the keys, tokens and passwords among a run's settings out of its files and off the terminal."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

HIDDEN = "(hidden)"
KeyPath = tuple[str | int, ...]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(api|access|auth|secret|private|bearer|session|hf|hub) ?(key|token)|secret|passw(or)?d|passphrase|credential"
    r"|cookie|\b(authorization|jwt|pwd)\b|^(auth|bearer|pass|pat|keys?|tokens?)$"
)
# These also name columns and a tokenizer's tokens, so it depends on the value.
_DOUBTFUL_NAME = re.compile(r"\b(key|token)s?\b|\b(auth|headers|pass|pat)$")
_PLAIN_VALUE = re.compile(r"[A-Za-z][a-z_ ]{0,23}|[a-z]+/[a-z-]+|.{0,3}|\d{1,7}|.*[<>\[\]].*", re.DOTALL)
_POINTER = re.compile(r"\b(env|file|path|name|column)$")  # says where a secret is
_NUMERIC_SECRET = re.compile(r"password|passwd|api ?key")
_DATA_KEYS = ("columns", "when", "properties")  # their keys name columns, or the fields of a JSON schema
_PROSE_KEYS = ("system", "chat template", "template args", "rubric", "pattern", "regex", "stop")  # read by a model

_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_URL = re.compile(r"\b[a-zA-Z][\w+.-]{0,30}://\S+")
_QUERY_VALUE = re.compile(r"(?<=[?&#])([^=&#]+=)([^&#]+)")
_RANDOM = r"(?=[\w:+=-]{0,200}\d)(?=[\w:+=-]{0,200}[A-Za-z])(?=[\w:+=-]{0,200}?[A-Za-z0-9]{20})[\w:+=-]+"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_RANDOM_SEGMENT = re.compile(rf"(?<=[^/]/)()({_RANDOM}|{_UUID})(?=[/?#]|$)", re.ASCII)
_IN_TEXT = re.compile(
    r"(\b(?:Bearer|Basic) (?=\S{6})(?=\S*[\d=])"  # the value of a header
    r"|(?i:(?:api[-_]?key|token|secret|password|pwd)=|--(?:api[-_]?key|token|password) ))([^\s;&]+)"
    r"|\b()((?:sk|pk|rk|xai|xox[a-z]|glpat)-[\w-]{16,}|(?:hf|gsk|gh[a-z]|github_pat)_\w{16,}|(?:AKIA|AIza)[\w-]{16,}"
    r"|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
)

_registered: list[str] = []  # longest first, since one may hold another


class _FlagValue(int):
    """The index of a command's argument that follows a flag, such as `--password`, which then counts as its key."""

    flag: str


def _indexed(items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    for at, item in enumerate(items):
        if at and _is_flag(items[at - 1]) and not _is_flag(item):
            at = _FlagValue(at)
            at.flag = items[at - 1]
        yield at, item


def _is_flag(item: Any) -> bool:
    return isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) is not None


def redacted(settings: Any, path: KeyPath = ()) -> Any:
    """Copies plain settings without their secrets, which are recognised by their key's name or their own form."""
    if isinstance(settings, Mapping):
        return {key: redacted(item, (*path, key)) for key, item in settings.items()}
    if isinstance(settings, list | tuple):
        return [redacted(item, (*path, index)) for index, item in _indexed(settings)]
    return _redact(path, settings)[0]


def redacted_flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Does as `redacted` does, for settings under dotted keys."""
    return {key: redacted(value, tuple(key.split("."))) for key, value in settings.items()}


def leaves(settings: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields every value in nested settings, with the keys and indices that lead to it."""
    if isinstance(settings, dict | list | tuple):
        for key, item in settings.items() if isinstance(settings, dict) else _indexed(settings):
            yield from leaves(item, (*path, key))
    else:
        yield path, settings


def secret_settings(settings: Any) -> list[tuple[KeyPath, Any]]:
    """Returns the place and value of each setting that `redacted` changes."""
    return [(path, value) for path, value in leaves(settings) if _redact(path, value)[1]]


def register_secrets(settings: Any) -> None:
    """Makes `scrubbed` hide the secrets of these settings from now on."""
    found = {part for path, value in leaves(settings) for part in _redact(path, value)[1]}
    found |= set(map(unquote, found))
    # A word or a number, such as a guessing game's `secret`, also turns up in text that has nothing to do with it.
    distinct = {part for part in found if len(part) >= 6 and not (_PLAIN_VALUE.fullmatch(part) or part.isdigit())}
    _registered[:] = sorted({*_registered, *distinct} - {HIDDEN}, key=len, reverse=True)


def scrubbed(value: Any) -> Any:
    """Hides the registered secrets in text, or in plain data that holds text. An error message may quote one."""
    if not _registered:
        return value
    if isinstance(value, dict):
        return {key: scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(scrubbed, value))
    if isinstance(value, str):
        for secret in _registered:
            value = value.replace(secret, HIDDEN)
    return value


def scrub_causes(error: BaseException | None) -> None:
    """Takes the registered secrets out of the messages that an error's traceback would show."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(scrubbed(list(error.args)))
        error = error.__cause__ or error.__context__


def _redact(path: KeyPath, value: Any) -> tuple[Any, list[str]]:
    """Returns one value as it may be shown, and the secrets that were taken out of it."""
    keys = (key.flag if isinstance(key, _FlagValue) else key for key in path)
    names = [" ".join(_WORD.findall(key)).lower() for key in keys if isinstance(key, str)]
    if any(name in _PROSE_KEYS for name in names):
        return value, []
    if any(name in _DATA_KEYS for name in names[:-1]):
        names = []
    if type(value) is int and names and _NUMERIC_SECRET.search(names[-1]):
        return HIDDEN, [str(value)]
    if not isinstance(value, str) or not value:
        return value, []
    names = [name for name in names if not _POINTER.search(name)]
    is_named = any(map(_SECRET_NAME.search, names))
    is_named |= any(map(_DOUBTFUL_NAME.search, names)) and not _PLAIN_VALUE.fullmatch(value)
    if is_named or re.fullmatch(_RANDOM, value, re.ASCII):
        return HIDDEN, [value, value.split(" ")[-1]]  # the second is for `Bearer KEY`
    found: list[str] = []

    def hide(match: re.Match[str]) -> str:
        kept, secret = (group for group in match.groups() if group is not None)
        found.append(secret)
        return kept + HIDDEN

    def hide_in_url(match: re.Match[str]) -> str:
        for login in _LOGIN.findall(match[0]):
            found.extend([login, login[:-1].rpartition(":")[2]])
        return _RANDOM_SEGMENT.sub(hide, _QUERY_VALUE.sub(hide, _LOGIN.sub("", match[0])))

    shown = _IN_TEXT.sub(hide, _URL.sub(hide_in_url, value))
    return (shown, found) if shown != value else (value, [])
