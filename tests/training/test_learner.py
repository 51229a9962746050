"""The update, against the same step recomputed with stock transformers from `rollouts.jsonl`."""

import math
import subprocess
import sys

import pytest
import torch

from covey.model import forward
from covey.model.precision import MasterWeights
from covey.training.optimizer import SGD, AdamW, ScheduledOptimizer
from tests.helpers import stock, tiny
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches


@pytest.mark.parametrize("micro_batch_tokens", [1, 45, 90, "auto"])
def test_an_sgd_step_is_the_stock_step_for_any_micro_batch(train, llama, micro_batch_tokens):
    result = train(
        optimizer=PLAIN_SGD, sampling={"temperature": 0.7, "max_tokens": 34}, micro_batch_tokens=micro_batch_tokens
    )
    rollouts = assert_step_matches(result, llama, tolerance=1e-5, temperature=0.7)
    assert len({sum(line["sequences"][0]["mask"]) for line in rollouts}) > 3
    assert [line["advantage"] for line in rollouts] == pytest.approx(stock.advantages(rollouts))
    assert result.metrics[0]["sampler_gap"] < 1e-5


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_an_sgd_step_is_the_stock_step_on_each_architecture(train, tmp_path, capsys, architecture):
    start = tiny.save(tmp_path / "start", architecture)
    result = train(model=start, optimizer=PLAIN_SGD, sampling={"temperature": 1.3}, micro_batch_tokens=70)
    assert_step_matches(result, start, temperature=1.3)
    assert result.metrics[0]["sampler_gap"] < 1e-4
    assert ("fast: shared prefixes" in capsys.readouterr().out) == (architecture in tiny.FAST)


@pytest.mark.parametrize("fast_path", [True, False])
def test_gradient_checkpointing_recomputes_layers_and_keeps_the_step(train, llama, fast_path):
    def layer_calls(checkpointing):
        model, calls = stock.load(llama), []
        model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
        result = train(model=model, optimizer=PLAIN_SGD, gradient_checkpointing=checkpointing, fast_path=fast_path)
        assert_step_matches(result, llama)
        return len(calls)

    assert layer_calls(True) > layer_calls(False)


def test_the_kl_term_pulls_towards_the_starting_weights(train, llama):
    keys = {"optimizer": PLAIN_SGD | {"lr": 0.25}, "objective": {"kl": 0.5}, "micro_batch_tokens": 60}
    one, two = train(**keys), train(**keys, steps=2)
    model = stock.load(one.out / "model")
    second = [line for line in tiny.lines(two.out / "rollouts.jsonl") if line["step"] == 2]
    stock.backward(model, second, kl=0.5, reference=stock.load(llama))
    step = stock.flat(model.parameters()) - stock.flat(two.model.parameters())
    assert stock.relative_error(step, 0.25 * stock.gradient(model)) < 1e-4
    assert two.metrics[0]["kl"] < 1e-10 < 1e-3 < two.metrics[1]["kl"]


def test_completions_without_advantage_are_not_computed_yet_count_in_the_divisor(train, llama, monkeypatch):
    computed, compute = [], forward.Forward.compute_logprobs
    monkeypatch.setattr(
        forward.Forward,
        "compute_logprobs",
        lambda self, given, *args, **keys: computed.extend(given) or compute(self, given, *args, **keys),
    )
    result = train(
        rewards=[lambda completion, want: 0.35 if want == "a" else tiny.vowels(completion)],
        optimizer=PLAIN_SGD,
        shuffle=False,
    )
    rollouts = assert_step_matches(result, llama)
    assert [line["advantage"] for line in rollouts[:8]] == [0] * 8
    assert len(computed) == 4


def test_masked_completions_leave_the_divisor(train, llama):
    result = train(objective={"mask_truncated": True}, optimizer=PLAIN_SGD, sampling={"max_tokens": 10})
    rollouts = assert_step_matches(result, llama, mask_truncated=True)
    assert {line["finish"] for line in rollouts} == {"stop", "length"}


def test_a_fully_masked_batch_changes_nothing_and_says_why(train, llama, capsys):
    result = train(objective={"mask_truncated": True}, sampling={"ignore_eos": True})
    assert torch.equal(stock.flat(result.model.parameters()), stock.flat(stock.load(llama).parameters()))
    assert all(map(math.isfinite, result.metrics[0].values()))
    assert "truncated and are masked" in capsys.readouterr().out


def test_clipping_scales_the_step_to_the_limit(train, llama):
    result = train(optimizer=PLAIN_SGD | {"max_grad_norm": 0.05})
    step = stock.flat(result.model.parameters()) - stock.flat(stock.load(llama).parameters())
    assert result.metrics[0]["grad_norm"] > 0.1
    assert step.norm().item() == pytest.approx(0.05, rel=1e-3)


def test_adamw_matches_torch_over_several_steps(train, llama):
    settings = {"lr": 1e-3, "betas": (0.8, 0.9), "eps": 1e-4}
    result = train(steps=3, optimizer=settings | {"weight_decay": 0.5, "max_grad_norm": None, "schedule": "linear"})
    model, rollouts = stock.load(llama), tiny.lines(result.out / "rollouts.jsonl")
    start = stock.flat(model.parameters())
    groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, **settings)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 3)
    for step in (1, 2, 3):
        stock.backward(model, [line for line in rollouts if line["step"] == step])
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert (
        stock.relative_error(stock.flat(result.model.parameters()) - start, stock.flat(model.parameters()) - start)
        < 1e-3
    )


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup": 2}, [0.5, 1, 1, 1]),
        ({"warmup": 0.5, "schedule": "linear"}, [0.5, 1, 1, 0.5]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "linear", "min_lr_ratio": 0.2}, [1, 0.8, 0.6, 0.4]),
    ],
)
def test_the_learning_rate_follows_its_schedule(settings, rates):
    assert [SGD(lr=1, **settings).learning_rate_at(done, 4) for done in range(4)] == pytest.approx(rates, abs=1e-6)


def test_small_updates_survive_in_bfloat16():
    layer = torch.nn.Linear(8, 8, bias=False, dtype=torch.bfloat16)
    torch.nn.init.constant_(layer.weight, 0.02)
    start = layer.weight.detach().float()
    optimizer = ScheduledOptimizer(AdamW(lr=1e-6), MasterWeights(layer, torch.bfloat16), 1000)
    for _ in range(1000):
        layer.weight.sum().backward()
        optimizer.step()
    assert layer.weight.dtype == torch.bfloat16
    assert (start - layer.weight.float()).mean().item() == pytest.approx(1e-3, rel=0.1)


def test_a_bfloat16_run_keeps_updates_below_its_spacing_in_its_master_weights(train, covey, llama):
    result = train(dtype="bfloat16", optimizer={"lr": 1e-6}, keep_checkpoints=1)
    covey("export", result.out, "--master-weights", "--out", "masters")
    moved = stock.flat(stock.load("masters").parameters()) - stock.flat(stock.load(llama).parameters())
    assert moved.abs().median().item() == pytest.approx(1e-6, rel=0.1)
    assert result.metrics[0]["sampler_gap"] < 0.05


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(train, llama, capsys):
    model = stock.load(llama)
    model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    result = train(model=model)
    assert torch.equal(stock.flat(model.parameters()), stock.flat(stock.load(llama).parameters()))
    assert tiny.lines(result.out / "metrics.jsonl")[0]["grad_norm"] is None
    assert "not finite" in capsys.readouterr().out


def test_dropout_is_off(train):
    model = tiny.model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1).train()
    result = train(model=model, tokenizer=tiny.tokenizer(), objective={"kl": 0.1}, gradient_checkpointing=True)
    assert result.metrics[0]["kl"] < 1e-10
    assert result.metrics[0]["sampler_gap"] < 1e-5


LOAD_WITH_STOCK_TRANSFORMERS = """
import sys, torch, transformers
for out in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{out}/model", dtype="float32")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    ids = transformers.AutoTokenizer.from_pretrained(f"{out}/model")("fig", return_tensors="pt").input_ids
    torch.save(model(ids).logits[0, :-1].log_softmax(-1), f"{out}/seen.pt")
"""


@pytest.mark.slow
def test_the_saved_model_is_the_trained_one_in_either_dtype(train, llama):
    results = [train(steps=25, optimizer={"lr": 1e-2}, dtype=dtype) for dtype in ("float32", "bfloat16")]
    subprocess.run([sys.executable, "-c", LOAD_WITH_STOCK_TRANSFORMERS, *(each.out for each in results)], check=True)
    for result in results:
        assert result.metrics[-1]["reward"] > result.metrics[0]["reward"] + 0.3
        seen, tokens = torch.load(result.out / "seen.pt"), tiny.tokenizer().encode("fig")
        torch.testing.assert_close(seen, stock.distributions(result.model, tokens), atol=1e-4, rtol=0)
        assert (seen - stock.distributions(stock.load(llama), tokens)).abs().mean() > 0.5
        assert result.model.lm_head.weight is result.model.model.embed_tokens.weight


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_an_sgd_step_on_cuda(train, tmp_path, architecture):
    start = tiny.save(tmp_path / "start", architecture)
    result = train(model=start, device="cuda", optimizer=PLAIN_SGD, sampling={"temperature": 0.8})
    assert_step_matches(result, start, temperature=0.8)
    assert result.metrics[0]["sampler_gap"] < 1e-4


@pytest.mark.gpu
def test_cuda_learns_in_bfloat16(train):
    result = train(steps=25, optimizer={"lr": 1e-2}, device="cuda", dtype="auto", objective={"kl": 0.01})
    assert result.metrics[-1]["reward"] > result.metrics[0]["reward"] + 0.3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text"])
def test_a_bfloat16_step_is_near_the_float32_one(train, tmp_path, architecture, device):
    start = tiny.save(tmp_path / "start", architecture)
    result = train(model=start, device=device, dtype="bfloat16", optimizer=PLAIN_SGD, micro_batch_tokens=60)
    assert_step_matches(result, start, tolerance=0.1)
