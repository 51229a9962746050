"""Converts messages and tools from the formats of datasets and of OpenAI's APIs to that of transformers."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from covey.chat.reasoning import REASONING_KEYS
from covey.errors import InputError, first_line, short_repr
from covey.records import Message

_DATASET_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_response", "observation", "observations", "tool_response"), "tool"),
}
_OPENAI_ROLES = {"developer": "system", "function": "tool"}
_STANDARD_ROLES = ("system", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call")
_ROLE_AND_CONTENT_KEYS = ("role", "from", "content", "value")
_TEXT_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=['"}\]])\s+(?=['"{\[])""")
_MAX_SYNTAX = 300_000  # characters outside quotes in a Python literal, whose parser takes 700 bytes for each


def parse_cell(cell: Any, column: str, kind: type = list) -> Any:
    """Parses a cell as a list or dict (`kind`). A table holds these as text: JSON, or Python as pandas writes it."""
    value = cell.tolist() if hasattr(cell, "tolist") else list(cell) if isinstance(cell, tuple) else cell
    for parse in (json.loads, _parse_python):
        if isinstance(value, str):
            try:
                value = parse(value)
            except InputError as error:
                raise InputError(f"`{column}` {error}") from None
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, kind):
        raise InputError(
            f"`{column}` must be a {kind.__name__}, or one as JSON text, not {short_repr(cell)}. If it means something "
            f"else, rename it with `columns: {{{column}: NAME}}`."
        )
    return value


def _parse_python(text: str) -> Any:
    """Parses a Python literal. Commas may be missing, as in the NumPy arrays that pandas and `datasets` save."""
    if len(text) > _MAX_SYNTAX and len(_TEXT_OR_GAP.sub("", text)) > _MAX_SYNTAX:
        raise InputError("is not JSON, and has too many items to be read as Python. Write it as JSON.")
    tree = ast.parse(_TEXT_OR_GAP.sub(lambda match: match[1] or ", ", text).lstrip(" \t"), mode="eval")
    return ast.literal_eval(_WithoutArrays().visit(tree) if "array(" in text else tree)


class _WithoutArrays(ast.NodeTransformer):
    """Reads `array([1, 2], dtype=object)`, as NumPy prints a list inside a mapping, as that list."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def to_plain(value: Any) -> Any:
    """Returns a deep copy made of dicts and lists, also of NumPy's arrays and the OpenAI SDK's objects."""
    if isinstance(value, str):
        return value
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    return list(map(to_plain, value)) if isinstance(value, list | tuple) else value


def normalize_messages(turns: Iterable[Any], strict: bool = False) -> list[Message]:
    """Returns a copy of a conversation in transformers' format, with any reasoning under `reasoning_content`.

    `strict` is for requests, where an unknown role or an unreadable call is an error. A row keeps those.
    """
    try:
        messages = parse_messages([_from_openai(turn, strict) for turn in _merge_reasoning_items(map(to_plain, turns))])
        for message in messages:
            message["role"] = _OPENAI_ROLES.get(message["role"], message["role"])
            if strict and message["role"] not in _STANDARD_ROLES:
                roles = ", ".join((*_STANDARD_ROLES, *_OPENAI_ROLES))
                raise InputError(f"a message's role must be one of {roles}, not {short_repr(message['role'])}.")
            if isinstance(message["content"], list) and all(part["type"] == "text" for part in message["content"]):
                message["content"] = content_text(message["content"])
            if "tool_calls" in message:
                message["tool_calls"] = [_normalize_call(call, strict) for call in message["tool_calls"]]
    except RecursionError:
        raise InputError("the messages are nested too deeply.") from None
    return messages


def normalize_tool(tool: Any, strict: bool = False) -> dict[str, Any]:
    """Returns a tool as `{"type": "function", "function": ...}`. Unless `strict`, one with no name is unchanged."""
    tool = to_plain(tool)
    function = (tool.get("function") or tool) if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        if strict or not isinstance(tool, dict):
            raise InputError(f"a tool must be a function, or a schema with a name, not {short_repr(tool)}.")
        return tool
    # The Responses API has the function's keys beside `type`.
    function = {k: v for k, v in function.items() if v is not None and (k, v) != ("type", "function")}
    if isinstance(function.get("parameters"), str):
        with suppress(ValueError):
            function["parameters"] = json.loads(function["parameters"])
    return {"type": "function", "function": function}


def _merge_reasoning_items(turns: Iterable[Any]) -> list[Any]:
    """Moves each reasoning item of the Responses API into the message or call that follows it."""
    kept: list[Any] = []
    reasoning = ""
    for turn in turns:
        if isinstance(turn, dict) and turn.get("type") == "reasoning":
            reasoning += _reasoning_text(turn.get("content") or turn.get("summary") or "")
        else:
            kept.append(turn | {"reasoning_content": reasoning} if reasoning and isinstance(turn, dict) else turn)
            reasoning = ""
    return [*kept, {"role": "assistant", "reasoning_content": reasoning}] if reasoning else kept


def _reasoning_text(content: Any) -> str:
    if isinstance(content, dict):
        return _reasoning_text(content.get("text") or content.get("thinking") or content.get("reasoning") or "")
    return "".join(map(_reasoning_text, content)) if isinstance(content, list) else str(content)


def _from_openai(turn: Any, strict: bool) -> Any:
    """Converts a message or item of OpenAI's APIs to what `parse_messages` reads."""
    if not isinstance(turn, dict):
        return turn
    keys = {key: value for key, value in turn.items() if value is not None}
    if "role" not in keys and keys.get("type") == "function_call":
        call = {"id": keys.get("call_id"), "name": keys.get("name"), "arguments": keys.get("arguments")}
        keys = {"role": "assistant", "tool_calls": [call], "reasoning_content": keys.get("reasoning_content")}
    elif "role" not in keys and keys.get("type") == "function_call_output":
        keys = {"role": "tool", "content": keys.get("output", ""), "tool_call_id": keys.get("call_id")}
    if (call := keys.pop("function_call", None)) and not keys.get("tool_calls"):
        keys["tool_calls"] = [call]
    if calls := keys.get("tool_calls"):
        keys["tool_calls"] = [calls] if isinstance(calls, dict) else parse_cell(calls, "tool_calls")
    given = [keys.pop(key) for key in REASONING_KEYS if isinstance(keys.get(key), str)]
    if strict and given:  # in a request, an empty reasoning asks for none, unlike an omitted one
        keys["reasoning_content"] = ""
    if isinstance(parts := keys.get("content"), list):
        thoughts = [part for part in parts if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        keys["content"] = [part for part in parts if part not in thoughts]
        given.append(_reasoning_text(thoughts))
    if reasoning := next(filter(None, given), None):
        keys["reasoning_content"] = reasoning
    is_result = keys.get("role") in ("tool", "function")
    if is_result and isinstance(keys.get("content"), dict | int | float):
        keys["content"] = json.dumps(keys["content"], ensure_ascii=False, default=str)
    if not keys.keys() & {"content", "value"} and (strict or is_result or reasoning or "refusal" in keys):
        keys["content"] = keys.pop("refusal", "")
    return keys


def _normalize_call(call: Any, strict: bool) -> Any:
    try:
        function = call.get("function") or call
        name, arguments = function["name"], function.get("arguments") or {}
        if not isinstance(name, str):
            raise TypeError(f"its name is {short_repr(name)}")
        if strict or isinstance(arguments, str):
            arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
        if not strict and "arguments" not in function and function.keys() - {"name", "type", "id"}:
            return call  # its arguments have another name, which its own template may read
        standard = {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        if strict:
            raise InputError(f"a tool call needs a function's name and its arguments: {first_line(error)}") from None
        return call
    return ({"id": call["id"]} if call.get("id") else {}) | standard


def parse_messages(turns: list[Any]) -> list[Message]:
    """Parses a dataset's turns into messages. Tool calls without text join the assistant's message before them."""
    messages: list[Message] = []
    for message in map(_parse_message, turns):
        if messages and "tool_calls" in message and not message["content"] and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def content_text(content: Any) -> str:
    """Returns the text of a message's content, which is a string or a list of parts."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def content_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns a message's content as a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def message_reasoning(message: Message) -> Any:
    """Returns the reasoning that a message has under any of the usual keys, or None."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), None)


def _parse_message(turn: Any) -> Message:
    # Arrow gives every message the keys of all the others, as nulls.
    keys = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, Mapping) else {}
    role = keys.get("role", keys.get("from"))
    content = keys.get("content", keys.get("value", "" if keys.get("tool_calls") else None))
    if not (isinstance(role, str) and isinstance(content, str | list)):
        raise InputError(f"a message needs a `role` and a text `content`, unlike {short_repr(turn)}.")
    role = role.strip().lower()
    if role in _CALL_ROLES:
        call = parse_cell(content, role, dict)
        return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    others = {key: value for key, value in keys.items() if key not in _ROLE_AND_CONTENT_KEYS and value != []}
    content = content if isinstance(content, str) else list(map(_parse_part, content))
    return {"role": _DATASET_ROLES.get(role, role), "content": content, **others}


def _parse_part(part: Any) -> dict[str, Any]:
    """Parses a content part: text, or an image with its source under `image` if it has one."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    keys = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    kind = str(keys.get("type") or next(iter(keys), "")).removeprefix("input_").removesuffix("_url")
    if kind in ("output_text", "refusal"):
        kind, keys = "text", {"text": keys.get("text", keys.get("refusal"))}
    if kind == "text" and isinstance(keys.get("text"), str):
        return {"type": "text", "text": keys["text"]}
    if kind == "image":
        source = next((keys[key] for key in ("image", "image_url", "url", "path") if key in keys), None)
        return {"type": "image"} if source is None else {"type": "image", "image": source}
    if kind in ("video", "audio"):
        raise InputError(f"a message holds {kind}, which covey cannot train on. Use text and images.")
    raise InputError(f"a message's content can hold parts of type text or image, but not {short_repr(part)}.")
