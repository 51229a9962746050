"""examples/code, which scores Python by running it."""

import sys
from contextlib import suppress

import psutil
import pytest

from covey.config import runfile
from tests.helpers import ROOT
from tests.helpers.reward_checks import score

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the example needs Linux")
FOLDER = ROOT / "examples" / "code"
GOOD = "def double(x):\n    return 2 * x\n"


def run(*solutions, **limits):
    return score({"use": f"{FOLDER}/rewards.py:passes_tests", **limits}, solutions, tests=["assert double(2) == 4"])


def test_only_passing_the_tests_scores():
    assert run(GOOD, f"Here:\n```python\n{GOOD}```", "def double(x): return x", "not code") == [1, 1, 0, 0]
    assert run("raise SystemExit(0)", "import os; os._exit(0)", "def double(x): exit()") == [0, 0, 0]


@pytest.mark.parametrize(
    ("extra", "limit"),
    [
        ("import time; time.sleep(1)", {"seconds": 0.5}),
        ("bytes(200 * 2**20)", {"memory_mb": 100}),
        ("print('x' * 20000)", {"output_kb": 8}),
    ],
)
def test_a_solution_that_passes_a_limit_scores_nothing(extra, limit):
    assert run(GOOD + extra) + run(GOOD + extra, **limit) == [1, 0]


def test_processes_that_a_solution_starts_are_ended(tmp_path):
    file = tmp_path / "pid"
    start = f"import pathlib, subprocess\npathlib.Path('{file}').write_text(str(subprocess.Popen(['sleep', '20']).pid))"
    assert run(GOOD + start) == [1]
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(file.read_text()))
        with suppress(psutil.TimeoutExpired):
            process.wait(1)
        assert process.status() == psutil.STATUS_ZOMBIE


def test_the_run_file_trains(train):
    given = runfile.read(FOLDER / "run.yaml")
    result = train(data=given["data"], rewards=given["rewards"], prompts_per_step=1)
    assert result.metrics[0]["rewards/passes_tests/mean"] == 0
