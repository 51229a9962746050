"""Graphs, multi-step decoding, drafts and preemption, each against plain decoding through the stock model."""

import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.engines.builtin import drafts
from covey.kernels.cpu.graphs import CpuGraphs
from covey.kernels.cuda.graphs import CudaGraphs
from tests.helpers import tiny
from tests.helpers.engines import assert_same_completions, engine
from tests.helpers.kernel_marks import native

DEVICES = [pytest.param("cpu", marks=native), pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 7, 20], [9], [14] * 25]
SAMPLINGS = [{"temperature": 0}, {"top_k": 5, "top_p": 0.9, "min_p": 0.05}, {"stop": ("a", "bc")}, {"ignore_eos": True}]


@pytest.fixture
def captures(monkeypatch):
    """Gets an entry for each graph that is captured."""
    found = []
    for kind in (CpuGraphs, CudaGraphs):
        monkeypatch.setattr(kind, "capture", lambda *given, own=kind.capture: found.append(1) or own(*given))
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", tiny.FAST)
@pytest.mark.slow
def test_each_architecture_replays_graphs(architecture, device):
    model = tiny.model(architecture).to(device)
    engines = engine(model, multi_step=True, width=5), engine(model, fast=False)
    assert assert_same_completions(*engines, tiny.requests(PROMPTS, each=2, max_tokens=21))["engine/graph_share"] == 1


@pytest.mark.parametrize("device", DEVICES)
def test_experts_that_synchronise_get_no_graphs(monkeypatch, device):
    monkeypatch.setattr("covey.kernels.fusion.fuse_experts", lambda _: None)
    model = tiny.model("mixtral").to(device)
    model.set_experts_implementation("eager")
    fast = engine(model, multi_step=True)
    metrics = assert_same_completions(fast, engine(model, fast=False), tiny.requests(PROMPTS, max_tokens=9))
    assert metrics["engine/graph_share"] == 0
    assert "its layers synchronise with the host" in fast._runner.describe()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("multi_step", [False, True])
@pytest.mark.parametrize("other", [*SAMPLINGS, {"temperature": 0.4}, {"repetition_penalty": 1.5}])
def test_mixed_sampling_settings_keep_the_graphs(other, multi_step, device):
    model = tiny.model().to(device)
    pairs = zip(
        tiny.requests(PROMPTS, 2, max_tokens=40), tiny.requests(PROMPTS, 2, 1, max_tokens=23, **other), strict=True
    )
    engines = engine(model, multi_step=multi_step, size=30), engine(model, fast=False, size=30)
    assert assert_same_completions(*engines, [each for pair in pairs for each in pair])["engine/graph_share"] == 1


@pytest.mark.parametrize("device", DEVICES)
def test_rows_with_a_long_common_prompt(device):
    model, prompts = tiny.model().to(device), [[5] * 300 + [6], [5] * 300 + [7] * 40, [8] * 256]
    requests = tiny.requests(prompts, each=9, max_tokens=20)
    assert assert_same_completions(engine(model, multi_step=True), engine(model, fast=False), requests)


@pytest.mark.parametrize("device", DEVICES)
def test_graphs_outlast_the_cache_and_an_update_but_not_a_move_of_the_weights(captures, device):
    model = tiny.model().to(device)
    fast, plain, weight = engine(model), engine(model, fast=False), model.model.layers[0].mlp.up_proj.weight
    counts = []
    for change in (lambda: None, lambda: weight.data.mul_(-2), lambda: setattr(weight, "data", weight.data * -2)):
        change(), captures.clear()
        assert_same_completions(fast, plain, tiny.requests(PROMPTS, max_tokens=9 + 30 * len(counts)))
        counts.append(len(captures))
    assert counts == [1, 0, 1]


@pytest.mark.parametrize("multi_step", [False, True])
def test_the_cache_is_freed_as_soon_as_sampling_ends(multi_step):
    fast, held = engine(tiny.model(), multi_step=multi_step), []

    def count_bytes(*_):
        held.append(sum(layer.keys.untyped_storage().nbytes() for layer in fast._executor.kv.layers))

    gc.disable()
    try:
        fast.generate(tiny.requests(PROMPTS, max_tokens=3), finished=count_bytes)
        count_bytes()
    finally:
        gc.enable()
    assert held[0] > held[-1] == 0


@pytest.mark.gpu
def test_graphs_do_not_pile_up_from_batch_to_batch():
    fast, reserved = tiny.engine(tiny.model(vocab_size=150_000).cuda()), []
    for _ in range(20):
        fast.generate(tiny.requests(PROMPTS, each=16, max_tokens=4))
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[10:]) <= max(reserved[:10])


@native
def test_a_capture_that_fails_is_reported_and_sampling_goes_on(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("operation not permitted")

    model = tiny.model()
    fast = engine(model)
    monkeypatch.setattr(CpuGraphs, "capture", fail)
    metrics = assert_same_completions(fast, engine(model, fast=False), tiny.requests(PROMPTS, max_tokens=9))
    assert metrics["engine/graph_share"] == 0
    assert caplog.text.count("operation not permitted") == 1
    assert "without replayed decode steps, because capturing one raised" in tiny.runner(model).describe()


@native
def test_a_graph_that_computes_something_else_is_not_used(monkeypatch):
    monkeypatch.setattr("covey.kernels.cpu.graphs._replay", lambda calls: [call() for call in calls[2:]])
    model = tiny.model()
    fast = engine(model)
    assert "without replayed decode steps, because its logits differ" in fast._runner.describe()
    metrics = assert_same_completions(fast, engine(model, fast=False), tiny.requests(PROMPTS, max_tokens=9))
    assert metrics["engine/graph_share"] == 0


def test_a_hook_that_is_added_later_is_called_for_each_token():
    model, calls = tiny.model(), []
    fast = engine(model, draft_tokens=0)
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    fast.generate(tiny.requests([[1]], max_tokens=7, ignore_eos=True))
    assert (len(calls), fast.take_metrics()["engine/graph_share"]) == (7, 0)


@pytest.mark.parametrize("multi_step", [False, True])
def test_a_roomy_limit_does_not_shrink_the_batch(multi_step):
    """The cache holds only two sequences at their limit. They end after about twenty tokens."""
    model, started, running = tiny.model(), set(), []
    fast, requests = engine(model, multi_step=multi_step, cache_tokens=2000), tiny.requests(PROMPTS, 6, max_tokens=900)
    decode = fast._executor.decode
    fast._executor.decode = lambda sequences: (
        running.append(len(sequences)) or started.update(sequences) or decode(sequences)
    )
    assert assert_same_completions(fast, engine(model, fast=False), requests)["engine/preemptions"] == 0
    assert running[0] == len(started) == 24


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("multi_step", [False, True])
def test_a_full_cache_preempts_sequences_and_they_draw_the_same(multi_step, device):
    model = tiny.model().to(device)
    fast, capacities = engine(model, multi_step=multi_step, cache_tokens=400), []
    requests = tiny.requests(PROMPTS, 2, max_tokens=150, ignore_eos=True)
    assert assert_same_completions(fast, engine(model, fast=False), requests)["engine/preemptions"] > 2
    fast.generate(requests, lambda _: capacities.append(fast._executor.kv.capacity))
    assert max(capacities) == 401


@pytest.fixture(scope="module")
def small_engines():
    model = tiny.model()
    return {multi_step: engine(model, multi_step=multi_step) for multi_step in (False, True)}, engine(model, fast=False)


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(5, 6), min_size=1, max_size=9), st.integers(1, 110)), min_size=1, max_size=5
    ),
    st.integers(1, 300),
    st.booleans(),
    st.sampled_from([0.05, 1]),
)
def test_no_size_of_cache_mixes_sequences_up(small_engines, asks, cache_tokens, multi_step, temperature):
    engines, plain = small_engines
    engines[multi_step]._cache_tokens, keys = cache_tokens, {"temperature": temperature, "ignore_eos": True}
    requests = [
        tiny.requests([prompt], seed=at, max_tokens=length, **keys)[0] for at, (prompt, length) in enumerate(asks)
    ]
    assert_same_completions(engines[multi_step], plain, requests)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("multi_step", [False, True])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.1, "repetition_penalty": 1.01}])
def test_drafts_save_steps_and_change_no_token(sampling, multi_step, device):
    model = tiny.model().to(device)
    requests = tiny.requests(PROMPTS[:1], 2, max_tokens=200, ignore_eos=True, **sampling)
    shares = [
        assert_same_completions(
            engine(model, multi_step=multi_step, draft_tokens=count), engine(model, fast=False), requests
        )
        for count in (0, 4)
    ]
    assert shares[0]["engine/draft_share"] == 0
    assert shares[1]["engine/draft_share"] > 0.1


def test_wrong_drafts_change_no_token_and_are_given_up(monkeypatch):
    model, requests = tiny.model(), tiny.requests(PROMPTS[:1], 2, max_tokens=99, ignore_eos=True, temperature=3)
    fast, plain = engine(model), engine(model, fast=False)
    assert assert_same_completions(fast, plain, requests)["engine/draft_share"] == 0
    monkeypatch.setattr(drafts, "_MIN_HIT_RATE", 0)
    monkeypatch.setattr(drafts.Drafter, "propose", lambda _, sequence, count: [len(sequence.tokens) % 32] * count)
    assert 0 < assert_same_completions(fast, plain, requests)["engine/draft_share"] < 0.1


def test_a_sequence_drafts_from_another_of_its_group_that_has_finished():
    fast = engine(tiny.model(), width=1)
    (request,) = tiny.requests([[1]], max_tokens=100, ignore_eos=True, temperature=3)
    first, second = fast.generate([request, request])  # one after the other, with the same draws
    assert first.tokens == second.tokens
    assert fast.take_metrics()["engine/draft_share"] > 0.3


def test_the_cache_stays_within_the_memory_that_is_really_free(monkeypatch):
    model = tiny.model()
    fast = engine(model, cache_tokens=10**6)
    monkeypatch.setattr("covey.engines.builtin.engine.free_memory", lambda _: 300 * fast._bytes_per_token)
    monkeypatch.setattr("covey.engines.builtin.engine.reusable_bytes", lambda: 0)
    requests = tiny.requests(PROMPTS[:2], 2, max_tokens=150, ignore_eos=True)
    assert assert_same_completions(fast, engine(model, fast=False), requests)["engine/preemptions"]


def test_the_plan_and_the_metrics_say_how_a_run_decodes(train, capsys):
    def said():
        return " ".join(capsys.readouterr().out.split())

    (metrics,) = train().metrics
    assert ("no padding, replayed decode steps;" in said()) == (metrics["engine/graph_share"] == 1)
    assert "engine/graph_share" not in train(fast_path=False, engine={"draft_tokens": 2}).metrics[0]
    assert "engine.draft_tokens has no effect" in said()
