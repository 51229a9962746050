"""Loads an environment of the verifiers library, and reads its tasks as rows.

The library has two APIs: v0, in which a package has `load_environment`, and v1, in which it exports a taskset.
"""

import hashlib
import importlib
import importlib.util
import json
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from covey import parts, plugins
from covey.chat.messages import to_plain
from covey.data.source import PROMPT_KEYS, Data
from covey.errors import InputError, short_repr, user_code
from covey.records import Row

COLUMN = "verifiers"  # which environment a row is from, and which of its tasks it is
_LOADED: dict[str, "LoadedEnvironment"] = {}


@dataclass
class LoadedEnvironment:
    """An environment, which the rows and the episodes share. Under v1 it is a config, which the episodes complete."""

    label: str
    arguments: dict[str, Any]
    v0: Any = None
    v1_config: Any = None
    v1_tasks: dict[int, Any] = field(default_factory=dict)  # those that have been read, by index


def environment_key(data: Data) -> str:
    """Identifies a source's environment. Its arguments are hashed, since they may hold a secret."""
    arguments = json.dumps(parts.dump(data.arguments or {}), sort_keys=True)
    return f"{_module_name(data)}#{hashlib.blake2b(arguments.encode(), digest_size=4).hexdigest()}"


def load(data: Data) -> LoadedEnvironment:
    """Loads a source's environment, once in each process."""
    if (key := environment_key(data)) not in _LOADED:
        plugins.import_extra("verifiers", "verifiers")
        loaded = LoadedEnvironment(data.label, parts.dump(data.arguments or {}))
        with user_code(f"Loading {data.label}"):
            package = _import_package(data)
            if hasattr(package, "load_environment"):
                loaded.v0 = _load_v0(_module_name(data), loaded.arguments)
            else:
                loaded.v1_config = resolve_v1_config(data.label, _with_taskset(_module_name(data), loaded.arguments))
        _LOADED[key] = loaded
    return _LOADED[key]


def read(data: Data, is_test: bool) -> Iterator[Row]:
    """Yields a row for each task, with its prompt, and what other rewards may want as `answer` and `info`."""
    if key := next((key for key in PROMPT_KEYS if getattr(data, key)), None):
        raise InputError(f"{key} has no effect on {data.label}, which writes its own prompts. See its `arguments`.")
    loaded = load(data)
    if is_test and not (loaded.v0 and loaded.v0.build_eval_dataset()):
        if "test" in (data.split or ""):
            raise InputError(f"{data.label} has no split 'test'. Use data.holdout, or its own `arguments` for that.")
        is_test = False  # so that these rows are known for copies of the training ones
    rows = _read_v0(loaded, is_test) if loaded.v0 else _read_v1(loaded, data)
    for index, row in enumerate(rows):
        yield row | {COLUMN: {"environment": environment_key(data), "is_test": is_test, "at": index}}


def v0_dataset(environment: Any, is_test: bool) -> Any:
    """Returns a split of a v0 environment."""
    dataset = environment.build_eval_dataset() if is_test else environment.build_dataset()
    if dataset is None:
        raise InputError(f"{environment.env_id} has only rows to evaluate on. To train on them, set `split: test`.")
    return dataset


def resolve_v1_config(label: str, keys: dict[str, Any]) -> Any:
    """Validates the keys of a v1 environment's config."""
    from verifiers.v1.utils.loaders import resolve_env_config

    try:
        return resolve_env_config(keys)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InputError(f"{label} refuses its arguments: {faults}") from None


def _with_taskset(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(taskset := arguments.get("taskset", {}), dict):
        raise InputError(f"arguments.taskset must hold the keys of {name}'s taskset, not {short_repr(taskset)}.")
    arguments["taskset"] = {**taskset, "id": name}
    return arguments


def _module_name(data: Data) -> str:
    """The module of an id, of the hub's `owner/name@1.0`, or of a file."""
    if data.task.endswith(".py"):
        return Path(data.task).stem
    return data.task.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()


def _import_package(data: Data) -> Any:
    name, file = _module_name(data), Path(data.task) if data.task.endswith(".py") else None
    if not name.isidentifier():
        raise InputError(f"{data.label}: give an installed environment's id, or a file that Python can import by name.")
    if file:  # verifiers starts an environment's tool servers with `python -m`, in another folder
        plugins.make_importable(file.parent)
        paths = (*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(file.parent))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(paths)))
    if not file and importlib.util.find_spec(bundled := f"verifiers.v1.tasksets.{name}"):
        name = bundled
    if (spec := importlib.util.find_spec(name)) is None:
        raise InputError(f"{data.label}: there is no module '{name}'. Install it, or name its .py file.")
    if file and spec.origin != str(file):
        raise InputError(f"{data.label}: the module '{name}' is {spec.origin}. Check the file's name, or change it.")
    try:
        return importlib.import_module(name)
    except (AttributeError, ImportError) as error:
        if "verifiers" not in str(error):
            raise
        raise _other_version(data.task, error) from None


def _other_version(name: str, error: Exception) -> InputError:
    return InputError(
        f"{name} was written for another version of verifiers than {version('verifiers')}: {error}. "
        "Environments with `load_environment` need 0.3: pip install 'verifiers<0.4'"
    )


def _load_v0(name: str, arguments: dict[str, Any]) -> Any:
    try:
        from verifiers import load_environment
    except ImportError as error:
        raise _other_version(name, error) from None

    # An environment installs handlers that exit at once, in place of those that save the run.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return load_environment(name, **arguments)
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _read_v0(loaded: LoadedEnvironment, is_test: bool) -> Iterator[Row]:
    for task in v0_dataset(loaded.v0, is_test):
        yield _with_prompt(task["prompt"], None) | {key: task[key] for key in ("answer", "info") if key in task}


def _read_v1(loaded: LoadedEnvironment, data: Data) -> Iterator[Row]:
    from verifiers.v1 import TaskData
    from verifiers.v1.utils.loaders import load_taskset

    taskset = load_taskset(loaded.v1_config.taskset)
    if taskset.INFINITE and not data.rows:
        raise InputError(f"{data.label} has no end. Set `rows` to the number of its tasks to use.")
    for index, task in enumerate(islice(taskset, data.rows if taskset.INFINITE else None)):
        task = loaded.v1_tasks.setdefault(index, task)
        info = task.data.model_dump(mode="json", exclude=set(TaskData.model_fields))
        answer = {"answer": info.pop("answer")} if "answer" in info else {}
        yield _with_prompt(to_plain(task.data.prompt), task.data.system_prompt) | answer | {"info": info}


def _with_prompt(prompt: Any, system: str | None) -> Row:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"prompt": [*([{"role": "system", "content": system}] if system else []), *messages]} if prompt else {}
