"""The fast paths, against the plain ones."""

import gc
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from covey.engines.builtin import cache, cuda_graphs
from covey.engines.builtin.engine import BuiltinEngine
from covey.engines.vocabulary import Vocabulary
from covey.kernels.cpu import library
from covey.kernels.fusion import Fusion
from covey.model import forward
from covey.model.parity import ParityCheck
from tests.helpers import stock, tiny
from tests.helpers.kernel_marks import native
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches

PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 7, 20], [9], [14] * 25]


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(library, "_load", lambda: (None, "there is no C++ compiler (c++)"))


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma3_text", "deepseek_v3"])
def test_without_a_compiler_the_step_is_the_same_and_the_plan_says_so(
    train, tmp_path, capsys, no_kernels, architecture
):
    start = tiny.save(tmp_path / "start", architecture)
    assert_step_matches(train(model=start, optimizer=PLAIN_SGD, micro_batch_tokens=60), start)
    assert "no C++ compiler" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "no C++ compiler"), ("false", "could not be built")]
)
def test_a_missing_or_broken_compiler_is_a_reason_not_an_error(monkeypatch, compiler, reason):
    monkeypatch.delenv("COVEY_KERNELS", raising=False)
    monkeypatch.setenv("CXX", compiler)
    kernels, why = library._load.__wrapped__()
    assert kernels is None
    assert reason in why


@native
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_heads_wide_enough_for_the_decoding_kernel(train, tmp_path, dtype):
    start = tiny.save(tmp_path / "start", "mistral", head_dim=32)
    result = train(model=start, optimizer=PLAIN_SGD, dtype=dtype, micro_batch_tokens=60)
    if dtype == "float32":
        assert_step_matches(result, start)
    else:
        model = stock.load(start)
        stock.backward(model, tiny.lines(result.out / "rollouts.jsonl"))
        step = stock.flat(model.parameters()) - stock.flat(result.model.parameters())
        assert stock.relative_error(step, stock.gradient(model)) < 0.1
    assert result.metrics[0]["sampler_gap"] < (1e-5 if dtype == "float32" else 0.05)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_no_architecture_loses_its_fused_layers(architecture):
    assert tiny.runner(tiny.model(architecture)).why_not_fused is None


def test_layers_are_recognised_by_what_they_compute():
    def fused(architecture, **changes):
        model = tiny.model(architecture, **changes)
        fusion, layer = Fusion.from_model(model), model.model.layers[0]
        return layer.input_layernorm in fusion.forwards, layer.mlp in fusion.forwards, bool(fusion.rotaries)

    assert fused("llama") == (True, True, True)
    assert fused("gemma") == (True, False, True)  # GELU
    assert fused("llama", hidden_act="mish") == (True, False, True)
    assert fused("cohere") == (False, True, False)  # a centred norm, and pairs of neighbours


@pytest.mark.parametrize("budget", [1, 45])
def test_a_prompt_is_computed_once_however_its_group_is_cut(train, llama, budget):
    model, counts = stock.load(llama), []

    def reward(tokens):
        counts.clear()  # what follows is the update
        return sum(tokens)

    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    keys = {"data": tiny.ROWS[1:2], "prompts_per_step": 1, "group_size": 8, "sampling": {"ignore_eos": True}}
    result = train(model=model, rewards=[reward], optimizer=PLAIN_SGD, micro_batch_tokens=budget, **keys)
    prompt = assert_step_matches(result, llama)[0]["sequences"][0]["mask"].index(1)
    assert counts == [prompt - 1, *[12] * 8]


def engines(model, width=None, ends=(tiny.END, tiny.TURN_END), size=len(tiny.VOCABULARY)):  # noqa: B008
    """One that decodes token by token, and one that decodes several steps at a time, as CUDA graphs do."""
    runner, vocabulary = tiny.runner(model), Vocabulary(tiny.tokenizer(), frozenset(ends), size, banned=(4,))
    return [BuiltinEngine(replace(runner, cuda_graphs=flag), vocabulary, width) for flag in (False, True)]


def assert_same_completions(pair, requests):
    plain, multi_step = (engine.generate(requests) for engine in pair)
    assert [(c.tokens, c.finish, c.text) for c in multi_step] == [(c.tokens, c.finish, c.text) for c in plain]
    for got, want in zip(multi_step, plain, strict=True):
        assert [*got.logprobs, got.entropy] == pytest.approx([*want.logprobs, want.entropy], abs=1e-4)


@pytest.mark.parametrize("architecture", tiny.FAST)
def test_multi_step_decoding_draws_the_same_tokens_on_each_architecture(architecture):
    model = tiny.model(architecture)
    assert_same_completions(engines(model, width=5), tiny.requests(PROMPTS, each=2, max_tokens=21))
    packed = tiny.runner(model).forward
    check = ParityCheck(forward.PaddedForward(model, packed.head, tiny.CPU), [5, 6, 7], torch.float32)
    assert check.check_paged_decode(packed) is None


SAMPLINGS = [{"temperature": 0}, {"top_k": 5, "top_p": 0.9, "min_p": 0.05}, {"stop": ("a", "bc")}, {"ignore_eos": True}]


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_decode_step_can_be_replayed_as_a_graph(monkeypatch, no_kernels, architecture, sampling):
    """Tracing freezes all that is not a tensor, as capturing does, and fails on reading a tensor's value."""
    traced = []

    def trace(step):
        step()
        bucket = step.__closure__[0].cell_contents
        state = [tensor.clone() for tensor in (bucket.state, bucket.done)]
        traced.append(make_fx(step, _allow_non_fake_inputs=True)())
        bucket.state.copy_(state[0]), bucket.done.copy_(state[1])  # unlike capturing, tracing also runs the step
        return traced[-1]

    monkeypatch.setattr(cuda_graphs, "run_eagerly", trace)
    requests = tiny.requests(PROMPTS, each=3, max_tokens=40, **sampling)
    assert_same_completions(engines(tiny.model(architecture), size=30), requests)
    assert 1 <= len(traced) <= 2


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_cuda_graphs_draw_the_same_tokens(architecture, sampling):
    model = tiny.model(architecture).cuda()
    assert tiny.runner(model).cuda_graphs
    assert_same_completions(engines(model), tiny.requests(PROMPTS, each=5, max_tokens=40, **sampling))


@pytest.mark.slow
def test_the_benchmark_runs_on_random_weights():
    command = [sys.executable, "-m", "benchmarks", "--workloads", "toy", "--trl"]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "| `toy` | generate, padded update |" in table


@pytest.mark.parametrize("multi_step", [False, True])
def test_the_cache_is_freed_as_soon_as_sampling_ends(monkeypatch, multi_step):
    stores, make = [], cache.KVCache
    monkeypatch.setattr(cache, "KVCache", lambda size: stores.append(weakref.ref(made := make(size))) or made)
    engine = engines(tiny.model())[multi_step]
    gc.disable()
    try:
        engine.generate(tiny.requests(PROMPTS, max_tokens=3))
        assert [store() for store in stores] == [None]
    finally:
        gc.enable()


@pytest.mark.gpu
def test_graphs_do_not_pile_up_from_batch_to_batch():
    engine, reserved = tiny.engine(tiny.model(vocab_size=150_000).cuda()), []
    for _ in range(20):
        engine.generate(tiny.requests(PROMPTS, each=16, max_tokens=4))
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[10:]) <= max(reserved[:10])
