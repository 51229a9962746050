import itertools
import json
import logging
import os
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings
from transformers.utils.logging import disable_progress_bar

from covey import train as covey_train
from covey.cli.main import main
from tests.helpers import tiny

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
disable_progress_bar()
logging.getLogger("covey").propagate = True  # to caplog
# Peers' configs turn wandb on, and whoever runs the tests may be logged in.
os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
os.environ.pop("WANDB_API_KEY", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("needs vLLM")


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Runs keep their secret settings there, and not in the home of whoever runs the tests."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def train(llama, tmp_path):
    """`covey.train` with small defaults, each call in a new folder."""
    numbers = itertools.count()

    def run(**keys):
        defaults = {
            "model": llama,
            "data": tiny.ROWS,
            "rewards": [tiny.vowels],
            "steps": 1,
            "prompts_per_step": 3,
            "group_size": 4,
            "device": "cpu",
            "dtype": "float32",
            "log_rollouts": "tokens",
            "reward_workers": 0,  # each would import torch, as the tests do
            "keep_checkpoints": 0,
            "out": tmp_path / f"run{next(numbers)}",
        }
        return covey_train(**defaults | keys | {"sampling": {"max_tokens": 12} | keys.get("sampling", {})})

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if a model's weights are loaded."""
    monkeypatch.setattr("covey.model.loading.ModelSpec.load_model", lambda *_: pytest.fail("the weights were loaded"))


REWARDS = """
def length(completion):
    return len(completion)

def broken(completion, want):
    return int(want)
"""


@pytest.fixture
def covey(monkeypatch, capsys, tmp_path, llama):
    """Runs the command in this process, in a folder with a small project. Gives the exit code and the output."""
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.ROWS))
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "run.yaml").write_text(
        f"model: {llama}\ndata: rows.jsonl\nrewards: rewards.py:length\nsteps: 2\nsampling: {{max_tokens: 8}}\n"
    )
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["covey", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        captured = capsys.readouterr()
        return ended.value.code, captured.out + (captured.err if ended.value.code else "")

    run.folder = tmp_path
    return run
