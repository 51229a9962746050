"""Runs with real weights. `make test-slow`."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import covey
from benchmarks.workloads import GSM8K, MODEL, hashed
from covey.cli import orders
from covey.config import runfile
from tests.helpers import ROOT, stock, tiny
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches

pytestmark = pytest.mark.slow


def stock_accuracy(model, tokenizer, rows):
    prompts = [row["prompt"] for row in rows]
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = model.generate(**inputs, max_new_tokens=40, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    return sum(text.strip() == row["want"] for text, row in zip(texts, rows, strict=True)) / len(rows)


def test_the_demo_learns_and_its_model_does_as_well_under_stock_transformers(tmp_path):
    command = [sys.executable, "-m", "covey", "demo", "--out", tmp_path]
    shown = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    before, after = map(int, re.search(r"(\d+)% before, (\d+)% after", shown).groups())
    saved = tmp_path / "model"
    model = AutoModelForCausalLM.from_pretrained(saved, dtype=runfile.read(tmp_path / "run.yaml")["dtype"])
    accuracy = stock_accuracy(model, AutoTokenizer.from_pretrained(saved), tiny.lines(tmp_path / "test.jsonl"))
    print(shown, f"stock transformers: {accuracy:.0%}")
    assert before < 75
    assert after > 85
    assert accuracy == pytest.approx(after / 100, abs=0.04)
    assert "warning" not in shown


@pytest.mark.parametrize("name", [MODEL, "distilbert/distilgpt2"])
def test_an_sgd_step_is_the_stock_step_on_real_weights(name, tmp_path):
    result = covey.train(
        model=name,
        data=[{"prompt": "The three primary colours are"}, {"prompt": "The three laws of motion, in brief, say"}],
        rewards=[hashed],
        prompts_per_step=2,
        group_size=4,
        sampling={"max_tokens": 24, "temperature": 0.8, "stop": ["."]},
        optimizer=PLAIN_SGD,
        micro_batch_tokens=48,
        device="cpu",
        dtype="float32",
        log_rollouts="tokens",
        out=tmp_path,
    )
    assert_step_matches(result, name, temperature=0.8)
    assert result.metrics[0]["sampler_gap"] < 1e-4


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not here")
def test_a_gsm8k_run_trains(tmp_path):
    def mentions_answer(completion, answer):
        return float(answer.rpartition("#### ")[2] in re.findall(r"\d+", completion))

    keys = {"steps": 2, "sampling": {"max_tokens": 96}, "optimizer": {"lr": 1e-5}, "out": tmp_path}
    result = covey.train(model=MODEL, data=GSM8K, rewards=[mentions_answer], **keys)
    print(json.dumps(result.metrics))
    assert max(line["grad_norm"] for line in result.metrics) > 0
    assert not torch.equal(result.model.lm_head.weight.cpu(), stock.load(MODEL).lm_head.weight)


def test_the_demo_task_is_learnt_with_lora(tmp_path):
    first, *_, last = covey.train(
        orders.write(tmp_path), lora={"rank": 16}, optimizer={"lr": 2e-4}, out=tmp_path
    ).metrics
    print(first["eval_rewards/exact/mean"], last["eval_rewards/exact/mean"])
    assert first["eval_rewards/exact/mean"] < 0.75 < 0.85 < last["eval_rewards/exact/mean"]


def test_smolvlm_learns_to_name_shapes(tmp_path):
    example = shutil.copytree(ROOT / "examples/pictures", tmp_path / "pictures")
    subprocess.run([sys.executable, example / "make.py"], check=True)
    first, *steps = covey.train(example / "run.yaml", out=tmp_path / "run").metrics
    print(first["eval_reward"], steps[-1]["eval_reward"])
    assert steps[-1]["eval_reward"] > first["eval_reward"] + 0.3
