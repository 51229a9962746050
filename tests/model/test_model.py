"""Compares each forward's log-probs with the stock forward pass."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface, AutoModelForCausalLM

from covey import InputError
from covey.kernels.spans import PrefixTree
from covey.model import hardware, head
from covey.model.loading import ModelSpec
from covey.records import Trajectory, Transcript
from covey.training.logprobs import split_micro_batches
from tests.helpers import stock, tiny

sequences = st.lists(st.lists(st.integers(4, 6), min_size=2, max_size=9).map(tuple), min_size=1, max_size=10)


def transcript(prompt, sampled):
    return Transcript.from_completion(prompt, sampled, [0.0] * len(sampled))


def noise(count, seed):
    return random.Random(seed).choices(range(4, len(tiny.VOCABULARY)), k=count)


def compute_logprobs(forward, transcripts, temperature=1.0):
    with forward.activate():
        return forward.compute_logprobs(transcripts, temperature, entropy=True)


@pytest.fixture(scope="module")
def packed():
    return tiny.runner(tiny.model("mistral", sliding_window=4)).forward


@given(sequences)
def test_a_tree_holds_each_distinct_prefix_once(given_sequences):
    tree = PrefixTree.build(given_sequences)
    assert len(tree.tokens) == len({s[:end] for s in given_sequences for end in range(1, len(s) + 1)})
    assert [tuple(tree.tokens[at] for at in index) for index in tree.indices] == given_sequences


@given(sequences)
def test_any_packing_gives_each_sequence_its_own_logprobs(packed, given_sequences):
    transcripts = [transcript(s[:1], s[1:]) for s in given_sequences]
    want = torch.cat([stock.logprobs(packed.model, t.tokens, t.mask) for t in transcripts])
    torch.testing.assert_close(compute_logprobs(packed, transcripts).logprobs, want, atol=1e-5, rtol=0)


@given(sequences, st.integers(1, 30))
def test_micro_batches_hold_every_trajectory_once_within_the_budget(packed, given_sequences, budget):
    rows = [Trajectory([transcript(s[:1], s[1:])], [], "", "stop") for s in given_sequences]
    batches = [batch for batch, _ in split_micro_batches(rows, [[row] for row in range(len(rows))], packed, budget)]
    assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
    sizes = [len(PrefixTree.build([given_sequences[row][:-1] for row in batch]).tokens) for batch in batches]
    assert all(size <= budget or len(batch) == 1 for size, batch in zip(sizes, batches, strict=True))
    assert len(batches) == 1 or len(PrefixTree.build([s[:-1] for s in given_sequences]).tokens) > budget


def test_attention_that_is_not_the_models_definition_gives_way_to_eager():
    """As SDPA leaves out a soft cap under some versions of transformers."""
    AttentionInterface.register("blind", lambda module, query, key, value, *_, **__: (query.transpose(1, 2), None))
    model, one = tiny.model(), transcript([5, 6, 7], [8, 9, 10])
    want = stock.logprobs(model, one.tokens, one.mask)
    model.config._attn_implementation_internal = "blind"
    runner = tiny.runner(model, fast=False)
    torch.testing.assert_close(compute_logprobs(runner.forward, [one]).logprobs, want, atol=1e-5, rtol=0)
    assert (runner.why_not_cached, model.config._attn_implementation) == (None, "blind")


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_neighbours_do_not_change_a_sequences_logprobs(architecture):
    model = tiny.model(architecture)
    forward, short = tiny.runner(model).forward, transcript([5, 6, 7], [8, 9, 10])
    long, sibling = transcript(noise(300, 0), noise(20, 1)), transcript([5, 6, 7], [8, 11, 4, 4])
    for batch in ([short], [long, short], [sibling, short, transcript([4], noise(70, 2))], [short, short, long]):
        want = torch.cat([stock.logprobs(model, t.tokens, t.mask) for t in batch])
        torch.testing.assert_close(compute_logprobs(forward, batch).logprobs, want, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("gemma2", {"final_logit_softcapping": 30.0}), ("granite", {"logits_scaling": 16.0}), ("phi", {})],
)
def test_the_chunked_head_is_the_models_own(architecture, changes, monkeypatch):
    monkeypatch.setitem(head._LOGITS_PER_CHUNK, "cpu", 3 * len(tiny.VOCABULARY))
    model = tiny.model(architecture, tie_word_embeddings=False, **changes)
    forward = tiny.runner(model).forward
    with torch.no_grad():  # after the parity check, so that it has never seen logits this large
        model.lm_head.weight.mul_(50 if changes else 1)
    transcripts = [transcript([5, 6], noise(30, seed)) for seed in range(2)]
    mix = torch.randn(60)
    with forward.activate():
        got = compute_logprobs(forward, transcripts, 0.8)
        (got.logprobs * mix).sum().backward()
    gradient = stock.gradient(model)
    model.zero_grad()
    want = torch.cat([stock.logprobs(model, t.tokens, t.mask, 0.8) for t in transcripts])
    (want * mix).sum().backward()
    whole = torch.cat([stock.distributions(model, t.tokens, 0.8)[1:] for t in transcripts])
    assert forward.packed is forward
    torch.testing.assert_close(got.logprobs, want, atol=2e-4, rtol=1e-5)
    torch.testing.assert_close(got.entropies, -(whole.exp() * whole).sum(-1), atol=2e-4, rtol=0)
    assert stock.relative_error(gradient, stock.gradient(model)) < 1e-4


def test_an_unknown_change_to_the_logits_is_kept():
    model = tiny.model()
    model.register_forward_hook(lambda _, __, output: output.__setitem__("logits", output.logits.sin() * 3))
    forward, one = tiny.runner(model).forward, transcript([5, 6], noise(9, 0))
    assert forward.head.layer is None
    torch.testing.assert_close(compute_logprobs(forward, [one]).logprobs, stock.logprobs(model, one.tokens, one.mask))


def test_logits_are_never_whole(monkeypatch):
    monkeypatch.setitem(head._LOGITS_PER_CHUNK, "cpu", 8 * 1000)
    forward, kept = tiny.runner(tiny.model(vocab_size=1000)).forward, []

    def logits_kept(length):
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
            compute_logprobs(forward, [transcript([5], noise(length, 0))])
        return sum(shape[0] for shape in kept if shape[1:] == (1000,) and shape[0] != 32)

    assert logits_kept(400) == logits_kept(100) <= 8 * head.KEPT_CHUNKS


def test_what_the_backward_pass_keeps_does_not_grow_with_the_prefix_and_gives_the_same_gradient():
    runner = tiny.runner(tiny.model())
    transcripts, kept = [transcript(noise(900, 0), noise(64, seed)) for seed in range(8)], {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        logprobs = compute_logprobs(runner.forward, transcripts).logprobs
    assert sum(kept.values()) < 1.2 * runner.activation_bytes_per_token() * (900 + 8 * 64)
    logprobs.sum().backward()
    gradient = stock.gradient(runner.model)
    runner.model.zero_grad()
    sum(stock.logprobs(runner.model, t.tokens, t.mask).sum() for t in transcripts).backward()
    assert stock.relative_error(gradient, stock.gradient(runner.model)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", tiny.FALLBACK)
def test_a_model_that_would_be_wrong_when_packed_falls_back(architecture, dtype):
    # At the usual initial scale the error is smaller than bfloat16's own.
    runner = tiny.runner(tiny.model(architecture, initializer_range=0.02).to(dtype))
    assert runner.forward.packed is None
    assert runner.why_not_cached is None
    assert "because" in runner.describe()


def test_a_model_that_ignores_position_ids_falls_back():
    model = tiny.model("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[-1])[None])
    assert "differ from the stock" in tiny.runner(model).why_not_packed


def test_a_model_that_is_not_causal_is_refused():
    with pytest.raises(InputError, match="not causal"):
        tiny.runner(tiny.model("bert"))


def test_a_model_is_left_as_it_was_found(train):
    model = tiny.model()
    train(model=model, tokenizer=tiny.tokenizer(), gradient_checkpointing=True, dtype="bfloat16")
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in model.modules())
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_parameters_are_counted_on_one_model_without_weights(llama, monkeypatch):
    built, build = [], AutoModelForCausalLM.from_config
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_config", lambda *args, **keys: built.append(1) or build(*args, **keys)
    )
    spec = ModelSpec.resolve(str(llama))
    assert spec.count_parameters() == spec.count_parameters() == stock.load(llama).num_parameters()
    assert len(built) == 1


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bfloat16_is_chosen_only_where_the_cpu_has_it(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert hardware.choose_dtype("auto", tiny.CPU) == dtype


def test_an_accelerator_is_preferred_and_a_missing_one_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.choose_device("auto").type == "mps"
    with pytest.raises(InputError, match="cuda is not available"):
        hardware.choose_device("cuda")
