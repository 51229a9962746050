"""The reward for a right answer to a mathematics problem."""

import json
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

from covey.records import Row
from covey.rewards import math_check
from covey.rewards.builtin import Builtin, answer_in
from covey.rewards.context import Context
from covey.rewards.scorer import Scorer


@dataclass(frozen=True)
class Math(Builtin):
    column: str | None = None

    def scorer(self, context: Context) -> Scorer:
        columns, checker = ("answer", "solution") if self.column is None else (self.column,), Checker()

        def score(completion: str, row: Row) -> bool | None:
            cell = answer_in(row, columns)
            return None if cell is None else checker.same(cell, completion)

        return self._calling(score, columns)


class Checker:
    """math-verify times out by signals, which only a main thread gets. Other threads borrow a child process's."""

    def same(self, cell: object, completion: str) -> bool | None:
        solution = format(Decimal(str(cell)), "f") if isinstance(cell, float) else str(cell)  # never 1e-05
        if threading.current_thread() is threading.main_thread():
            return math_check.same(solution, completion)
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        print(json.dumps([solution, completion]), file=process.stdin, flush=True)
        if not (reply := process.stdout.readline()):
            raise RuntimeError(f"the math-verify process ended with status {process.wait()}")
        verdict: bool | None = json.loads(reply)
        return verdict

    @cached_property
    def _process(self) -> "subprocess.Popen[str]":
        command = [sys.executable, "-P", math_check.__file__]  # -P: its neighbours must not shadow libraries
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        weakref.finalize(self, _stop, process)
        return process


def _stop(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()
