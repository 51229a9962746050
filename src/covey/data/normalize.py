"""From stored rows to usable ones: renames, then the transform, then the prompt."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from covey import parts, plugins
from covey.chat import image_files
from covey.chat.messages import (
    content_text,
    from_history,
    normalize_messages,
    normalize_tool,
    parse_cell,
    parse_messages,
)
from covey.chat.started import CONTINUE
from covey.data import columns, json_rows
from covey.data.arrow import ArrowRow, ColumnType, KeyOrders, Restorer, Types, shows_padding
from covey.data.columns import KNOWN, RESPONSES, folded
from covey.data.reading import read
from covey.data.source import Data
from covey.data.store import RespeltRow
from covey.errors import InputError, short_repr, suggest, user_code
from covey.records import Message, Row
from covey.text_files import open_text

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
        own = parse_cell(given.get("chat_template_kwargs", {}), "chat_template_kwargs", dict)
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
                last if last.keys() & {"tool_calls", "reasoning_content", "thinking"} else content_text(last["content"])
            )
        if not messages and self._data.needs_prompt:
            raise InputError("the prompt has no message for the model to answer. Add a user's message.")
        if self._data.response_prefix and not (is_started and arguments.get(CONTINUE)):
            messages.append({"role": "assistant", "content": self._data.response_prefix})
            arguments[CONTINUE] = True
        if "history" in given and isinstance(prompt, str):
            messages[:0] = from_history(parse_cell(given["history"], "history"))
        system = _one_of(columns.SYSTEMS, given, "system")
        if [message["role"] for message in messages[:1]] != ["system"] and (system or self._data.system is not None):
            messages[:0] = parse_messages(
                [{"role": "system", "content": given[system] if system else self._data.system}]
            )
        row["prompt"], pictures = image_files.place(messages, _listed_images(given))
        if len(pictures) > self._data.max_images:
            raise InputError(f"the prompt has {len(pictures)} images, and max_images is {self._data.max_images}.")
        if pictures or "images" in row:
            row["images"] = [image_files.checked(picture, folder) for picture in pictures]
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
            answer = parse_cell(row["reward_model"], "reward_model", dict)["ground_truth"]
            return row | {columns.DerivedName("answer"): answer}
    return row


def _prompt(row: Row, given: Row) -> tuple[str | list[Message], bool]:
    """The prompt, and whether its column says that it is a user's message."""
    if "prompt" in given:
        return text_or_messages(given["prompt"]), False
    if name := _one_of(columns.CONVERSATIONS, given, "prompt"):
        return parse_messages(parse_cell(given[name], name)), True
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
        raise InputError(f"the prompt is empty: `{name}` is {short_repr(row[name])}. Fill it in or remove the row.")
    among = ", ".join(map(str, row)) or "no columns"
    raise InputError(
        f"there is no prompt among {among}. Say which column holds the user's message: "
        "`data: {path: FILE, columns: {NAME: question}}`."
    )


def text_or_messages(cell: Any, column: str = "prompt") -> str | list[Message]:
    if isinstance(cell, str) and not MESSAGES_AS_TEXT.match(cell):
        return cell
    if not isinstance(cell, str | list | tuple):
        raise InputError(f"the {column} must be text or a list of messages, not {short_repr(cell)}.")
    return parse_messages(parse_cell(cell, column))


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
    ids = parse_cell(given["input_ids"], "input_ids")
    mask = parse_cell(given.get("attention_mask", [1] * len(ids)), "attention_mask")
    if len(mask) != len(ids) or not all(type(token) is int and token >= 0 for token in ids):
        raise InputError("`input_ids` must be token ids, and as many as `attention_mask` has entries.")
    return [token for token, attended in zip(ids, mask, strict=True) if attended]


def _listed_images(given: Row) -> list[Any]:
    if "images" in given and "image" in given:
        raise InputError("the row has both `image` and `images`. Rename the one not to use with `columns`.")
    listed = given.get("images", given.get("image", []))
    if isinstance(listed, str) and listed.startswith(('["', "['", "[]")):
        listed = parse_cell(listed, "images")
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
    listed = [tools] if isinstance(tools, dict) or callable(tools) else parse_cell(tools, "tools")
    return [tool if callable(tool) else parse_cell(tool, "tools", dict) for tool in listed]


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


_OF_MESSAGES = frozenset((*columns.PROMPTS, "rejected", "history")) - {"input_ids"}
_USUAL_ROLES = frozenset(("system", "user", "assistant", "tool", "human", "gpt"))


class Speller:
    """Respells the rows of one source. `tools` are the schemas for rows that have none of their own."""

    def __init__(self, tools: list[Any] | None) -> None:
        self._has_tools, self._orders = bool(tools), KeyOrders()
        standard = tools and _standard_tools(Restorer({}, shows_padding(tools), KeyOrders()).tools(tools, "tools"))
        self._respelt_tools = None if repr(standard) == repr(tools) else standard

    def changes(self, row: Row, types: Types) -> Row:
        """The columns that are spelt otherwise, with their new values."""
        try:
            return self._changes(row, types)
        except RecursionError:
            raise InputError("the prompt's tools or messages are nested too deeply.") from None

    def _changes(self, row: Row, types: Types) -> Row:
        cells = {}
        for name in sorted(_OF_MESSAGES & row.keys()):
            turns = _turns(row[name], name)
            if turns and (types.get(name, ColumnType()).has_json_text or not all(map(_is_usual, turns))):
                cells[name] = turns
        responses = {name: row[name] for name in columns.RESPONSES if isinstance(row.get(name), dict | list)}
        column, tools = self._own_tools(row)
        changes: Row = {"tools": self._respelt_tools} if self._respelt_tools else {}
        if not (cells or responses or tools):
            return changes
        restorer = Restorer(types, shows_padding([tools, cells]), self._orders)
        if tools:
            changes["tools"] = _standard_tools(restorer.tools(tools, column))
        for name, turns in cells.items():
            # If the column is the prompt, the error is raised when it is read as that. NumPy's arrays raise the second.
            with suppress(InputError, ValueError):
                changes[name] = normalize_messages(restorer.messages(turns, name))
                if repr(changes[name]) == repr(parse_messages(turns)):
                    del changes[name]
        for name, cell in responses.items():
            if all(isinstance(turn, dict) and "role" in turn for turn in (cell if isinstance(cell, list) else [cell])):
                changes[name] = restorer.messages(cell, name)
        return {name: cell for name, cell in changes.items() if repr(cell) != repr(row.get(name))}

    def _own_tools(self, row: Row) -> tuple[str, list[Any]]:
        if not is_empty(row.get("tools")):
            return "tools", _listed(row["tools"])
        # OpenAI's older name for them. The column could also mean something else.
        is_text = isinstance(row.get("prompt"), str) and not MESSAGES_AS_TEXT.match(row["prompt"])
        if not (self._has_tools or is_text or is_empty(row.get("functions"))):
            with suppress(InputError):
                if any(
                    isinstance(each, dict) and {"name", "parameters"} <= each.keys()
                    for each in schemas(row["functions"])
                ):
                    return "functions", _listed(row["functions"])
        return "tools", []


def _listed(tools: Any) -> list[Any]:
    return [tools] if isinstance(tools, dict) or callable(tools) else list(parse_cell(tools, "tools"))


def _standard_tools(tools: list[Any]) -> list[Any]:
    return [tool if callable(tool) else normalize_tool(tool) for tool in schemas(tools)]


def _turns(cell: Any, column: str) -> list[Any]:
    if isinstance(cell, str) and (column in columns.CONVERSATIONS or MESSAGES_AS_TEXT.match(cell)):
        with suppress(InputError):
            cell = parse_cell(cell, column)
    return list(cell) if isinstance(cell, list | tuple) else []


def _is_usual(turn: Any) -> bool:
    """Most messages are a role and a text, and need no further look."""
    if not (isinstance(turn, dict) and len(turn) == 2 and all(isinstance(value, str) for value in turn.values())):
        return False
    return turn.get("role", turn.get("from")) in _USUAL_ROLES and ("content" in turn or "value" in turn)


_PATIENCE = 10_000  # a stream whose transform drops this many rows in a row might never give one


def load_rows(data: Data, usual: Sequence[str], stored: set[str]) -> Iterator[tuple[str, Row]]:
    """One source's rows and where they stand. The names of the columns as they were read are added to `stored`."""
    shape, names = Shaper(data), _renamer(data.columns)
    speller = Speller(shape.tools)
    transform = None if data.transform is None else plugins.load_callable(data.transform, "transform")
    kept = dropped = 0
    for where, row, folder in read(data, usual):
        stored.update(row)
        types = row.types if isinstance(row, ArrowRow) else {}
        if renames := names(tuple(row)):
            types = {new: types[old] for old, new in renames if old in types}
            row = {new: row[old] for old, new in renames}
        if transform:
            with user_code(f"The transform, on {where},"):
                changes = transform(row if isinstance(data.path, str) else copy.deepcopy(row))
            if changes is None:
                dropped += 1
                if dropped >= _PATIENCE and not kept and data.lacks_length:
                    break
                continue
            if not isinstance(changes, Mapping):
                raise InputError(f"{where}: the transform must return columns or None, not {short_repr(changes)}.")
            row = {name: cell for name, cell in {**row, **changes}.items() if cell is not ...}
        try:
            row = _shaped(row, speller.changes(row, types), shape, folder)
        except InputError as error:
            check_renames(data, stored, only_prompt=True)
            raise InputError(f"{where}: {error}") from None
        kept += 1
        yield where, row
    if dropped and not kept:
        raise InputError(f"The transform dropped all {dropped:,} rows of {data.name}. Does it lack a `return`?")


def _shaped(row: Row, respelt: Row, shape: Shaper, folder: Path) -> Row:
    """The prompt and the tools are made from the respelt columns. Those that only fed them stay as they were."""
    shaped = with_verl_answer(shape(row | respelt, folder))
    if not respelt:
        return shaped
    shaped |= {name: row[name] for name in respelt.keys() - {"prompt", "tools", *RESPONSES}}
    try:
        return RespeltRow(shaped, original=shape(row, folder))
    except (InputError, ValueError):  # only the respelt row can be read; NumPy's arrays raise the second
        return shaped


def check_renames(data: Data, stored: set[str], only_prompt: bool = False) -> None:
    for old, new in data.columns.items():
        if folded(old) not in map(folded, stored) and (new == "prompt" or not only_prompt):
            raise InputError(f"columns: {data.name} has no column '{old}' to rename. {suggest(old, map(str, stored))}")


def _renamer(renames: dict[str, str]) -> Callable[[tuple[Any, ...]], list[tuple[Any, str]]]:
    @lru_cache(256)
    def pairs(names: tuple[Any, ...]) -> list[tuple[Any, str]]:
        """Each old name with its new one, where later pairs win; nothing if no name changes."""
        by_fold = {folded(name): name for name in names}
        found = ((old if old in names else by_fold.get(folded(old)), new) for old, new in renames.items())
        renamed = [(old, new) for old, new in found if old is not None]
        kept = [name for name in names if name not in dict(renamed)]
        # `Answer` also serves as `answer`, and keeps its name for rewards that were written for it.
        aliases = [(name, folded(name)) for name in kept if folded(name) in KNOWN and folded(name) not in kept]
        return [*((name, name) for name in kept), *aliases, *renamed] if aliases or renamed else []

    return pairs
