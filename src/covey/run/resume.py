"""Whether a run may go on from what its folder holds."""

import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from covey import plugins
from covey.data.prompts import Prompts
from covey.errors import InputError, brief
from covey.redaction import redacted, redacted_flat
from covey.relocation import relocated
from covey.run.model_notes import ModelNotes
from covey.run.plan import Plan

# Under a change to these, the stored weights, optimiser state or place in the data would mean something else.
_FIXED = ("model", "tokenizer", "lora", "quantize", "vision.train", "optimizer.name", "seed", "shuffle")
_SILENT = ("out", "micro_batch_tokens", "data.path", "eval_data.path")  # rows are compared by their content
_OBSERVERS = ("track", "callbacks")  # they leave training as it is


def identity(plan: Plan) -> dict[str, Any]:
    """What is compared when a run resumes, and under `model` what it takes to make a model of a checkpoint."""
    resolved = redacted(plan.resolved())
    settings = dict(_flat({key: value for key, value in resolved.items() if key not in _OBSERVERS}, ""))
    parts = [*(scorer.function for scorer in plan.scorers), plan.run.objective.term, plan.run.objective.advantage]
    parts += plan.script.code if plan.script else []
    return {
        "settings": settings,
        "data": _checksum(plan.prompts),
        "eval_data": plan.eval_prompts.checksum() if plan.eval_prompts else None,
        "demonstrations": shown.checksum() if (shown := plan.teaching.demonstrations) else None,
        "model": ModelNotes.of(plan.run, plan.blueprint).plain(),
        "files": {file.name: zlib.crc32(file.read_bytes()) for file in map(_users_file, parts) if file},
    }


def changes(before: Mapping[str, Any], now: Mapping[str, Any], out: Path) -> list[str]:
    """What has changed, in words. A change that would corrupt the run is refused."""
    remedy = f"To go on with the run in {out}, put it back. To start another, name a new `out`."
    found, parents = [], {key.rpartition(".")[0] for key in before["settings"]}
    stored = redacted_flat(before["settings"])  # format 1 kept secrets
    for key in dict.fromkeys([*before["settings"], *now["settings"]]):
        old, new = stored.get(key), now["settings"].get(key)
        is_new_in_covey = key not in before["settings"] and key.rpartition(".")[0] in parents and "[" not in key
        is_same = new in (old, relocated(old, before["settings"].get("out"), out)) or _has_moved(old, new)
        if is_same or is_new_in_covey or key in _SILENT:
            continue
        found.append(f"{key} was {brief(old)}, and is now {brief(new)}.")
        if any(_under(key, name) for name in _FIXED) and not (key == "model" and _is_object(old, new)):
            raise InputError(f"{found[-1]} {remedy}")
    if before["data"] != now["data"]:
        raise InputError(f"data: the rows, or which of them fit, have changed since the checkpoint. {remedy}")
    if before["eval_data"] != now["eval_data"]:
        found.append("the held-out rows have changed, so their scores cannot be compared with the earlier ones.")
    if before.get("demonstrations") != now["demonstrations"]:
        found.append("the demonstrations have changed.")
    files = now["files"].items()
    return found + [
        f"{file} has changed." for file, checksum in files if before["files"].get(file, checksum) != checksum
    ]


def _checksum(prompts: Prompts) -> int:
    """Copies of held-out rows count, so that a change of `eval_data` is no change of the training rows."""
    if prompts.rows.copies and prompts.rows.with_copies:
        prompts = Prompts(prompts.rows.with_copies, prompts.template, prompts.limit)
    return prompts.checksum()


def _users_file(part: Any) -> Path | None:
    module = getattr(plugins.unbound(part), "__module__", None) or ""
    file = getattr(sys.modules.get(module), "__file__", None)
    # A script holds its settings too, and may change without its rewards changing.
    is_users = module != "__main__" and not module.startswith("covey.")
    return Path(file) if file and is_users and os.path.isfile(file) else None


def _flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield from _flat(item, f"{key}[{index}]")
    else:
        yield key, value


def _under(key: str, name: str) -> bool:
    return key == name or key.startswith(f"{name}.")


def _has_moved(old: Any, new: Any) -> bool:
    """Whether a file that is gone has turned up elsewhere. The weights are checked when they load."""
    are_paths = (
        isinstance(old, str)
        and isinstance(new, str)
        and os.path.isabs(old)
        and not os.path.exists(old.partition(".py:")[0] + ".py" * (".py:" in old))
    )
    return are_paths and os.path.basename(old) == os.path.basename(new)


def _is_object(*values: Any) -> bool:
    return any(str(value).startswith("<") for value in values)
