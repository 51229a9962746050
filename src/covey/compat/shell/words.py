"""Cutting a script into commands and words."""

import re
from collections.abc import Iterator

from covey.errors import InputError

UNRESOLVED = "\0"  # in a value, stands for what only a shell could work out
APART = "\1"  # between the words that an expansion gives
EXPANSION = r"""\$\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}|\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*+\)|`[^`]*`|\$\w+|\$[@*#?]"""
_QUOTED = rf"""'[^']*'|\$'(?:[^'\\]|\\.)*+'|"(?:{EXPANSION}|[^"\\]|\\.)*+\""""
PIECE = rf"""{_QUOTED}|\\[ \t]*\n|\\.|{EXPANSION}|[^\s'"\\;&|()<>$`]+|\$"""
_TOKEN = re.compile(
    rf"""(?P<gap>[^\S\n]+|\\(?:[ \t]+\#[^\n]*|[ \t]*)\n|\#[^\n]*)|(?P<redirection>\d*(?:[<>]+&[\d-]+|&?[<>]+))"""
    rf"""|(?P<end>&&|\|\||;;|[\n;&|()])|(?P<word>(?:{PIECE})++)""",
    re.DOTALL,
)
_DOCUMENT = re.compile(r"""<<-?[ \t]*(['"]?)(\w+)\1([^\n]*)\n.*?^[ \t]*\2$""", re.DOTALL | re.MULTILINE)


def without_documents(text: str) -> str:
    """What a here-document holds is no command, and may have any quotes."""
    return _DOCUMENT.sub(r"\3", text.replace("\r\n", "\n"))


def lines(text: str) -> Iterator[tuple[list[str], str]]:
    """The words of each command, still quoted, and what ends it. An array's become one word."""
    words, at, is_target, in_array = list[str](), 0, False, False
    while at < len(text):
        if (token := _TOKEN.match(text, at)) is None:
            raise InputError(f"line {text.count(chr(10), 0, at) + 1} opens a quotation that is never closed.")
        at = token.end()
        if token["word"] and in_array:
            words[-1] += token["word"] + APART
        elif token["word"]:
            words, is_target = words + [token["word"]] * (not is_target), False
        elif token["redirection"]:
            is_target = "&" not in token["redirection"][1:]
        elif token["end"] == "(" and words and words[-1].endswith("="):
            in_array = True
        elif token["end"] and in_array:
            in_array = token["end"] != ")"
        elif token["end"]:
            yield words, token["end"]
            words = []
    yield words, "\n"
