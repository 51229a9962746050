"""Opening a run's folder: its newest weights, after a move or a copy, and without running its code."""

import json
import os
import pickle
import shutil
import zlib

import pytest
import torch
from peft import PeftModel
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

from tests.helpers import ROOT, projects, stock, tiny

STORED = ROOT / "tests/stored/format-1"
IDS = [1, 5, 9, 7]
STOPS = "\ndef stops(step):\n    if step == 4:\n        os.kill(os.getpid(), 15)\n"


def project(folder, **keys):
    tiny.save(folder / "base")
    keys = {"reward_workers": 0, "optimizer": {"lr": 1e-2}, "callbacks": ["rewards.py:stops"]} | keys
    file = projects.project(folder, "./base", **keys)
    (folder / "rewards.py").write_text(projects.REWARDS + STOPS)
    return file


def scores(said):
    return {key: value for key, value in json.loads(said[said.index("{") :]).items() if "time/" not in key}


def same_model(one, other):
    torch.testing.assert_close(*(stock.distributions(stock.load(each), IDS) for each in (one, other)))


def as_format_1(run):
    (run / "model/covey_step.json").unlink(missing_ok=True)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("records_its_step", [True, False])
@pytest.mark.slow
def test_export_and_eval_use_the_newest_weights_and_name_the_step(covey, tmp_path, lora, records_its_step):
    file, out = project(tmp_path / "p", lora=lora), tmp_path / "p/out"
    covey("train", file)
    if not records_its_step:
        as_format_1(out)
    assert f"step 2, from {out / 'model'}" in covey("export", out, "--out", "second")[1]
    assert covey("train", file, "--steps", 9)[0] == 143
    assert "step 4" in covey("export", out, "--out", "fourth")[1]
    covey("train", file, "--steps", 4, "--callbacks", "null", "--out", "unbroken")
    covey("export", "unbroken", "--out", "wanted")
    same_model("fourth", "wanted")
    assert scores(covey("eval", out)[1]) == scores(covey("eval", "unbroken")[1])
    assert scores(covey("eval", out)[1]) != scores(covey("eval", out / "checkpoints/step-000002")[1])
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-000002", "step-000004"]
    assert "step 4" in covey("serve", out, "--engine", "vllm")[1]


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("way", ["out", "out/run.yaml", "run.yaml"])
@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
@pytest.mark.slow
def test_a_moved_or_copied_project_uses_only_its_own_files(covey, tmp_path, carry, way):
    original, there = tmp_path / "p", tmp_path / "deeper/down/q"
    covey("train", project(original, lora=2))
    wanted = scores(covey("eval", original / "out")[1])
    there.parent.mkdir(parents=True)
    carry(original, there)
    for spoilt in ("rows.jsonl", "rewards.py", "base/model.safetensors") if original.exists() else ():
        (original / spoilt).write_text("spoilt (")
    before = tree(original)
    assert scores(covey("eval", there / "out")[1]) == wanted
    for source in ("out", "out/model", "out/checkpoints/step-000002"):
        assert covey("export", there / source, "--out", source.replace("/", "-"))[0] == 0
    code, said = covey("train", there / way, "--steps", 3)
    assert (code, said.count("Since the checkpoint")) == (0, 1), said
    assert projects.steps_logged(there / "out") == 3
    assert tree(original) == before


def test_a_run_s_folder_can_move_without_its_project(covey, tmp_path):
    covey("train", project(tmp_path / "p", lora=2))
    (tmp_path / "far/away").mkdir(parents=True)
    moved = shutil.move(tmp_path / "p/out", tmp_path / "far/away")
    assert covey("train", moved, "--steps", 3)[0] == covey("export", moved, "--out", "plain")[0] == 0


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_moved_project_of_format_1_opens_by_its_folder(covey, tmp_path, name):
    run = shutil.copytree(STORED, tmp_path / "moved") / name
    assert f"step 2, from {run / 'model'}" in covey("export", run, "--out", "plain")[1]
    assert covey("eval", run)[0] == 0
    code, said = covey("train", run)
    assert (code, "Since the checkpoint" in said) == (0, False), said
    assert tiny.lines(run / "metrics.jsonl")[-1]["step"] == 3


@pytest.mark.parametrize("lora", [None, 2])
def test_a_bfloat16_run_saves_the_weights_that_it_evaluated(train, covey, llama, lora):
    result = train(dtype="bfloat16", lora=lora, optimizer={"lr": 1e-3}, keep_checkpoints=1)
    saved = projects.weights(result.out)
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    trained = [parameter for parameter in result.model.parameters() if parameter.requires_grad]
    assert all(p.dtype == torch.float32 and p.equal(p.bfloat16().float()) for p in trained)
    evaluated = stock.load(llama if lora else result.out / "model").bfloat16().float()
    evaluated = PeftModel.from_pretrained(evaluated, result.out / "model").merge_and_unload() if lora else evaluated
    for at, source in enumerate([result.out, result.out / "model", result.out / "checkpoints/step-000001"]):
        covey("export", source, "--out", f"plain{at}")
        torch.testing.assert_close(*(stock.flat(m.parameters()) for m in (stock.load(f"plain{at}"), evaluated)))
    covey("export", result.out, "--master-weights", "--out", "masters")
    masters, rounded = (stock.flat(stock.load(name).parameters()) for name in ("masters", "plain0"))
    assert not masters.equal(rounded)
    assert lora or masters.bfloat16().float().equal(rounded)


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


def rewrite(checkpoint, name, data):
    """With checksums to match."""
    (checkpoint / name).write_bytes(data)
    projects.edit_state(checkpoint / "state.json", lambda state: state["files"].update({name: zlib.crc32(data)}))


@pytest.mark.parametrize("fault", ["a call", "an entry that is no tensor"])
def test_nothing_in_a_checkpoint_is_unpickled_but_its_description_of_tensors(covey, tmp_path, fault):
    run = shutil.copytree(STORED, tmp_path / "theirs") / "full"
    checkpoint, proof = run / "checkpoints/step-000002", tmp_path / "ran"
    metadata = pickle.loads((checkpoint / ".metadata").read_bytes())
    if fault == "a call":
        metadata.planner_data = Touches(proof)
    else:
        metadata.state_dict_metadata[next(iter(metadata.state_dict_metadata))] = BytesStorageMetadata()
    rewrite(checkpoint, ".metadata", pickle.dumps(metadata))
    exporting = ["export", checkpoint, "--base", run.parent / "base", "--out", "plain"]
    for words in (exporting, ["eval", run], ["train", run.with_suffix(".yaml")]):
        code, said = covey(*words)
        assert (code, "not as covey writes it" in said, proof.exists()) == (2, True, False), said


def test_a_run_s_own_trust_remote_code_counts_only_with_the_flag(covey, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    covey("train", project(tmp_path / "p", trust_remote_code=True))
    run, proof = tmp_path / "p/out", tmp_path / "ran"
    config = json.loads((run / "model/config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (run / "model/config.json").write_text(json.dumps(config))
    (run / "model/own.py").write_text(f"open({str(proof)!r}, 'w').close()\n")
    given_a_file = ["eval", run / "run.yaml", "--model", run / "model"]
    for words in (["eval", run], ["serve", run], ["export", run, "--out", "plain"], given_a_file):
        code, said = covey(*words)
        assert (code, "--trust-remote-code" in said, proof.exists()) == (2, True, False), said
    (run / "covey.json").write_text("")
    assert (covey("eval", run)[0], proof.exists()) == (2, False)
    covey("eval", run, "--trust-remote-code")
    assert proof.exists()


def test_an_adapter_cannot_name_a_module_for_peft_to_import(covey, tmp_path):
    adapter = shutil.copytree(STORED, tmp_path / "theirs") / "lora/model"
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"megatron_config": {"a": 1}}))
    assert "Megatron" in covey("export", adapter, "--out", "plain")[1]
