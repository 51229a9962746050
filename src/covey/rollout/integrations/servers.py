"""What MCP's and OpenEnv's servers share: the error of one that has died, and the log of one that covey started."""

import os
import tempfile
import weakref

from covey.errors import first_line

START_SECONDS = 120.0
_TAIL_BYTES, _TAIL_LINES = 2000, 5


class ServerError(ConnectionError):
    """A tool's or an environment's server did not start, or stopped answering. It fails the episode."""


class ServerLog:
    """A temporary file for a server's output, whose end is quoted if the server dies."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace")  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def tail(self) -> str:
        """Returns a sentence with the last lines of the output, or nothing if there is none."""
        self.file.seek(max(os.fstat(self.file.fileno()).st_size - _TAIL_BYTES, 0))
        lines = self.file.read().strip().splitlines()[-_TAIL_LINES:]
        return f" Its last output: {' | '.join(line.strip() for line in lines)}" if lines else ""


def describe_cause(error: BaseException) -> str:
    """Names an error, or the first in a group of them."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {first_line(error)}" if str(error) else type(error).__name__
