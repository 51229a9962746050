"""Sampling and scoring ahead of the update."""

import os
import signal
import threading

import pytest
import torch

from covey import InputError, UserCodeError
from covey.training.learner import Learner
from tests.helpers import projects, stock, tiny
from tests.helpers.samplers import LARGE_SGD, assert_samples_from_new_weights, gap


def of_step(result, step):
    return [line for line in tiny.lines(result.out / "rollouts.jsonl") if line["step"] == step]


def prompts(result):
    return [(line["step"], line["prompt"]) for line in tiny.lines(result.out / "rollouts.jsonl")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("lora", "lag"), [(None, 0), (None, 1), (4, 2)])
def test_the_built_in_engine(train, llama, lora, lag, device):
    result = assert_samples_from_new_weights(train, llama, lora=lora, lag=lag, device=device, offload=True)
    assert [line["lag"] for line in result.metrics[1:]] == [min(step, lag) for step in range(2 + lag)]


def test_a_batch_comes_from_the_weights_of_lag_steps_before(train):
    after_one, result = train(optimizer=LARGE_SGD), train(steps=4, lag=2, optimizer=LARGE_SGD)
    assert gap(stock.load(after_one.out / "model"), of_step(result, 4)) < 1e-4
    assert gap(stock.load(after_one.out / "model"), of_step(result, 3)) > 0.1
    assert prompts(result) == prompts(train(steps=4))


def test_the_ratio_is_against_the_weights_that_sampled(train, llama):
    sgd = {"name": "sgd", "lr": 0.1, "max_grad_norm": None}
    first, both = train(optimizer=sgd), train(steps=2, lag=1, optimizer=sgd)
    model, sampler, terms = stock.load(first.out / "model"), stock.load(llama), []
    for line, advantage in zip(rollouts := of_step(both, 2), stock.advantages(rollouts), strict=True):
        sequence = line["sequences"][0]["tokens"], line["sequences"][0]["mask"]
        ratio = (stock.logprobs(model, *sequence) - stock.logprobs(sampler, *sequence).detach()).exp()
        terms.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    torch.cat(terms).mean().backward()
    step = stock.flat(model.parameters()) - stock.flat(stock.load(both.out / "model").parameters())
    assert stock.relative_error(step / 0.1, stock.gradient(model)) < 1e-3
    assert both.metrics[1]["clip_ratio/region_mean"] > 0


def test_rewards_run_during_the_update_before(train, monkeypatch):
    updating, learn = threading.Event(), Learner.update
    monkeypatch.setattr(Learner, "update", lambda *given, **keys: updating.set() or learn(*given, **keys))

    def waits(completion, step):
        return float(step == 1 or updating.wait(20))

    assert train(steps=2, lag=1, rewards=[waits]).metrics[1]["reward"] == 1


@pytest.mark.parametrize(
    "keys", [{"lag": 1}, {"lag": 2, "eval_data": tiny.ROWS, "eval_every": 2}, {"lag": 1, "objective": {"resample": 2}}]
)
def test_a_resumed_run_ends_as_an_unbroken_one(train, tmp_path, keys):
    def rare(completion):
        return float("e" in completion[:4])

    keys = keys | {"steps": 6, "save_every": 2, "keep_checkpoints": 1, "optimizer": {"lr": 1e-2}, "rewards": [rare]}
    unbroken = train(**keys)
    projects.crash(train, 3, **keys, out=tmp_path / "broken")
    projects.assert_same_run(train(**keys, out=tmp_path / "broken").out, unbroken.out)


@pytest.mark.parametrize("then", [{"lag": 2}, {"lag": 0}, {"lag": 1, "rewards": [tiny.ids]}])
@pytest.mark.slow
def test_after_a_signal_no_prompt_is_skipped_or_repeated(train, tmp_path, then):
    sent = []

    def interrupts(completion, step):
        if step == 4 and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))
        return len(completion)

    keys = {"steps": 6, "keep_checkpoints": 1, "rewards": [interrupts], "out": tmp_path / "out"}
    with pytest.raises(KeyboardInterrupt):
        train(**keys, lag=2)
    assert prompts(train(**keys | then)) == prompts(train(steps=6))


def test_a_reward_that_raises_ahead_costs_no_earlier_step(train, tmp_path):
    with pytest.raises(UserCodeError, match="ZeroDivisionError"):
        train(
            steps=5, lag=2, rewards=[lambda step: 1 / (step - 3)], save_every=1, keep_checkpoints=1, out=tmp_path / "o"
        )
    assert (tmp_path / "o/checkpoints/step-000002").exists()


def test_epochs_take_each_row_as_often(train):
    keys = {"steps": None, "epochs": 1.5, "prompts_per_step": 4}
    assert prompts(train(**keys, lag=3)) == prompts(train(**keys))


def test_the_trainer_s_old_log_probs_need_a_correction(train):
    with pytest.raises(InputError, match="old_logprobs: sampler"):
        train(lag=1, objective={"old_logprobs": "trainer"})
    corrected = train(steps=2, lag=1, optimizer=LARGE_SGD, objective={"correction": "token_truncate"})
    assert corrected.metrics[1]["rollout_correction/k3_kl"] > 0.01 > corrected.metrics[0]["rollout_correction/k3_kl"]
