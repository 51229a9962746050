"""`covey.Trainer` and the ART layer refuse samples that did not come from their weights, as `covey.train` does."""

import asyncio
from itertools import count

import pytest

import covey
from covey.compat import art
from tests.helpers import tiny
from tests.helpers.fake_vllm import FakeVllm

KEYS = {"device": "cpu", "dtype": "float32"}


@pytest.fixture
def spoilt_server(llama):
    """It passes the check after each sync, and then samples from another model."""
    calls = count()

    def spoil(path):
        if path == "/v1/completions" and next(calls) == 1:
            server.models |= dict.fromkeys(server.models, tiny.model(seed=1))

    server = FakeVllm(llama, context=1024, before=spoil)
    yield server.url
    server.stop()


def test_a_trainer_makes_no_update_past_max_gap(llama, spoilt_server, tmp_path):
    with covey.Trainer(model=llama, engine=spoilt_server, out=tmp_path / "out", **KEYS) as trainer:
        groups = trainer.sample(["apple"], size=4, max_tokens=8)
        for at, policy in enumerate(groups[0]):
            policy.reward = at
        with pytest.raises(covey.InputError, match="sampler_gap is"):
            trainer.train(groups)
        assert trainer.step == 0


def test_art_makes_no_update_past_max_gap(llama, spoilt_server, tmp_path):
    config = {"covey": KEYS | {"engine": spoilt_server}}
    model = art.TrainableModel(name="m", project="p", base_model=llama, _internal_config=config)
    asked = {"role": "user", "content": "apple"}

    async def train():
        async with art.LocalBackend(path=tmp_path) as backend:
            await model.register(backend)
            keys = {"model": model.get_inference_name(), "messages": [asked], "max_tokens": 8, "n": 4, "seed": 0}
            choices = (await model.openai_client().chat.completions.create(**keys)).choices
            attempts = [art.Trajectory(messages_and_choices=[asked, each], reward=each.index) for each in choices]
            await backend.train(model, [art.TrajectoryGroup(attempts)])

    with pytest.raises(covey.InputError, match="sampler_gap is"):
        asyncio.run(train())
