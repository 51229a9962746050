"""Finding the prompt in a row."""

import math
import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from covey import parts
from covey.data import columns, images, json_rows
from covey.data.messages import conversation, from_history, structured, text_of
from covey.data.source import Data
from covey.data.started import CONTINUE
from covey.data.text import open_text
from covey.errors import InputError, brief
from covey.records import Message, Row

MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
_CHAT_COLUMNS = frozenset((*columns.SYSTEMS, *columns.IMAGES, "history", "tools", "chat_template_kwargs"))
_READ = columns.KNOWN | _CHAT_COLUMNS | {"attention_mask"}


class Shaper:
    """Makes `prompt` raw text or a list of messages. A row of ready `input_ids` gets an empty one."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._arguments = parts.dump(data.template_args)
        tools = _tools_in(Path(data.tools)) if isinstance(data.tools, str) else _given_tools(data.tools)
        self.tools = None if tools is None else schemas(tools)
        keys = ("system", "chat_template", "template_args", "tools", "response_prefix")
        self._needing_chat = [key for key in keys if getattr(data, key) not in (None, {})]

    def __call__(self, row: Row, folder: Path) -> Row:
        given = {name: row[name] for name in _READ & row.keys() if not is_empty(row[name])}
        for name in columns.UNSUPPORTED_MEDIA:
            if name in given:
                raise InputError(
                    f"the row has `{name}`, but covey trains on text and images only. If the model need not see it, "
                    f"rename it with `columns: {{{name}: NAME}}`."
                )
        if not self._data.needs_prompt and not columns.PROMPTS & row.keys():
            return self._as_chat(row, given, [], folder)
        prompt, is_question = _prompt(row, given)
        chat = self._data.chat
        if chat is None:
            chat = bool(prompt and (is_question or self._needing_chat or _CHAT_COLUMNS & row.keys()))
        if isinstance(prompt, list) or (prompt and chat):
            return self._as_chat(row, given, prompt, folder)
        lost = [*self._needing_chat, *(name for name in (*columns.IMAGES, "history") if name in given)]
        if lost or chat:
            kind = "text sent as it is. Leave out `chat: false`" if prompt else "ready input_ids. Leave it out"
            raise InputError(f"`{(lost or ['chat'])[0]}` has no effect on {kind}.")
        return row | {"prompt": prompt} | ({} if prompt else {"input_ids": _ids(given)})

    def _as_chat(self, row: Row, given: Row, prompt: str | list[Message], folder: Path) -> Row:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        row = dict(row)
        own = structured(given.get("chat_template_kwargs", {}), "chat_template_kwargs", dict)
        arguments = self._arguments | {key: own[key] for key in own if own[key] is not None}
        is_started = bool(messages) and messages[-1]["role"] == "assistant"
        if is_started and arguments.get(CONTINUE, self._data.continue_final_message):
            arguments[CONTINUE] = True
            if len(messages) == 1:
                raise InputError(f"{CONTINUE}: the started turn answers no message. Add a user's message.")
        elif is_started:
            last = messages.pop()
            name = "response" if is_empty(row.get("response")) else "removed_response"
            row[name] = (
                last if last.keys() & {"tool_calls", "reasoning_content", "thinking"} else text_of(last["content"])
            )
        if not messages and self._data.needs_prompt:
            raise InputError("the prompt has no message for the model to answer. Add a user's message.")
        if self._data.response_prefix and not (is_started and arguments.get(CONTINUE)):
            messages.append({"role": "assistant", "content": self._data.response_prefix})
            arguments[CONTINUE] = True
        if "history" in given and isinstance(prompt, str):
            messages[:0] = from_history(structured(given["history"], "history"))
        system = _one_of(columns.SYSTEMS, given, "system")
        if [message["role"] for message in messages[:1]] != ["system"] and (system or self._data.system is not None):
            messages[:0] = conversation([{"role": "system", "content": given[system] if system else self._data.system}])
        row["prompt"], pictures = images.place(messages, _listed_images(given))
        if len(pictures) > self._data.max_images:
            raise InputError(f"the prompt has {len(pictures)} images, and max_images is {self._data.max_images}.")
        if pictures or "images" in row:
            row["images"] = [images.checked(picture, folder) for picture in pictures]
        if "tools" in given or self.tools:
            row["tools"] = schemas(given["tools"]) if "tools" in given else self.tools
        if "chat_template_kwargs" in given or arguments:
            row["chat_template_kwargs"] = arguments
        return row


def with_verl_answer(row: Row) -> Row:
    """The row, with verl's `reward_model.ground_truth` as its `answer` if it has no answer of its own."""
    if "reward_model" not in row or "answer" in row:
        return row
    if all(is_empty(row.get(name)) for name in ("want", *columns.ANSWERS)):
        with suppress(InputError, KeyError):  # the column means something else
            answer = structured(row["reward_model"], "reward_model", dict)["ground_truth"]
            return row | {columns.DerivedName("answer"): answer}
    return row


def _prompt(row: Row, given: Row) -> tuple[str | list[Message], bool]:
    """The prompt, and whether its column says that it is a user's message."""
    if "prompt" in given:
        return text_or_messages(given["prompt"]), False
    if name := _one_of(columns.CONVERSATIONS, given, "prompt"):
        return conversation(structured(given[name], name)), True
    # An empty `prompt` cell is a broken row, not a reason to send the `input` beside it.
    if not isinstance(row.get("prompt"), str):
        if "instruction" in given and "input" in given:
            return f"{given['instruction']}\n{given['input']}", True
        if name := _one_of(columns.QUESTIONS, given, "prompt"):
            return text_or_messages(given[name]), True
    if "chosen" in given and "rejected" in given:
        return _shared_start(text_or_messages(given["chosen"]), text_or_messages(given["rejected"])), False
    if "input_ids" in given:
        return "", False
    for name in sorted(columns.PROMPTS & row.keys() - given.keys()):
        raise InputError(f"the prompt is empty: `{name}` is {brief(row[name])}. Fill it in or remove the row.")
    among = ", ".join(map(str, row)) or "no columns"
    raise InputError(
        f"there is no prompt among {among}. Say which column holds the user's message: "
        "`data: {path: FILE, columns: {NAME: question}}`."
    )


def text_or_messages(cell: Any, column: str = "prompt") -> str | list[Message]:
    if isinstance(cell, str) and not MESSAGES_AS_TEXT.match(cell):
        return cell
    if not isinstance(cell, str | list | tuple):
        raise InputError(f"the {column} must be text or a list of messages, not {brief(cell)}.")
    return conversation(structured(cell, column))


def _shared_start(chosen: Any, rejected: Any) -> str | list[Message]:
    shared: str | list[Message]
    alike = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))]
    if isinstance(chosen, str):
        shared = "".join(alike)
        if " " in shared and not shared[-1].isspace():  # the answers may begin with the same letters
            shared = shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)]
        shared = shared.rstrip(" ")
    else:
        shared = alike
    if not shared:
        raise InputError("`chosen` and `rejected` do not start alike, so they hold no prompt. Add a `prompt` column.")
    return shared


def _ids(given: Row) -> list[int]:
    ids = structured(given["input_ids"], "input_ids")
    mask = structured(given.get("attention_mask", [1] * len(ids)), "attention_mask")
    if len(mask) != len(ids) or not all(type(token) is int and token >= 0 for token in ids):
        raise InputError("`input_ids` must be token ids, and as many as `attention_mask` has entries.")
    return [token for token, attended in zip(ids, mask, strict=True) if attended]


def _listed_images(given: Row) -> list[Any]:
    if "images" in given and "image" in given:
        raise InputError("the row has both `image` and `images`. Rename the one not to use with `columns`.")
    listed = given.get("images", given.get("image", []))
    if isinstance(listed, str) and listed.startswith(('["', "['", "[]")):
        listed = structured(listed, "images")
    return list(listed) if isinstance(listed, list | tuple) else [listed]


def _tools_in(path: Path) -> list[Any]:
    """The schemas in a JSON file, laid out in any of the ways that rows can be."""
    with open_text(path) as text:
        tools = [tool for _, tool in json_rows.read(text, str(path), {"type", "function", "name"})]
    if not tools:
        raise InputError(f"tools: there are no tools in {path}. Fill it in, or leave `tools` out.")
    return tools


def _given_tools(tools: Any) -> Any:
    if isinstance(tools, list | tuple):
        return list(map(_given_tools, tools))
    return tools if callable(tools) else parts.dump(tools)


def schemas(tools: Any) -> list[Any]:
    """A list of mappings and Python functions, from one or several of them or from JSON text."""
    listed = [tools] if isinstance(tools, dict) or callable(tools) else structured(tools, "tools")
    return [tool if callable(tool) else structured(tool, "tools", dict) for tool in listed]


def _one_of(names: tuple[str, ...], given: Row, target: str) -> str | None:
    found = [name for name in names if name in given]
    if len(found) > 1 and any(given[name] != given[found[0]] for name in found):
        raise InputError(
            f"both `{found[0]}` and `{found[1]}` could be the {target}. Rename the other one, as in "
            f"`columns: {{{found[1]}: NAME}}`, or join them in a `transform`."
        )
    return found[0] if found else None


def is_empty(cell: Any) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)  # how pandas spells a missing cell
    return cell is None or (isinstance(cell, str | list | tuple) and not cell)
