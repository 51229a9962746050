"""The interface that all engines share: submitting, aborting, running, sleeping and waking."""

import sys
from concurrent.futures import Future
from dataclasses import make_dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from covey.engines.base import PendingRequest, Sampling
from covey.engines.settings import EngineContext
from covey.engines.vllm import versions
from covey.engines.vllm.colocated import ColocatedEngine, Vllm
from covey.engines.vocabulary import Vocabulary
from covey.model.loading import ModelSpec
from covey.model.weights import Weights, WeightsConfig
from covey.parallel.ranks import Ranks
from tests.helpers import tiny


@pytest.fixture(scope="module", params=[True, False], ids=["fast", "fallback"])
def engine(request):
    return tiny.engine(tiny.model(), fast=request.param)


def pending(done, count=1):
    return [PendingRequest(each, done.append) for each in tiny.requests([[1]], count, max_tokens=4, ignore_eos=True)]


def test_an_aborted_request_is_dropped_whether_it_is_waiting_or_running(engine):
    done = []
    waiting, running, kept = requests = pending(done, 3)
    engine.submit(requests)
    engine.abort([waiting])
    engine.run(lambda _: engine.abort([running]))
    assert [each.tokens for each in done] == [engine.generate([kept.request])[0].tokens]


def test_a_run_takes_new_requests_until_it_is_told_to_stop(engine):
    done, later, stop = [], [], Future()

    def progress(_):
        if done and not later:
            later.extend(pending(done))
            engine.submit(later)
            stop.set_result(None)

    engine.submit(pending(done))
    engine.run(progress, until=stop)
    assert len(done) == 2


def test_the_requests_of_a_run_that_raised_do_not_reach_the_next(engine):
    done = []

    def progress(_):
        engine.submit(pending(done))
        raise KeyboardInterrupt

    engine.submit(pending(done))
    with pytest.raises(KeyboardInterrupt):
        engine.run(progress)
    engine.update_weights(3)
    assert [each.version for each in engine.generate(tiny.requests([[1]]))] == [3]
    assert not done


def test_a_request_that_cannot_start_fails_alone_in_an_idle_engine(engine):
    errors = []
    (request,) = tiny.requests([[1]], regex="(")
    engine.submit([PendingRequest(request, on_done=pytest.fail, on_error=errors.append)])
    engine.run()
    assert "sampling.regex cannot be used" in str(errors[0])


@pytest.mark.parametrize("level", [1, 2])
def test_colocated_vllm_wakes_its_kv_cache_only_after_the_weights_are_copied(llama, tmp_path, monkeypatch, level):
    llm, spec = mock.Mock(), ModelSpec.resolve(llama)
    vllm = SimpleNamespace(LLM=lambda **_: llm, EngineArgs=make_dataclass("EngineArgs", []))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(versions, "import_vllm", lambda *_: vllm)
    context = EngineContext(
        spec=spec,
        preprocessor=spec.tokenizer,
        vocabulary=Vocabulary.from_spec(spec),
        sampling=Sampling(),
        max_len=8,
        max_episode_len=8,
        has_adapter=False,
        device=tiny.CPU,
        dtype=torch.float32,
        ranks=Ranks(),
        folder=tmp_path,
    )
    engine = ColocatedEngine(Vllm(sleep=level), context, Weights(spec, WeightsConfig(tiny.CPU, torch.float32)))

    def calls_for(version):
        llm.reset_mock()
        engine.sleep()
        engine.wake()
        engine.update_weights(version)
        return [args[0] for name, args, _ in llm.method_calls if name in ("sleep", "wake_up", "collective_rpc")]

    copying = [level, ["weights"], "reload_weights", ["kv_cache"]]
    assert [calls_for(0), calls_for(1)] == [copying, copying]
    assert calls_for(1) == (copying if level == 2 else [level, ["weights"], ["kv_cache"]])
