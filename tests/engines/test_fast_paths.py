"""The fast paths, against the plain ones."""

import re
import subprocess
import sys

import pytest

from covey.kernels.cpu import library
from covey.kernels.fusion import Fusion
from tests.helpers import stock, tiny
from tests.helpers.kernel_marks import native
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches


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


@pytest.mark.slow
def test_the_benchmark_runs_on_random_weights():
    command = [sys.executable, "-m", "benchmarks.gpu", "--workloads", "toy", "--peers"]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.search(r"\| `toy` \| [\d.]+ s \(.*\| 100% \|", table), table
