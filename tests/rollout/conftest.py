"""Fixtures that the tests of the endpoint share."""

import pytest

import covey
from tests.helpers import scripted


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The folder of a tiny model with a byte tokenizer, whose replies a test can script."""
    return scripted.save(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def trainer(request, start, tmp_path_factory):
    """A trainer on that model, with the `KEYS` of the test's module."""
    with covey.Trainer(model=start, out=tmp_path_factory.mktemp("out"), **request.module.KEYS) as trainer:
        yield trainer
