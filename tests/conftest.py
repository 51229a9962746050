import itertools

import pytest
import torch
from hypothesis import settings
from transformers.utils import logging

import covey
from tests import tiny

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
logging.disable_progress_bar()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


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
            "out": tmp_path / f"run{next(numbers)}",
        }
        return covey.train(**defaults | keys | {"sampling": {"max_tokens": 12} | keys.get("sampling", {})})

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if a model's weights are loaded."""
    monkeypatch.setattr("covey.model.loading.Blueprint.load", lambda *_: pytest.fail("the weights were loaded"))
