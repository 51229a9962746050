"""An adapter that was trained after tokens were added and the embeddings resized."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import tiny

TEXT = "fig<up> kiwi<down>"
ROWS = [{"prompt": TEXT}] * 3
WHOLE = ["embed_tokens", "lm_head"]


def resized(base):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<up>", "<down>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, tokenizer


@torch.no_grad()
def logits(model, tokenizer):
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    assert ids.max() == len(tiny.VOCABULARY) + 1
    return model(ids).logits


def stock_logits(folder):
    loader = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    return logits(loader.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))


@pytest.fixture(params=["tied", "untied"])
def base(request, tmp_path):
    return tiny.save(tmp_path / "base", tie_word_embeddings=request.param == "tied")


def trained(train, base, whole):
    model, tokenizer = resized(base)
    lora = {"rank": 2, "modules_to_save": whole}
    result = train(model=model, tokenizer=tokenizer, data=ROWS, lora=lora, optimizer={"lr": 0.01}, keep_checkpoints=1)
    return result.out, logits(result.model, tokenizer)


def test_the_run_and_its_checkpoint_export_as_the_trained_model(base, train, covey, tmp_path):
    out, expected = trained(train, base, WHOLE)
    torch.testing.assert_close(stock_logits(out / "model"), expected)
    assert covey("export", out, "--out", "of-run")[0] == 0
    assert covey("eval", out, "--data", "rows.jsonl", "--rewards", "rewards.py:length")[0] == 0
    shutil.rmtree(out / "model")  # as when the run was stopped
    assert covey("export", out, "--out", "of-step")[0] == 0
    for folder in ("of-run", "of-step"):
        torch.testing.assert_close(stock_logits(tmp_path / folder), expected, atol=1e-4, rtol=1e-4)
        assert json.loads((tmp_path / folder / "config.json").read_text())["vocab_size"] == len(tiny.VOCABULARY) + 2


@pytest.mark.parametrize(
    "whole", [WHOLE, *(pytest.param(each, marks=pytest.mark.slow) for each in (["embed_tokens"], []))]
)
def test_the_adapter_can_be_trained_further_as_model_or_as_lora_start(base, whole, train):
    out, expected = trained(train, base, whole)
    for keys in ({"model": str(out / "model")}, {"model": base, "lora": {"start": str(out / "model")}}):
        result = train(data=ROWS, optimizer={"lr": 1e-9}, **keys)
        torch.testing.assert_close(logits(result.model, result.tokenizer), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(stock_logits(result.out / "model"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_stock_peft_saved_is_exported(base, covey, tmp_path):
    model, tokenizer = resized(base)
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", modules_to_save=WHOLE, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert covey("export", "adapter", "--out", "merged")[0] == 0
    torch.testing.assert_close(stock_logits(tmp_path / "merged"), logits(adapted, tokenizer), atol=1e-4, rtol=1e-4)


def test_another_base_is_still_refused(base, train, covey, tmp_path):
    out, _ = trained(train, base, WHOLE)
    code, output = covey("export", out, "--out", "merged", "--base", tiny.save(tmp_path / "other", seed=1))
    assert code == 2
    assert "trained on other weights" in output


def test_a_checkpoint_without_the_new_rows_is_refused(base, train, covey):
    out, _ = trained(train, base, [])
    code, output = covey("export", *(out / "checkpoints").glob("step-*"), "--out", "merged")
    assert code == 2
    assert "lacks the new rows" in output
