"""An OpenEnv server: its settings, and starting and stopping one."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import httpx
import yaml

from covey.errors import InputError, first_line
from covey.parts import Count, PathField
from covey.redaction import scrubbed
from covey.rollout.integrations.servers import START_SECONDS, ServerError, ServerLog, describe_cause

_STOP_SECONDS = 5.0
# Run with -c, since the environment's interpreter may not have covey. Its input closes if covey is killed.
_LAUNCHER = """
import os, signal, sys, threading, time, uvicorn
watched = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
def exit_with_parent():
    os.read(watched, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(5)
    os._exit(1)
threading.Thread(target=exit_with_parent, daemon=True).start()
uvicorn.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]), log_level="warning", timeout_graceful_shutdown=1)
"""


@dataclass(frozen=True)
class OpenEnv:
    """The keys of an entry `{use: openenv}` of the run file's `environment`."""

    app: Annotated[str | None, PathField()] = None  # a folder with openenv.yaml, `file.py:app` or `module:app`
    python: Annotated[str | None, PathField()] = None  # the interpreter that serves it; None: covey's
    servers: Count = 1  # copies to start, for an app that takes few sessions at once
    url: str | None = None  # of a running server, in place of `app`
    headers: dict[str, str] = field(default_factory=dict)
    reset: dict[str, Any] = field(default_factory=dict)  # arguments of `reset`, besides the row's columns
    observation: tuple[str, ...] = ()  # the fields that the model is shown; by default, all but `metadata`
    action: str | None = None  # the field that the model's answer fills, if there are several

    def __post_init__(self) -> None:
        if bool(self.app) == bool(self.url):
            raise InputError("OpenEnv needs either an `app` to start or the `url` of a running server.")
        if self.url and (self.python or self.servers != 1):
            raise InputError("`python` and `servers` have no effect on a running server. Leave them out.")


class OpenEnvServer:
    """One server. If it is an `app`, the first session starts it on loopback, as does the first after it has failed."""

    def __init__(self, settings: OpenEnv) -> None:
        self._settings, self._log, self._starting = settings, ServerLog(), asyncio.Lock()
        self.label = scrubbed(f"the OpenEnv server `{settings.url or settings.app}`")
        self.url = (settings.url or "").rstrip("/")
        self._process: subprocess.Popen[bytes] | None = None
        self._is_up = False
        self.sessions = 0  # that are open
        self.may_hang = False  # an episode ran out of time in a request, which may still hold its session

    async def start(self) -> None:
        """Makes sure that an app is running, and waits until it listens."""
        async with self._starting:
            if not self._settings.app:
                return
            if self._process is None or self._has_exited or (self.may_hang and not self.sessions):
                await self.stop()
                self._launch(self._settings.app)
            deadline = time.monotonic() + START_SECONDS
            while not self._is_up:
                if self._has_exited or time.monotonic() > deadline:
                    raise self.error("did not start")
                await asyncio.sleep(0.1)
                with socket.socket() as probe:
                    self._is_up = probe.connect_ex(("127.0.0.1", int(self.url.rpartition(":")[2]))) == 0

    async def action_schema(self) -> dict[str, Any]:
        """Returns the JSON schema of the environment's actions."""
        url = self.url.replace("ws", "http", 1) if self.url.startswith("ws") else self.url
        try:
            async with httpx.AsyncClient(timeout=START_SECONDS, trust_env=not self._settings.app) as http:
                response = await http.get(f"{url}/schema", headers=self._settings.headers)
                return dict(response.raise_for_status().json()["action"])
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
            raise self.error("gives no schema", error) from None

    async def stop(self) -> None:
        """Stops the app, and whatever it has started."""
        if (process := self._process) is None:
            return
        self._process = None
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, _STOP_SECONDS)
        if hasattr(os, "killpg"):  # Windows has no process groups
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.communicate()

    def error(self, what: str, cause: BaseException | None = None) -> ServerError:
        """Returns the error for a server that did this, with what is known of why."""
        if self._process and self._has_exited:
            what += f" (it exited with status {self._process.returncode})"
        elif cause:
            what += f" ({describe_cause(cause)})"
        return ServerError(f"{self.label} {what}.{self._log.tail()}")

    @property
    def _has_exited(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def _launch(self, app: str) -> None:
        folder, target = _find_app(app)
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        command = [self._settings.python or sys.executable, "-c", _LAUNCHER, target, str(port)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": self._log.file, "stderr": subprocess.STDOUT}
        try:  # in its own session, so that Ctrl-C lets the step finish
            self._process = subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes)
        except OSError as error:
            raise ServerError(f"{self.label} did not start ({describe_cause(error)}).") from None
        self.url, self._is_up, self.may_hang = f"http://127.0.0.1:{port}", False, False


def _find_app(app: str) -> tuple[Path, str]:
    """Returns the folder to start in, and the app as uvicorn names it."""
    if ".py:" in app:
        file, _, name = app.rpartition(":")
        return Path(file).parent, f"{Path(file).stem}:{name}"
    if ":" in app and not Path(app).is_dir():
        return Path.cwd(), app
    try:
        return Path(app), str(yaml.safe_load(Path(app, "openenv.yaml").read_bytes())["app"])
    except (OSError, yaml.YAMLError, TypeError, KeyError) as error:
        raise InputError(
            f"environment: app must be a folder whose openenv.yaml has the key `app`, FILE.py:NAME or MODULE:NAME, "
            f"unlike {app}: {first_line(error)}"
        ) from None
