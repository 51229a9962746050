"""Builds the grammar of a tool call that `tool_choice` demands, in the format of the model's chat template.

It is written in the part of Lark that both llguidance and vLLM's default backend, XGrammar, read.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from covey.chat.call_syntax import NAME, Inline, Layout, Named, Tagged, Whole
from covey.chat.control_tokens import any_of
from covey.chat.template import Template
from covey.engines.base import ForcedCall
from covey.engines.grammar import SPACING, check_depth
from covey.errors import InputError, first_line, short_repr

Schema = dict[str, Any]

_WORD = re.compile(r"[\w.\-/$@+]+")  # what can be read back as a name outside JSON
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *_DEFINITIONS}
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", *_ANNOTATIONS}
_STRING_KEYS = {"type", "minLength", "maxLength", "pattern", "format", "nullable", *_ANNOTATIONS}
_PYTHON_CONSTANTS = {"boolean": ("True", "False"), "null": ("None",)}


def build_forced_call(template: Template, tools: Sequence[Schema], choice: str, one_call: bool) -> ForcedCall | None:
    """Builds what `choice` demands: nothing for `auto` and `none`, any calls for `required`, one for `=name`."""
    if template.call_format is None or choice in ("auto", "none"):
        return None
    name = choice.partition("=")[2] or None
    functions = [tool["function"] for tool in tools if name in (None, tool["function"]["name"])]
    writer = _GrammarWriter(template, template.call_format.layout)
    try:
        opening, grammar = writer.write(functions, is_named=bool(name), is_single=one_call or bool(name))
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:  # a client wrote the schemas
        raise InputError(
            f"tool_choice cannot hold a call to its schema: {first_line(error)}. Change that, or use `auto`."
        ) from None
    return ForcedCall(opening, grammar)


class _GrammarWriter:
    """Writes one grammar. Its methods return Lark expressions, and take the template's markup as escaped text."""

    def __init__(self, template: Template, layout: Layout) -> None:
        self._template, self._layout = template, layout
        self._rules: list[str] = []
        added = template.tokenizer.added_tokens_decoder
        self._tokens = {token.content: number for number, token in added.items() if len(token.content.strip()) > 1}
        markup = str(layout).replace("\\", "")
        self._tags = any_of(tag for tag in self._tokens if tag in markup and not tag.isalnum())

    def write(self, functions: Sequence[Schema], is_named: bool, is_single: bool) -> tuple[str, str]:
        """Returns the text with which every such reply begins, and the grammar of the rest."""
        layout, body = self._layout, self._layout.body
        header = (body.before_name if isinstance(body, Whole) else "") + NAME + body.after_name
        first = layout.lead + layout.marker + layout.begin + header
        opening = first if is_named else first.partition(NAME)[0]
        # A tagged call's last argument is followed by the white space that the closing begins with.
        padding = _trailing_space(body.after_name) if isinstance(body, Tagged) else ""
        calls = [(self._name(each["name"]), self._rule(self._arguments(each))) for each in functions]

        def any_call(start: str) -> str:
            return _either(f"{self._markup(start, name)} {arguments}" for name, arguments in calls)

        rules = [any_call(first.removeprefix(opening))]
        if layout.between and not is_single:
            rules.append(any_call(layout.between.removeprefix(padding) + header) + "*")
        rules.append(self._markup(layout.closing.removeprefix(padding)))
        grammar = "\n".join([f"start: {' '.join(rules)}", *self._rules])
        # vLLM takes a grammar with `::=` anywhere for EBNF. Here it can only be inside a JSON string.
        return opening.replace(NAME, self._template.controls.escape(calls[0][0])), grammar.replace("::=", "::\\u003d")

    def _name(self, name: str) -> str:
        if isinstance(self._layout.body, Whole):
            return json.dumps(name, ensure_ascii=False)[1:-1]
        return _check_name(name)

    def _arguments(self, function: Schema) -> str:
        body = self._layout.body
        schema: Schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        check_depth(schema)
        if schema["type"] != "object":
            raise ValueError(f"the parameters of {short_repr(function['name'])} are not of type object")
        if "properties" in schema and set(schema.get("required", ())) <= schema["properties"].keys():
            schema = {"additionalProperties": False} | schema  # as OpenAI's strict mode has it
        if isinstance(body, Named):
            return self._json(schema)
        if isinstance(body, Whole):
            return f"{_literal(' ' if body.after_name.count(' ') else '')} {self._json(schema)} {_literal('}')}"
        if unknown := schema.keys() - _OBJECT_KEYS:
            raise ValueError(f"this model writes arguments one by one, so they cannot have `{min(unknown)}`")
        if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
            raise ValueError("this model writes arguments one by one, so each `$ref` must point into `$defs`")
        required, definitions = schema.get("required", ()), {key: schema[key] for key in _DEFINITIONS if key in schema}
        others = schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        pairs = [
            (self._rule(self._pair(body, _check_name(key), value, definitions)), key in required)
            for key, value in properties.items()
            if value is not False
        ]
        if isinstance(body, Tagged):
            return " ".join(pair if is_required else f"{pair}?" for pair, is_required in pairs) or '""'
        return f"{self._comma_separated(pairs)} {self._markup(body.close)}"

    def _comma_separated(self, pairs: list[tuple[str, bool]]) -> str:
        """Matches the pairs in their order, with commas between those that are present."""
        comma = _either(map(_literal, (",", ", ")))
        first = later = '""'  # the rest of them: if none has been written yet, and if one has
        for pair, is_required in reversed(pairs):
            first = self._rule(f"{pair} {later}" if is_required else f"{pair} {later} | {first}")
            later = self._rule(f"({comma} {pair}){'' if is_required else '?'} {later}")
        return first

    def _pair(self, body: Tagged | Inline, key: str, schema: Any, definitions: Schema) -> str:
        options = []
        if isinstance(body, Inline) and not body.quote:  # strings are quoted as in JSON
            whole = {"allOf": [schema]} if isinstance(schema, bool) else schema
            values = [self._json(whole | definitions)]
            for each in _alternatives(schema, definitions):
                if each.keys() <= {"type", *_ANNOTATIONS}:
                    values += map(_literal, _PYTHON_CONSTANTS.get(each.get("type", ""), ()))
            return f"{_literal(key + body.equals)} {_either(values)}"
        if isinstance(body, Inline):
            start, space = NAME + body.equals, ""
            strings, others = (start + body.quote, body.quote), (start, "")
        else:
            start, space = body.before_key + NAME, _trailing_space(body.after_name)
            strings = start + body.before_string, body.after_value
            others = start + body.before_other, body.after_value
        for each in _alternatives(schema, definitions):
            if _is_never_a_string(each, definitions):
                value = self._json(each | definitions)
                options.append(f"{self._markup(others[0], key)} {value} {self._markup(others[1] + space)}")
            else:
                options.append(f"{self._markup(strings[0], key)} {self._string(key, each, strings[1], space)}")
        return " | ".join(options)

    def _string(self, key: str, schema: Schema, closing: str, space: str) -> str:
        """Matches unquoted text, and the markup that ends it."""
        tag, is_bounded = closing.strip(), bool(schema.keys() & {"minLength", "maxLength"})
        if "const" in schema:
            text = _escape(schema["const"])
        elif unknown := schema.keys() - _STRING_KEYS or (is_bounded and schema.keys() & {"pattern"}):
            raise ValueError(
                f"this model writes strings unquoted, so {short_repr(key)} cannot have `{min(unknown)}` here"
            )
        elif "pattern" in schema:
            text = _regex_containing(schema["pattern"], _regex_without(tag))
        elif is_bounded:
            most = schema.get("maxLength")
            text = f"[^{_escape(tag[0])}]{{{int(schema.get('minLength', 0))},{'' if most is None else int(most)}}}"
        else:
            text = _regex_without(tag)
        # llguidance's lexer never backtracks, so plain text after the string must be in the same terminal.
        plain = self._tags.split(closing + space)[0]
        terminal = f"/{text}{_escape(plain)}/" if text or plain else ""
        return f"{terminal} {self._markup((closing + space).removeprefix(plain))}"

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': SPACING})}")

    def _markup(self, text: str, name: str = "") -> str:
        """Matches the template's text, whose tags are tokens, with `name` as plain text in place of `NAME`."""
        pieces = self._tags.split(text)
        parts = [
            f"<[{self._tokens[piece]}]>" if at % 2 else _literal(piece.replace(NAME, name))
            for at, piece in enumerate(pieces)
            if piece
        ]
        return " ".join(parts) or '""'

    def _rule(self, expression: str) -> str:
        self._rules.append(f"r{len(self._rules)}: {expression}")
        return f"r{len(self._rules) - 1}"


def _alternatives(schema: Any, definitions: Schema) -> Iterator[Schema]:
    """Splits a schema into those of which a value must fit one, so that strings stand apart from other values."""
    schema = {} if schema is True else {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    if schema.keys() == {"$ref"}:
        _, section, name = schema["$ref"].split("/", 2)
        yield from _alternatives(definitions[section][name], definitions)
    elif schema.keys() == {"anyOf"} or (schema.keys() == {"allOf"} and len(schema["allOf"]) == 1):
        for each in schema.get("anyOf") or schema["allOf"]:
            yield from _alternatives(each, definitions)
    elif "enum" in schema:
        yield from ({"const": value} for value in schema["enum"])
    elif isinstance(schema.get("type"), list):
        for kind in schema["type"]:
            yield {k: v for k, v in schema.items() if kind != "string" or k in _STRING_KEYS} | {"type": kind}
    else:
        yield schema


def _is_never_a_string(schema: Schema, definitions: Schema) -> bool:
    if "const" in schema:
        return not isinstance(schema["const"], str)
    if "type" not in schema and (members := schema.get("oneOf") or schema.get("allOf")):
        return all(_is_never_a_string(each, definitions) for one in members for each in _alternatives(one, definitions))
    return bool(schema.get("type", "object" if "properties" in schema else "string") != "string")


def _regex_without(tag: str) -> str:
    """Builds a regex of the texts that do not hold the tag, whose first character does not recur in it."""
    first, prefixes = _escape(tag[0]), [_escape(tag[:end]) for end in range(1, len(tag))]
    if not prefixes:
        return f"[^{first}]*"
    begun = f"({'|'.join(prefixes)})*"
    broken = "|".join(f"{prefix}[^{first}{_escape(next_)}]" for prefix, next_ in zip(prefixes, tag[1:], strict=True))
    return f"([^{first}]|{begun}({broken}))*{begun}"


def _regex_containing(pattern: str, anything: str) -> str:
    """Builds a regex of whole texts for a schema's `pattern`, which may match anywhere unless it is anchored."""
    core = re.sub(r"\\.|/", lambda found: "\\/" if found[0] == "/" else found[0], pattern)
    before, after = "" if core.startswith("^") else anything, "" if re.search(r"(?<!\\)\$$", core) else anything
    core = core.removeprefix("^") if after else core.removeprefix("^")[:-1]
    return f"{before}({core}){after}"


def _escape(text: str) -> str:
    """Escapes text for a regex."""
    return "".join(f"\\x{ord(each):02x}" if each.isascii() and not each.isalnum() else each for each in text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _check_name(name: str) -> str:
    if not _WORD.fullmatch(name):
        raise ValueError(f"this model writes names unquoted, so {short_repr(name)} could not be read back")
    return name


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
