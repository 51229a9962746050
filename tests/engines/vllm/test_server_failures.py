"""Outages, restarts and refused requests, against a stand-in for vLLM."""

from functools import partial
from itertools import count

import httpx
import pytest

import covey
from covey import InputError
from covey.engines.base import Engine, PendingRequest, Request, Sampling
from tests.helpers import tiny
from tests.helpers.clock import Clock
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.fake_vllm_routes import REFUSED
from tests.helpers.samplers import LARGE_SGD


@pytest.fixture
def server(llama):
    yield (running := FakeVllm(llama))
    running.stop()


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def outage(clock, path, skipped, seconds, then=lambda: None):
    """A `before` that lets `skipped` requests for `path` through. From the next, every route is down for `seconds`."""
    calls, ends = count(), []

    def before(asked):
        if asked.startswith(path) and next(calls) == skipped:
            ends.append(clock.now + seconds)
            then()
        return 503 if ends and clock.now < ends[0] else None

    return before


@pytest.mark.parametrize(
    ("path", "lora"), [("/v1/completions", None), ("/pause", None), ("/collective_rpc", None), ("/v1/load_lora", 2)]
)
@pytest.mark.slow
def test_a_minute_s_outage_changes_nothing(train, server, clock, path, lora):
    keys = {"steps": 2, "prompts_per_step": 1, "optimizer": LARGE_SGD, "lora": lora, "engine": server.url}
    calm = train(**keys)
    server.restart()
    server.before = outage(clock, path, skipped=1, seconds=60)
    assert tiny.lines(train(**keys).out / "rollouts.jsonl") == tiny.lines(calm.out / "rollouts.jsonl")
    assert clock.now >= 60


def test_a_minute_s_outage_of_a_teacher_changes_nothing(train, server, clock):
    keys = {"teacher": server.url, "prompts_per_step": 1}
    calm = train(**keys)
    server.before = outage(clock, "/v1/completions", skipped=1, seconds=60)
    assert train(**keys).metrics[0]["grad_norm"] == calm.metrics[0]["grad_norm"]
    assert clock.now >= 60


def test_an_adapter_whose_answer_was_lost_is_not_loaded_twice(train, server, clock):
    statuses = iter([502])
    server.after = lambda path: next(statuses, None) if path == "/v1/load_lora_adapter" else None
    assert train(engine=server.url, lora=2).metrics[0]["sampler_gap"] < 1e-5
    assert clock.waits


def test_weights_that_a_server_cannot_read_are_not_offered_again(train, server, clock):
    server.before = lambda path: 500 if path == "/collective_rpc" else None
    with pytest.raises(InputError, match=r"Can it read .*sync_folder"):
        train(engine=server.url)
    assert (clock.waits, server.is_paused) == ([], False)


@pytest.mark.parametrize(("path", "skipped"), [("/v1/completions", 3), ("/reset_prefix_cache", 1)])
def test_a_restart_is_noticed_though_the_weights_differ_by_less_than_rounding(train, server, clock, path, skipped):
    server.before = outage(clock, path, skipped, seconds=60, then=server.restart)
    with pytest.raises(InputError, match="was restarted"):
        train(engine=server.url, steps=2, prompts_per_step=1, optimizer={"lr": 1e-9})


def test_a_restart_between_batches_ends_a_run_only_if_the_server_has_changed(train, server):
    class Restart:
        def __init__(self, mode):
            self.mode, self.loads = mode, count()

        def __call__(self, path):  # the second load begins by reading the label
            if path == "/weight_info" and len(server.asked) == 2 and next(self.loads) == 1:
                server.restart()
                server.mode = self.mode

    keys = {"engine": server.url, "steps": 2, "prompts_per_step": 1, "optimizer": LARGE_SGD}
    server.before = Restart("raw_logprobs")
    assert train(**keys).metrics[1]["sampler_gap"] < 1e-5
    server.before, server.asked = Restart("processed_logprobs"), []
    with pytest.raises(InputError, match="was restarted"):
        train(**keys)


def test_a_trainer_is_given_no_sample_from_a_restarted_server(llama, server, tmp_path):
    keys = {"model": llama, "out": tmp_path / "out", "device": "cpu", "sampling": {"max_tokens": 4}, "group_size": 2}
    with covey.Trainer(engine=server.url, **keys) as trainer:
        trainer.sample(["hello"])
        server.restart()
        with pytest.raises(InputError, match="was restarted"):
            trainer.sample(["hello"])


@pytest.mark.parametrize("change", ["weights", "folder"])
def test_a_teacher_that_came_back_as_another_model_teaches_nothing(train, server, tmp_path, change):
    def swap(path):
        if path == "/v1/completions" and len(server.asked) == 1:
            if change == "weights":
                server.models["base"] = tiny.model(seed=1)
            else:
                server.folder = tmp_path / "a-later-checkpoint"

    server.before = swap
    with pytest.raises(InputError, match="no longer holds the model that the run began with"):
        train(teacher=server.url, prompts_per_step=1)


def test_a_request_that_a_server_refuses_fails_alone(train, server, monkeypatch):
    outcomes, generate = {}, Engine.generate

    def answer_three_callers_first(engine, *arguments):
        if not outcomes:
            for name, temperature in (("before", 1.0), ("bad", 3.0), ("after", 1.0)):
                request = Request((1, 4), Sampling(max_tokens=3, temperature=temperature), (0, 0))
                note = partial(outcomes.__setitem__, name)
                engine.submit([PendingRequest(request, on_done=note, on_error=note)])
            engine.run()
        return generate(engine, *arguments)

    monkeypatch.setattr(Engine, "generate", answer_three_callers_first)
    train(engine=server.url, prompts_per_step=1)
    assert type(outcomes["bad"]) is InputError
    assert "HTTP 400" in str(outcomes["bad"])
    assert outcomes["before"].tokens == outcomes["after"].tokens


def test_the_stand_in_refuses_what_vllm_refuses(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        for method, path, body, status in REFUSED:
            sent = {"model": "base"} | body if path == "/v1/completions" else body
            assert (path, body, client.request(method, path, json=sent).status_code) == (path, body, status)
