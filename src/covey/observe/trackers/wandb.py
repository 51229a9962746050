"""Weights & Biases."""

import configparser
import json
import netrc
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit

from covey.observe.trackers.base import Table, Tracker, Writer
from covey.records import Metrics


@dataclass(frozen=True)
class Wandb(Tracker):
    """Where a key is unset, wandb's own variable applies."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    offline: bool = False

    package: ClassVar = "wandb"

    def why_unavailable(self, environment: Mapping[str, str]) -> str | None:
        if missing := super().why_unavailable(environment):
            return missing
        chosen = _own_settings(environment)
        is_local = self.offline or chosen.get("mode") in ("offline", "dryrun", "disabled")
        if is_local or _users_run() or _has_login(chosen, environment):
            return None
        return "wandb has no login: run `wandb login`, or set WANDB_MODE=offline"

    def caution(self) -> str | None:
        given = [key for key in ("project", "entity", "name", "group", "tags", "offline") if getattr(self, key)]
        if given and _users_run():
            return f"track: covey logs to the open wandb run, so {', '.join(given)} must be set in its wandb.init."
        return None

    def open(self, out: Path, done: int, settings: Mapping[str, Any]) -> Writer:
        return _Log(self, out, done, settings)


class _Log:
    def __init__(self, keys: Wandb, out: Path, done: int, settings: Mapping[str, Any]) -> None:
        self._wandb, self._note = import_module("wandb"), out / "wandb.json"
        before: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            before = json.loads(self._note.read_bytes()) if done else {}
        self._is_ours = _users_run() is None
        self._run = _users_run() or self._start(keys, out, before.get("id"))
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # wandb's own count also moves when the user logs
        self._reached(before["step"] if before.get("id") == self._run.id else -1)

    def write(self, step: int, metrics: Metrics, tables: Mapping[str, Table]) -> None:
        # wandb cannot take back a step that is made again after a resume, but the last may gain its evaluation.
        if step < self._last or (step == self._last and "time/eval" not in metrics):
            return
        self._run.log(metrics | {name: self._table(rows) for name, rows in tables.items()})
        self._reached(step)

    def close(self) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(sys.exception() is not None))  # the one that is ending the run

    def _start(self, keys: Wandb, out: Path, earlier: str | None) -> Any:
        return self._wandb.init(
            project=keys.project or _own_settings(os.environ).get("project") or "covey",
            entity=keys.entity,
            name=keys.name or os.environ.get("WANDB_NAME") or out.name,
            group=keys.group,
            tags=keys.tags or None,
            mode="offline" if keys.offline else None,
            dir=os.environ.get("WANDB_DIR") or out,
            id=earlier,
            resume="allow" if earlier else None,
            settings={"console": "off"},  # or it would record every redraw of the live panel
        )

    def _table(self, rows: Table) -> Any:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        return self._wandb.Table(columns=columns, data=[list(map(row.get, columns)) for row in rows])

    def _reached(self, step: int) -> None:
        self._last, draft = step, self._note.with_suffix(".draft")
        draft.write_text(json.dumps({"id": self._run.id, "step": step}) + "\n", encoding="utf-8")
        draft.replace(self._note)


def _users_run() -> Any:
    """One that the user's script or a sweep has begun."""
    return getattr(sys.modules.get("wandb"), "run", None)


def _own_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """wandb's, from its files and variables. Asking wandb itself would start its service."""
    everywhere = Path(os.path.expanduser(environment.get("WANDB_CONFIG_DIR", "~/.config/wandb")))
    here = [Path(environment.get("WANDB_DIR", "."), name) for name in ("wandb", ".wandb")]
    files = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, ValueError):
        files.read(folder / "settings" for folder in (everywhere, *here))
    variables = {name[6:].lower(): value for name, value in environment.items() if name.startswith("WANDB_") and value}
    return (dict(files["default"]) if "default" in files else {}) | variables


def _has_login(chosen: Mapping[str, str], environment: Mapping[str, str]) -> bool:
    if chosen.get("api_key") or chosen.get("identity_token_file"):
        return True
    host = urlsplit(chosen.get("base_url", "https://api.wandb.ai")).netloc
    for file in [environment["NETRC"]] if environment.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with suppress(OSError, ValueError, netrc.NetrcParseError):
            return host in netrc.netrc(os.path.expanduser(file)).hosts
    return False
