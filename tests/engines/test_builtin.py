"""The built-in engine, against stock transformers and closed forms."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig
from transformers.generation import logits_process

from covey.engines.base import Sampling
from covey.engines.builtin import engine as builtin
from covey.engines.builtin import sampler
from covey.model.loading import ModelSpec
from tests.helpers import stock, tiny

A, B, C, D = 4, 5, 6, 7
PROMPTS = [[1, 9, 9, 8, 7, 6], [1, 9, 9, 8, 5], [1], [1, 9, 9], [1, *range(4, 30)]]


def positions_computed(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel()))
    return counts


def frequencies(engine, draws=4000, prompt=(1,), **sampling):
    completions = engine.generate(tiny.requests([prompt], draws, max_tokens=1, **sampling))
    counts = Counter(completion.tokens[0] for completion in completions)
    return {token: count / draws for token, count in counts.items()}, completions


@pytest.fixture(scope="module")
def shared_engine():
    return tiny.engine(tiny.model())


@pytest.fixture(scope="module")
def four_tokens():
    odds = {A: 0.5, B: 0.3, C: 0.15, D: 0.05}
    return tiny.engine(tiny.constant_model({token: math.log(p) + 1 for token, p in odds.items()}), width=4000), odds


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_are_those_of_the_stock_model(architecture):
    model = tiny.model(architecture)
    requests = tiny.requests(PROMPTS, 3, max_tokens=20, temperature=0.8)
    for request, completion in zip(requests, tiny.engine(model, width=4).generate(requests), strict=True):
        tokens = [*request.prompt, *completion.tokens]
        whole = stock.distributions(model, tokens, 0.8)[len(request.prompt) - 1 :]
        assert completion.logprobs == pytest.approx(whole[range(len(whole)), completion.tokens].tolist(), abs=1e-4)
        assert completion.entropy == pytest.approx(-(whole.exp() * whole).sum(-1).mean().item(), abs=1e-4)


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_sampling_is_that_of_transformers(penalty):
    model = tiny.model()
    requests = tiny.requests(PROMPTS, max_tokens=25, temperature=0, repetition_penalty=penalty)
    for prompt, completion in zip(PROMPTS, tiny.engine(model).generate(requests), strict=True):
        want = model.generate(
            torch.tensor([prompt]), max_new_tokens=25, repetition_penalty=penalty, eos_token_id=[2, 3]
        )
        assert completion.tokens == want[0, len(prompt) :].tolist()


def test_draws_depend_on_the_key_alone(monkeypatch):
    model, requests = tiny.model(), tiny.requests(PROMPTS, 4, max_tokens=15)

    def tokens(engine, asked=requests):
        return [completion.tokens for completion in engine.generate(asked)]

    want = tokens(tiny.engine(model))
    assert tokens(tiny.engine(model, width=3)) == want
    assert tokens(tiny.engine(model), requests[::-1]) == want[::-1]
    assert tokens(tiny.engine(model, fast=False, width=3)) == want
    uncached = tiny.engine(model, fast=False)
    uncached._runner = replace(uncached._runner, why_not_cached="a test says so")
    assert tokens(uncached) == want
    assert tokens(tiny.engine(model), tiny.requests(PROMPTS, 4, seed=1, max_tokens=15)) != want
    monkeypatch.setattr(builtin, "free_memory", lambda _: 0)  # room for the longest sequence and no more
    assert tokens(tiny.engine(model)) == want


@given(
    st.lists(st.tuples(st.lists(st.integers(4, 5), min_size=1, max_size=6), st.integers(1, 6)), min_size=1, max_size=9),
    st.integers(1, 4),
)
def test_reusing_slots_never_mixes_sequences_up(shared_engine, asks, width):
    requests = [tiny.requests([p], seed=i, max_tokens=n, temperature=0.3)[0] for i, (p, n) in enumerate(asks)]
    shared_engine.width = width
    for request, together in zip(requests, shared_engine.generate(requests), strict=True):
        (alone,) = shared_engine.generate([request])
        assert together.tokens == alone.tokens
        assert together.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


@pytest.mark.parametrize(("fast", "width", "prefilled"), [(True, 64, 208), (True, 2, 208), (False, 64, 408)])
def test_a_shared_prefix_is_prefilled_once(fast, width, prefilled):
    model = tiny.model()
    engine, counts = tiny.engine(model, fast, width), positions_computed(model)
    engine.generate(tiny.requests([[9] * 200 + [4, 5, 6, 7], [9] * 200 + [7, 6, 5, 4]], 2, max_tokens=1))
    assert sum(counts) == prefilled


def test_identical_completions_are_decoded_once():
    model = tiny.constant_model({A: 0})
    engine, counts = tiny.engine(model), positions_computed(model)
    assert [c.text for c in engine.generate(tiny.requests([[1]], 8, max_tokens=5))] == ["aaaaa"] * 8
    assert sum(counts) == 5


@pytest.mark.parametrize("fast", [True, False])
def test_finished_sequences_cost_nothing(fast):
    model = tiny.model()
    engine, counts = tiny.engine(model, fast), positions_computed(model)
    *short, long = tiny.requests([[1]], 32, max_tokens=10, ignore_eos=True)
    completions = engine.generate([*short, replace(long, sampling=Sampling(max_tokens=500, ignore_eos=True))])
    assert sum(len(completion.tokens) for completion in completions) == 810
    assert 700 < sum(counts) <= 810
    assert len(counts) == 500


def test_waiting_sequences_are_admitted_as_others_finish():
    model = tiny.model()
    engine, counts = tiny.engine(model, width=2), positions_computed(model)
    lengths = [30, 10, 10, 10]
    engine.generate([tiny.requests([[4 + i]], max_tokens=n, ignore_eos=True)[0] for i, n in enumerate(lengths)])
    assert counts == [2] * 30


def test_sampling_width_does_not_follow_the_micro_batch(train):
    model = tiny.model()
    counts = positions_computed(model)
    result = train(model=model, tokenizer=tiny.tokenizer(), micro_batch_tokens=1, sampling={"ignore_eos": True})
    assert counts.count(12) >= 8
    times = [result.metrics[0][f"time/{phase}"] for phase in ("sample", "reward", "update")]
    assert 0 < min(times) <= sum(times) <= result.metrics[0]["time/step"]


def test_temperature_divides_the_logits(train):
    model = tiny.constant_model({A: 2, B: 0})
    keys = {"sampling": {"temperature": 0.5, "max_tokens": 1}, "group_size": 100}
    result = train(model=model, tokenizer=tiny.tokenizer(), **keys)
    first = next(line for line in tiny.lines(result.out / "rollouts.jsonl") if line["completion"] == "a")
    assert first["sequences"][0]["logprobs"][-1] == pytest.approx(-0.01815, abs=1e-5)
    assert result.metrics[0]["sampler_gap"] < 1e-6


@pytest.mark.parametrize(
    ("sampling", "want"),
    [
        ({}, {A: 0.5, B: 0.3, C: 0.15, D: 0.05}),
        ({"top_k": 2}, {A: 0.625, B: 0.375}),
        ({"top_p": 0.81}, {A: 0.5 / 0.95, B: 0.3 / 0.95, C: 0.15 / 0.95}),
        ({"top_p": 0.1}, {A: 1}),
        ({"min_p": 0.5}, {A: 0.625, B: 0.375}),
        ({"top_k": 2, "top_p": 0.6}, {A: 1}),
    ],
)
def test_filters_choose_the_token_but_not_its_logprob(four_tokens, sampling, want):
    engine, odds = four_tokens
    got, completions = frequencies(engine, **sampling)
    assert got == pytest.approx(want, abs=0.03)
    assert all(c.logprobs[0] == pytest.approx(math.log(odds[c.tokens[0]]), abs=1e-5) for c in completions)


def test_filters_leave_no_gap_and_are_reported(train, capsys):
    result = train(sampling={"top_k": 5, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3})
    assert result.metrics[0]["sampler_gap"] < 1e-5
    assert "biases the gradient" in capsys.readouterr().out


@given(st.integers(0, 99), st.integers(1, 3000), st.floats(0.05, 0.999), st.floats(0, 0.1))
def test_filters_keep_the_tokens_that_transformers_keeps(seed, top_k, top_p, min_p):
    logits = want = torch.randn(3, 3000, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 2
    for warper in (
        logits_process.TopKLogitsWarper(top_k),
        logits_process.TopPLogitsWarper(top_p),
        logits_process.MinPLogitsWarper(min_p),
    ):
        want = warper(None, want)
    got = sampler._filter(logits.softmax(-1), Sampling(top_k=top_k, top_p=top_p, min_p=min_p))
    assert torch.equal(got > 0, want.isfinite())


def test_a_uniform_picks_the_token_under_it_and_never_one_of_probability_zero():
    probs = torch.zeros(1, 1000)
    probs[0, [3, 255, 256, 700]] = torch.tensor([1.0, 2.0, 1.0, 4.0])
    uniforms = torch.tensor([0, 0.12, 0.13, 0.37, 0.38, 0.49, 0.51, 1])
    tokens = sampler._invert_cdf(probs, torch.zeros(8, dtype=torch.long), uniforms)
    assert tokens.tolist() == [3, 3, 255, 255, 256, 256, 700, 700]


def test_the_checkpoints_generation_defaults_do_not_leak(train, tmp_path):
    folder = tiny.save(tmp_path / "model")
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0, temperature=0.1).save_pretrained(folder)
    result = train(
        model=folder, data=[{"prompt": "abc"}], prompts_per_step=1, group_size=3000, sampling={"max_tokens": 1}
    )
    sequences = [line["sequences"][0]["tokens"] for line in tiny.lines(result.out / "rollouts.jsonl")]
    seen = torch.bincount(torch.tensor([tokens[-1] for tokens in sequences]), minlength=32) / 3000
    torch.testing.assert_close(
        seen, stock.distributions(stock.load(folder), sequences[0])[-1].exp(), atol=0.025, rtol=0
    )
    assert "top_k: null\n  top_p: 1.0\n  min_p: 0.0\n  repetition_penalty: 1.0" in (result.out / "run.yaml").read_text()


def test_stop_strings_end_a_completion_across_tokens():
    engine = tiny.engine(tiny.constant_model({A: 0, B: 0, C: 0}))
    completions = engine.generate(tiny.requests([[1, A]], 40, max_tokens=8, stop=("ab", "ccc")))
    for completion in completions:
        whole = tiny.tokenizer().decode(completion.tokens)
        stop = next((stop for stop in ("ab", "ccc") if whole.endswith(stop)), "")
        assert (completion.text + stop, completion.finish) == (whole, "stop" if stop else "length")
        assert "ab" not in whole[:-1]
        assert "ccc" not in whole[:-1]
    assert {completion.finish for completion in completions} == {"stop", "length"}


def test_ignore_eos_runs_to_the_limit():
    engine = tiny.engine(tiny.constant_model({tiny.END: 0}))
    (stopped,), (full,) = (engine.generate(tiny.requests([[1]], max_tokens=4, ignore_eos=on)) for on in (False, True))
    assert (stopped.tokens, stopped.finish, stopped.text) == ([2], "stop", "")
    assert (full.tokens, full.finish) == ([2] * 4, "length")


def test_every_end_id_stops_and_escapes_masking(train):
    model = tiny.constant_model({A: 1, tiny.END: 0, D: 0})
    model.generation_config.eos_token_id = [tiny.END, D]
    keys = {"objective": {"mask_truncated": True, "kl": 0.1}, "sampling": {"max_tokens": 40}}
    result = train(model=model, tokenizer=tiny.tokenizer(), group_size=8, **keys)
    lines = tiny.lines(result.out / "rollouts.jsonl")
    sampled = [
        [t for t, m in zip(s["tokens"], s["mask"], strict=True) if m] for line in lines for s in line["sequences"]
    ]
    assert {tokens[-1] for tokens in sampled} == {tiny.END, D}
    assert {token for tokens in sampled for token in tokens[:-1]} == {A}
    assert {line["finish"] for line in lines} == {"stop"}
    assert set("".join(line["completion"] for line in lines)) == {"a"}
    assert result.metrics[0]["tokens/trained"] == sum(map(len, sampled))


def test_the_templates_end_of_turn_is_an_end_id(llama):
    assert ModelSpec.resolve(llama).end_tokens == {tiny.END, tiny.TURN_END}


def test_logits_that_are_not_finite_stop_sampling():
    model = tiny.model()
    engine = tiny.engine(model)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        engine.generate(tiny.requests([[1]]))
