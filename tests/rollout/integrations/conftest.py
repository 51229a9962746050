"""Fixtures that the tests of other libraries' environments share."""

import os
from functools import partial

import psutil
import pytest

from tests.helpers.sgd_step import PLAIN_SGD


@pytest.fixture
def play(train, start):
    """`train` with no rewards of its own, on the model whose replies a test can script."""
    keys = {"model": start, "rewards": None, "optimizer": PLAIN_SGD, "prompts_per_step": 2, "group_size": 2}
    return partial(train, **keys, sampling={"max_tokens": 100})


@pytest.fixture(autouse=True)
def _forget_environments(monkeypatch):
    monkeypatch.setattr("covey.data.readers.verifiers_rows._LOADED", {})
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))


@pytest.fixture(autouse=True)
def _no_server_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    started = set(psutil.Process().children(recursive=True)) - before
    commands = [" ".join(each.cmdline()) for each in started if each.status() != psutil.STATUS_ZOMBIE]
    assert [command for command in commands if "multiprocessing" not in command and "worker" not in command] == []
