"""Run folders as releases wrote them. Never rewrite these: a new format gets a new folder in `stored`.

Each holds a tiny model and two runs of it, `full` and `lora`, stopped after two steps of three.
"""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from covey.observe.folder import FORMAT
from tests.helpers import ROOT, tiny

STORED = ROOT / "tests/stored"


@pytest.fixture(params=[(format, run) for format in range(1, FORMAT + 1) for run in ("full", "lora")], ids=str)
def run(request, tmp_path):
    format, name = request.param
    return shutil.copytree(STORED / f"format-{format}", tmp_path / "moved") / name


def weights(run):
    (file,) = (run / "model").glob("*.safetensors")
    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def test_it_resumes_with_its_weights_logs_and_place_in_the_data(covey, run):
    before, logs = weights(run), {file: file.read_bytes() for file in run.glob("*.jsonl")}
    shutil.rmtree(run / "model")
    code, said = covey("train", run.with_suffix(".yaml"), "--optimizer.lr", 1e-30)
    assert (code, "after step 2" in said) == (0, True), said
    torch.testing.assert_close(weights(run), before, rtol=0, atol=1e-20)
    assert [file.name for file, start in logs.items() if not file.read_bytes().startswith(start)] == []
    assert [line["step"] for line in tiny.lines(run / "metrics.jsonl")] == [0, 1, 2, 3]
    assert len({json.dumps(line["prompt"]) for line in tiny.lines(run / "rollouts.jsonl")}) == len(tiny.ROWS)


def test_no_setting_seems_changed(covey, run):
    code, said = covey("train", run.with_suffix(".yaml"))
    assert (code, "Since the checkpoint" in said) == (0, False), said


def test_its_checkpoint_exports_to_the_model_that_it_saved(covey, run):
    code, said = covey("export", run / "checkpoints/step-000002", "--base", run.parent / "base", "--out", "plain")
    assert code == 0, said
    load, ids = AutoModelForCausalLM.from_pretrained, torch.tensor([[1, 5, 6, 7]])
    base = load(run.parent / "base")
    untrained = base(ids).logits
    saved = PeftModel.from_pretrained(base, run / "model") if run.name == "lora" else load(run / "model")
    torch.testing.assert_close(load("plain")(ids).logits, saved(ids).logits, atol=1e-5, rtol=0)
    assert not torch.allclose(saved(ids).logits, untrained, atol=1e-3)


def test_it_has_a_report(covey, run):
    assert covey("report", run)[0] == 0
    assert "apple pie with cream" in (run / "report.html").read_text(encoding="utf-8")
